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
from moekit.cli.formatting import format_number, print_json, print_table
from moekit.cli.model_options import ModelOptions, open_dataset
from moekit.errors import MoekitError
from moekit.utils import console
from moekit.utils.output_paths import stage_output


def perplexity(
    command: Context,
    file: DatasetArgument,
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    memory: o.Memory = None,
    expert_parallel: o.ExpertParallel = 1,
    tensor_parallel: o.TensorParallel = 1,
    window: Annotated[
        list[str] | None, int_list_option("Lengths of context; 2048 by default.")
    ] = None,
    max_tokens: MaxTokens = None,
    against: Annotated[
        str | None, Option(help="Also the KL divergence from this weight format or model.")
    ] = None,
    columns: o.ColumnMap = None,
    ignore_columns: o.IgnoreColumns = None,
    out: ChartPath = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """A text's perplexity, at one length of context or several."""
    from moekit import evaluation
    from moekit.evaluation import charts

    charts.check_chart_path(out, overwrite)
    data = open_dataset(command, file)
    lengths = parse_int_list(window)
    loader = ModelOptions.from_context(command, max_model_len=max([*(lengths or ()), 8192]))
    llm, other, results = (
        loader.load(),
        loader.load_comparison_model(against) if against else None,
        [],
    )
    if lengths and max(lengths) > llm.max_model_len:
        raise MoekitError(
            f"The window is {max(lengths):,}. Give 1 to {llm.max_model_len:,} tokens."
        )
    for length in sorted(set(lengths or [min(llm.max_model_len, 2048)])):
        with console.progress_counter(f"Scoring in windows of {length:,}", "tokens") as advance:
            options: dict[str, Any] = {
                "max_tokens": max_tokens,
                "against": other,
                "advance": advance,
            }
            results.append(evaluation.perplexity(llm, data, window=length, **options))
    if as_json:
        print_json(results[-1] | {"windows": results})
    else:
        forms = {
            "window": ",",
            "tokens": ",",
            "perplexity": ".3f",
            "loss": ".4f",
            "loss_interval": ".4f",
            "bits_per_byte": ".4f",
        }
        forms |= {"kl": ".5f", "same_top_token": ".1%"} if other else {}
        header = [name.replace("loss_interval", "±").replace("_", " ") for name in forms]
        print_table(
            header,
            ([format_number(each[name], form) for name, form in forms.items()] for each in results),
        )
    if out:
        with stage_output(out, overwrite) as chart:
            charts.draw_perplexity(results, chart)
