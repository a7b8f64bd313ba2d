"""JSON schemas, the tool call parser and the reasoning parser.

The models are random, so only the grammar makes their output well formed.
"""

import json
import shutil

import jsonschema
import pydantic
import pytest
from checkpoints import CITY, MARKERS, WEATHER, SmallModel, mistral_tokenizer
from hypothesis import given
from hypothesis import strategies as st

import moekit
from moekit.engine.outputs import ToolCall
from moekit.text.parsers import OutputFormat, OutputParser

HELLO = [{"role": "user", "content": "Hello"}]
CLOCK = {"type": "function", "function": {"name": "clock"}}
THINK_START_ID, THINK_END_ID, TOOL_CALL_START_ID, TOOL_CALL_END_ID = range(32000, 32004)


@pytest.fixture(scope="module")
def llm(reasoner):
    return moekit.load(reasoner.folder)


@pytest.fixture(scope="module", params=["hermes", "mistral"])
def tool_caller(request, llm, tmp_path_factory):
    if request.param == "hermes":
        return llm, TOOL_CALL_START_ID
    folder = SmallModel(tmp_path_factory.mktemp("v3"), "mixtral", vocab_size=32768).folder
    shutil.copy(
        mistral_tokenizer("mistral_instruct_tokenizer_240323.model.v3"), folder / "tokenizer.model"
    )
    (folder / "chat_template.jinja").write_text(
        "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %} {{ m.content }}</s>"
        "{% else %}{{ raise_exception('') }}{% endif %}{% endfor %}"
    )
    return moekit.load(folder), 5


class Stop(pydantic.BaseModel, extra="forbid"):
    late: bool
    minutes: int = pydantic.Field(ge=0, le=59)


class Route(pydantic.BaseModel, extra="forbid"):
    stops: list[Stop] = pydantic.Field(min_length=1, max_length=3)


@pytest.mark.parametrize("seed", range(5))
def test_completions_match_their_schema(llm, seed):
    completion = llm.chat(HELLO, json_schema=CITY, seed=seed, logit_bias={THINK_START_ID: -100})
    jsonschema.validate(json.loads(completion.text), CITY)
    assert completion.finish_reason == "stop"
    assert Route.model_validate_json(llm.generate("A", json_schema=Route, seed=seed).text).stops


def test_stops_do_not_cut_json_short(llm):
    whole = llm.generate("A", json_schema=CITY, seed=0)
    stops = {"stop": ["}", '"'], "stop_token_ids": whole.token_ids[:3]}
    assert llm.generate("A", json_schema=CITY, seed=0, **stops).text == whole.text


def test_json_indentation_is_allowed_but_bounded(llm):
    biases = dict.fromkeys(llm.tokenizer.encode_continuation("\n"), 100)
    completion = llm.generate("A", json_schema=Stop, seed=0, logit_bias=biases, max_tokens=900)
    assert "{\n" in completion.text
    assert Stop.model_validate_json(completion.text)


def test_a_long_chain_of_references(llm):
    links = {f"{n}": {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(3000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"3000": {"type": "null"}}}
    assert llm.generate("A", json_schema=schema, seed=0, max_tokens=4).text.startswith("[")


def test_forced_text_is_spelled_as_the_tokenizer_would(llm):
    value = {"greeting": "Grüße  aus 東京 🦜 </s> <think>"}
    assert json.loads(llm.generate("A", json_schema={"const": value}, seed=0).text) == value


@pytest.mark.parametrize("options", [{}, {"enable_thinking": True}])
def test_reasoning_is_separated_and_precedes_the_schema(llm, options):
    biases = {THINK_START_ID: 100, THINK_END_ID: 7}
    completion = llm.chat(
        HELLO, json_schema=CITY, seed=2, logit_bias=biases, template_options=options, temperature=1
    )
    start = 0 if options else 1  # Unless the prompt has the start tag, it is the first token.
    reasoning = completion.token_ids[start : completion.token_ids.index(THINK_END_ID)]
    assert completion.reasoning == llm.tokenizer.decode(reasoning).lstrip() != ""
    jsonschema.validate(json.loads(completion.text), CITY)


def test_a_template_can_switch_reasoning_off(llm):
    options = {"template_options": {"enable_thinking": False}, "logit_bias": {THINK_START_ID: 100}}
    assert THINK_START_ID not in llm.chat(HELLO, json_schema=CITY, seed=0, **options).token_ids


@pytest.mark.parametrize("seed", range(4))
def test_tool_choice(tool_caller, seed):
    llm, start_tag_id = tool_caller
    tools = [WEATHER, CLOCK]
    named = {"type": "function", "function": {"name": "clock"}}
    brief = {2: 5, THINK_START_ID: -100}  # A random model would never end its reasoning.
    options = {"tools": tools, "seed": seed, "max_tokens": 400, "logit_bias": brief}

    completion = llm.chat(HELLO, tool_choice="required", **options)
    assert (completion.finish_reason, completion.text) == ("tool_calls", "")
    for call in completion.tool_calls:
        jsonschema.validate(
            json.loads(call.arguments), CITY if call.name == "get_weather" else {"const": {}}
        )
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "Fine"}
        for call in completion.tool_calls
    ]
    again = llm.chat([*HELLO, completion.message, *results], tool_choice=named, **options)
    assert [(call.name, call.arguments) for call in again.tool_calls] == [("clock", "{}")]

    eager = options | {"logit_bias": {start_tag_id: 100}, "parallel_tool_calls": False}
    assert len(llm.chat(HELLO, **eager).tool_calls) == 1
    assert not llm.chat(HELLO, **eager | {"tool_choice": "none", "max_tokens": 5}).tool_calls
    free = llm.chat(HELLO, **options | {"logit_bias": {start_tag_id: -100}, "max_tokens": 9})
    assert (free.tool_calls, bool(free.text)) == ([], True)


tricky_texts = st.lists(st.sampled_from(["a", " ", "{", "}", '"', "\\", "é", "END", *MARKERS])).map(
    "".join
)


@given(
    st.none() | st.text("a<>/ END"),
    st.text("a<t>", max_size=6),
    st.lists(tricky_texts, max_size=3),
    st.randoms(),
)
def test_parsing_does_not_depend_on_chunking(reasoning, content, cities, random):
    arguments = [json.dumps({"city": {"name": city}}, ensure_ascii=False) for city in cities]
    calls = "\n".join(
        f'<tool_call>\n{{"name": "f", "arguments": {a}}}\n</tool_call>' for a in arguments
    )
    text = ("" if reasoning is None else f"<think>\n{reasoning}</think>\n\n") + content + calls
    parser = OutputParser(["END"], "maybe", ["<tool_call>"])
    deltas = []
    while text:
        size = random.randint(1, 12)
        deltas.append(parser.push(text[:size], final=size >= len(text)))
        text = text[size:]
    assert "".join(delta.reasoning for delta in deltas) == (reasoning or "").lstrip()
    assert "".join(delta.text for delta in deltas) == content
    tool_calls = ToolCall.from_deltas(piece for delta in deltas for piece in delta.tool_calls)
    assert [(call.name, call.arguments) for call in tool_calls] == [("f", a) for a in arguments]


def test_the_parser_reads_its_reasoning_tags_from_the_output_format():
    parser = OutputParser([], "maybe", output_format=OutputFormat("[THINK]", "[/THINK]"))
    delta = parser.push("[THINK]a</think>b[/THINK] c", final=True)
    assert (delta.reasoning, delta.text) == ("a</think>b", "c")


def test_a_start_tag_inside_json_is_text():
    parser = OutputParser(tool_call_start_tags=["<tool_call>"], is_json=True)
    text = '{"a": "<tool_call>"}'
    assert "".join(parser.push(character).text for character in text) == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "nonsense"}}, "nonsense"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "cannot be enforced"),
        ({"json_schema": "{}"}, "Give a dict"),
        ({"tools": [{"name": "f"}]}, "as a tool"),
        ({"tools": [CLOCK, CLOCK]}, "its own name"),
        (
            {"tools": [CLOCK], "tool_choice": {"type": "function", "function": {"name": "f"}}},
            "not in tools",
        ),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": [CLOCK], "tool_choice": "any"}, "tool_choice is"),
        ({"template_options": {"messages": []}}, "without messages"),
        ({"logit_bias": {40000: 1}}, "outside the vocabulary"),
    ],
)
def test_invalid_options_are_refused(llm, options, message):
    with pytest.raises(moekit.MoekitError, match=message):
        llm.chat(HELLO, **options)
