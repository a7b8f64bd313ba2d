"""Constrained decoding by regular expression, choice and GBNF, with Python's `re` as the oracle."""

import json
import re
import threading
from functools import partial
from itertools import product

import llguidance
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moekit
from moekit.engine.request import GenerationRequest
from moekit.text.parsers import OutputFormat, ToolConfig
from moekit.text.structured_output import gbnf
from moekit.text.structured_output.grammar import GrammarCompiler
from moekit.text.structured_output.mask_workers import FairExecutor

HELLO = [{"role": "user", "content": "Hello"}]
THINK_START_ID = 32000
THINK_END_ID = 32001
EOS_ID = 2
NO_REASONING = {"reasoning_effort": "none"}


@pytest.fixture(scope="module")
def llm(reasoner):
    return moekit.load(reasoner.folder)


def compile_grammar(llm, **output):
    return llm.input_processor.grammar_compiler.compile(
        *output.items(), ToolConfig(), None, "never", False
    )


def build_acceptor(grammar):
    """Return a function that says whether a text matches, using llguidance in this process."""
    tokenizer = llguidance.LLTokenizer("byte")
    rules = gbnf.to_lark_rules(grammar, "start")
    matcher = llguidance.LLMatcher(tokenizer, "\n".join(map(": ".join, rules.items())), log_level=0)

    def accepts(text):
        copy = matcher.deep_copy()
        ids = list(text.encode())
        return copy.try_consume_tokens(ids) == len(ids) and copy.is_accepting()

    return accepts


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"regex": r"^\d{3}/[a-c]{2}$"}, r"[0-9]{3}/[a-c]{2}"),
        ({"regex": " [xy]\n"}, " [xy]\n"),
        ({"choice": ["yes", "yes, é 🦜", 'a "b"']}, 'yes|yes, é 🦜|a "b"'),
        ({"grammar": 'root ::= digit{2} "\\u00e9"\ndigit ::= [0-9] # one'}, "[0-9]{2}é"),
    ],
)
def test_the_whole_text_matches(llm, option, pattern, seed):
    """This tokenizer drops a space from the start of a message, which must not count."""
    for completion in (
        llm.generate("A", seed=seed, **option),
        llm.chat(HELLO, seed=seed, **option, **NO_REASONING),
        llm.chat(HELLO, seed=seed, logit_bias={THINK_START_ID: -100}, **option),
    ):
        assert re.fullmatch(pattern, completion.text)
        assert completion.finish_reason == "stop"


def test_a_choice_follows_the_reasoning(llm):
    biases = {THINK_START_ID: 100, THINK_END_ID: 7}
    completion = llm.chat(HELLO, choice=["left", "right"], seed=2, logit_bias=biases, temperature=1)
    assert (completion.text in ("left", "right"), bool(completion.reasoning)) == (True, True)


def test_the_grammar_reads_its_reasoning_tags_from_the_output_format(llm):
    output_format = OutputFormat("<tool_call>", "</tool_call>")  # These are tokens of this model.
    compiler = GrammarCompiler(llm.tokenizer, llm.config.vocab_size, [EOS_ID], output_format)
    grammar = compiler.compile(("choice", ["yes"]), ToolConfig(), None, "maybe", False)
    logits = grammar.create_matcher().apply_mask(np.zeros(llm.config.vocab_size, np.float32))
    assert logits[llm.tokenizer.token_to_id("<tool_call>")] == 0
    assert logits[THINK_START_ID] == -np.inf


def test_a_stop_string_ends_a_grammars_text(llm):
    assert llm.generate("A", grammar='root ::= "one, two"', stop=",").text == "one"


ATOMS = st.sampled_from(
    [
        ('"a"', "a"),
        ('"ab"', "ab"),
        ('""', ""),
        ('"\\n"', "\n"),
        ('"\\x2d"', "-"),
        ("[a-b]", "[ab]"),
        ("[-a]", "[-a]"),
        ("[b-]", "[-b]"),
        ("[^a\\n]", "[^a\n]"),
        ("[^]", "."),
        (".", "."),
    ]
)


def compound(parts):
    repeats = st.sampled_from(["*", "+", "?", "{2}", "{1,2}", "{2,}", "{0}"])
    return st.one_of(
        st.builds(lambda a, b: (f"{a[0]} {b[0]}", a[1] + b[1]), parts, parts),
        st.builds(lambda a, b: (f"({a[0]} |\n {b[0]})", f"({a[1]}|{b[1]})"), parts, parts),
        st.builds(lambda a, n: (f"({a[0]}){n}", f"({a[1]}){n}"), parts, repeats),
    )


@settings(max_examples=150)
@given(st.recursive(ATOMS, compound, max_leaves=5), ATOMS, st.booleans())
def test_gbnf_matches_what_its_regex_does(first, second, is_recursive):
    root = f'"-" root | first-part {second[0]}' if is_recursive else f"first-part {second[0]}"
    accepts = build_acceptor(f"root ::= {root}\r\nfirst-part ::= {first[0]}")
    regex = re.compile(("-*" if is_recursive else "") + first[1] + second[1], re.DOTALL)
    for text in ("".join(each) for n in range(5) for each in product("ab-\n", repeat=n)):
        assert accepts(text) == bool(regex.fullmatch(text))


def test_a_rule_of_a_recursive_grammar_does_not_swallow_what_follows():
    accepts = build_acceptor('root ::= word "s" | "(" root ")"\nword ::= [a-z]+')
    texts = {"cats": True, "((ss))": True, "cat": False, "((as)": False, "(as)s": False}
    assert {text: accepts(text) for text in texts} == texts


def test_a_slow_mask_delays_only_its_own_request(llm):
    expected = llm.generate("A", regex="[a-z]{30}", seed=0).text
    released = threading.Event()
    prepared = llm.prepare_request("A", False, {"regex": "[a-z]{30}", "seed": 0})
    for worker in (prepared.grammar.workers.fast, prepared.grammar.workers.slow):
        worker.executor.submit(None, partial(released.wait, 60))
    llm.engine.submit([held := GenerationRequest(prepared)])
    assert len(llm.generate("B", max_tokens=20, ignore_eos=True).token_ids) == 20
    assert held.num_output_tokens == 1
    released.set()
    assert held.result().text == expected


def test_a_grammar_that_explodes_during_decoding_fails_alone(llm):
    """It forces 2^60 characters. Its worker ends, and the other matcher is replayed."""
    rules = [f"r{n} ::= r{n + 1} r{n + 1}" for n in range(60)]
    bomb = "\n".join(["root ::= [0-9] r0 root?", *rules, 'r60 ::= "a"'])
    logits = np.zeros(32008, np.float32)
    bystander = compile_grammar(llm, regex="[ab]{50}[cd]").create_matcher()
    for _ in range(49):
        bystander.accept_token(llm.tokenizer.token_to_id("a"))
        bystander.apply_mask(logits)
    with pytest.raises(moekit.MoekitError, match="takes over 3 s or 512 MiB"):
        llm.generate("A", grammar=bomb)
    bystander.accept_token(llm.tokenizer.token_to_id("b"))
    allowed = np.flatnonzero(bystander.apply_mask(logits) == 0)
    assert {llm.tokenizer.token_bytes(token) for token in allowed.tolist()} == {b"c", b"d"}


def test_a_killed_worker_is_restarted_without_changing_the_completion(llm):
    options = {"regex": "[a-z ]{300}", "seed": 0}
    expected = llm.generate("A", **options).text
    stream = llm.stream("A", **options)
    next(stream)
    for child in psutil.Process().children():
        if "moekit.text.structured_output.mask_process" in child.cmdline():
            child.kill()
    assert stream.result().text == llm.generate("A", **options).text == expected


def test_what_python_prints_as_it_starts_does_not_reach_the_masks(llm, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Hello', end='')")
    monkeypatch.syspath_prepend(tmp_path)
    grammars = GrammarCompiler(llm.tokenizer, llm.config.vocab_size, [EOS_ID])
    monkeypatch.setitem(vars(llm.input_processor), "grammars", grammars)
    assert llm.generate("A", choice=["yes"]).text == "yes"


def test_clients_are_served_round_robin():
    executor = FairExecutor()
    released = threading.Event()
    order = []
    executor.submit("a", partial(released.wait, 60))
    futures = [executor.submit(client, partial(order.append, client)) for client in "aaabb"]
    released.set()
    futures[2].result()
    assert "".join(order) == "babaa"


def test_schemas_may_carry_annotations_and_any_property_names(llm):
    inner = {"const": {"enmu": 1}, "x-order": 1, "description": "", "examples": [{"typo": 1}]}
    schema = {"properties": {"schema": inner}, "required": ["schema"]}
    schema |= {"type": "object", "additionalProperties": False}
    assert json.loads(llm.generate("A", json_schema=schema).text) == {"schema": {"enmu": 1}}


def tool(parameters, **more):
    return {"tools": [{"type": "function", "function": {"name": "f", **parameters, **more}}]}


COSTLY_SCHEMA = {"type": "string", "pattern": "a?b?" * 2100}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"name": "x", "schema": {"enum": [1]}}}, "inside a wrapper"),
        ({"json_schema": {"type": "string", "enmu": ["yes"]}}, "Did you mean enum"),
        ({"json_schema": {"anyOf": [{"items": {"max_length": 1}}]}}, "Did you mean maxLength"),
        ({"json_schema": {"$defs": {"a": {"city": {"type": "string"}}}}}, "'city' is not a keyw"),
        (tool({"parameters": {"requird": ["a"]}}, strict=True), "Did you mean required"),
        (tool({"input_schema": {"type": "object"}}), "under input_schema"),
        ({"json_schema": COSTLY_SCHEMA}, "limit is 8,192"),
        ({"json_schema": {"default": COSTLY_SCHEMA, "$ref": "#/default"}}, "limit is 8,192"),
        ({"regex": COSTLY_SCHEMA["pattern"]}, "limit is 8,192"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"grammar": 'root ::= ("a"'}, "not closed"),
        ({"grammar": 'root ::= "a" | *'}, "unexpected '\\*'"),
        ({"grammar": "root ::= " + '"a"? "b"? ' * 3000}, "cannot be enforced"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": 5}, "Give a string"),
        ({"choice": "yes"}, "list of one or more strings"),
        ({"choice": []}, "list of one or more strings"),
        ({"grammar": 'start ::= "a"'}, "does not define the rule root"),
        ({"grammar": 'root ::= "a"\nroot ::= "b"'}, "twice"),
        ({"grammar": 'root ::= "a"\n  | "b'}, "line 2"),
        ({"grammar": 'root ::= "\\q"'}, "not an escape"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice cannot be combined"),
        (tool({}) | {"regex": "a"}, "combined with tools"),
    ],
)
def test_invalid_options_are_refused(llm, options, message):
    with pytest.raises(moekit.MoekitError, match=message):
        llm.chat(HELLO, max_tokens=3, **options)
