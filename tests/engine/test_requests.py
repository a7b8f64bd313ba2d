"""Options that shape a request's prompt and the end of its answer."""

from types import SimpleNamespace

import pytest
from checkpoints import mistral_tokenizer
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers import AutoTokenizer

import moekit
from moekit.engine.inputs import SLICE_CHARACTERS, InputProcessor
from moekit.errors import PromptTooLongError
from moekit.text.chat import ChatFormat, PromptEnding
from moekit.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
BEGUN = [*HELLO, {"role": "assistant", "content": "My pick is"}]
BOS, EOS, THINK = 1, 2, 32000


@pytest.fixture(scope="module")
def llm(reasoner):
    return moekit.load(reasoner.folder)


@pytest.fixture(scope="module")
def granite_tokenizers(granite):
    return Tokenizer.from_folder(granite), AutoTokenizer.from_pretrained(granite)


@pytest.mark.parametrize("content", ["My pick is", "A space ", "Two\n\n", ""])
@pytest.mark.parametrize("trims", [False, True])
def test_endings_equal_transformers(granite_tokenizers, content, trims, monkeypatch):
    ours, theirs = granite_tokenizers
    template = theirs.chat_template
    if trims:
        template = "{% for m in messages %}{{ m.content | trim }} {{ eos_token }}{% endfor %}"
    monkeypatch.setitem(ours.config, "chat_template", template)
    messages = [*HELLO, {"role": "assistant", "content": content}]
    for add, continues in ((True, False), (False, False), (False, True)):
        expected = theirs.apply_chat_template(
            messages,
            chat_template=template,
            add_generation_prompt=add,
            continue_final_message=continues,
            return_dict=False,
        )
        assert (
            ChatFormat(ours).encode(messages, ending=PromptEnding.from_options(add, continues))
            == expected
        )


@pytest.mark.parametrize(
    "file", ["tokenizer.model.v1", "mistral_instruct_tokenizer_240323.model.v3"]
)
def test_a_continued_message_equals_mistral_common(file, tmp_path):
    (tmp_path / file.replace(file.split(".")[0], "tokenizer")).symlink_to(mistral_tokenizer(file))
    request = ChatCompletionRequest(messages=[*HELLO, BEGUN[1] | {"prefix": True}])
    expected = MistralTokenizer.from_file(mistral_tokenizer(file)).encode_chat_completion(request)
    chat_format = ChatFormat(Tokenizer.from_folder(tmp_path), mistral_by_default=True)
    assert chat_format.encode(BEGUN, ending=PromptEnding.OPEN_MESSAGE) == expected.tokens


def test_a_continuation_keeps_its_first_space_and_an_open_thought(llm):
    options = {"max_tokens": 2, "logit_bias": {llm.tokenizer.token_to_id("▁the"): 100}}
    assert llm.chat(HELLO, **options).text == "the the"
    assert llm.chat(BEGUN, continue_final_message=True, **options).text == " the the"
    thinking = [*HELLO, {"role": "assistant", "content": "<think>So"}]
    done = llm.chat(thinking, continue_final_message=True, **options)
    assert (done.reasoning, done.text) == (" the the", "")


@pytest.mark.parametrize("least", [0, 1, 7])
def test_min_tokens_puts_off_every_kind_of_end(llm, least):
    the = llm.tokenizer.token_to_id("▁the")
    for end, options in ((EOS, {}), (the, {"stop_token_ids": [the]})):
        done = llm.generate("A", min_tokens=least, logit_bias={end: 100}, seed=0, **options)
        assert (done.token_ids.index(end), done.finish_reason) == (least, "stop")
    assert (
        llm.generate("A", min_tokens=least, logit_bias={the: 100}, stop=" the").text
        == " the" * least
    )


def test_a_finished_grammar_ends_an_answer_before_min_tokens(llm):
    assert llm.generate("A", choice=["yes", "yes!"], min_tokens=50).text == "yes!"


def test_special_tokens_are_skipped_on_request(llm):
    options = {"max_tokens": 2, "logit_bias": {BOS: 100}}
    assert llm.generate("A", **options).text == "<s><s>"
    assert llm.generate("A", skip_special_tokens=True, **options).text == ""


def test_reasoning_effort_reaches_a_template_that_reads_it(llm, monkeypatch):
    monkeypatch.setitem(llm.tokenizer.config, "chat_template", "Effort {{ reasoning_effort }}")
    monkeypatch.setattr(llm.input_processor, "chat_format", ChatFormat(llm.tokenizer))
    for effort in ("none", "high"):
        ids = llm.prepare_request(HELLO, True, {"reasoning_effort": effort}).prompt_token_ids
        assert llm.tokenizer.decode(ids[1:]) == f"Effort {effort}"


@pytest.mark.parametrize(
    "template", ["Hi{{ '<think>' if thinking is not false else '</think>' }}", "{# <think> #}Hi"]
)
@pytest.mark.parametrize(
    "options", [{"reasoning_effort": "none"}, {"template_options": {"enable_thinking": False}}]
)
def test_thinking_is_switched_off_whatever_the_template_reads(llm, template, options, monkeypatch):
    monkeypatch.setitem(llm.tokenizer.config, "chat_template", template)
    monkeypatch.setattr(llm.input_processor, "chat_format", ChatFormat(llm.tokenizer))
    eager = {"max_tokens": 3, "seed": 0, "logit_bias": {THINK: 12}}
    assert llm.chat(HELLO, **eager).text == ""
    assert llm.chat(HELLO, **eager, **options).text != ""


def test_a_model_that_always_thinks_cannot_be_told_not_to(llm, monkeypatch):
    monkeypatch.setitem(llm.tokenizer.config, "chat_template", "Hi<think>")
    monkeypatch.setattr(llm.input_processor, "chat_format", ChatFormat(llm.tokenizer))
    with pytest.raises(moekit.MoekitError, match="cannot be switched off"):
        llm.chat(HELLO, reasoning_effort="none")


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        (HELLO, {"reasoning_effort": "high"}, "does not read reasoning_effort"),
        (HELLO, {"template_options": {"documents": [{"text": "a"}]}}, "does not read documents"),
        (HELLO, {"reasoning_effort": "none", "template_options": {"enable_thinking": True}}, "two"),
        (HELLO, {"min_tokens": 5, "max_tokens": 4}, "Raise max_tokens"),
        (BEGUN, {"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
        ([*HELLO, BEGUN[1] | {"prefix": True}], {}, "Use continue_final_message"),
        ([*HELLO, BEGUN[1] | {"function_call": {"name": "f"}}], {}, "Use tool_calls"),
    ],
)
def test_refusals(llm, messages, options, cause):
    with pytest.raises(moekit.MoekitError, match=cause):
        llm.chat(messages, **options)


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_huge_prompt_is_refused_before_most_of_it_is_tokenized(llm, is_chat, monkeypatch):
    context, sizes, encode = 2**17, [], llm.tokenizer.encode_with_special_tokens
    prompts = InputProcessor(
        SimpleNamespace(max_position_embeddings=context, vocab_size=32008), context, llm.tokenizer
    )

    def ids(text):
        return (
            prompts.encode_chat([{"role": "user", "content": text}])
            if is_chat
            else prompts.encode_prompt(text)
        )

    monkeypatch.setattr(
        llm.tokenizer, "encode_with_special_tokens", lambda t: sizes.append(len(t)) or encode(t)
    )
    with pytest.raises(PromptTooLongError):
        ids("7" * 8_000_000)
    assert (max(sizes), len(sizes)) == (SLICE_CHARACTERS, 3)
    # The estimate from slices never refuses a prompt that just fits.
    assert len(ids("words " * (context - len(ids("words ")) + 1))) == context
