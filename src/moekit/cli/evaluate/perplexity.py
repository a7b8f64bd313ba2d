"""`moekit eval perplexity`: perplexity, and KL divergence from another model."""

from typing import Annotated, Any

from typer import Option

from moekit.cli.datasets import open_dataset
from moekit.cli.evaluate.options import (
    ChartOption,
    DatasetArgument,
    MaxTokensOption,
    int_list_option,
    parse_int_list,
)
from moekit.cli.formatting import format_number, print_json, print_table
from moekit.cli.model_options import ModelOptions
from moekit.cli.options import (
    ColumnsOption,
    IgnoreColumnsOption,
    JsonFlag,
    OverwriteFlag,
    option_group,
)
from moekit.errors import MoekitError
from moekit.utils import console
from moekit.utils.output_paths import stage_output

# Each column of the table has a key in the result, a title and a format.
SCORE_COLUMNS = (
    ("window", "window", ","),
    ("tokens", "tokens", ","),
    ("perplexity", "perplexity", ".3f"),
    ("loss", "loss", ".4f"),
    ("loss_interval", "±", ".4f"),
    ("bits_per_byte", "bits per byte", ".4f"),
)
COMPARISON_COLUMNS = (("kl", "kl", ".5f"), ("same_top_token", "same top token", ".1%"))


@option_group("model_options", ModelOptions, exclude=("context",))
def perplexity(
    file: DatasetArgument,
    model_options: ModelOptions,
    window: Annotated[
        list[str] | None,
        int_list_option("Score in windows of this many tokens. The default is 2048."),
    ] = None,
    max_tokens: MaxTokensOption = None,
    against: Annotated[
        str | None,
        Option(help="Also report the KL divergence from this weight format or model."),
    ] = None,
    columns: ColumnsOption = None,
    ignore_columns: IgnoreColumnsOption = None,
    out: ChartOption = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure the perplexity of a text, at one or more context lengths."""
    from moekit import evaluation
    from moekit.evaluation import charts

    charts.check_chart_path(out, overwrite)
    data = open_dataset(file, columns, ignore_columns)
    windows = parse_int_list(window) or []
    max_model_len = max([*windows, 8192])
    llm = model_options.load(max_model_len)
    comparison = model_options.load_comparison_model(against, max_model_len) if against else None
    if windows and max(windows) > llm.max_model_len:
        raise MoekitError(
            f"The window is {max(windows):,}. Give 1 to {llm.max_model_len:,} tokens."
        )

    results = []
    for length in sorted(set(windows or [min(llm.max_model_len, 2048)])):
        with console.progress_counter(f"Scoring in windows of {length:,}", "tokens") as advance:
            result = evaluation.perplexity(
                llm, data, window=length, max_tokens=max_tokens, against=comparison, advance=advance
            )
        results.append(result)
    if as_json:
        print_json(results[-1] | {"windows": results})
    else:
        _print_scores(results, has_comparison=comparison is not None)
    if out:
        with stage_output(out, overwrite) as staged:
            charts.draw_perplexity(results, staged)


def _print_scores(results: list[dict[str, Any]], has_comparison: bool) -> None:
    columns = SCORE_COLUMNS + COMPARISON_COLUMNS if has_comparison else SCORE_COLUMNS
    rows = [[format_number(result[key], spec) for key, _, spec in columns] for result in results]
    print_table([title for _, title, _ in columns], rows)
