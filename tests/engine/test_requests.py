"""Options that shape a request's prompt and the end of its completion."""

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
OPEN_CONVERSATION = [*HELLO, {"role": "assistant", "content": "My pick is"}]
BOS_ID = 1
EOS_ID = 2
THINK_START_ID = 32000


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
        ending = PromptEnding.from_options(add, continues)
        assert ChatFormat(ours).encode(messages, ending=ending) == expected


@pytest.mark.parametrize(
    "file", ["tokenizer.model.v1", "mistral_instruct_tokenizer_240323.model.v3"]
)
def test_a_continued_message_equals_mistral_common(file, tmp_path):
    (tmp_path / file.replace(file.split(".")[0], "tokenizer")).symlink_to(mistral_tokenizer(file))
    request = ChatCompletionRequest(messages=[*HELLO, OPEN_CONVERSATION[1] | {"prefix": True}])
    expected = MistralTokenizer.from_file(mistral_tokenizer(file)).encode_chat_completion(request)
    chat_format = ChatFormat(Tokenizer.from_folder(tmp_path), mistral_by_default=True)
    assert (
        chat_format.encode(OPEN_CONVERSATION, ending=PromptEnding.OPEN_MESSAGE) == expected.tokens
    )


def test_a_continuation_keeps_its_first_space_and_its_open_reasoning(llm):
    options = {"max_tokens": 2, "logit_bias": {llm.tokenizer.token_to_id("▁the"): 100}}
    assert llm.chat(HELLO, **options).text == "the the"
    assert llm.chat(OPEN_CONVERSATION, continue_final_message=True, **options).text == " the the"
    open_reasoning = [*HELLO, {"role": "assistant", "content": "<think>So"}]
    completion = llm.chat(open_reasoning, continue_final_message=True, **options)
    assert (completion.reasoning, completion.text) == (" the the", "")


@pytest.mark.parametrize("min_tokens", [0, 1, 7])
def test_min_tokens_delays_every_kind_of_stop(llm, min_tokens):
    the = llm.tokenizer.token_to_id("▁the")
    for end, options in ((EOS_ID, {}), (the, {"stop_token_ids": [the]})):
        completion = llm.generate(
            "A", min_tokens=min_tokens, logit_bias={end: 100}, seed=0, **options
        )
        assert (completion.token_ids.index(end), completion.finish_reason) == (min_tokens, "stop")
    completion = llm.generate("A", min_tokens=min_tokens, logit_bias={the: 100}, stop=" the")
    assert completion.text == " the" * min_tokens


def test_a_finished_grammar_ends_a_completion_before_min_tokens(llm):
    assert llm.generate("A", choice=["yes", "yes!"], min_tokens=50).text == "yes!"


def test_special_tokens_are_skipped_on_request(llm):
    options = {"max_tokens": 2, "logit_bias": {BOS_ID: 100}}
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
def test_reasoning_is_switched_off_whatever_the_template_reads(llm, template, options, monkeypatch):
    monkeypatch.setitem(llm.tokenizer.config, "chat_template", template)
    monkeypatch.setattr(llm.input_processor, "chat_format", ChatFormat(llm.tokenizer))
    favours_reasoning = {"max_tokens": 3, "seed": 0, "logit_bias": {THINK_START_ID: 12}}
    assert llm.chat(HELLO, **favours_reasoning).text == ""
    assert llm.chat(HELLO, **favours_reasoning, **options).text != ""


def test_a_model_that_always_reasons_cannot_be_told_not_to(llm, monkeypatch):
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
        (
            OPEN_CONVERSATION,
            {"continue_final_message": True, "add_generation_prompt": True},
            "cannot both",
        ),
        ([*HELLO, OPEN_CONVERSATION[1] | {"prefix": True}], {}, "Use continue_final_message"),
        ([*HELLO, OPEN_CONVERSATION[1] | {"function_call": {"name": "f"}}], {}, "Use tool_calls"),
    ],
)
def test_refusals(llm, messages, options, cause):
    with pytest.raises(moekit.MoekitError, match=cause):
        llm.chat(messages, **options)


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_huge_prompt_is_refused_before_most_of_it_is_tokenized(llm, is_chat, monkeypatch):
    max_model_len = 2**17
    config = SimpleNamespace(max_position_embeddings=max_model_len, vocab_size=32008)
    processor = InputProcessor(config, max_model_len, llm.tokenizer)
    tokenize = llm.tokenizer.encode_with_special_tokens
    sizes = []

    def record_size(text):
        sizes.append(len(text))
        return tokenize(text)

    def encode(text):
        if is_chat:
            return processor.encode_chat([{"role": "user", "content": text}])
        return processor.encode_prompt(text)

    monkeypatch.setattr(llm.tokenizer, "encode_with_special_tokens", record_size)
    with pytest.raises(PromptTooLongError):
        encode("7" * 8_000_000)
    assert (max(sizes), len(sizes)) == (SLICE_CHARACTERS, 3)
    # The estimate from slices never refuses a prompt that just fits.
    num_words = max_model_len - len(encode("words ")) + 1
    assert len(encode("words " * num_words)) == max_model_len
