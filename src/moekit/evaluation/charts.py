"""The papers' figures, as PNG, SVG or PDF."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moekit.errors import MoekitError, require_extra
from moekit.evaluation.suite import PAPER_MODELS
from moekit.utils.files import atomic_replace
from moekit.utils.output_paths import require_output_path

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#555555")
"""Okabe and Ito's, for the colour-blind. Markers differ too."""
MARKERS = "osD^vPX"

Result = dict[str, Any]


def check_chart_path(path: Path | None, overwrite: bool) -> None:
    """Before the work that it is to show."""
    if path is None:
        return
    with require_extra("eval"):
        import matplotlib  # noqa: F401
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise MoekitError(f"Cannot draw {path}. End its name with .png, .svg or .pdf.")
    require_output_path(path, overwrite)


@contextmanager
def open_figure(path: Path, title: str, count: int = 1, columns: int = 4) -> Iterator[list[Any]]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows, columns = -(-count // columns), min(count, columns)
    style = {"axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False}
    with rc_context(style | {"legend.frameon": False, "legend.fontsize": 9}):
        figure = Figure((max(4.2 * columns, 6), 3.4 * rows + 0.3), layout="constrained")
        figure.suptitle(title, fontsize=11)
        yield [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
        with atomic_replace(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=130)


def get_series_style(index: int) -> dict[str, str]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def format_title(result: Result) -> str:
    return f"{Path(result['adapter'] or result['model']).name}, {result['weights']}"


def draw_perplexity(results: Sequence[Result], path: Path) -> None:
    windows = [each["window"] for each in results]
    with open_figure(path, format_title(results[0])) as (axes,):
        axes.plot(windows, [each["perplexity"] for each in results], **get_series_style(0))
        axes.set(xscale="log", xlabel="Context, in tokens", ylabel="Perplexity")
        axes.set_xticks(windows, [f"{window:,}" for window in windows])
        axes.minorticks_off()


def draw_passkey(result: Result, path: Path) -> None:
    title = f"Passkey: {format_title(result)}, {result['trials']} trial(s) a cell"
    with open_figure(path, title) as (axes,):
        by_depth = list(zip(*result["grid"], strict=True))
        axes.imshow(by_depth, cmap="cividis", vmin=0, vmax=1, aspect="auto", origin="lower")
        for row, shares in enumerate(by_depth):
            for column, share in enumerate(shares):
                ink = "black" if share > 0.5 else "white"
                axes.text(column, row, f"{share:.0%}", ha="center", va="center", color=ink)
        axes.set_xticks(range(len(result["lengths"])), [f"{n:,}" for n in result["lengths"]])
        axes.set_yticks(range(len(by_depth)), [f"{depth:.0%}" for depth in result["depths"]])
        axes.set(xlabel="Length, in tokens", ylabel="Depth of the key")


def draw_tasks(result: Result, path: Path) -> None:
    """Score against active parameters: Figure 3 of the Mixtral paper."""
    title = "Scores against active parameters. The other models' are the Mixtral paper's."
    with open_figure(path, title, len(result["tasks"]), 3) as every:
        for axes, (name, task) in zip(every, result["tasks"].items(), strict=True):
            for index, family in enumerate(("Llama", "Mi"), 1):
                names = sorted(
                    (m for m in task["paper"] if m.startswith(family)), key=PAPER_MODELS.__getitem__
                )
                points = (
                    [PAPER_MODELS[m] / 1e9 for m in names],
                    [100 * task["paper"][m] for m in names],
                )
                label = "Llama 2" if family == "Llama" else "Mistral 7B, Mixtral 8x7B"
                axes.plot(*points, label=label if names else None, **get_series_style(index))
            whisker = task["interval"] and [
                [100 * abs(end - task["score"])] for end in task["interval"]
            ]
            ours = result["active_parameters"] / 1e9, 100 * task["score"]
            axes.errorbar(
                *ours, whisker, label=format_title(result), linestyle="", **get_series_style(0)
            )
            axes.set(xscale="log", xlabel="Active parameters, in billions", ylim=(0, 100))
            axes.set(title=f"{name}, {task['samples']:,} questions", ylabel=f"{task['metric']}, %")
            axes.xaxis.set_major_formatter("{x:g}")
        every[0].legend()


def draw_ablations(results: dict[str, Result], path: Path) -> None:
    """Figures 4 and 5 of DeepSeekMoE, for one model or several."""
    with open_figure(path, "Loss with other experts, and no retraining", 2) as (left, right):
        for index, (name, result) in enumerate(results.items()):
            disabled, chosen, swap = result["disabled"], result["chosen"], result["without_shared"]
            shares = [100 * each["count"] / result["experts"] for each in disabled]
            left.plot(
                shares, [each["loss"] for each in disabled], label=name, **get_series_style(index)
            )
            right.plot(
                [c["count"] for c in chosen], [c["loss"] for c in chosen], **get_series_style(index)
            )
            if swap:
                hollow = get_series_style(index) | {"markerfacecolor": "none", "linestyle": ""}
                right.plot(*(point := (swap["count"], swap["loss"])), **hollow)
                beside = {"xytext": (-8, -3), "textcoords": "offset points", "ha": "right"}
                right.annotate("Shared swapped for routed", point, fontsize=9, **beside)
        left.set(xlabel="Best routed experts disabled, %", ylabel="Loss, in nats")
        right.set(xlabel="Routed experts chosen", ylabel="Loss, in nats")
        right.xaxis.get_major_locator().set_params(integer=True)
        left.legend()
