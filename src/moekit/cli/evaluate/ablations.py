from typing import Annotated, Any

from typer import Context, Option

from moekit import DEFAULT_MODEL
from moekit.cli import options as o
from moekit.cli.evaluate.options import (
    ChartPath,
    DatasetArgument,
    MaxTokens,
    int_list_option,
    parse_int_list,
)
from moekit.cli.formatting import print_json, print_table
from moekit.cli.model_options import ModelOptions, open_dataset
from moekit.utils.output_paths import stage_output


def ablations(
    command: Context,
    file: DatasetArgument,
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    memory: o.Memory = None,
    window: Annotated[int, Option(min=1, help="The length of context.")] = 512,
    max_tokens: MaxTokens = 8192,
    disabled: Annotated[
        list[str] | None, int_list_option("How many of the best to disable.")
    ] = None,
    experts_per_token: Annotated[list[str] | None, int_list_option("How many to choose.")] = None,
    columns: o.ColumnMap = None,
    ignore_columns: o.IgnoreColumns = None,
    out: ChartPath = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """The loss without each token's best experts, with more or fewer, and without shared ones."""
    from moekit import analysis
    from moekit.evaluation import charts

    charts.check_chart_path(out, overwrite)
    data = open_dataset(command, file)
    counts: dict[str, Any] = {
        "disabled": parse_int_list(disabled),
        "experts_per_token": parse_int_list(experts_per_token),
    }
    llm = ModelOptions.from_context(command, max_model_len=window).load()
    result = analysis.ablate(
        llm, data, window=min(window, llm.max_model_len), max_tokens=max_tokens, **counts
    )
    if as_json:
        print_json(result)
    else:
        cases = [(f"best {each['count']} disabled", each) for each in result["disabled"][1:]]
        cases += [(f"{each['count']} chosen", each) for each in result["chosen"]]
        if swap := result["without_shared"]:
            cases.append((f"{swap['count']} chosen, none shared", swap))
        print_table(
            [f"{result['tokens']:,} tokens", "loss", "change"],
            ([name, f"{c['loss']:.4f}", f"{c['loss'] - result['loss']:+.4f}"] for name, c in cases),
        )
    if out:
        with stage_output(out, overwrite) as chart:
            charts.draw_ablations({charts.format_title(result): result}, chart)
