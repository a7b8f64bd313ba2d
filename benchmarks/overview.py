"""Every feature through every interface, and shapes and depths that the kernels were not tuned on.

Each is shown beside this machine's limit. `compare.py` and the others have the peers.

python benchmarks/overview.py TEXT
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import httpx2
from serving import serving
from shapes import SHAPES, TUNED
from tables import header, row

import moekit
from moekit.backends.cpu import jit
from moekit.bench.cases import (
    BenchmarkCase,
    estimate_max_throughput,
    measure_roofline,
    measure_throughput,
)
from moekit.bench.random_model import build_random_llm, truncate_layers
from moekit.engine.args import EngineArgs

COMMAND = sys.executable, "-m", "moekit"
NUMBERS = {"type": "array", "items": {"type": "integer", "maximum": 99}, "minItems": 1000}
SAMPLED = {"temperature": 1, "speculate": False, "ignore_eos": True}
FLAGS = "--raw", "--temperature", 1, "--no-speculate", "--ignore-eos"


class Job(NamedTuple):
    name: str
    size: str
    python: Callable[[], object]
    command: tuple[object, ...] | None
    body: dict | None = None  # for /v1/completions
    bound: float | None = None  # seconds


def jobs(llm: moekit.LLM, text: str, folder: Path, scale: int) -> Iterator[Job]:
    placement, numbers = llm.engine.runner.memory_plan, count()
    limits, ids = measure_roofline(placement), llm.tokenizer.encode(text[:200_000])

    def fresh(tokens: int) -> str:
        """It begins unlike any other, so that no cache has it."""
        return f"{time.time_ns() % 10**6}"[::-1] + llm.tokenizer.decode(ids[: tokens - 6])

    def saved(content: str, suffix: str) -> Path:
        (path := folder / f"{scale}-{next(numbers)}{suffix}").write_text(content)
        return path

    def out(suffix: str = "") -> Path:
        return folder / f"out{scale}-{next(numbers)}{suffix}"

    def reading(tokens: int, window: int) -> float:
        return tokens / estimate_max_throughput(
            placement, BenchmarkCase(min(tokens, window), 0), limits
        )

    def generating(name: str, prompts: list[str], tokens: int, bound: float, **more: object) -> Job:
        options = SAMPLED | {"max_tokens": tokens}
        command = "generate", prompts[0], *FLAGS, "--max-tokens", tokens
        command += ("--json-schema", saved(json.dumps(NUMBERS), ".json")) if more else ()
        schema = {"type": "json_schema", "json_schema": {"name": "numbers", "schema": NUMBERS}}
        return Job(
            *name.split(": "),
            lambda: llm.generate(prompts, **options, **more),
            command if len(prompts) == 1 else None,
            options | {"prompt": prompts} | ({"response_format": schema} if more else {}),
            bound,
        )

    n, decoding = (
        400 * scale,
        40
        * scale
        / estimate_max_throughput(placement, BenchmarkCase(output_len=40 * scale), limits),
    )
    yield generating(f"Reading a prompt: {n:,} tokens", [fresh(n)], 1, reading(n, n))
    yield generating(f"Answering: {n // 10} tokens", [fresh(8)], n // 10, decoding)
    name = f"Answering to a schema: {n // 10} tokens"
    yield generating(name, [fresh(8)], n // 10, decoding, json_schema=NUMBERS)
    streams = 4 * scale
    bound = (
        32 * streams / estimate_max_throughput(placement, BenchmarkCase(batch_size=streams), limits)
    )
    yield generating(
        f"A batch: {streams} × 32 tokens", [fresh(8) for _ in range(streams)], 32, bound
    )

    n, analysis, evaluation = 1000 * scale, moekit.analysis, moekit.evaluation
    size, file = f"{n:,} tokens", saved(fresh(n), ".txt")
    command = "routing", file, "--out", out(".html")
    yield Job(
        "Routing report",
        size,
        lambda: analysis.routing(llm, [file]).html(),
        command,
        None,
        reading(n, 512),
    )
    command = "eval", "perplexity", file
    yield Job(
        "Perplexity",
        size,
        lambda: evaluation.perplexity(llm, file),
        command,
        None,
        reading(n, 2048),
    )

    lines = (llm.tokenizer.decode(ids[i * 40 :][:40]) for i in range(12 * scale))
    pairs = (
        dict(zip(("prompt", "chosen", "rejected"), three, strict=True))
        for three in zip(lines, lines, lines, strict=True)
    )
    data = saved("\n".join(map(json.dumps, pairs)), ".jsonl")
    for task, source, size in (
        ("sft", data, f"{4 * scale} examples"),
        ("dpo", data, f"{4 * scale} pairs"),
        ("train", saved(fresh(4 * n), ".txt"), f"{4 * n:,} tokens"),
    ):
        command = task, "--data", source, "--out", out(), "--held-out", 0
        run = getattr(moekit, task)
        yield Job(f"`{task}`", size, lambda r=run, s=source: r(s, out(), held_out=0), command)
    if scale == 1:
        command, model = ("convert", "--weights", "q4", "--out", out(".gguf")), moekit.DEFAULT_MODEL
        yield Job(
            "`convert` to `q4`",
            "GGUF",
            lambda: moekit.convert(model, out(".gguf"), weights="q4"),
            command,
        )


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def on_the_command_line(arguments: tuple[object, ...]) -> str:
    """GNU time's figure for memory, since a child's own would include this process's."""
    command = ["time", "-f", "%e %M", *COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    taken, kibibytes = map(float, done.stderr.split()[-2:])
    return f"{taken:.1f} ({kibibytes * 1024 / 1e9:.1f} GB)"


def features(text: str) -> None:
    llm = moekit.load(device="cpu")
    llm.logits([0] * 512)
    header("Seconds", "Feature", "Size", "Limit", "Python", "HTTP", "Command line, with its start")
    with tempfile.TemporaryDirectory() as folder, serving(*COMMAND, "serve") as url:

        def post(body: dict) -> None:
            httpx2.post(
                f"{url}/v1/completions", json=body, timeout=600, trust_env=False
            ).raise_for_status()

        post({"prompt": [0] * 512})
        every = [job for scale in (1, 10) for job in jobs(llm, text, Path(folder), scale)]
        order = [job.name for job in every]
        for job in sorted(every, key=lambda job: order.index(job.name)):
            row(
                job.name,
                job.size,
                f"{job.bound:.2f}" if job.bound else "",
                f"{seconds(job.python):.2f}",
                f"{seconds(lambda job=job: post(job.body)):.2f}" if job.body else "",
                on_the_command_line(job.command) if job.command else "",
            )


def beside_the_limit(llm: moekit.LLM, case: BenchmarkCase, repeats: int = 3) -> str:
    placement = llm.engine.runner.memory_plan
    before = estimate_max_throughput(placement, case, measure_roofline(placement))
    rate, _ = measure_throughput(llm, case, repeats)
    after = estimate_max_throughput(placement, case, measure_roofline(placement))
    return f"{rate:,.1f} ({2 * rate / (before + after):.0%})"


def shapes() -> None:
    cases = (
        BenchmarkCase(512, 0),
        BenchmarkCase(output_len=32),
        BenchmarkCase(output_len=16, batch_size=16),
    )
    header(
        "Tokens a second (of the limit)", "Four layers in `q4`", "Kernels", *(c.name for c in cases)
    )
    forms = [form.name for form in jit.supported_isas()]
    for name in (name for name in SHAPES if name not in TUNED):
        for form in dict.fromkeys([forms[0], *{"avx2"}.intersection(forms)]):
            os.environ["MOEKIT_ISA"] = form
            llm = build_random_llm(
                replace(truncate_layers(SHAPES[name], 4), max_position_embeddings=4096),
                EngineArgs("q4", "cpu"),
            )
            row(name, form, *(beside_the_limit(llm, case) for case in cases))
            del llm, os.environ["MOEKIT_ISA"]


def depth() -> None:
    llm, tokens = moekit.load(device="cpu"), 32768 - 64
    placement, prompt = llm.engine.runner.memory_plan, [i * 7919 % 49000 for i in range(tokens)]
    header("Granite in `q8` at 32k", "Case", "Tokens a second", "Of the limit")
    for case in (BenchmarkCase(tokens, 0), BenchmarkCase(tokens)):
        taken = seconds(
            lambda c=case: llm.generate(prompt, max_tokens=c.output_len or 1, **SAMPLED)
        )
        rate = (case.output_len or tokens) / taken
        row(
            case.name,
            f"{rate:,.1f}",
            f"{rate / estimate_max_throughput(placement, case, measure_roofline(placement)):.0%}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="of 200 kB or more")
    parts = {
        "features": lambda: features(args.text.read_text("utf-8-sig")),
        "shapes": shapes,
        "depth": depth,
    }
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    for part in args.only:
        parts[part]()


if __name__ == "__main__":
    main()
