"""Charts of evaluation results in the style of the papers' figures, as PNG, SVG or PDF."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moekit.errors import MoekitError, require_extra
from moekit.evaluation.suite import PAPER_MODELS
from moekit.utils.files import atomic_replace
from moekit.utils.output_paths import require_output_path

COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#555555")
"""Okabe and Ito's palette, which colour-blind readers can tell apart. Markers differ too."""
MARKERS = "osD^vPX"

PAPER_SERIES = {"Llama": "Llama 2", "Mi": "Mistral 7B, Mixtral 8x7B"}
"""The label of each line through the paper's models, by the prefix of their names."""

Result = dict[str, Any]


def check_chart_path(path: Path | None, overwrite: bool) -> None:
    """Refuse a chart that could not be saved. Call this before the evaluation runs."""
    if path is None:
        return
    with require_extra("eval"):
        import matplotlib  # noqa: F401
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise MoekitError(f"Cannot draw {path}. End its name with .png, .svg or .pdf.")
    require_output_path(path, overwrite)


@contextmanager
def open_figure(
    path: Path, title: str, num_panels: int = 1, columns: int = 4
) -> Iterator[list[Any]]:
    """Yield the axes of each panel, and then save the figure atomically."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = math.ceil(num_panels / columns)
    columns = min(num_panels, columns)
    style = {"axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False}
    with rc_context(style | {"legend.frameon": False, "legend.fontsize": 9}):
        figure = Figure((max(4.2 * columns, 6), 3.4 * rows + 0.3), layout="constrained")
        figure.suptitle(title, fontsize=11)
        yield [figure.add_subplot(rows, columns, index + 1) for index in range(num_panels)]
        with atomic_replace(path) as staged:
            figure.savefig(staged, format=path.suffix[1:].lower(), dpi=130)


def get_series_style(index: int) -> dict[str, str]:
    return {"color": COLORS[index % len(COLORS)], "marker": MARKERS[index % len(MARKERS)]}


def format_title(result: Result) -> str:
    return f"{Path(result['adapter'] or result['model']).name}, {result['weights']}"


def draw_perplexity(results: Sequence[Result], path: Path) -> None:
    """Plot perplexity against the window's length."""
    windows = [result["window"] for result in results]
    with open_figure(path, format_title(results[0])) as (axes,):
        axes.plot(windows, [result["perplexity"] for result in results], **get_series_style(0))
        axes.set(xscale="log", xlabel="Context, in tokens", ylabel="Perplexity")
        axes.set_xticks(windows, [f"{window:,}" for window in windows])
        axes.minorticks_off()


def draw_passkey(result: Result, path: Path) -> None:
    """Draw a heat map of passkey accuracy by the prompt's length and the key's depth."""
    title = f"Passkey: {format_title(result)}, {result['trials']} trial(s) a cell"
    with open_figure(path, title) as (axes,):
        by_depth = list(zip(*result["grid"], strict=True))
        axes.imshow(by_depth, cmap="cividis", vmin=0, vmax=1, aspect="auto", origin="lower")
        for row, accuracies in enumerate(by_depth):
            for column, accuracy in enumerate(accuracies):
                color = "black" if accuracy > 0.5 else "white"
                axes.text(column, row, f"{accuracy:.0%}", ha="center", va="center", color=color)
        axes.set_xticks(range(len(result["lengths"])), [f"{n:,}" for n in result["lengths"]])
        axes.set_yticks(range(len(by_depth)), [f"{depth:.0%}" for depth in result["depths"]])
        axes.set(xlabel="Length, in tokens", ylabel="Depth of the key")


def draw_tasks(result: Result, path: Path) -> None:
    """Plot each score against active parameters, as in Figure 3 of the Mixtral paper."""
    title = "Scores against active parameters. The other models' are the Mixtral paper's."
    with open_figure(path, title, len(result["tasks"]), 3) as panels:
        for axes, (name, task) in zip(panels, result["tasks"].items(), strict=True):
            for index, (prefix, label) in enumerate(PAPER_SERIES.items(), 1):
                models = [model for model in task["paper"] if model.startswith(prefix)]
                models.sort(key=PAPER_MODELS.__getitem__)
                sizes = [PAPER_MODELS[model] / 1e9 for model in models]
                scores = [100 * task["paper"][model] for model in models]
                axes.plot(sizes, scores, label=label if models else None, **get_series_style(index))
            error_bar = None
            if task["interval"]:
                error_bar = [[100 * abs(end - task["score"])] for end in task["interval"]]
            size = result["active_parameters"] / 1e9
            style = get_series_style(0) | {"label": format_title(result), "linestyle": ""}
            axes.errorbar(size, 100 * task["score"], error_bar, **style)
            axes.set(xscale="log", xlabel="Active parameters, in billions", ylim=(0, 100))
            axes.set(title=f"{name}, {task['samples']:,} questions", ylabel=f"{task['metric']}, %")
            axes.xaxis.set_major_formatter("{x:g}")
        panels[0].legend()


def draw_ablations(results: dict[str, Result], path: Path) -> None:
    """Draw Figures 4 and 5 of the DeepSeekMoE paper, for one model or several."""
    with open_figure(path, "Loss with other experts, and no retraining", 2) as (left, right):
        for index, (name, result) in enumerate(results.items()):
            style = get_series_style(index)
            percentages = [100 * run["count"] / result["experts"] for run in result["disabled"]]
            left.plot(percentages, [run["loss"] for run in result["disabled"]], label=name, **style)
            top_ks = [run["count"] for run in result["chosen"]]
            right.plot(top_ks, [run["loss"] for run in result["chosen"]], **style)
            if without_shared := result["without_shared"]:
                point = without_shared["count"], without_shared["loss"]
                right.plot(*point, markerfacecolor="none", linestyle="", **style)
                beside = {"xytext": (-8, -3), "textcoords": "offset points", "ha": "right"}
                right.annotate("Shared swapped for routed", point, fontsize=9, **beside)
        left.set(xlabel="Best routed experts disabled, %", ylabel="Loss, in nats")
        right.set(xlabel="Routed experts chosen", ylabel="Loss, in nats")
        right.xaxis.get_major_locator().set_params(integer=True)
        left.legend()
