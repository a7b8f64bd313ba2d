"""The public interface of `LLM`."""

import asyncio
import gc
import subprocess
import sys
import weakref

import numpy as np
import psutil
import pytest
import torch
from checkpoints import edit_json, random_token_ids

import moekit
from moekit import MoekitError
from moekit.llm import EngineError

HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = {"max_tokens": 40, "temperature": 1, "seed": 0}


@pytest.fixture(scope="module")
def llm(talker):
    return moekit.load(talker.folder)


def test_greedy_f32_equals_transformers(small):
    model = small("granitemoe")
    prompts = [random_token_ids(70), random_token_ids(5, seed=1), random_token_ids(70)[:66]]
    llm = moekit.load(model.folder, "f32", context=192, step_tokens=32)
    results = llm.generate(prompts, max_tokens=60, temperature=0, ignore_eos=True, logprobs=0)
    for prompt, completion in zip(prompts, results, strict=True):
        logits = model.logits(prompt + completion.token_ids[:-1])[len(prompt) - 1 :]
        expected = logits.log_softmax(-1).max(-1)
        assert completion.token_ids == expected.indices.tolist()
        logprobs = [entry.logprob for entry in completion.logprobs]
        assert logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)


def test_forms_of_a_prompt(llm):
    ids = llm.tokenizer.encode_prompt("Hello")
    expected = llm.generate("Hello", **SEEDED)
    for prompt in (ids, tuple(ids), np.array(ids), torch.tensor(ids), list(torch.tensor(ids))):
        assert llm.generate(prompt, **SEEDED).text == expected.text
    for batch in (["Hello", ids], [ids, "Hello"], torch.tensor([ids, ids]), [np.array(ids)] * 2):
        assert [completion.text for completion in llm.generate(batch, **SEEDED)] == [
            expected.text
        ] * 2
    assert llm.generate([]) == []
    alone = llm.chat(HELLO, **SEEDED)
    assert [completion.text for completion in llm.chat([HELLO] * 2, **SEEDED)] == [alone.text] * 2


def test_streams_join_to_the_whole(llm):
    for seed in range(10):
        options = SEEDED | {"seed": seed}
        completion = llm.generate("Hello", **options)
        response = llm.chat(HELLO, **options)
        assert "".join(llm.stream("Hello", **options)) == completion.text
        assert "".join(llm.stream(HELLO, **options)) == response.text
        all_ids = llm.tokenizer.encode("Hello") + completion.token_ids
        assert "Hello" + completion.text == llm.tokenizer.decode(all_ids)
        assert response.text == llm.tokenizer.decode(response.token_ids)


def test_stop_string_and_stop_token(llm):
    whole = llm.generate("Hello", **SEEDED)
    stop = whole.text[30:45]
    completion = llm.generate("Hello", stop=stop, **SEEDED)
    assert (completion.text, completion.finish_reason) == (whole.text[:30], "stop")
    assert "".join(llm.stream("Hello", stop=["never", stop], **SEEDED)) == completion.text
    assert llm.generate("Hello", stop=whole.text[-2:] + "!", **SEEDED).text == whole.text
    completion = llm.generate("Hello", stop_token_ids=[whole.token_ids[3]], **SEEDED)
    assert completion.token_ids == whole.token_ids[:4]


def test_defaults_and_every_eos_token_come_from_the_checkpoint(small, tmp_path):
    folder = small().copy(tmp_path)
    greedy_ids = (
        moekit.load(folder).generate([5], temperature=0, max_tokens=9, ignore_eos=True).token_ids
    )
    shared = {"bos_token_id": greedy_ids[4], "pad_token_id": greedy_ids[4]}
    edit_json(folder / "generation_config.json", eos_token_id=[2, greedy_ids[4]], top_k=1, **shared)
    llm = moekit.load(folder)
    completion = llm.generate([5])
    assert (completion.token_ids, completion.finish_reason) == (
        greedy_ids[: greedy_ids.index(greedy_ids[4]) + 1],
        "stop",
    )
    assert llm.generate([5], ignore_eos=True, max_tokens=9).token_ids == greedy_ids


def test_a_completion_runs_to_the_end_of_the_context(small):
    llm = moekit.load(small().folder, context=128)
    completion = llm.generate(random_token_ids(100), ignore_eos=True)
    assert (len(completion.token_ids), completion.finish_reason) == (29, "length")
    assert len(llm.generate(random_token_ids(128)).token_ids) == 1
    with pytest.raises(MoekitError, match=r"129 tokens.*128.*--context"):
        llm.generate([random_token_ids(5), random_token_ids(129)])


def test_a_dropped_stream_stops_and_frees_its_pages(talker):
    llm = moekit.load(talker.folder)
    closed, dropped = (llm.stream("Hello", ignore_eos=True) for _ in range(2))
    next(closed)
    next(dropped)
    closed.close()
    del dropped
    assert closed.result().finish_reason == "cancelled"
    llm.generate("Hello", max_tokens=2)
    assert llm.get_stats().num_used_pages == 0


def test_a_failed_step_reaches_its_caller_and_the_engine_goes_on(llm, monkeypatch):
    expected = llm.generate("Hello", **SEEDED).text
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(llm.engine.runner, "launch", lambda *_, **__: 1 / 0)
        llm.generate(["a", "b"])
    assert llm.generate("Hello", **SEEDED).text == expected


async def read_events(outputs):
    async with outputs:
        return [event async for events in outputs for event in events]


@pytest.mark.parametrize("stream", [False, True])
def test_submit_gives_what_generate_does(llm, stream):
    prompts = ["Hello", "Bye"]
    outputs = llm.submit([llm.prepare_request(p, False, SEEDED) for p in prompts], stream=stream)
    events = asyncio.run(read_events(outputs))
    for index, expected in enumerate(llm.generate(prompts, **SEEDED)):
        *deltas, end = [event for event in events if event.request_index == index]
        streamed_ids = [event.delta.token_id for event in deltas]
        assert streamed_ids == (expected.token_ids if stream else [])
        assert (end.delta, end.finish_reason) == (None, expected.finish_reason)
        assert outputs.get_completion(index).text == expected.text
        assert outputs.get_stats()[index].num_output_tokens == len(expected.token_ids)


def test_leaving_an_async_stream_cancels_its_requests(llm):
    outputs = llm.submit([llm.prepare_request("Hello", False, {"ignore_eos": True})] * 2)

    async def read_first_events():
        async with outputs:
            await anext(aiter(outputs))

    asyncio.run(read_first_events())
    llm.generate("Hello", max_tokens=2)
    stats = llm.get_stats()
    assert stats.num_running == stats.num_waiting == stats.num_used_pages == 0
    assert outputs.get_completion(0).finish_reason == "cancelled"


def test_a_panic_reaches_an_async_stream_and_the_stats(llm, monkeypatch):
    class Panic(BaseException):
        pass

    def launch(*_, **__):
        raise Panic

    with monkeypatch.context() as patch, pytest.raises(EngineError) as raised:
        patch.setattr(llm.engine.runner, "launch", launch)
        asyncio.run(read_events(llm.submit([llm.prepare_request("Hello", False, SEEDED)])))
    assert isinstance(raised.value.__cause__, Panic)
    assert llm.get_stats().failure == "Panic"
    llm.generate("Hello", **SEEDED)
    assert llm.get_stats().failure is None


@pytest.mark.parametrize("weights", ["q8", "f32"])
def test_exit_in_the_middle_of_a_completion(talker, weights):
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
def test_the_kv_cache_takes_memory_only_as_it_fills(small, weights):
    folder = small(max_position_embeddings=2**22).folder
    process = psutil.Process()
    moekit.load(folder, weights).generate(random_token_ids(100), max_tokens=2)
    before = process.memory_info().rss
    llm = moekit.load(folder, weights, context=2**21)
    llm.generate(random_token_ids(100), max_tokens=2)
    assert llm.engine.runner._cache.pages.nbytes > 800e6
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
