"""The server's access control, limits, disconnects, shutdown and handling of failures."""

import copy
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx2
import openai
import peft
import pytest
from commands import refuse
from serving import Server

KEY = "open-sesame"
LONG = {"max_tokens": 2000, "extra_body": {"ignore_eos": True, "speculate": False}}
BODY = {"prompt": "a", "max_tokens": 1}

GATED = """
import pathlib, sys, time
from moekit.cli import main
from moekit.engine.runners.cpu import CpuRunner
from moekit.server.openai.choices import ChoiceEncoder
from moekit.server.openai.protocol import CompletionRequest

gate = pathlib.Path(sys.argv.pop(1))

def launch(*arguments, original=CpuRunner.launch, **options):
    while (mode := gate.read_text()) not in ("run", "fail", "crawl", "run with a bug"):
        time.sleep(0.01)
    if mode == "fail":
        raise RuntimeError("a secret prompt")
    if mode == "crawl":
        time.sleep(0.1)
    return original(*arguments, **options)

def encode_chunk(self, delta, original=ChoiceEncoder.encode_chunk):
    return {}["a secret prompt"] if gate.read_text() == "run with a bug" else original(self, delta)

def parse(data, original=CompletionRequest.parse):
    return {}["a secret prompt"] if b"bug" in data else original(data)

CpuRunner.launch = launch
ChoiceEncoder.encode_chunk = encode_chunk
CompletionRequest.parse = parse
main()
"""
"""Runs the server so that the text in a gate file can pause it, slow it down or break it."""


def gated_server(folder, gate, *arguments, **options):
    gate.write_text("run")
    return Server(folder, *arguments, command=[sys.executable, "-c", GATED, str(gate)], **options)


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "gate"


@pytest.fixture(scope="module")
def shared_server(talker, gate):
    arguments = ("--max-queue", 4, "--allow-origin", "https://friend.example")
    with gated_server(talker.folder, gate, *arguments) as server:
        yield server


@pytest.fixture
def server(shared_server, gate):
    gate.write_text("run")
    return shared_server


def test_other_origins_are_refused(server):
    def status(**headers):
        return server.http.post("/v1/completions", json=BODY, headers=headers).status_code

    assert server.url.startswith("http://127.0.0.1:")
    assert status() == status(origin=server.url) == status(origin="https://friend.example") == 200
    assert status(origin="https://foe.example") == status(origin="null") == 403
    assert status(origin="http://127.0.0.1:1") == 403
    # With DNS rebinding, a foreign host name points at this machine.
    assert status(host="foe.example", origin="http://foe.example") == 403
    assert status(host="foe.example") == 403
    preflight = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    for origin, allowed in (("https://friend.example", True), ("https://foe.example", False)):
        response = server.http.options("/v1/completions", headers=preflight | {"origin": origin})
        assert ("access-control-allow-origin" in response.headers) == allowed


def test_a_large_body_is_refused_unread(server):
    with server.send_raw("Content-Length: 9000000") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    with server.send_raw(
        "Transfer-Encoding: chunked", b"800001\r\n" + b" " * 0x800001
    ) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_endless_headers_and_trailers_are_cut_off(server):
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nPadding: " + b"a" * 70000)
        assert connection.recv(12) == b"HTTP/1.1 400"
    connection = server.send_raw("Transfer-Encoding: chunked", b"0\r\n")
    with connection, pytest.raises(ConnectionError):
        connection.sendall(b"Padding: a\r\n" * 2**22)


def test_large_bodies_share_a_budget_which_small_ones_do_not_need(server):
    def status(size):
        return server.http.post("/v1/completions", json=BODY | {"user": "a" * size}).status_code

    with ExitStack() as uploads:
        for _ in range(15):  # These leave less than 14 MiB of the 128.
            uploads.enter_context(server.send_raw(f"Content-Length: {2**23}", b" " * 8_000_000))
        assert status(8_000_000) == 200
        uploads.enter_context(server.send_raw(f"Content-Length: {2**23}", b" " * 8_000_000))
        assert (status(8_000_000), status(1)) == (429, 200)
    assert any(status(8_000_000) == 200 for _ in range(20))


def test_a_full_queue_refuses_at_once(server, gate):
    gate.write_text("hold")
    with server.complete(n=3, stream=True) as waiting:
        with pytest.raises(openai.RateLimitError):
            server.complete(n=2)
        gate.write_text("run")
        assert sum(chunk.choices[0].finish_reason is not None for chunk in waiting) == 3
    assert len(server.complete(n=4).choices) == 4


@pytest.mark.parametrize("stream", ["true", "false"])
def test_a_disconnect_frees_its_pages(server, gate, stream):
    """At this speed, the completion would take minutes."""
    gate.write_text("crawl")
    body = f'{{"prompt": "a", "max_tokens": 2000, "ignore_eos": true, "stream": {stream}}}'
    with server.send_raw(f"Content-Length: {len(body)}", body.encode()):
        server.wait_for_metric(1, "moekit_cache_pages", state="used")
    server.wait_for_metric(0, "moekit_cache_pages", state="used")
    assert server.metric("moekit_requests_total", status="499") > 0


def test_an_engine_failure_reaches_every_client(server, gate):
    gate.write_text("crawl")
    with ThreadPoolExecutor() as pool, server.complete(stream=True, **LONG) as stream:
        whole = pool.submit(server.complete, **LONG)
        server.wait_for_metric(2, "moekit_answers")
        gate.write_text("fail")
        with pytest.raises(openai.InternalServerError, match="server failed"):
            whole.result()
        with pytest.raises(openai.APIError, match="server failed"):
            list(stream)
    assert server.http.get("/health").status_code == 503
    gate.write_text("run")
    server.complete()
    assert server.http.get("/health").status_code == 200


def test_a_busy_port_is_one_line(server):
    assert "Use another --port" in refuse("serve", "--port", urlsplit(server.url).port)


def test_the_key_the_log_and_sigterm(talker, tmp_path):
    with gated_server(talker.folder, tmp_path / "gate", key=KEY) as server:
        with httpx2.Client(base_url=server.url, trust_env=False) as stranger:
            assert [stranger.get(path).status_code for path in ("/", "/health")] == [200, 200]
            wrong_keys = [{"Authorization": key} for key in ("Bearer wrong", b"Bearer \xff")]
            for headers in ({}, *wrong_keys):
                for path in ("/metrics", "/v1/models", "/docs", "/openapi.json", "/health/"):
                    assert stranger.get(path, headers=headers).status_code == 401
                response = stranger.post("/v1/completions", json=BODY, headers=headers)
                assert response.status_code == 401
        (tmp_path / "gate").write_text("fail")
        with pytest.raises(openai.InternalServerError):
            server.complete("a secret prompt")

        (tmp_path / "gate").write_text("run with a bug")
        with pytest.raises(openai.InternalServerError, match="KeyError"):
            server.complete("a bug")
        with pytest.raises(openai.APIError, match="KeyError"):
            list(server.complete(stream=True))
        server.complete(extra_body={"my_trace": "secret"})

        (tmp_path / "gate").write_text("crawl")
        stalled = server.send_raw(f"Authorization: Bearer {KEY}\r\nContent-Length: 100", b"{")
        with server.complete("a secret prompt", stream=True, max_tokens=12, seed=0) as stream:
            server.process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].choices[0].finish_reason == "length"
        with stalled:
            assert stalled.recv(12) == b"HTTP/1.1 408"
        assert server.process.wait(60) == 0
    # A traceback shows lines of source, but no exception's message.
    assert "secret" not in re.sub(r"(?m)^    .*", "", server.log)
    assert server.log.count("KeyError") == 2
    assert "Ignoring the unknown field 'my_trace'" in server.log
    assert KEY not in server.log


def test_a_tuned_models_name_and_sigterm_with_a_stuck_engine(talker, tmp_path):
    adapter = tmp_path / "tuned"
    config = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(copy.deepcopy(talker.oracle), config).save_pretrained(adapter)
    with gated_server(
        talker.folder, tmp_path / "gate", "--adapter", adapter, "--shutdown-timeout", 0.5
    ) as server:
        assert server.complete().model == str(adapter)
        (tmp_path / "gate").write_text("hold")
        with server.complete(stream=True) as stream:
            server.process.send_signal(signal.SIGTERM)
            with pytest.raises((httpx2.TransportError, openai.APIConnectionError)):
                list(stream)
        assert server.process.wait(60) == 0
