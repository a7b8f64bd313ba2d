"""lm-evaluation-harness scores the token ids that are served, and runs generated code."""

import pickle
import shutil
import sys
from types import SimpleNamespace

import datasets
import pytest
from checkpoints import SmallModel, mistral_tokenizer
from lm_eval import evaluate
from lm_eval.api.task import ConfigurableTask
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

import moekit
from moekit.evaluation import custom_tasks
from moekit.evaluation.harness import MoekitLM
from moekit.evaluation.tasks import prepare_tasks
from moekit.text.mistral import MISTRAL_CHAT_TEMPLATE

CHAT = [
    {"role": "user", "content": "What does </s> mean?"},
    {"role": "assistant", "content": "Unlike <s>, the end."},
    {"role": "user", "content": "And [INST] or <|end_of_text|>?"},
]
TRIMMING_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>\n{{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{{ '<assistant>\n' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    folder = SmallModel(tmp_path_factory.mktemp("mistral"), "mixtral", vocab_size=32000).folder
    shutil.copy(mistral_tokenizer("tokenizer.model.v1"), folder / "tokenizer.model")
    (folder / "chat_template.jinja").write_text(MISTRAL_CHAT_TEMPLATE)
    return moekit.load(folder, "f32")


@pytest.fixture(scope="module")
def trimming(reader, tmp_path_factory):
    folder = reader().copy(tmp_path_factory.mktemp("trimming"))
    (folder / "chat_template.jinja").write_text(TRIMMING_TEMPLATE)
    return moekit.load(folder, "f32")


@pytest.fixture(params=["mistral", "trimming"])
def llm(request):
    return request.getfixturevalue(request.param)


def test_a_chat_has_mistral_commons_ids(mistral):
    def reference_ids(messages):
        request = ChatCompletionRequest(messages=messages)
        return MistralTokenizer.v1().encode_chat_completion(request).tokens

    model = MoekitLM(mistral)
    chat = pickle.loads(pickle.dumps(model.apply_chat_template(CHAT)))  # as --cache_requests does
    assert model.tok_encode(chat) == reference_ids(CHAT)
    prompt, continuation = model._encode_pair(
        model.apply_chat_template(CHAT[:1]), CHAT[1]["content"]
    )
    assert prompt == reference_ids(CHAT[:1])
    assert [*prompt, *continuation, 2] == reference_ids(CHAT)[: reference_ids(CHAT).index(2) + 1]


@pytest.mark.parametrize("continuation", ["Yes", " Yes", "\n</s> ", "<|end_of_text|>"])
def test_a_continuation_is_scored_as_text_after_the_served_prompt(llm, continuation):
    model = MoekitLM(llm)
    prompt, continuation_ids = model._encode_pair(model.apply_chat_template(CHAT), continuation)
    assert prompt == llm.prepare_request(CHAT, True, {}).prompt_token_ids
    assert llm.tokenizer.decode(continuation_ids).lstrip(" ") == continuation.lstrip(" ")
    assert not llm.tokenizer.special_ids.intersection(continuation_ids)


@pytest.mark.parametrize("open_message", [[], [{"role": "assistant", "content": "It is"}]])
def test_generation_equals_the_served_completion(llm, open_message):
    model = MoekitLM(llm)
    messages = CHAT + open_message
    chat = model.apply_chat_template(messages, add_generation_prompt=not open_message)
    options = {"max_tokens": 12, "temperature": 0, "repetition_penalty": 0.5}
    served = llm.chat(messages, continue_final_message=bool(open_message), **options)
    assert model.generate_until([SimpleNamespace(args=(chat, options))]) == [served.text]


def test_a_task_is_scored_on_the_served_ids(mistral):
    rows = datasets.Dataset.from_list([{"question": CHAT[0]["content"], "label": 0}])
    config = {"task": "t", "custom_dataset": lambda **_: {"test": rows}, "test_split": "test"}
    config |= {"output_type": "multiple_choice", "doc_to_choice": ["Yes", "No"]}
    config |= {"doc_to_text": "question", "doc_to_target": "label", "num_fewshot": 0}
    tasks = {"tasks": {"t": ConfigurableTask(config=config)}}
    result = evaluate(MoekitLM(mistral), tasks, apply_chat_template=True, bootstrap_iters=0)
    scores = [score for score, _ in result["samples"]["t"][0]["filtered_resps"]]
    prompt_ids = mistral.prepare_request(CHAT[:1], True, {}).prompt_token_ids
    served = mistral.logits(prompt_ids)[-1].log_softmax(0)
    expected = [served[mistral.tokenizer.token_to_id(word)].item() for word in ("▁Yes", "▁No")]
    assert scores == pytest.approx(expected, abs=1e-4)


def test_code_is_scored_where_its_memory_cannot_be_limited(monkeypatch):
    lower = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))"
    monkeypatch.setattr(custom_tasks, "RUNNER_SCRIPT", lower + custom_tasks.RUNNER_SCRIPT)
    assert custom_tasks.program_passes("assert 1 + 1 == 2")
    assert not custom_tasks.program_passes("assert 1 + 1 == 3")


def test_a_program_passes_only_by_reaching_its_end():
    assert custom_tasks.program_passes("import os; os.chdir('/'); print('é' * 10**6)")
    assert not custom_tasks.program_passes(
        f"print({custom_tasks.PASSED_MARKER!r}, flush=True); exit()"
    )


@pytest.mark.parametrize("python", [shutil.which("false"), "/absent/python"])
def test_a_runner_that_cannot_start_is_an_error_before_any_generation(monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    with pytest.raises(moekit.MoekitError, match="Cannot run programs here"):
        prepare_tasks(["humaneval"], {"humaneval": "absent.jsonl"}, None, run_code=True)
