import logging
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from typer import Argument, Context, Option

from moekit import DEFAULT_MODEL
from moekit.cli import options as o
from moekit.cli.formatting import format_model_identity, format_number, print_json, print_table
from moekit.cli.model_options import ModelOptions, open_dataset
from moekit.errors import MoekitError, require_extra
from moekit.utils import console
from moekit.utils.output_paths import find_unused_path, require_output_path, stage_output

logger = logging.getLogger(__name__)


def routing(
    command: Context,
    files: Annotated[
        list[str],
        Argument(help="Each file or folder is a domain. Or one saved trace.", show_default=False),
    ],
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    memory: o.Memory = None,
    expert_parallel: o.ExpertParallel = 1,
    tensor_parallel: o.TensorParallel = 1,
    out: Annotated[
        Path | None, Option(help="The page. By default routing.html, and with --json, none.")
    ] = None,
    window: Annotated[int | None, Option(min=2, help="Tokens that are read together: 512.")] = None,
    max_tokens: Annotated[int | None, Option(min=2, help="Read this many of each domain.")] = None,
    columns: o.ColumnMap = None,
    ignore_columns: o.IgnoreColumns = None,
    against: Annotated[
        str | None, Option(help="Compare with a weight format, another model or a saved trace.")
    ] = None,
    save_trace: Annotated[
        Path | None, Option(help="Keep each token's experts in this file.")
    ] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Show what the routers do with some texts, and write it up as one page."""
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

    is_saved = any(map(is_trace, files))
    if is_saved and (len(files) > 1 or (against and not is_trace(against))):
        raise MoekitError(
            "A trace goes alone, or against another. To compare it, give it as --against."
        )
    domains = [] if is_saved else [open_dataset(command, file) for file in files]
    loader = ModelOptions.from_context(command, max_model_len=8 * ((window or 512) + 1))
    source = files[0] if is_saved else loader.load()
    other = (
        against if against is None or is_trace(against) else loader.load_comparison_model(against)
    )
    with console.progress_counter("Tracing", "tokens") as advance:
        options: dict[str, Any] = {
            "window": window,
            "max_tokens": max_tokens,
            "save_trace": save_trace,
            "overwrite": overwrite,
        }
        report = analysis.routing(source, domains, against=other, advance=advance, **options)
    try:
        if out:
            with stage_output(out, overwrite) as page:
                page.write_text(report.html(), "utf-8")
    finally:  # the numbers are not lost with the page
        (print_json if as_json else _summarise)(report.numbers)
    if out:
        logger.info(f"Wrote {out}")


def _summarise(n: dict[str, Any]) -> None:
    layers, kinds = n["layers"], ("first", "any")
    print(
        f"{format_model_identity(n)}: {n['chosen']} of {n['experts']} experts, in windows of {n['window']:,}\n"
    )
    columns = [
        (kind, i) for kind in kinds for i in sorted({0, (len(layers) - 1) // 2, len(layers) - 1})
    ]
    rows = [
        [
            d["name"],
            f"{d['tokens']:,}",
            *(format_number(d["repeats"][kind][i]) for kind, i in columns),
        ]
        for d in n["domains"]
    ]
    rows.append(["random", "", *(format_number(n["random_repeats"][kind]) for kind, _ in columns)])
    print_table(["Repeats", "tokens", *(f"{kind} L{layers[i]}" for kind, i in columns)], rows)

    busiest, where = max((max(each), layer) for each, layer in zip(n["load"], layers, strict=True))
    token, domain = (fmean(n[f"explained_by_{cause}"]) for cause in ("token", "domain"))
    devices = ", ".join(
        f"{fmean(each):.2f}× on {count}" for count, each in n["device_imbalance"].items()
    )
    print(
        f"\nThe busiest expert, in layer {where}, has {busiest * n['experts']:.1f}× an even share.",
        end=" ",
    )
    print(f"{sum(map(len, n['dead_experts']))} of {len(layers) * n['experts']:,} are dead.")
    print(f"The token explains {token:.0%} of the first choice, and the domain {domain:.0%}.")
    print(f"The busiest device has {devices or 'all the load'}.")
    if comparison := n.get("comparison"):
        print(f"\nAgainst {format_model_identity(comparison['with'])}:")
        print_table(
            ["", "same first choice", "experts in common", "largest change of a share"],
            (
                [
                    d["name"],
                    *(format_number(fmean(d["agreement"][kind])) for kind in kinds),
                    f"{100 * max(d['largest_share_difference']):.2f} points",
                ]
                for d in comparison["domains"]
            ),
        )
