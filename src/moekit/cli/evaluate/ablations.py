"""`moekit eval ablations`: the loss of a model whose routing is changed without retraining."""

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
from moekit.cli.formatting import print_json, print_table
from moekit.cli.model_options import PARALLEL_OPTIONS, ModelOptions
from moekit.cli.options import (
    ColumnsOption,
    IgnoreColumnsOption,
    JsonFlag,
    OverwriteFlag,
    option_group,
)
from moekit.utils.output_paths import stage_output


@option_group("model_options", ModelOptions, exclude=("context", *PARALLEL_OPTIONS))
def ablations(
    file: DatasetArgument,
    model_options: ModelOptions,
    window: Annotated[int, Option(min=1, help="Score in windows of this many tokens.")] = 512,
    max_tokens: MaxTokensOption = 8192,
    disabled: Annotated[
        list[str] | None,
        int_list_option(
            "Disable this many of each token's top experts. The default is 1/16 to 4/16 of the "
            "routed experts."
        ),
    ] = None,
    experts_per_token: Annotated[
        list[str] | None, int_list_option("Route each token to this many experts.")
    ] = None,
    columns: ColumnsOption = None,
    ignore_columns: IgnoreColumnsOption = None,
    out: ChartOption = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure the loss with top experts disabled, another top-k, or no shared experts."""
    from moekit import analysis
    from moekit.evaluation import charts

    charts.check_chart_path(out, overwrite)
    data = open_dataset(file, columns, ignore_columns)
    disabled_counts = parse_int_list(disabled)
    top_k_values = parse_int_list(experts_per_token)
    llm = model_options.load(max_model_len=window)
    result = analysis.ablate(
        llm,
        data,
        window=min(window, llm.max_model_len),
        max_tokens=max_tokens,
        disabled=disabled_counts,
        experts_per_token=top_k_values,
    )
    if as_json:
        print_json(result)
    else:
        _print_losses(result)
    if out:
        with stage_output(out, overwrite) as staged:
            charts.draw_ablations({charts.format_title(result): result}, staged)


def _print_losses(result: dict[str, Any]) -> None:
    cases = [
        (f"best {case['count']} disabled", case) for case in result["disabled"] if case["count"]
    ]
    cases += [(f"{case['count']} chosen", case) for case in result["chosen"]]
    if without_shared := result["without_shared"]:
        cases.append((f"{without_shared['count']} chosen, none shared", without_shared))
    rows = [
        [name, f"{case['loss']:.4f}", f"{case['loss'] - result['loss']:+.4f}"]
        for name, case in cases
    ]
    print_table([f"{result['tokens']:,} tokens", "loss", "change"], rows)
