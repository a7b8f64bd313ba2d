"""Soak tests: many clients over a small cache, and a few among others that misbehave."""

import json
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import psutil
import pytest
from checkpoints import CITY, WEATHER, Small
from serving import Server

pytestmark = pytest.mark.slow

CLIENTS, REQUESTS, DISTINCT = 64, 2000, 150
EXTRAS = [
    {},
    {},
    {"n": 2},
    {"stop": ["e ", "ing"]},
    {"logprobs": True, "top_logprobs": 2},
    {"experts_per_token": 3, "return_experts": True},
    {"disabled_experts": [1, 2]},
    {"temperature": 0, "logit_bias": {"500": 6, "600": 6}},
    {"frequency_penalty": 0.5, "top_k": 50},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
    {"tools": [WEATHER], "tool_choice": "required"},
    {"structured_outputs": {"regex": "[a-z ]{5,40}"}, "cache_salt": "tenant"},
    {"grammar": 'root ::= "(" root ")" | [0-9]{3}', "n": 3},
    {"min_tokens": 1, "logit_bias": {"2": 100}},
]
BAD = [
    {"temperature": -1},
    {"messages": [{}]},
    {"n": 999},
    {"tools": [{}]},
    {"disabled_experts": [99]},
]


def request(seed):
    draw = random.Random(seed)
    text = "A shared opening. " * draw.choice([0, 10, 30]) + f"Then {seed}. " * draw.randint(1, 20)
    body = {
        "messages": [{"role": "user", "content": text}],
        "seed": seed,
        "max_tokens": draw.choice([1, 3, 5, 8, 8, 12, 12, 20, 30, 140]),
    }
    return body | draw.choice(EXTRAS)


def gist(entries):
    """What each choice says, from a whole reply or from its chunks."""
    said = {}
    for entry in entries:
        message, own = (
            entry.get("message") or entry["delta"],
            said.setdefault(entry["index"], ["", "", [], [], None]),
        )
        own[0] += (message.get("reasoning_content") or "") + (message.get("content") or "")
        own[1] += "".join(call["function"]["arguments"] for call in message.get("tool_calls", []))
        own[2] += (entry["logprobs"] or {}).get("content", [])
        own[3] += entry.get("experts", [])
        own[4] = entry["finish_reason"]
    return said


def ask(http, body, patience=None):
    with http.stream("POST", "/v1/chat/completions", json=body) as response:
        assert response.status_code == 200, response.read()
        if not body.get("stream"):
            return gist(json.loads(response.read())["choices"])
        entries = []
        for line in filter(None, response.iter_lines()):
            if line == "data: [DONE]":
                break
            entries += json.loads(line.removeprefix("data: "))["choices"]
            if len(entries) == patience:
                return None
        assert line == "data: [DONE]"
        return gist(entries)


def test_soak(reasoner):
    """2,000 mixed requests from 64 clients, over a cache of 12 pages."""
    with Server(reasoner.folder, "--context", 12 * 64) as server:
        alone = [ask(server.http, request(seed) | {"speculate": False}) for seed in range(DISTINCT)]
        clients = [
            httpx2.Client(base_url=server.url, timeout=120, trust_env=False, verify=False)
            for _ in range(CLIENTS)
        ]

        def client(index, round_):
            draw, http = random.Random(f"{index} {round_}"), clients[index]
            for _ in range(index, REQUESTS // 2, CLIENTS):
                seed, fate = draw.randrange(DISTINCT), draw.random()
                if fate < 0.1:
                    reply = http.post("/v1/chat/completions", json=request(seed) | draw.choice(BAD))
                    assert reply.status_code == 400
                elif fate < 0.2:
                    ask(
                        http,
                        request(seed) | {"stream": True, "max_tokens": 300},
                        draw.randint(1, 9),
                    )
                else:
                    assert ask(http, request(seed) | {"stream": fate < 0.6}) == alone[seed]

        memory = []
        with ThreadPoolExecutor(CLIENTS) as pool:
            for round_ in range(2):
                list(pool.map(client, range(CLIENTS), [round_] * CLIENTS))
                server.wait_for(0, "moekit_cache_pages", state="used")
                memory.append(psutil.Process(server.process.pid).memory_info().rss)
        for http in clients:
            http.close()

        assert memory[1] - memory[0] < 16 * 2**20
        server.wait_for(DISTINCT + REQUESTS, "moekit_requests_total")
        assert (
            server.metric("moekit_requests_total", status="500")
            == server.metric("moekit_answers")
            == 0
        )
        for seen in ("moekit_preemptions_total", "moekit_accepted_tokens_total"):
            assert server.metric(seen) > 0
    assert "Traceback" not in server.log


COUNTING = """
import sys
from moekit.cli import main
from moekit.engine.scheduler import Scheduler
from moekit.server import launcher

log, schedule, waits = open(sys.argv.pop(1), "w", buffering=1), Scheduler.schedule, {}
launcher.SEND_SECONDS = 4

def counted(self, *budget):
    sequences = self.waiting + self.running
    watched = [s for s in sequences if s.token_ids[0] == 777 and not s.num_output_tokens]
    step = schedule(self, *budget)
    counts = dict(step.scheduled)
    for sequence in watched:
        waits[sequence] = waits.get(sequence, 0) + 1
        if counts.get(sequence) == sequence.num_uncomputed_tokens:
            print(waits[sequence], file=log)
    return step

Scheduler.schedule = counted
main()
"""
"""The server, which logs the steps to the first token of each prompt that begins with 777."""

SHORT = {"prompt": [777, 5, 6], "max_tokens": 3, "seed": 0}
UNREAD = {"prompt": "a", "n": 128, "max_tokens": -1, "ignore_eos": True, "stream": True}
QUOTE = 28739  # the token for a lone quotation mark
TOO_COSTLY = [
    *[{"prompt": "7" * 8_000_000}] * 3,
    {"prompt": [0.5] * 1_000_000},
    {"prompt": "a", "json_schema": {"type": "string", "pattern": "a?b?" * 30000}},
    # This one is costly only inside the string, so the answer must not be a single token like "".
    {
        "prompt": "a",
        "json_schema": {"type": "string", "pattern": "a?b?" * 2000},
        "logit_bias": {QUOTE: 100},
    },
    {"prompt": "a", "json_schema": {"patternProperties": {f"^a{n}b": {} for n in range(3000)}}},
    {"prompt": "a", "grammar": "root ::= " + '"a"? "b"? ' * 20000},
    {"prompt": "a", "regex": "(?i)" + r"[\s\S]" * 1300},
    {"prompt": "a", "regex": "[ab]c{1000000000}", "n": 8},
    {"prompt": [5] * 4000, "echo": True, "logprobs": 20, "n": 100},
]


def test_soak_among_clients_that_misbehave(tmp_path):
    shape = {"vocab_size": 32000, "max_position_embeddings": 2**17, "num_hidden_layers": 1}
    (model := Small(tmp_path / "model", "mixtral", **shape)).add_tokenizer()
    command = [sys.executable, "-c", COUNTING, str(tmp_path / "waits")]
    with (
        Server(model.folder, "--shutdown-timeout", 1, command=command) as server,
        ThreadPoolExecutor(len(TOO_COSTLY)) as pool,
        ExitStack() as unread,
    ):

        def post(body):
            return server.http.post("/v1/completions", json=body)

        def serve_others(until):
            while True:
                assert post(SHORT).json()["choices"] == alone
                if until():
                    return

        def never_read(count):
            data = json.dumps(UNREAD).encode()
            for _ in range(count):
                unread.enter_context(server.raw(f"Content-Length: {len(data)}", data))

        alone, process = post(SHORT).json()["choices"], psutil.Process(server.process.pid)
        memory = [process.memory_info().rss]

        refusals = [pool.submit(post, body) for body in TOO_COSTLY]
        serve_others(
            lambda: memory.append(process.memory_info().rss) or all(r.done() for r in refusals)
        )
        assert [refusal.result().status_code for refusal in refusals] == [400] * len(TOO_COSTLY)
        assert max(memory) - memory[0] < 500e6

        served = len((tmp_path / "waits").read_text().split())
        long = pool.submit(post, {"prompt": [9, 8] * 20000, "max_tokens": 1})
        serve_others(long.done)
        assert long.result().json()["usage"]["prompt_tokens"] == 40000
        assert len((tmp_path / "waits").read_text().split()) > served + 5

        # Three are admitted, which is more answers than a batch holds, and are then cut off.
        cut_off = server.metric("moekit_requests_total", status="499") + 3
        never_read(4)
        server.wait_for(384, "moekit_answers")
        serve_others(lambda: server.metric("moekit_requests_total", status="499") == cut_off)
        server.wait_for(0, "moekit_cache_pages", state="used")
        assert set((tmp_path / "waits").read_text().split()) == {"1"}

        never_read(3)
        server.wait_for(384, "moekit_answers")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log
