"""moekit beside llama.cpp, ik_llama.cpp and this machine's limits, as Markdown tables.

Each round times the limits, moekit and the peers in turn, and the median round counts. The
folder holds granite-Q8_0.gguf and granite-Q4_K_M.gguf, and gets 15 GB of random models.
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
"""moekit's weights, and the peers' file. The last is that same file for all."""
# ik_llama.cpp has no DeepSeekMoE, so the peers run it as Qwen2-MoE, which has no dense layer.
SHAPES = {
    name: replace(shapes.SHAPES[name], num_layers=4, max_position_embeddings=4096, dense_layers=())
    for name in ("mixtral", "deepseek")
}
SHAPE_CASES = (BenchmarkCase(512, 0), BenchmarkCase())
THREADS = hardware.usable_cores()


def compare(
    llm: moekit.LLM, weights: str, case: BenchmarkCase, peers: list[Peer], file: Path, rounds: int
) -> list[str]:
    ours, shares, theirs = [], [], {peer: [] for peer in peers}
    for _ in range(rounds):
        # A shared machine's bandwidth drifts, so the limit is taken on both sides.
        before = estimate_max_throughput(
            llm.engine.runner.memory_plan, case, measure_cpu_roofline(THREADS)
        )
        ours.append(
            measure_throughput(llm, case, 3 if case.output_len or case.input_len <= 512 else 1)[0]
        )
        after = estimate_max_throughput(
            llm.engine.runner.memory_plan, case, measure_cpu_roofline(THREADS)
        )
        shares.append(2 * ours[-1] / (before + after))
        for peer in peers:
            theirs[peer].append(peer.tokens_per_second(file, case))
    rate = median(ours)
    others = [f"{median(rates):.1f} ({rate / median(rates):.2f}×)" for rates in theirs.values()]
    return [case.name, f"`{weights}`", f"**{rate:.1f}**", f"{median(shares):.0%}", *others]


def speed(model: str, peers: list[Peer], args: argparse.Namespace) -> None:
    header(
        model.title(),
        "Tokens a second",
        "Weights",
        "moekit",
        "Of the limit",
        *(p.name for p in peers),
    )
    for weights, kind in FORMATS.items():
        if weights not in args.weights:
            continue
        file = args.gguf / f"granite-{kind}.gguf"
        if model in SHAPES:
            file = random_gguf(SHAPES[model], kind, args.gguf, args.llama / "llama-quantize")
        if weights == kind:
            llm = moekit.load(file, device="cpu")
        elif model in SHAPES:
            llm = build_random_llm(SHAPES[model], EngineArgs(weights, "cpu"))
        else:
            llm = moekit.load(weights=weights, device="cpu")
        llm.generate([1] * 512, max_tokens=2)
        for case in SHAPE_CASES if model in SHAPES else CPU_CASES:
            row(*compare(llm, weights, case, peers, file, args.rounds))
        del llm


def first_token(weights: str, cache: str) -> str:
    command = [sys.executable, "-m", "moekit", "generate", "Hello", "--weights", weights]
    command += ["--device", "cpu"]
    environment, start = os.environ | {"MOEKIT_CACHE": cache}, time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        process.stdout.read(1)
        seconds, memory = time.perf_counter() - start, psutil.Process(process.pid).memory_info().rss
        process.stdout.read()
    return f"{seconds:.1f} s, {memory / 1e9:.2f} GB"


def start_up() -> None:
    header("Start to first token", "Weights", "First time", "Caches warm")
    for weights in ("q8", "q4"):
        with tempfile.TemporaryDirectory() as cache:
            row(f"`{weights}`", first_token(weights, cache), first_token(weights, cache))


def contention() -> None:
    counts = sorted({1, THREADS, 4 * THREADS})
    header("Decode on a busy machine", "Busy processes", *(f"Threads: {n}" for n in counts))
    models = [moekit.load(threads=count) for count in counts]
    for busy in sorted({0, 1, THREADS}):
        others = [subprocess.Popen([sys.executable, "-c", "while 1: pass"]) for _ in range(busy)]
        try:
            row(busy, *(f"{measure_throughput(llm, BenchmarkCase(), 3)[0]:.1f}" for llm in models))
        finally:
            for other in others:
                other.kill()
                other.wait()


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

    bandwidth, products, _ = measure_cpu_roofline(THREADS)
    print(f"{THREADS} threads: {bandwidth / 1e9:.0f} GB/s, {products / 1e9:.0f} G multiply-adds/s")
    peers = [LlamaCpp(args.llama, THREADS), IkLlamaCpp(args.ik, THREADS)]
    for part in args.only:
        if part == "start":
            start_up()
        elif part == "busy":
            contention()
        else:
            speed(part, peers[part in SHAPES :], args)


if __name__ == "__main__":
    main()
