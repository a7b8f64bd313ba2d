"""2,000 mixed requests from 64 clients, over a cache of 12 pages."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
from checkpoints import CITY, WEATHER
from serving import Server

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
