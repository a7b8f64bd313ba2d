"""Mean KL divergence from `f32`, in nats, over the first windows of a text.

As in llama.cpp's `llama-perplexity`, the second half of each window counts. With `--llama`, that
tool measures each GGUF file too, from an unquantised one.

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
from moekit.checkpoint.formats import WEIGHT_FORMATS
from moekit.utils import hardware


def in_llama_cpp(args: argparse.Namespace, files: list[str]) -> dict[str, str]:
    with tempfile.NamedTemporaryFile() as logits:

        def run(file: object, *more: str) -> str:
            sizes = "-c", args.length, "--chunks", args.windows, "-t", hardware.usable_cores()
            command = args.llama / "llama-perplexity", "-m", file, "-f", args.text, *sizes, *more
            arguments = [*map(str, command), "--kl-divergence-base", logits.name]
            done = subprocess.run(arguments, capture_output=True, text=True, check=True)
            return done.stdout + done.stderr

        run(args.unquantised)
        outputs = {file: run(file, "--kl-divergence") for file in files}
    return {f: f"{float(re.search(r'Mean +KLD: +(.*?) ', o)[1]):.3g}" for f, o in outputs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("-m", "--model", default=moekit.DEFAULT_MODEL)
    parser.add_argument("--others", nargs="+", default=["q8", "q4"], help="formats, or models")
    parser.add_argument("--llama", type=Path, help="llama.cpp's binaries")
    parser.add_argument("--unquantised", type=Path, help="with --llama: the model as GGUF")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()
    files = [name for name in args.others if name.endswith(".gguf")]
    theirs = in_llama_cpp(args, files) if args.llama else {}

    def load(name: str) -> moekit.LLM:
        model, weights = (args.model, name) if name in WEIGHT_FORMATS else (name, "auto")
        return moekit.load(model, weights, "cpu", context=args.length)

    exact, rounded = load("f32"), {name: load(name) for name in args.others}
    reader = rounded[files[0]] if files else exact  # whose tokens are llama.cpp's
    ids = reader.tokenizer.encode(args.text.read_text("utf-8-sig"))[: args.windows * args.length]
    divergences, agreements = ({name: [] for name in rounded} for _ in range(2))
    for window in torch.tensor(ids).unfold(0, args.length, args.length):
        p = exact.logits(window).log_softmax(-1)
        for name, llm in rounded.items():
            q = llm.logits(window).log_softmax(-1)
            divergences[name].append((p.exp() * (p - q)).sum(-1))
            agreements[name].append(p.argmax(-1) == q.argmax(-1))

    columns = "In memory", "Mean KL", "In llama.cpp", "Same top token", "KL, whole windows"
    header(args.text.name, "Weights", *columns)
    half = args.length // 2
    for name, llm in rounded.items():
        kl, same = torch.stack(divergences[name]), torch.stack(agreements[name]).float()
        size = f"{llm.engine.runner.memory_plan.weight_bytes / 1e6:,.0f} MB"
        shown = f"{kl[:, half:].mean():.3g}", theirs.get(name, ""), f"{same[:, half:].mean():.1%}"
        row(f"`{Path(name).name}`", size, *shown, f"{kl.mean():.3g}")


if __name__ == "__main__":
    main()
