"""Mean KL divergence from `f32`, in nats, over the first windows of a text.

As in llama.cpp's `llama-perplexity`, the second half of each window counts.

python benchmarks/quality.py wiki.test.raw
"""

import argparse
from pathlib import Path

import torch

import moekit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("-m", "--model", default=moekit.DEFAULT_MODEL)
    parser.add_argument("--weights", nargs="+", default=["q8", "q4"])
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()

    exact = moekit.load(args.model, "f32", "cpu", context=args.length)
    rounded = {
        name: moekit.load(args.model, name, "cpu", context=args.length) for name in args.weights
    }
    ids = exact.tokenizer.encode(args.text.read_text("utf-8-sig"))[: args.windows * args.length]
    divergences, agreements = ({name: [] for name in rounded} for _ in range(2))
    for window in torch.tensor(ids).unfold(0, args.length, args.length):
        p = exact.logits(window).log_softmax(-1)
        for name, llm in rounded.items():
            q = llm.logits(window).log_softmax(-1)
            divergences[name].append((p.exp() * (p - q)).sum(-1))
            agreements[name].append(p.argmax(-1) == q.argmax(-1))

    print("| Weights | Mean KL | Same top token | KL, whole windows | KL, first position |")
    print("|---" * 5 + "|")
    half = args.length // 2
    for name in rounded:
        kl, same = torch.stack(divergences[name]), torch.stack(agreements[name]).float()
        print(
            f"| `{name}` | {kl[:, half:].mean():.4f} | {same[:, half:].mean():.1%} "
            f"| {kl.mean():.4f} | {kl[:, 0].mean():.2f} |"
        )


if __name__ == "__main__":
    main()
