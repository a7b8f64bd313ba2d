"""DeepSeekMoE's comparison of architectures at equal size, and its ablations, on your corpus.

    python recipes/architectures.py --data CORPUS --eval-data OTHER_TEXT --out runs

Stopped, it resumes. Edit a copy of architectures.toml to scale it up.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import moekit
from moekit.evaluation import charts
from moekit.evaluation.intervals import RatioEstimator
from moekit.training.args import resolve_options

ARCHITECTURES = {
    "Dense": {"architecture": "dense"},
    "Hash": {"architecture": "hash"},
    "Switch": {"architecture": "switch"},
    "GShard": {"architecture": "gshard"},
    "DeepSeekMoE, none shared": {"architecture": "deepseek", "shared_experts": 0},
    "DeepSeekMoE": {"architecture": "deepseek"},
}
ABLATED = ("GShard", "DeepSeekMoE")


def folder_of(out: Path, name: str, seed: int) -> Path:
    return out / f"{name.lower().replace(', ', '-').replace(' ', '-')}-{seed}"


def curve(folder: Path) -> np.ndarray:
    """Tokens, seconds and the held-out loss, at each time that it was taken."""
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    tokens = np.cumsum([step["tokens"] for step in steps])
    # The median speed, so that a moment's disturbance is not held against an architecture.
    seconds = tokens / np.median([step["tokens_per_second"] for step in steps])
    return np.array(
        [(tokens[n], seconds[n], s["eval_loss"]) for n, s in enumerate(steps) if "eval_loss" in s]
    ).T


def over_seeds(values: list[float]) -> str:
    clusters = RatioEstimator()
    for value in values:
        clusters.add(np.array(value), 1)
    return "{:.3f} ± {:.3f}".format(*clusters.estimate())


def compare(curves: dict[str, list[np.ndarray]], path: Path) -> None:
    budget = min(seconds[-1] for runs in curves.values() for _, seconds, _ in runs)
    print(f"| Held-out loss | At equal tokens | After {budget:.0f} s | Tokens a second |")
    print("|---|---|---|---|")
    with charts.open_figure(
        path, "Architectures of equal size: the mean over seeds, and their range", 2
    ) as panels:
        for index, (name, runs) in enumerate(curves.items()):
            at_end = over_seeds([losses[-1] for *_, losses in runs])
            in_time = over_seeds(
                [np.interp(budget, seconds, losses) for _, seconds, losses in runs]
            )
            (tokens, seconds, mean), losses = np.mean(runs, 0), np.array(runs)[:, 2]
            print(f"| {name} | {at_end} | {in_time} | {tokens[-1] / seconds[-1]:,.0f} |")
            late = tokens >= tokens[-1] / 4
            for axes, x in zip(panels, (tokens[late] / 1e6, seconds[late]), strict=True):
                axes.plot(x, mean[late], label=name, markersize=3, **charts.get_series_style(index))
                spread = losses.min(0)[late], losses.max(0)[late]
                axes.fill_between(
                    x,
                    *spread,
                    color=charts.get_series_style(index)["color"],
                    alpha=0.15,
                    linewidth=0,
                )
        panels[0].set(xlabel="Millions of tokens", ylabel="Held-out loss, in nats")
        panels[1].set(xlabel="Seconds of training")
        panels[0].legend()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", required=True)
    parser.add_argument("--eval-data", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--recipe", type=Path, default=Path(__file__).with_suffix(".toml"))
    args = parser.parse_args()

    curves, tokenizer = {name: [] for name in ARCHITECTURES}, None
    for seed in range(args.seeds):
        for name, settings in ARCHITECTURES.items():
            folder = folder_of(args.out, name, seed)
            shared = {"recipe": args.recipe, "eval_data": args.eval_data, "tokenizer": tokenizer}
            moekit.train(args.data, folder, seed=seed, **shared, **settings)
            curves[name].append(curve(folder))
            tokenizer = tokenizer or folder
    compare(curves, args.out / "comparison.png")

    window, ablations = resolve_options({"recipe": args.recipe})["context"], {}
    for name in ABLATED:
        llm = moekit.load(folder_of(args.out, name, 0))
        ablations[name] = moekit.analysis.ablate(
            llm, args.eval_data, window=window, max_tokens=None
        )
    charts.draw_ablations(ablations, args.out / "ablations.png")
    (args.out / "ablations.json").write_text(json.dumps(ablations, indent=2))


if __name__ == "__main__":
    main()
