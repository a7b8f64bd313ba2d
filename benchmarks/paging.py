"""Compare expert offload with llama.cpp's mmap, on a GGUF file whose experts do not fit in memory.

Each engine runs in its own cgroup, after the files are dropped from the page cache. Its limit is
the budget plus the private memory that it takes when the weights are mapped. Both prefill a real
text, and then decode what follows it. This needs root, and the cgroup memory controller.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tables import header, row

import moekit
from moekit.utils import disk_cache, hardware

INPUT_LEN = 512
OUTPUT_LEN = 128
CONTEXT = 1024

SLACK_BYTES = 2**26
"""Each limit has this much more for the engine's code, which is in the page cache."""

WORKER_FLAG = "--worker"


class Result(NamedTuple):
    rates: list[float]  # Tokens a second in prefill, and then in decode.
    peak_bytes: int


@contextmanager
def memory_cgroup(limit: int) -> Iterator[Path]:
    """Create a cgroup inside this process's own, so that it escapes none of that one's limits."""
    lines = hardware.PROC_SELF_CGROUP.read_text().splitlines()
    paths = dict(line.split(":", 2)[1:] for line in lines)
    controller = "memory" if "memory" in paths else ""  # Only cgroup v1 names it.
    parent = hardware.CGROUP_ROOT / controller / paths[controller].lstrip("/")
    folder = parent / f"moekit{os.getpid()}"
    folder.mkdir()
    try:
        (folder / ("memory.limit_in_bytes" if controller else "memory.max")).write_text(str(limit))
        yield folder
    finally:
        folder.rmdir()


def run_with_limit(command: Sequence[object], limit: int, files: list[Path]) -> tuple[str, int]:
    """Return the command's output and its peak anonymous memory. `files` start uncached."""
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with memory_cgroup(limit) as cgroup:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: (cgroup / "cgroup.procs").write_text(str(os.getpid())),
        )
        peak_bytes = 0
        while process.poll() is None:
            stats = (cgroup / "memory.stat").read_text()
            anonymous = re.findall(r"^(?:rss|anon) (\d+)", stats, re.MULTILINE)[0]
            peak_bytes = max(peak_bytes, int(anonymous))
            time.sleep(0.05)
    output = process.communicate()[0].decode(errors="replace")
    if process.returncode:
        sys.exit(f"{command[0]} ended with {process.returncode}:\n{output[-2000:]}")
    return output, peak_bytes


def worker(model: str, prompt: str, budget: str) -> None:
    """Print moekit's prefill and decode rates. A budget of 0 means that there is none."""
    llm = moekit.load(model, device="cpu", context=CONTEXT, memory=int(budget) or None)
    start = time.perf_counter()
    stream = llm.stream(
        prompt, max_tokens=OUTPUT_LEN, ignore_eos=True, speculate=False, temperature=1
    )
    times = [time.perf_counter() for _ in stream.updates()]
    prefill_rate = INPUT_LEN / (times[0] - start)
    decode_rate = (OUTPUT_LEN - 1) / (times[OUTPUT_LEN - 1] - times[0])
    print(json.dumps([prefill_rate, decode_rate]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--llama", type=Path, required=True, help="llama.cpp's binaries")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    llm = moekit.load(args.gguf, device="cpu", context=CONTEXT)
    plan = llm.engine.runner.memory_plan
    backend = plan.backend
    ids = llm.tokenizer.encode(args.text.read_text("utf-8-sig"))
    prompt = llm.tokenizer.decode(ids[:INPUT_LEN])
    del llm
    files = [args.gguf, *disk_cache.list_entries()]
    all_memory = hardware.available_memory()

    def run_moekit(budget: int, limit: int) -> Result:
        command = [sys.executable, __file__, WORKER_FLAG, args.gguf, prompt, budget]
        output, peak_bytes = run_with_limit(command, limit, files)
        return Result(json.loads(output.splitlines()[-1]), peak_bytes)

    def run_llama_cpp(limit: int) -> Result:
        command = [args.llama / "llama-completion", "-m", args.gguf, "-t", backend.num_threads]
        command += ["-p", prompt, "-n", OUTPUT_LEN, "-c", CONTEXT, "--temp", 1, "--ignore-eos"]
        command += ["-no-cnv", "--no-repack", "--no-warmup"]
        output, peak_bytes = run_with_limit(command, limit, files)
        rates = re.findall(r"eval time.*?([\d.]+) tokens per second", output)
        return Result([float(rate) for rate in rates], peak_bytes)

    kv_cache_bytes = plan.num_pages * backend.page_bytes
    our_overhead = run_moekit(0, all_memory).peak_bytes - kv_cache_bytes
    their_overhead = run_llama_cpp(all_memory).peak_bytes - kv_cache_bytes
    print(f"Runtimes: {our_overhead / 1e6:.0f} MB and {their_overhead / 1e6:.0f} MB")
    header("Tokens a second", "Experts", "Budget", "Used", "Case", "moekit", "llama.cpp")
    for resident_fraction in (0.5, 0.25):
        offloaded_bytes = (1 - resident_fraction) * backend.routed_expert_bytes
        budget = kv_cache_bytes + int(backend.weight_bytes - offloaded_bytes)
        ours, theirs = [], []
        for _ in range(args.rounds):
            ours.append(run_moekit(budget, our_overhead + budget + SLACK_BYTES))
            theirs.append(run_llama_cpp(their_overhead + budget + SLACK_BYTES))
        used = max(result.peak_bytes for result in ours) - our_overhead
        labels = f"{resident_fraction:.0%}", f"{budget / 1e6:.0f} MB", f"{used / 1e6:.0f} MB"
        for index, case in enumerate((f"prefill {INPUT_LEN}", "decode")):
            rate = median(result.rates[index] for result in ours)
            their_rate = median(result.rates[index] for result in theirs)
            row(*labels, case, f"**{rate:.1f}**", f"{their_rate:.1f} ({rate / their_rate:.1f}×)")


if __name__ == "__main__":
    if sys.argv[1:2] == [WORKER_FLAG]:
        worker(*sys.argv[2:])
    else:
        main()
