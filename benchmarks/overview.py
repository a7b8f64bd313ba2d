"""Time every feature through every interface, and shapes and contexts that were not tuned for.

Each time is shown beside this machine's roofline. Other benchmarks compare with other engines.

python benchmarks/overview.py TEXT
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
from serving import run_server
from shapes import SHAPES, TUNED_SHAPES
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
SCHEMA = {"type": "array", "items": {"type": "integer", "maximum": 99}, "minItems": 1000}
SAMPLING: dict[str, Any] = {"temperature": 1, "speculate": False, "ignore_eos": True}
SAMPLING_FLAGS = "--raw", "--temperature", 1, "--no-speculate", "--ignore-eos"


class Workload(NamedTuple):
    """One use of a feature, through each interface that has it."""

    name: str
    size: str
    python: Callable[[], object]
    command: Sequence[object] | None
    http_body: dict[str, Any] | None = None  # This is posted to /v1/completions.
    roofline_seconds: float | None = None


def make_workloads(llm: moekit.LLM, text: str, folder: Path, scale: int) -> Iterator[Workload]:
    plan = llm.engine.runner.memory_plan
    roofline = measure_roofline(plan)
    ids = llm.tokenizer.encode(text[:200_000])
    file_numbers = count()

    def unique_text(num_tokens: int) -> str:
        """It starts with digits from the clock, so that it misses every cache."""
        return f"{time.time_ns() % 10**6}"[::-1] + llm.tokenizer.decode(ids[: num_tokens - 6])

    def write_input(content: str, suffix: str) -> Path:
        path = folder / f"{scale}-{next(file_numbers)}{suffix}"
        path.write_text(content)
        return path

    def output_path(suffix: str = "") -> Path:
        return folder / f"out{scale}-{next(file_numbers)}{suffix}"

    def min_seconds(num_tokens: int, case: BenchmarkCase) -> float:
        return num_tokens / estimate_max_throughput(plan, case, roofline)

    def prefill_seconds(num_tokens: int, window: int) -> float:
        return min_seconds(num_tokens, BenchmarkCase(min(num_tokens, window), 0))

    def generation(
        name: str,
        size: str,
        prompts: list[str],
        max_tokens: int,
        seconds: float,
        schema: Any = None,
    ) -> Workload:
        options = SAMPLING | {"max_tokens": max_tokens}
        body = options | {"prompt": prompts}
        command = ["generate", prompts[0], *SAMPLING_FLAGS, "--max-tokens", max_tokens]
        if schema:
            options["json_schema"] = schema
            json_schema = {"name": "numbers", "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
            command += ["--json-schema", write_input(json.dumps(schema), ".json")]
        python = partial(llm.generate, prompts, **options)
        return Workload(name, size, python, command if len(prompts) == 1 else None, body, seconds)

    input_len = 400 * scale
    seconds = prefill_seconds(input_len, input_len)
    yield generation("Prefill", f"{input_len:,} tokens", [unique_text(input_len)], 1, seconds)

    output_len = 40 * scale
    size = f"{output_len} tokens"
    seconds = min_seconds(output_len, BenchmarkCase(output_len=output_len))
    yield generation("Decode", size, [unique_text(8)], output_len, seconds)
    yield generation("Decode with a schema", size, [unique_text(8)], output_len, seconds, SCHEMA)

    batch_size = 4 * scale
    seconds = min_seconds(32 * batch_size, BenchmarkCase(batch_size=batch_size))
    prompts = [unique_text(8) for _ in range(batch_size)]
    yield generation("A batch", f"{batch_size} × 32 tokens", prompts, 32, seconds)

    num_tokens = 1000 * scale
    file = write_input(unique_text(num_tokens), ".txt")
    # These modules are imported on first use, which must not be timed.
    analysis, evaluation = moekit.analysis, moekit.evaluation
    yield Workload(
        "Routing report",
        f"{num_tokens:,} tokens",
        python=lambda: analysis.routing(llm, [file]).html(),
        command=("routing", file, "--out", output_path(".html")),
        roofline_seconds=prefill_seconds(num_tokens, 512),
    )
    yield Workload(
        "Perplexity",
        f"{num_tokens:,} tokens",
        python=lambda: evaluation.perplexity(llm, file),
        command=("eval", "perplexity", file),
        roofline_seconds=prefill_seconds(num_tokens, 2048),
    )

    lines = [llm.tokenizer.decode(ids[40 * i : 40 * (i + 1)]) for i in range(12 * scale)]
    pairs = [
        {"prompt": lines[i], "chosen": lines[i + 1], "rejected": lines[i + 2]}
        for i in range(0, len(lines), 3)
    ]
    pairs_file = write_input("\n".join(map(json.dumps, pairs)), ".jsonl")
    corpus_file = write_input(unique_text(4 * num_tokens), ".txt")
    for task, data, size in (
        ("sft", pairs_file, f"{len(pairs)} examples"),
        ("dpo", pairs_file, f"{len(pairs)} pairs"),
        ("train", corpus_file, f"{4 * num_tokens:,} tokens"),
    ):
        yield Workload(
            f"`{task}`",
            size,
            python=partial(getattr(moekit, task), data, output_path(), held_out=0),
            command=(task, "--data", data, "--out", output_path(), "--held-out", 0),
        )
    if scale == 1:
        yield Workload(
            "`convert` to `q4`",
            "GGUF",
            python=lambda: moekit.convert(moekit.DEFAULT_MODEL, output_path(".gguf"), weights="q4"),
            command=("convert", "--weights", "q4", "--out", output_path(".gguf")),
        )


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_command(arguments: Sequence[object]) -> str:
    """GNU time measures the peak memory, since a direct child's would include this process's."""
    command = ["time", "-f", "%e %M", *COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds, peak_kib = map(float, done.stderr.split()[-2:])
    return f"{seconds:.1f} ({peak_kib * 1024 / 1e9:.1f} GB)"


def bench_features(text: str) -> None:
    llm = moekit.load(device="cpu")
    llm.logits([0] * 512)
    header(
        "Seconds", "Feature", "Size", "Roofline", "Python", "HTTP", "Command line, with start-up"
    )
    with tempfile.TemporaryDirectory() as folder, run_server(*COMMAND, "serve") as url:

        def post(body: dict[str, Any]) -> None:
            response = httpx2.post(f"{url}/v1/completions", json=body, timeout=600, trust_env=False)
            response.raise_for_status()

        post({"prompt": [0] * 512})
        workloads = [w for scale in (1, 10) for w in make_workloads(llm, text, Path(folder), scale)]
        names = [workload.name for workload in workloads]
        for workload in sorted(workloads, key=lambda workload: names.index(workload.name)):
            body = workload.http_body
            row(
                workload.name,
                workload.size,
                f"{workload.roofline_seconds:.2f}" if workload.roofline_seconds else "",
                f"{time_call(workload.python):.2f}",
                f"{time_call(partial(post, body)):.2f}" if body else "",
                time_command(workload.command) if workload.command else "",
            )


def measure_against_roofline(llm: moekit.LLM, case: BenchmarkCase) -> str:
    plan = llm.engine.runner.memory_plan
    before = estimate_max_throughput(plan, case, measure_roofline(plan))
    rate, _ = measure_throughput(llm, case, 3)
    after = estimate_max_throughput(plan, case, measure_roofline(plan))
    return f"{rate:,.1f} ({2 * rate / (before + after):.0%})"


def bench_untuned_shapes() -> None:
    cases = (
        BenchmarkCase(512, 0),
        BenchmarkCase(output_len=32),
        BenchmarkCase(output_len=16, batch_size=16),
    )
    columns = "Four layers in `q4`", "Kernels", *(case.name for case in cases)
    header("Tokens a second (of the roofline)", *columns)
    best_isa, *other_isas = [isa.name for isa in jit.supported_isas()]
    isas = [best_isa, "avx2"] if "avx2" in other_isas else [best_isa]
    for name, shape in SHAPES.items():
        if name in TUNED_SHAPES:
            continue
        config = replace(truncate_layers(shape, 4), max_position_embeddings=4096)
        for isa in isas:
            os.environ["MOEKIT_ISA"] = isa
            llm = build_random_llm(config, EngineArgs("q4", "cpu"))
            row(name, isa, *[measure_against_roofline(llm, case) for case in cases])
            del llm, os.environ["MOEKIT_ISA"]


def bench_long_context() -> None:
    """The decode finds the prefill's prompt in the prefix cache."""
    llm = moekit.load(device="cpu")
    plan = llm.engine.runner.memory_plan
    input_len = 32768 - 64
    prompt = [i * 7919 % 49000 for i in range(input_len)]
    header("Granite in `q8` at 32k", "Case", "Tokens a second", "Of the roofline")
    for case in (BenchmarkCase(input_len, 0), BenchmarkCase(input_len)):
        generate = partial(llm.generate, prompt, max_tokens=case.output_len or 1, **SAMPLING)
        rate = (case.output_len or input_len) / time_call(generate)
        max_rate = estimate_max_throughput(plan, case, measure_roofline(plan))
        row(case.name, f"{rate:,.1f}", f"{rate / max_rate:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text of 200 kB or more")
    parts: dict[str, Callable[[], None]] = {
        "features": lambda: bench_features(args.text.read_text("utf-8-sig")),
        "shapes": bench_untuned_shapes,
        "depth": bench_long_context,
    }
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    for part in args.only:
        parts[part]()


if __name__ == "__main__":
    main()
