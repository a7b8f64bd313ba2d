"""`moekit serve` beside llama-server and the Python API, on Granite in 8 bits, as Markdown."""

import argparse
import asyncio
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median

import httpx2
import numpy as np
from tables import header, row

import moekit
from moekit import hardware

CLIENTS, PROMPT, ANSWER, LONG_PROMPT = 16, 512, 128, 2048
RANDOM = np.random.default_rng()


def fresh(length: int) -> list[int]:
    return RANDOM.integers(100, 49000, length).tolist()


@contextmanager
def serving(*command: object) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    with subprocess.Popen(
        [*map(str, command), "--port", str(port)], stdout=quiet, stderr=quiet
    ) as process:
        try:
            while not is_up(url):
                if process.poll() is not None:
                    raise SystemExit(f"{command[0]} stopped with status {process.returncode}")
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def is_up(url: str) -> bool:
    try:
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    except httpx2.TransportError:
        return False


async def arrivals(url: str, prompt: list[int], tokens: int, delay: float = 0) -> list[float]:
    """When the request was sent, and when each chunk came. A bare socket keeps the client cheap."""
    await asyncio.sleep(delay)
    body = {"prompt": prompt, "max_tokens": tokens, "stream": True, "ignore_eos": True}
    data = json.dumps(
        body | {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "speculate": False}
    )
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
    times = [time.perf_counter()]
    reader, writer = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
    writer.write(f"{head}Content-Type: application/json\r\n\r\n{data}".encode())
    while not (line := await reader.readline()).startswith(b"data: [DONE]"):
        if not line or b'{"error"' in line[:16]:
            raise SystemExit(f"the request failed: {line!r}")
        if line.startswith(b"data: "):
            times.append(time.perf_counter())
    writer.close()
    return times


async def measure(url: str) -> dict[str, float]:
    await arrivals(url, fresh(PROMPT), 4)
    many = await asyncio.gather(*(arrivals(url, fresh(PROMPT), ANSWER) for _ in range(CLIENTS)))
    first, one = await arrivals(url, fresh(LONG_PROMPT), 1), await arrivals(url, fresh(8), 256)
    stream, _ = await asyncio.gather(
        arrivals(url, fresh(8), 200), arrivals(url, fresh(LONG_PROMPT), 1, 0.5)
    )
    return {
        "throughput": CLIENTS * ANSWER / (max(t[-1] for t in many) - many[0][0]),
        "first": first[1] - first[0],
        "one": 256 / (one[-1] - one[0]),
        "stall": max(later - earlier for earlier, later in pairwise(stream[1:])),
    }


def through_python(llm: moekit.LLM) -> dict[str, float]:
    def seconds(prompts: list[list[int]], tokens: int) -> float:
        start = time.perf_counter()
        llm.generate(prompts, max_tokens=tokens, temperature=1, ignore_eos=True, speculate=False)
        return time.perf_counter() - start

    return {
        "throughput": CLIENTS * ANSWER / seconds([fresh(PROMPT) for _ in range(CLIENTS)], ANSWER),
        "first": seconds([fresh(LONG_PROMPT)], 1),
        "one": 256 / seconds([fresh(8)], 256),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", type=Path, help="llama.cpp's binaries")
    parser.add_argument("--gguf", type=Path, help="the folder of granite-Q8_0.gguf")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    commands = {"moekit serve": [sys.executable, "-m", "moekit", "serve", "--device", "cpu"]}
    if args.llama:
        commands["llama-server"] = [
            args.llama / "llama-server", "-m", args.gguf / "granite-Q8_0.gguf",
            "-t", hardware.usable_cores(), "-np", CLIENTS, "-c", CLIENTS * 2304,
        ]  # fmt: skip
    llm, results = moekit.load(device="cpu"), {name: [] for name in ("Python API", *commands)}
    llm.generate(fresh(PROMPT), max_tokens=4)
    for _ in range(args.rounds):
        results["Python API"].append(through_python(llm))
        for name, command in commands.items():
            with serving(*command) as url:
                results[name].append(asyncio.run(measure(url)))
    header("Serving", "", *results)
    for key, title, digits in (
        ("throughput", f"{CLIENTS} clients, {PROMPT} in and {ANSWER} out: tokens out a second", 1),
        ("first", f"First token after {LONG_PROMPT:,} in, seconds", 2),
        ("one", "One stream, tokens a second", 1),
        ("stall", f"A stream's longest wait while {LONG_PROMPT:,} tokens arrive, seconds", 2),
    ):
        row(
            title,
            *(
                f"{median(r[key] for r in runs):.{digits}f}" if key in runs[0] else ""
                for runs in results.values()
            ),
        )


if __name__ == "__main__":
    main()
