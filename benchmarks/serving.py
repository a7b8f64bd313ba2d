"""Compare `moekit serve` with llama-server and the Python API, on Granite in 8 bits."""

import argparse
import asyncio
import json
import math
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx2
import numpy as np
from tables import header, row

import moekit
from moekit.utils import hardware

NUM_CLIENTS = 16
INPUT_LEN = 512
OUTPUT_LEN = 128
LONG_INPUT_LEN = 2048
HUGE_INPUT_LEN = 40_000
RNG = np.random.default_rng()


class Workload(NamedTuple):
    num_clients: int
    input_len: int
    output_len: int


WORKLOADS = {
    f"{NUM_CLIENTS} clients, {INPUT_LEN} in and {OUTPUT_LEN} out: tokens out a second": Workload(
        NUM_CLIENTS, INPUT_LEN, OUTPUT_LEN
    ),
    f"First token after {LONG_INPUT_LEN:,} in: seconds": Workload(1, LONG_INPUT_LEN, 1),
    "One stream: tokens a second": Workload(1, 8, 64),
}


def random_prompt(length: int) -> list[int]:
    return RNG.integers(100, 49000, length).tolist()


@contextmanager
def run_server(*command: object) -> Iterator[str]:
    """Start a server on a free local port, and yield its URL once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    arguments = [*map(str, command), "--port", str(port)]
    with subprocess.Popen(
        arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while not is_healthy(url):
                if process.poll() is not None:
                    raise SystemExit(f"{command[0]} stopped with status {process.returncode}")
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def is_healthy(url: str) -> bool:
    try:
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    except httpx2.TransportError:
        return False


async def stream_completion(
    url: str, prompt: list[int], max_tokens: int, delay: float = 0
) -> list[float]:
    """Return when the request was sent, and then when each chunk arrived.

    It uses a bare socket, so that the client takes little CPU time from the server.
    """
    await asyncio.sleep(delay)
    body = {"prompt": prompt, "max_tokens": max_tokens, "stream": True, "ignore_eos": True}
    body |= {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "speculate": False}
    data = json.dumps(body)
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


class HttpClient:
    def __init__(self, url: str) -> None:
        self._url = url

    def time_batch(self, prompts: list[list[int]], max_tokens: int) -> float:
        streams = self._send_concurrently(*((prompt, max_tokens, 0) for prompt in prompts))
        return max(times[-1] for times in streams) - streams[0][0]

    def measure_stall(self) -> float:
        """Return a stream's longest inter-token latency while a long prompt is prefilled."""
        times, _ = self._send_concurrently(
            (random_prompt(8), 200, 0), (random_prompt(LONG_INPUT_LEN), 1, 0.5)
        )
        return max(later - earlier for earlier, later in pairwise(times[1:]))

    def measure_ttft_behind_huge_prompt(self) -> tuple[list[float], float]:
        """Return short requests' times to first token during a huge prefill, and its own."""

        async def run() -> tuple[list[float], float]:
            prompt = random_prompt(HUGE_INPUT_LEN)
            huge = asyncio.create_task(stream_completion(self._url, prompt, 1))
            ttfts = []
            while not huge.done():
                times = await stream_completion(self._url, random_prompt(32), 1, RNG.uniform(2, 4))
                if not huge.done():
                    ttfts.append(times[1] - times[0])
            return ttfts, huge.result()[1] - huge.result()[0]

        return asyncio.run(run())

    def _send_concurrently(self, *requests: tuple[list[int], int, float]) -> list[list[float]]:
        """Each request is a prompt, its `max_tokens` and a delay."""

        async def run() -> list[list[float]]:
            return await asyncio.gather(*(stream_completion(self._url, *each) for each in requests))

        return asyncio.run(run())


class PythonClient:
    def __init__(self) -> None:
        self._llm = moekit.load(device="cpu")

    def time_batch(self, prompts: list[list[int]], max_tokens: int) -> float:
        start = time.perf_counter()
        self._llm.generate(
            prompts, max_tokens=max_tokens, temperature=1, ignore_eos=True, speculate=False
        )
        return time.perf_counter() - start


def time_workload(client: HttpClient | PythonClient, workload: Workload) -> float:
    prompts = [random_prompt(workload.input_len) for _ in range(workload.num_clients)]
    return client.time_batch(prompts, workload.output_len)


def format_result(workload: Workload, seconds: float) -> str:
    """Show the output throughput, or the time if there is only a first token."""
    if workload.output_len == 1:
        return f"{seconds:.1f}"
    return f"{workload.num_clients * workload.output_len / seconds:.1f}"


def bench_llama_server(binaries: Path, gguf: Path) -> tuple[dict[str, float], float]:
    """Return each workload's time and the longest stall, at the better of two settings.

    There is only one round, because it takes minutes.
    """
    command = [binaries / "llama-server", "-m", gguf / "granite-Q8_0.gguf", "--cache-ram", 0]
    command += ["-t", hardware.usable_cores(), "-np", NUM_CLIENTS, "-c", NUM_CLIENTS * 2304]
    times: dict[str, list[float]] = {name: [] for name in WORKLOADS}
    stalls = []
    for flash_attention in ("on", "off"):
        with run_server(*command, "-fa", flash_attention) as url:
            client = HttpClient(url)
            time_workload(client, Workload(1, 64, 4))  # This is a warm-up.
            for name, workload in WORKLOADS.items():
                times[name].append(time_workload(client, workload))
            stalls.append(client.measure_stall())
    return {name: min(each) for name, each in times.items()}, min(stalls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", type=Path, help="llama.cpp's binaries")
    parser.add_argument("--gguf", type=Path, help="the folder of granite-Q8_0.gguf")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    peer_times: dict[str, float] = {}
    peer_stall = math.nan
    if args.llama:
        peer_times, peer_stall = bench_llama_server(args.llama, args.gguf)
    with run_server(sys.executable, "-m", "moekit", "serve", "--device", "cpu") as url:
        http, python = HttpClient(url), PythonClient()
        for client in (http, python):
            time_workload(client, Workload(1, INPUT_LEN, 4))  # This is a warm-up.
        header("Serving", "", "moekit serve", "Of the Python API", "llama-server")
        for name, workload in WORKLOADS.items():
            # The machine's speed drifts, so the two take turns. Short workloads take more.
            rounds = args.rounds * (1 if workload.input_len > 8 else 8)
            pairs = [
                (time_workload(http, workload), time_workload(python, workload))
                for _ in range(rounds)
            ]
            seconds = median(http_time for http_time, _ in pairs)
            relative_speed = median(python_time / http_time for http_time, python_time in pairs)
            peer_seconds = peer_times.get(name, math.nan)
            row(
                name,
                f"**{format_result(workload, seconds)}**",
                f"{relative_speed:.0%}",
                f"{format_result(workload, peer_seconds)} ({peer_seconds / seconds:.1f}×)",
            )

        stall = max(http.measure_stall() for _ in range(args.rounds))
        name = f"A stream's longest wait while {LONG_INPUT_LEN:,} tokens arrive: seconds"
        row(name, f"**{stall:.2f}**", "", f"{peer_stall:.1f}")
        ttfts, huge_ttft = http.measure_ttft_behind_huge_prompt()
        name = f"A short request's first token behind {HUGE_INPUT_LEN:,} in: median and max seconds"
        row(name, f"**{median(ttfts):.2f}, {max(ttfts):.2f}**", "", "")
        relative_speed = time_workload(python, Workload(1, HUGE_INPUT_LEN, 1)) / huge_ttft
        name = "That prompt's own first token: seconds"
        row(name, f"**{huge_ttft:.0f}**", f"{relative_speed:.0%}", "")


if __name__ == "__main__":
    main()
