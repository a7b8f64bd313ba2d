"""Mean KL divergence from `f32`, in nats, over the first windows of a text.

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

    exact = moekit.load(args.model, "f32", context=args.length)
    rounded = {name: moekit.load(args.model, name, context=args.length) for name in args.weights}
    ids = exact.tokenizer.encode(args.text.read_text("utf-8-sig"))[: args.windows * args.length]
    divergences, agreements = ({name: [] for name in rounded} for _ in range(2))
    for window in torch.tensor(ids).split(args.length):
        p = exact.logits(window).log_softmax(-1)
        for name, llm in rounded.items():
            q = llm.logits(window).log_softmax(-1)
            divergences[name].append((p.exp() * (p - q)).sum(-1))
            agreements[name].append(p.argmax(-1) == q.argmax(-1))

    print("| Weights | Mean KL | Same top token |\n|---|---|---|")
    for name in rounded:
        kl, same = torch.cat(divergences[name]).mean(), torch.cat(agreements[name]).float().mean()
        print(f"| `{name}` | {kl:.4f} | {same:.1%} |")


if __name__ == "__main__":
    main()
