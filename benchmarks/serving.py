"""`moekit serve` beside llama-server and the Python API, on Granite in 8 bits, as Markdown."""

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

import httpx2
import numpy as np
from tables import header, row

import moekit
from moekit.utils import hardware

CLIENTS, PROMPT, ANSWER, LONG_PROMPT = 16, 512, 128, 2048
HUGE_PROMPT = 40_000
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


class Http:
    def __init__(self, url: str) -> None:
        self._url = url

    def seconds(self, prompts: list[list[int]], tokens: int) -> float:
        times = self._together(*((prompt, tokens) for prompt in prompts))
        return max(each[-1] for each in times) - times[0][0]

    def stall(self) -> float:
        stream, _ = self._together((fresh(8), 200), (fresh(LONG_PROMPT), 1, 0.5))
        return max(later - earlier for earlier, later in pairwise(stream[1:]))

    def waits_behind_huge_prompt(self) -> tuple[list[float], float]:
        """Short requests' times to a first token while a huge prompt is read, and its own time."""

        async def run() -> tuple[list[float], float]:
            huge, waits = asyncio.create_task(arrivals(self._url, fresh(HUGE_PROMPT), 1)), []
            while not huge.done():
                times = await arrivals(self._url, fresh(32), 1, delay=RANDOM.uniform(2, 4))
                waits += [] if huge.done() else [times[1] - times[0]]
            return waits, huge.result()[1] - huge.result()[0]

        return asyncio.run(run())

    def _together(self, *requests: tuple) -> list[list[float]]:
        async def run() -> list[list[float]]:
            return await asyncio.gather(*(arrivals(self._url, *each) for each in requests))

        return asyncio.run(run())


class Python:
    def __init__(self) -> None:
        self._llm = moekit.load(device="cpu")

    def seconds(self, prompts: list[list[int]], tokens: int) -> float:
        start = time.perf_counter()
        options = {"temperature": 1, "ignore_eos": True, "speculate": False}
        self._llm.generate(prompts, max_tokens=tokens, **options)
        return time.perf_counter() - start


CASES = {
    f"{CLIENTS} clients, {PROMPT} in and {ANSWER} out: tokens out a second": (
        CLIENTS,
        PROMPT,
        ANSWER,
    ),
    f"First token after {LONG_PROMPT:,} in: seconds": (1, LONG_PROMPT, 1),
    "One stream: tokens a second": (1, 8, 64),
}


def seconds(interface: Http | Python, clients: int, prompt: int, answer: int) -> float:
    return interface.seconds([fresh(prompt) for _ in range(clients)], answer)


def llama_server(binaries: Path, gguf: Path) -> tuple[dict[str, float], float]:
    """Each case's time and the stall, at the better of two settings. One round takes minutes."""
    command = [binaries / "llama-server", "-m", gguf / "granite-Q8_0.gguf", "--cache-ram", 0]
    command += ["-t", hardware.usable_cores(), "-np", CLIENTS, "-c", CLIENTS * 2304]
    times, stalls = {name: [] for name in CASES}, []
    for flash_attention in ("on", "off"):
        with serving(*command, "-fa", flash_attention) as url:
            seconds(Http(url), 1, 64, 4)
            for name, case in CASES.items():
                times[name].append(seconds(Http(url), *case))
            stalls.append(Http(url).stall())
    return {name: min(each) for name, each in times.items()}, min(stalls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", type=Path, help="llama.cpp's binaries")
    parser.add_argument("--gguf", type=Path, help="the folder of granite-Q8_0.gguf")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    peer, peer_stall = llama_server(args.llama, args.gguf) if args.llama else ({}, math.nan)
    with serving(sys.executable, "-m", "moekit", "serve", "--device", "cpu") as url:
        interfaces = Http(url), Python()
        for interface in interfaces:
            seconds(interface, 1, PROMPT, 4)
        header("Serving", "", "moekit serve", "Of the Python API", "llama-server")
        for name, (clients, prompt, answer) in CASES.items():
            # The machine's speed drifts, so the two take turns, and short cases take more of them.
            rounds = args.rounds * (1 if prompt > 8 else 8)
            runs = [
                [seconds(i, clients, prompt, answer) for i in interfaces] for _ in range(rounds)
            ]
            ours, theirs = median(http for http, _ in runs), peer.get(name, math.nan)
            shown = [
                f"{clients * answer / t:.1f}" if answer > 1 else f"{t:.1f}" for t in (ours, theirs)
            ]
            share = median(python / http for http, python in runs)
            row(name, f"**{shown[0]}**", f"{share:.0%}", f"{shown[1]} ({theirs / ours:.1f}×)")
        title = f"A stream's longest wait while {LONG_PROMPT:,} tokens arrive: seconds"
        row(
            title,
            f"**{max(interfaces[0].stall() for _ in range(args.rounds)):.2f}**",
            "",
            f"{peer_stall:.1f}",
        )
        waits, whole = interfaces[0].waits_behind_huge_prompt()
        title = f"A short request's first token behind {HUGE_PROMPT:,} in: median and most seconds"
        row(title, f"**{median(waits):.2f}, {max(waits):.2f}**", "", "")
        share = seconds(interfaces[1], 1, HUGE_PROMPT, 1) / whole
        row("That prompt's own first token: seconds", f"**{whole:.0f}**", f"{share:.0%}", "")


if __name__ == "__main__":
    main()
