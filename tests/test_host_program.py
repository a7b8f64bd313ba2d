"""What a host program may do around a loaded model: hook its modules, and fork."""

import gc
import multiprocessing
import threading
import weakref
from functools import partial

import pytest
from checkpoints import CITY, random_token_ids

import moekit
from moekit import MoekitError
from moekit.engine import threads

IDS = random_token_ids(40)
GREEDY = {"max_tokens": 4, "temperature": 0}


def in_a_fork(function):
    """Call a function in a forked child, and return its result or the message of its error."""

    def child():
        try:
            sender.send(function())
        except MoekitError as error:
            sender.send(str(error))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    try:
        assert receiver.poll(60), "The child hangs."
        return receiver.recv()
    finally:
        process.kill()
        process.join()


@pytest.mark.parametrize("weights", ["q8", "q4"])
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_that_could_not_fire_is_refused(small, weights, register):
    llm = moekit.load(small().folder, weights)
    for module in (llm.model, llm.model.layers[1].ffn.router):
        with pytest.raises(MoekitError, match="load_model"):
            getattr(module, register)(print)


def test_hooks_fire_on_float_weights(small):
    llm = moekit.load(small().folder, "f32")
    seen = []
    llm.model.layers[0].ffn.router.register_forward_hook(lambda *call: seen.append(call[-1].ids))
    llm.logits(IDS)
    assert [ids.shape for ids in seen] == [(len(IDS), 2)]


@pytest.mark.parametrize("weights", ["q8", "f32"])
def test_a_fork_after_a_completion_gives_the_same_completion(small, weights):
    llm = moekit.load(small().folder, weights, threads=2)
    for seed in range(3):
        expected = llm.generate(ids := random_token_ids(40, seed), **GREEDY).token_ids
        assert in_a_fork(lambda: llm.generate(ids, **GREEDY).token_ids) == expected


def test_a_fork_can_follow_a_schema(talker):
    generate = partial(moekit.load(talker.folder).generate, IDS, json_schema=CITY, **GREEDY)
    assert generate().text == in_a_fork(lambda: generate().text)


def test_a_fork_can_load_its_own_model(talker):
    def generate():
        return moekit.load(talker.folder, "f32", threads=2).generate(IDS, **GREEDY).token_ids

    assert generate() == in_a_fork(generate)


def test_the_engines_thread_is_reused_and_keeps_no_model(small):
    """A thread that ends can hold MKL's lock at the moment of a fork, and the child then hangs."""
    used = set()
    for _ in range(3):
        llm = moekit.load(small().folder, "f32")
        llm.model.layers[0].register_forward_hook(lambda *_: used.add(threading.current_thread()))
        llm.generate(IDS, **GREEDY)
        threads.wait_for_all()
        engine = weakref.ref(llm.engine)
        del llm
        gc.collect()
        assert engine() is None
    assert [thread.is_alive() for thread in used] == [True]


def test_a_fork_during_a_completion_gets_an_error_and_the_parent_goes_on(talker, monkeypatch):
    llm = moekit.load(talker.folder)
    expected = llm.generate(IDS, **GREEDY).text
    launch = llm.engine.runner.launch
    in_step = threading.Event()
    forked = threading.Event()

    def blocked_launch(*arguments, **options):
        in_step.set()
        forked.wait()
        return launch(*arguments, **options)

    monkeypatch.setattr(llm.engine.runner, "launch", blocked_launch)
    stream = llm.stream(IDS, **GREEDY)
    try:
        in_step.wait()
        assert "spawn" in in_a_fork(lambda: llm.generate(IDS, **GREEDY).text)
        assert "spawn" in in_a_fork(lambda: "".join(stream))
    finally:
        forked.set()
    assert "".join(stream) == expected


def test_a_fork_of_a_model_with_experts_on_disk_gets_an_error(small):
    llm = moekit.load(small().folder, "q8", context=64, memory="450kB")
    llm.logits(IDS)
    assert llm.paging["misses"]
    assert "spawn" in in_a_fork(lambda: llm.logits(IDS))


def test_the_exit_waits_for_running_work_and_a_forked_childs_exit_does_not():
    started = threading.Event()
    release = threading.Event()
    order = []

    def work():
        started.set()
        release.wait()
        order.append("finished")

    threads.start(work)
    started.wait()
    try:
        assert in_a_fork(threads.wait_for_all) is None
    finally:
        threading.Timer(0.1, release.set).start()
    threads.wait_for_all()
    assert order == ["finished"]
