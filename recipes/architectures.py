"""Repeat DeepSeekMoE's comparison of architectures at equal size, and its ablations, on a corpus.

    python recipes/architectures.py --data CORPUS --eval-data OTHER_TEXT --out runs

If it is stopped, the same command resumes it. To scale it up, edit a copy of architectures.toml.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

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
ABLATED_ARCHITECTURES = ("GShard", "DeepSeekMoE")


class LossCurve(NamedTuple):
    """The tokens and time used so far, and the held-out loss, at each evaluation of a run."""

    tokens: np.ndarray
    seconds: np.ndarray
    losses: np.ndarray


def get_run_folder(out: Path, name: str, seed: int) -> Path:
    slug = name.lower().replace(", ", "-").replace(" ", "-")
    return out / f"{slug}-{seed}"


def read_loss_curve(folder: Path) -> LossCurve:
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    tokens = np.cumsum([step["tokens"] for step in steps])
    # The median speed is used, so that a brief disturbance is not held against an architecture.
    seconds = tokens / np.median([step["tokens_per_second"] for step in steps])
    evaluated = [index for index, step in enumerate(steps) if "eval_loss" in step]
    losses = np.array([steps[index]["eval_loss"] for index in evaluated])
    return LossCurve(tokens[evaluated], seconds[evaluated], losses)


def average_curves(curves: list[LossCurve]) -> LossCurve:
    return LossCurve(*np.mean(curves, axis=0))


def format_mean(values: list[float]) -> str:
    """Format the mean over the seeds, with its confidence interval."""
    estimator = RatioEstimator()
    for value in values:
        estimator.add(np.array(value), 1)
    return "{:.3f} ± {:.3f}".format(*estimator.estimate())


def print_comparison(curves_by_name: dict[str, list[LossCurve]]) -> None:
    """Print the held-out loss at equal tokens, and at the time when the fastest run finished."""
    budget = min(curve.seconds[-1] for curves in curves_by_name.values() for curve in curves)
    print(f"| Held-out loss | At equal tokens | After {budget:.0f} s | Tokens a second |")
    print("|---|---|---|---|")
    for name, curves in curves_by_name.items():
        at_end = format_mean([curve.losses[-1] for curve in curves])
        at_budget = format_mean([np.interp(budget, each.seconds, each.losses) for each in curves])
        mean = average_curves(curves)
        print(f"| {name} | {at_end} | {at_budget} | {mean.tokens[-1] / mean.seconds[-1]:,.0f} |")


def plot_comparison(curves_by_name: dict[str, list[LossCurve]], path: Path) -> None:
    """Plot the last three quarters of the loss curves against tokens and against time."""
    title = "Architectures of equal size: the mean over seeds, and their range"
    with charts.open_figure(path, title, 2) as (token_axes, time_axes):
        for index, (name, curves) in enumerate(curves_by_name.items()):
            mean = average_curves(curves)
            is_shown = mean.tokens >= mean.tokens[-1] / 4
            losses = np.array([curve.losses[is_shown] for curve in curves])
            style = charts.get_series_style(index)
            band_style = {"color": style["color"], "alpha": 0.15, "linewidth": 0}
            for axes, x in ((token_axes, mean.tokens / 1e6), (time_axes, mean.seconds)):
                axes.plot(x[is_shown], mean.losses[is_shown], label=name, markersize=3, **style)
                axes.fill_between(x[is_shown], losses.min(0), losses.max(0), **band_style)
        token_axes.set(xlabel="Millions of tokens", ylabel="Held-out loss, in nats")
        time_axes.set(xlabel="Seconds of training")
        token_axes.legend()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", required=True, help="The text to train on.")
    parser.add_argument("--eval-data", required=True, help="The held-out text.")
    parser.add_argument("--out", type=Path, required=True, help="The folder for runs and charts.")
    parser.add_argument("--seeds", type=int, default=3, help="The runs of each architecture.")
    parser.add_argument(
        "--recipe",
        type=Path,
        default=Path(__file__).with_suffix(".toml"),
        help="The training options that all runs share.",
    )
    args = parser.parse_args()

    curves_by_name = {name: [] for name in ARCHITECTURES}
    tokenizer = None  # The first run trains a tokenizer, and the others reuse it.
    for seed in range(args.seeds):
        for name, options in ARCHITECTURES.items():
            folder = get_run_folder(args.out, name, seed)
            shared = {"recipe": args.recipe, "eval_data": args.eval_data, "tokenizer": tokenizer}
            moekit.train(args.data, folder, seed=seed, **shared, **options)
            curves_by_name[name].append(read_loss_curve(folder))
            tokenizer = tokenizer or folder
    print_comparison(curves_by_name)
    plot_comparison(curves_by_name, args.out / "comparison.png")

    window = resolve_options({"recipe": args.recipe})["context"]
    ablations = {}
    for name in ABLATED_ARCHITECTURES:
        llm = moekit.load(get_run_folder(args.out, name, seed=0))
        ablations[name] = moekit.analysis.ablate(
            llm, args.eval_data, window=window, max_tokens=None
        )
    charts.draw_ablations(ablations, args.out / "ablations.png")
    (args.out / "ablations.json").write_text(json.dumps(ablations, indent=2))


if __name__ == "__main__":
    main()
