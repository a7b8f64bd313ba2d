"""Compare moekit with llama.cpp, ik_llama.cpp and this machine's roofline, as Markdown tables.

Each round measures the roofline, moekit and the peers in turn, and the median round is reported.
The GGUF folder must hold granite-Q8_0.gguf and granite-Q4_K_M.gguf. Random models of 15 GB are
written to it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil
import shapes
from peers import IkLlamaCpp, LlamaCpp, Peer
from random_gguf import random_gguf
from tables import header, row

import moekit
from moekit.bench.cases import CPU_CASES, BenchmarkCase, estimate_max_throughput, measure_throughput
from moekit.bench.random_model import build_random_llm
from moekit.bench.roofline import measure_cpu_roofline
from moekit.engine.args import EngineArgs
from moekit.utils import hardware

FORMATS = {"q8": "Q8_0", "q4": "Q4_K_M", "Q4_K_M": "Q4_K_M"}
"""Maps moekit's weights to the peers' GGUF type. With the last, moekit runs their file too."""

# ik_llama.cpp has no DeepSeekMoE, so the peers run it as Qwen2-MoE, which has no dense layer.
SHAPES = {
    name: replace(shapes.SHAPES[name], num_layers=4, max_position_embeddings=4096, dense_layers=())
    for name in ("mixtral", "deepseek")
}
SHAPE_CASES = (BenchmarkCase(512, 0), BenchmarkCase())
NUM_THREADS = hardware.usable_cores()


def compare(
    llm: moekit.LLM, weights: str, case: BenchmarkCase, peers: list[Peer], file: Path, rounds: int
) -> list[str]:
    """Return one row of the table."""
    plan = llm.engine.runner.memory_plan
    repeats = 3 if case.output_len or case.input_len <= 512 else 1
    rates, roofline_fractions = [], []
    peer_rates: dict[Peer, list[float]] = {peer: [] for peer in peers}
    for _ in range(rounds):
        # A shared machine's bandwidth drifts, so the roofline is measured before and after.
        before = estimate_max_throughput(plan, case, measure_cpu_roofline(NUM_THREADS))
        rate, _ = measure_throughput(llm, case, repeats)
        after = estimate_max_throughput(plan, case, measure_cpu_roofline(NUM_THREADS))
        rates.append(rate)
        roofline_fractions.append(2 * rate / (before + after))
        for peer in peers:
            peer_rates[peer].append(peer.tokens_per_second(file, case))
    rate = median(rates)
    cells = [case.name, f"`{weights}`", f"**{rate:.1f}**", f"{median(roofline_fractions):.0%}"]
    for peer_rate in map(median, peer_rates.values()):
        cells.append(f"{peer_rate:.1f} ({rate / peer_rate:.2f}×)")
    return cells


def bench_throughput(model: str, peers: list[Peer], args: argparse.Namespace) -> None:
    peer_names = [peer.name for peer in peers]
    header(model.title(), "Tokens a second", "Weights", "moekit", "Of the roofline", *peer_names)
    for weights, gguf_type in FORMATS.items():
        if weights not in args.weights:
            continue
        file = args.gguf / f"granite-{gguf_type}.gguf"
        if model in SHAPES:
            file = random_gguf(SHAPES[model], gguf_type, args.gguf, args.llama / "llama-quantize")
        if weights == gguf_type:
            llm = moekit.load(file, device="cpu")
        elif model in SHAPES:
            llm = build_random_llm(SHAPES[model], EngineArgs(weights, "cpu"))
        else:
            llm = moekit.load(weights=weights, device="cpu")
        llm.generate([1] * 512, max_tokens=2)
        for case in SHAPE_CASES if model in SHAPES else CPU_CASES:
            row(*compare(llm, weights, case, peers, file, args.rounds))
        del llm


def measure_first_token(weights: str, cache_dir: str) -> str:
    """Return the time from starting the command to its first output, and its memory then."""
    command = [sys.executable, "-m", "moekit", "generate", "Hello", "--weights", weights]
    command += ["--device", "cpu"]
    environment = os.environ | {"MOEKIT_CACHE": cache_dir}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        resident_bytes = psutil.Process(process.pid).memory_info().rss
        process.stdout.read()
    return f"{seconds:.1f} s, {resident_bytes / 1e9:.2f} GB"


def bench_startup() -> None:
    header("Start to first token", "Weights", "First time", "Caches warm")
    for weights in ("q8", "q4"):
        with tempfile.TemporaryDirectory() as cache_dir:
            cold = measure_first_token(weights, cache_dir)
            warm = measure_first_token(weights, cache_dir)
            row(f"`{weights}`", cold, warm)


def bench_contention() -> None:
    thread_counts = sorted({1, NUM_THREADS, 4 * NUM_THREADS})
    header("Decode on a busy machine", "Busy processes", *(f"Threads: {n}" for n in thread_counts))
    models = [moekit.load(threads=count) for count in thread_counts]
    for num_busy in sorted({0, 1, NUM_THREADS}):
        busy = [subprocess.Popen([sys.executable, "-c", "while 1: pass"]) for _ in range(num_busy)]
        try:
            rates = [measure_throughput(llm, BenchmarkCase(), 3)[0] for llm in models]
            row(num_busy, *(f"{rate:.1f}" for rate in rates))
        finally:
            for process in busy:
                process.kill()
                process.wait()


def main() -> None:
    parts = ["granite", *SHAPES, "start", "busy"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", type=Path, required=True, help="llama.cpp's binaries")
    parser.add_argument("--ik", type=Path, required=True, help="ik_llama.cpp's binaries")
    parser.add_argument("--gguf", type=Path, required=True, help="the folder of GGUF files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--weights", nargs="+", choices=FORMATS, default=FORMATS)
    args = parser.parse_args()

    bandwidth, macs, _ = measure_cpu_roofline(NUM_THREADS)
    print(f"{NUM_THREADS} threads: {bandwidth / 1e9:.0f} GB/s, {macs / 1e9:.0f} G multiply-adds/s")
    llama_cpp = LlamaCpp(args.llama, NUM_THREADS)
    ik_llama_cpp = IkLlamaCpp(args.ik, NUM_THREADS)
    for part in args.only:
        if part == "start":
            bench_startup()
        elif part == "busy":
            bench_contention()
        elif part in SHAPES:
            bench_throughput(part, [ik_llama_cpp], args)
        else:
            bench_throughput(part, [llama_cpp, ik_llama_cpp], args)


if __name__ == "__main__":
    main()
