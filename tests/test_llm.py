"""The Python surface."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import psutil
import pytest
import torch
from checkpoints import edit_json, tokens

import moekit
from moekit import MoekitError

HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = {"max_tokens": 40, "temperature": 1, "seed": 0}


@pytest.fixture(scope="module")
def llm(talker):
    return moekit.load(talker.folder)


def test_greedy_f32_equals_transformers(small):
    model, prompts = small("granitemoe"), [tokens(70), tokens(5, seed=1), tokens(70)[:66]]
    llm = moekit.load(model.folder, "f32", context=192, step_tokens=32)
    results = llm.generate(prompts, max_tokens=60, temperature=0, ignore_eos=True, logprobs=0)
    for prompt, done in zip(prompts, results, strict=True):
        expected = (
            model.logits(prompt + done.token_ids[:-1])[len(prompt) - 1 :].log_softmax(-1).max(-1)
        )
        assert done.token_ids == expected.indices.tolist()
        assert [e.logprob for e in done.logprobs] == pytest.approx(
            expected.values.tolist(), abs=1e-4
        )


def test_forms_of_a_prompt(llm):
    ids, expected = llm.tokenizer.encode_prompt("Hello"), llm.generate("Hello", **SEEDED)
    for prompt in (ids, tuple(ids), np.array(ids), torch.tensor(ids), list(torch.tensor(ids))):
        assert llm.generate(prompt, **SEEDED).text == expected.text
    for batch in (["Hello", ids], [ids, "Hello"], torch.tensor([ids, ids]), [np.array(ids)] * 2):
        assert [done.text for done in llm.generate(batch, **SEEDED)] == [expected.text] * 2
    assert llm.generate([]) == []
    assert [done.text for done in llm.chat([HELLO] * 2, **SEEDED)] == [
        llm.chat(HELLO, **SEEDED).text
    ] * 2


def test_streams_join_to_the_whole(llm):
    for seed in range(10):
        options = SEEDED | {"seed": seed}
        done, answer = llm.generate("Hello", **options), llm.chat(HELLO, **options)
        assert "".join(llm.stream("Hello", **options)) == done.text
        assert "".join(llm.stream(HELLO, **options)) == answer.text
        assert "Hello" + done.text == llm.tokenizer.decode(
            llm.tokenizer.encode("Hello") + done.token_ids
        )
        assert answer.text == llm.tokenizer.decode(answer.token_ids)


def test_stop_string_and_stop_token(llm):
    whole = llm.generate("Hello", **SEEDED)
    stop = whole.text[30:45]
    done = llm.generate("Hello", stop=stop, **SEEDED)
    assert (done.text, done.finish_reason) == (whole.text[:30], "stop")
    assert "".join(llm.stream("Hello", stop=["never", stop], **SEEDED)) == done.text
    assert llm.generate("Hello", stop=whole.text[-2:] + "!", **SEEDED).text == whole.text
    assert (
        llm.generate("Hello", stop_token_ids=[whole.token_ids[3]], **SEEDED).token_ids
        == whole.token_ids[:4]
    )


def test_defaults_and_every_end_of_text_come_from_the_checkpoint(small, tmp_path):
    folder = small().copy(tmp_path)
    free = moekit.load(folder).generate([5], temperature=0, max_tokens=9, ignore_eos=True).token_ids
    shared = {"bos_token_id": free[4], "pad_token_id": free[4]}
    edit_json(folder / "generation_config.json", eos_token_id=[2, free[4]], top_k=1, **shared)
    llm = moekit.load(folder)
    done = llm.generate([5])
    assert (done.token_ids, done.finish_reason) == (free[: free.index(free[4]) + 1], "stop")
    assert llm.generate([5], ignore_eos=True, max_tokens=9).token_ids == free


def test_an_answer_runs_to_the_end_of_the_context(small):
    llm = moekit.load(small().folder, context=128)
    done = llm.generate(tokens(100), ignore_eos=True)
    assert (len(done.token_ids), done.finish_reason) == (29, "length")
    assert len(llm.generate(tokens(128)).token_ids) == 1
    with pytest.raises(MoekitError, match=r"129 tokens.*128.*--context"):
        llm.generate([tokens(5), tokens(129)])


def test_a_dropped_stream_stops_and_frees_its_pages(talker):
    llm = moekit.load(talker.folder)
    closed, dropped = (llm.stream("Hello", ignore_eos=True) for _ in range(2))
    next(closed), next(dropped)
    closed.close()
    del dropped
    assert closed.result().finish_reason == "cancelled"
    llm.generate("Hello", max_tokens=2)
    pool = llm.engine.scheduler.prefix_cache
    assert pool.num_available_pages == pool.num_pages


def test_a_failed_step_reaches_its_caller_and_the_engine_goes_on(llm, monkeypatch):
    expected = llm.generate("Hello", **SEEDED).text
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(llm.engine.runner, "launch", lambda *_, **__: 1 / 0)
        llm.generate(["a", "b"])
    assert llm.generate("Hello", **SEEDED).text == expected


@pytest.mark.parametrize("weights", ["q8", "f32"])
def test_exit_in_the_middle_of_an_answer(talker, weights):
    program = f"""
import moekit
stream = moekit.load({str(talker.folder)!r}, {weights!r}).stream("a", ignore_eos=True)
next(stream)
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr


def test_a_model_that_is_dropped_is_freed(small):
    llm = moekit.load(small().folder)
    runner = weakref.ref(llm.engine.runner)
    del llm
    gc.collect()
    assert runner() is None


@pytest.mark.parametrize("weights", ["q8", "bf16"])
def test_the_cache_takes_memory_only_as_it_fills(small, weights):
    folder, process = small(max_position_embeddings=2**22).folder, psutil.Process()
    moekit.load(folder, weights).generate(tokens(100), max_tokens=2)
    before = process.memory_info().rss
    llm = moekit.load(folder, weights, context=2**21)
    llm.generate(tokens(100), max_tokens=2)
    assert llm.engine.runner._cache.nbytes > 800e6
    assert process.memory_info().rss - before < 100e6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate([32000]), "outside the vocabulary"),
        (lambda llm: llm.logits([-1]), "outside the vocabulary"),
        (lambda llm: llm.logits([]), "empty"),
        (lambda llm: llm.generate([1.5]), "Give text"),
        (lambda llm: llm.generate(None), "Give text"),
        (lambda llm: llm.generate(HELLO), "chat"),
        (lambda llm: llm.generate("\udcff"), "Unicode"),
        (lambda llm: llm.generate("a " * 10**7), "characters"),
        (lambda llm: llm.chat("Hello"), "list of messages"),
        (lambda llm: llm.chat([]), "list of messages"),
        (lambda llm: llm.chat([{"role": "user"}]), "list of messages"),
        (lambda llm: llm.stream("a", top_p=2), "top_p"),
    ],
)
def test_bad_input(llm, call, message):
    with pytest.raises(MoekitError, match=message):
        call(llm)


def test_text_needs_a_tokenizer(small):
    llm = moekit.load(small().folder)
    assert llm.generate([5], max_tokens=3).text == ""
    with pytest.raises(MoekitError, match="no tokenizer"):
        llm.generate("Hello")
