"""Measure quantised models' mean KL divergence from `f32`, in nats, on the start of a text.

As in llama.cpp's `llama-perplexity`, the second half of each window counts. With `--llama`, that
tool also measures each GGUF file's divergence from an unquantised one.

python benchmarks/quality.py wiki.test.raw --others q8 q4 calibrated/ granite-Q4_K_M.gguf
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import torch
from tables import header, row

import moekit
from moekit.checkpoint.quant_config import WEIGHT_FORMATS
from moekit.utils import hardware


def measure_with_llama_cpp(args: argparse.Namespace, files: list[str]) -> dict[str, str]:
    """Return each file's mean KL divergence, formatted for the table."""
    with tempfile.NamedTemporaryFile() as base_logits:

        def run(file: object, *extra_arguments: str) -> str:
            command = [args.llama / "llama-perplexity", "-m", file, "-f", args.text]
            command += ["-c", args.length, "--chunks", args.windows, "-t", hardware.usable_cores()]
            command += [*extra_arguments, "--kl-divergence-base", base_logits.name]
            done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
            return done.stdout + done.stderr

        run(args.unquantised)  # This writes the logits that the other runs read.
        divergences = {}
        for file in files:
            mean = re.findall(r"Mean +KLD: +(.*?) ", run(file, "--kl-divergence"))[0]
            divergences[file] = f"{float(mean):.3g}"
    return divergences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("-m", "--model", default=moekit.DEFAULT_MODEL)
    parser.add_argument("--others", nargs="+", default=["q8", "q4"], help="formats or models")
    parser.add_argument("--llama", type=Path, help="llama.cpp's binaries")
    parser.add_argument("--unquantised", type=Path, help="with --llama: the model as GGUF")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()
    files = [name for name in args.others if name.endswith(".gguf")]
    llama_cpp_results = measure_with_llama_cpp(args, files) if args.llama else {}

    def load(name: str) -> moekit.LLM:
        model, weights = (args.model, name) if name in WEIGHT_FORMATS else (name, "auto")
        return moekit.load(model, weights, "cpu", context=args.length)

    exact = load("f32")
    quantized = {name: load(name) for name in args.others}
    # A GGUF file's tokenizer gives the same tokens as llama.cpp.
    tokenizer = (quantized[files[0]] if files else exact).tokenizer
    ids = tokenizer.encode(args.text.read_text("utf-8-sig"))[: args.windows * args.length]
    divergences: dict[str, list[torch.Tensor]] = {name: [] for name in quantized}
    agreements: dict[str, list[torch.Tensor]] = {name: [] for name in quantized}
    for window in torch.tensor(ids).unfold(0, args.length, args.length):
        log_p = exact.logits(window).log_softmax(-1)
        for name, llm in quantized.items():
            log_q = llm.logits(window).log_softmax(-1)
            divergences[name].append((log_p.exp() * (log_p - log_q)).sum(-1))
            agreements[name].append(log_p.argmax(-1) == log_q.argmax(-1))

    columns = "In memory", "Mean KL", "In llama.cpp", "Same top token", "KL, whole windows"
    header(args.text.name, "Weights", *columns)
    half = args.length // 2
    for name, llm in quantized.items():
        kl = torch.stack(divergences[name])
        is_same = torch.stack(agreements[name]).float()
        row(
            f"`{Path(name).name}`",
            f"{llm.engine.runner.memory_plan.backend.weight_bytes / 1e6:,.0f} MB",
            f"{kl[:, half:].mean():.3g}",
            llama_cpp_results.get(name, ""),
            f"{is_same[:, half:].mean():.1%}",
            f"{kl.mean():.3g}",
        )


if __name__ == "__main__":
    main()
