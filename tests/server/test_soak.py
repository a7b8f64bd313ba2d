"""Soak tests: many clients that share a small KV cache, and clients that misbehave."""

import json
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import psutil
import pytest
from checkpoints import CITY, WEATHER, SmallModel
from serving import Server

pytestmark = pytest.mark.slow

NUM_CLIENTS = 64
NUM_REQUESTS = 2000
NUM_DISTINCT = 150
EXTRA_FIELDS = [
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
BAD_FIELDS = [
    {"temperature": -1},
    {"messages": [{}]},
    {"n": 999},
    {"tools": [{}]},
    {"disabled_experts": [99]},
]


def make_request(seed):
    rng = random.Random(seed)
    text = "A shared opening. " * rng.choice([0, 10, 30]) + f"Then {seed}. " * rng.randint(1, 20)
    body = {
        "messages": [{"role": "user", "content": text}],
        "seed": seed,
        "max_tokens": rng.choice([1, 3, 5, 8, 8, 12, 12, 20, 30, 140]),
    }
    return body | rng.choice(EXTRA_FIELDS)


def summarize(entries):
    """Collect each choice's output, either from a whole response or from its chunks."""
    choices = {}
    for entry in entries:
        message = entry.get("message") or entry["delta"]
        empty = {"text": "", "arguments": "", "logprobs": [], "experts": []}
        choice = choices.setdefault(entry["index"], empty)
        choice["text"] += (message.get("reasoning_content") or "") + (message.get("content") or "")
        for call in message.get("tool_calls", []):
            choice["arguments"] += call["function"]["arguments"]
        choice["logprobs"] += (entry["logprobs"] or {}).get("content", [])
        choice["experts"] += entry.get("experts", [])
        choice["finish_reason"] = entry["finish_reason"]
    return choices


def ask(http, body, max_chunks=None):
    """Return the summary of a response, or disconnect after `max_chunks` chunks of it."""
    with http.stream("POST", "/v1/chat/completions", json=body) as response:
        assert response.status_code == 200, response.read()
        if not body.get("stream"):
            return summarize(json.loads(response.read())["choices"])
        entries = []
        for line in filter(None, response.iter_lines()):
            if line == "data: [DONE]":
                break
            entries += json.loads(line.removeprefix("data: "))["choices"]
            if len(entries) == max_chunks:
                return None
        assert line == "data: [DONE]"
        return summarize(entries)


def test_soak(reasoner):
    """64 clients send 2,000 mixed requests to a server whose KV cache has 12 pages."""
    with Server(reasoner.folder, "--context", 12 * 64) as server:
        alone = [
            ask(server.http, make_request(seed) | {"speculate": False})
            for seed in range(NUM_DISTINCT)
        ]
        clients = [
            httpx2.Client(base_url=server.url, timeout=120, trust_env=False, verify=False)
            for _ in range(NUM_CLIENTS)
        ]

        def client(index, round_):
            rng = random.Random(f"{index} {round_}")
            http = clients[index]
            for _ in range(index, NUM_REQUESTS // 2, NUM_CLIENTS):
                seed = rng.randrange(NUM_DISTINCT)
                scenario = rng.random()
                if scenario < 0.1:
                    body = make_request(seed) | rng.choice(BAD_FIELDS)
                    assert http.post("/v1/chat/completions", json=body).status_code == 400
                elif scenario < 0.2:
                    body = make_request(seed) | {"stream": True, "max_tokens": 300}
                    ask(http, body, max_chunks=rng.randint(1, 9))
                else:
                    assert ask(http, make_request(seed) | {"stream": scenario < 0.6}) == alone[seed]

        memory = []
        with ThreadPoolExecutor(NUM_CLIENTS) as pool:
            for round_ in range(2):
                list(pool.map(client, range(NUM_CLIENTS), [round_] * NUM_CLIENTS))
                server.wait_for_metric(0, "moekit_cache_pages", state="used")
                memory.append(psutil.Process(server.process.pid).memory_info().rss)
        for http in clients:
            http.close()

        assert memory[1] - memory[0] < 16 * 2**20
        server.wait_for_metric(NUM_DISTINCT + NUM_REQUESTS, "moekit_requests_total")
        assert server.metric("moekit_requests_total", status="500") == 0
        assert server.metric("moekit_answers") == 0
        for name in ("moekit_preemptions_total", "moekit_accepted_tokens_total"):
            assert server.metric(name) > 0
    assert "Traceback" not in server.log


COUNTING = """
import sys
from moekit.cli import main
from moekit.engine.scheduler import Scheduler
from moekit.server import launcher

log = open(sys.argv.pop(1), "w", buffering=1)
schedule = Scheduler.schedule
waits = {}
launcher.SEND_TIMEOUT_SECONDS = 4

def counted(self, *arguments, **options):
    sequences = self.waiting + self.running
    watched = [s for s in sequences if s.token_ids[0] == 777 and not s.num_output_tokens]
    step = schedule(self, *arguments, **options)
    counts = dict(step.scheduled)
    for sequence in watched:
        waits[sequence] = waits.get(sequence, 0) + 1
        if counts.get(sequence) == sequence.num_uncomputed_tokens:
            print(waits[sequence], file=log)
    return step

Scheduler.schedule = counted
main()
"""
"""Runs the server, and logs the steps to the first token of each prompt that starts with 777."""

SHORT = {"prompt": [777, 5, 6], "max_tokens": 3, "seed": 0}
UNREAD = {"prompt": "a", "n": 128, "max_tokens": -1, "ignore_eos": True, "stream": True}
QUOTE = 28739  # the token for a lone quotation mark
TOO_COSTLY = [
    *[{"prompt": "7" * 8_000_000}] * 3,
    {"prompt": [0.5] * 1_000_000},
    {"prompt": "a", "json_schema": {"type": "string", "pattern": "a?b?" * 30000}},
    # This one is costly only inside the string, so the output must not be a single token like "".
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
    model = SmallModel(tmp_path / "model", "mixtral", **shape)
    model.add_tokenizer()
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
                unread.enter_context(server.send_raw(f"Content-Length: {len(data)}", data))

        alone = post(SHORT).json()["choices"]
        process = psutil.Process(server.process.pid)
        memory = [process.memory_info().rss]

        def all_refused():
            memory.append(process.memory_info().rss)
            return all(refusal.done() for refusal in refusals)

        refusals = [pool.submit(post, body) for body in TOO_COSTLY]
        serve_others(all_refused)
        assert [refusal.result().status_code for refusal in refusals] == [400] * len(TOO_COSTLY)
        assert max(memory) - memory[0] < 500e6

        served = len((tmp_path / "waits").read_text().split())
        long = pool.submit(post, {"prompt": [9, 8] * 20000, "max_tokens": 1})
        serve_others(long.done)
        assert long.result().json()["usage"]["prompt_tokens"] == 40000
        assert len((tmp_path / "waits").read_text().split()) > served + 5

        # Three are admitted, with more completions than a batch holds, and are then disconnected.
        cut_off = server.metric("moekit_requests_total", status="499") + 3
        never_read(4)
        server.wait_for_metric(384, "moekit_answers")
        serve_others(lambda: server.metric("moekit_requests_total", status="499") == cut_off)
        server.wait_for_metric(0, "moekit_cache_pages", state="used")
        assert set((tmp_path / "waits").read_text().split()) == {"1"}

        never_read(3)
        server.wait_for_metric(384, "moekit_answers")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log
