"""A GGUF file with memory for a part of its experts: moekit beside llama.cpp, which maps it.

Each runs in a control group of its own, with the file dropped from the page cache. The limit is
the budget plus the private memory that the engine takes when the weights are mapped. Both read a
real text, and then decode what follows it. It needs root, and a memory controller.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from tables import header, row

import moekit
from moekit.utils import disk_cache, hardware

PROMPT, DECODED, CONTEXT = 512, 128, 1024


@contextmanager
def control_group(limit: int) -> Iterator[Path]:
    """Inside this process's own, so that no limit on it is escaped."""
    groups = dict(
        line.split(":", 2)[1:] for line in hardware.PROC_SELF_CGROUP.read_text().splitlines()
    )
    controller = "memory" if "memory" in groups else ""
    folder = (
        hardware.CGROUP_ROOT / controller / groups[controller].lstrip("/") / f"moekit{os.getpid()}"
    )
    folder.mkdir()
    try:
        (folder / ("memory.limit_in_bytes" if controller else "memory.max")).write_text(str(limit))
        yield folder
    finally:
        folder.rmdir()


def run(command: list[object], limit: int, files: list[Path]) -> tuple[str, int]:
    """What it prints, and the most anonymous memory that it held."""
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with control_group(limit) as group:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: (group / "cgroup.procs").write_text(str(os.getpid())),
        )
        peak = 0
        while process.poll() is None:
            anonymous = re.search(r"^(rss|anon) (\d+)", (group / "memory.stat").read_text(), re.M)
            peak = max(peak, int(anonymous[2]))
            time.sleep(0.05)
    output = process.stdout.read().decode(errors="replace")
    if process.returncode:
        sys.exit(f"{command[0]} ended with {process.returncode}:\n{output[-2000:]}")
    return output, peak


def time_ours(model: str, prompt: str, budget: str) -> None:
    llm = moekit.load(model, device="cpu", context=CONTEXT, memory=int(budget) or None)
    options = {"max_tokens": DECODED, "ignore_eos": True, "speculate": False, "temperature": 1}
    start = time.perf_counter()
    ends = [time.perf_counter() for _ in llm.stream(prompt, **options).updates()]
    print(json.dumps([PROMPT / (ends[0] - start), (DECODED - 1) / (ends[DECODED - 1] - ends[0])]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--llama", type=Path, required=True, help="llama.cpp's binaries")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    llm = moekit.load(args.gguf, device="cpu", context=CONTEXT)
    placement, tokenizer = llm.engine.runner.memory_plan, llm.tokenizer
    prompt = tokenizer.decode(tokenizer.encode(args.text.read_text("utf-8-sig"))[:PROMPT])
    del llm
    files, plenty = [args.gguf, *disk_cache.list_entries()], hardware.available_memory()

    def ours(budget: int, limit: int) -> tuple[list[float], int]:
        output, peak = run([sys.executable, __file__, "", args.gguf, prompt, budget], limit, files)
        return json.loads(output.splitlines()[-1]), peak

    def theirs(limit: int) -> tuple[list[float], int]:
        work = "-p", prompt, "-n", DECODED, "-c", CONTEXT, "--temp", 1, "--ignore-eos", "-no-cnv"
        command = (
            args.llama / "llama-completion",
            "-m",
            args.gguf,
            "-t",
            placement.num_threads,
            *work,
        )
        output, peak = run([*command, "--no-repack", "--no-warmup"], limit, files)
        return [*map(float, re.findall(r"eval time.*?([\d.]+) tokens per second", output))], peak

    cache = placement.num_pages * placement.page_bytes
    our_runtime, their_runtime = ours(0, plenty)[1] - cache, theirs(plenty)[1] - cache
    print(f"Runtimes: {our_runtime / 1e6:.0f} MB and {their_runtime / 1e6:.0f} MB")
    header("Tokens a second", "Experts", "Budget", "Used", "Case", "moekit", "llama.cpp")
    for share in (0.5, 0.25):
        budget = cache + int(placement.weight_bytes - (1 - share) * placement.routed_expert_bytes)
        slack = 2**26  # for code, which is in the page cache
        rounds = [
            (*ours(budget, our_runtime + budget + slack), *theirs(their_runtime + budget + slack))
            for _ in range(args.rounds)
        ]
        sizes = (f"{n / 1e6:.0f} MB" for n in (budget, max(r[1] for r in rounds) - our_runtime))
        first = [f"{share:.0%}", *sizes]
        for index, case in enumerate((f"prefill {PROMPT}", "decode")):
            a, b = (median(each[side][index] for each in rounds) for side in (0, 2))
            row(*first, case, f"**{a:.1f}**", f"{b:.1f} ({a / b:.1f}×)")


if __name__ == "__main__":
    time_ours(*sys.argv[2:]) if sys.argv[1:2] == [""] else main()
