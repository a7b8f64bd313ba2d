"""`moekit routing`: a report on how a model routes tokens to its experts."""

import logging
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from typer import Argument, Option

from moekit.cli.datasets import open_dataset
from moekit.cli.formatting import format_model_identity, format_number, print_json, print_table
from moekit.cli.model_options import ModelOptions
from moekit.cli.options import (
    ColumnsOption,
    IgnoreColumnsOption,
    JsonFlag,
    OverwriteFlag,
    option_group,
)
from moekit.errors import MoekitError, require_extra
from moekit.utils import console
from moekit.utils.output_paths import find_unused_path, require_output_path, stage_output

logger = logging.getLogger(__name__)

CHOICES = ("first", "any")
"""The report compares tokens by their first expert, and by any expert in common."""


@option_group("model_options", ModelOptions, exclude=("context",))
def routing(
    files: Annotated[
        list[str],
        Argument(
            help="The files or folders to analyse, each as one domain, or a single saved trace.",
            show_default=False,
        ),
    ],
    model_options: ModelOptions,
    out: Annotated[
        Path | None,
        Option(
            help="Write the HTML report to this file. The default is routing.html, or no report "
            "with --json."
        ),
    ] = None,
    window: Annotated[
        int | None,
        Option(min=2, help="Cut documents into windows of this many tokens. The default is 512."),
    ] = None,
    max_tokens: Annotated[
        int | None, Option(min=2, help="Read at most this many tokens of each domain.")
    ] = None,
    columns: ColumnsOption = None,
    ignore_columns: IgnoreColumnsOption = None,
    against: Annotated[
        str | None,
        Option(help="Compare with another weight format, another model or a saved trace."),
    ] = None,
    save_trace: Annotated[
        Path | None, Option(help="Save a trace of each token's experts to this file.")
    ] = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Analyse how tokens are routed to experts, and write an HTML report."""
    if out is None and not as_json:
        out = find_unused_path(Path("routing.html"))
    paths = [Path(name).resolve() for name in (out, save_trace, against, *files) if name]
    if any(paths.count(path.resolve()) > 1 for path in (out, save_trace) if path):
        raise MoekitError("A file that is to be written is named twice. Use another name.")
    for path in (out, save_trace):
        require_output_path(path, overwrite)
    if out:
        with require_extra("analysis"):
            import plotly  # noqa: F401
    from moekit import analysis
    from moekit.analysis.traces import is_trace

    reads_trace = any(map(is_trace, files))
    if reads_trace and (len(files) > 1 or (against and not is_trace(against))):
        raise MoekitError(
            "A trace must be given alone, or against another trace. To compare a model with it, "
            "give it as --against."
        )
    domains = [] if reads_trace else [open_dataset(file, columns, ignore_columns) for file in files]
    model_options.to_engine_args()  # a bad option is refused even if no model is loaded
    max_model_len = 8 * ((window or 512) + 1)  # eight windows, each with its BOS
    source = files[0] if reads_trace else model_options.load(max_model_len)
    comparison = (
        against
        if against is None or is_trace(against)
        else model_options.load_comparison_model(against, max_model_len)
    )
    with console.progress_counter("Tracing", "tokens") as advance:
        report = analysis.routing(
            source,
            domains,
            against=comparison,
            window=window,
            max_tokens=max_tokens,
            save_trace=save_trace,
            overwrite=overwrite,
            advance=advance,
        )
    try:
        if out:
            with stage_output(out, overwrite) as staged:
                staged.write_text(report.html(), "utf-8")
    finally:  # print the numbers even if the report cannot be written
        if as_json:
            print_json(report.numbers)
        else:
            _print_summary(report.numbers)
    if out:
        logger.info(f"Wrote {out}")


def _print_summary(stats: dict[str, Any]) -> None:
    print(
        f"{format_model_identity(stats)}: {stats['chosen']} of {stats['experts']} experts, "
        f"in windows of {stats['window']:,}\n"
    )
    _print_repeats(stats)
    _print_load(stats)
    if comparison := stats.get("comparison"):
        _print_comparison(comparison)


def _print_repeats(stats: dict[str, Any]) -> None:
    """Print how often consecutive tokens share experts, in the first, middle and last layers."""
    layers = stats["layers"]
    indices = sorted({0, (len(layers) - 1) // 2, len(layers) - 1})
    columns = [(choice, index) for choice in CHOICES for index in indices]
    rows = []
    for domain in stats["domains"]:
        rates = [format_number(domain["repeats"][choice][index]) for choice, index in columns]
        rows.append([domain["name"], f"{domain['tokens']:,}", *rates])
    baseline = [format_number(stats["random_repeats"][choice]) for choice, _ in columns]
    rows.append(["random", "", *baseline])
    titles = [f"{choice} L{layers[index]}" for choice, index in columns]
    print_table(["Repeats", "tokens", *titles], rows)


def _print_load(stats: dict[str, Any]) -> None:
    layers = stats["layers"]
    num_experts = stats["experts"]
    peak_load, peak_layer = max(zip(map(max, stats["load"]), layers, strict=True))
    num_dead = sum(map(len, stats["dead_experts"]))
    print(
        f"\nThe busiest expert, in layer {peak_layer}, has {peak_load * num_experts:.1f}× an even "
        f"share. {num_dead} of {len(layers) * num_experts:,} are dead."
    )
    by_token = fmean(stats["explained_by_token"])
    by_domain = fmean(stats["explained_by_domain"])
    print(f"The token explains {by_token:.0%} of the first choice, and the domain {by_domain:.0%}.")
    imbalance = ", ".join(
        f"{fmean(ratios):.2f}× on {num_devices}"
        for num_devices, ratios in stats["device_imbalance"].items()
    )
    print(f"The busiest device has {imbalance or 'all the load'}.")


def _print_comparison(comparison: dict[str, Any]) -> None:
    rows = []
    for domain in comparison["domains"]:
        agreement = [format_number(fmean(domain["agreement"][choice])) for choice in CHOICES]
        largest_change = 100 * max(domain["largest_share_difference"])
        rows.append([domain["name"], *agreement, f"{largest_change:.2f} points"])
    print(f"\nAgainst {format_model_identity(comparison['with'])}:")
    print_table(["", "same first choice", "experts in common", "largest change of a share"], rows)
