from typing import Annotated, Any

from typer import Context, Option

from moekit import DEFAULT_MODEL, console
from moekit.cli import options as o
from moekit.cli.evaluate.options import Chart, MaxTokens, Text, numbers, parsed
from moekit.cli.loading import Loading, open_data
from moekit.cli.tables import print_json, print_table, shown
from moekit.errors import MoekitError
from moekit.outputs import publishing


def perplexity(
    command: Context,
    file: Text,
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    memory: o.Memory = None,
    expert_parallel: o.ExpertParallel = 1,
    tensor_parallel: o.TensorParallel = 1,
    window: Annotated[list[str] | None, numbers("Lengths of context; 2048 by default.")] = None,
    max_tokens: MaxTokens = None,
    against: Annotated[
        str | None, Option(help="Also the KL divergence from this weight format or model.")
    ] = None,
    columns: o.ColumnMap = None,
    ignore_columns: o.IgnoreColumns = None,
    out: Chart = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """A text's perplexity, at one length of context or several."""
    from moekit import evaluation
    from moekit.evaluation import charts

    charts.require_chart(out, overwrite)
    data = open_data(command, file)
    lengths = parsed(window)
    loader = Loading.of(command, room=max([*(lengths or ()), 8192]))
    llm, other, results = loader.load(), loader.other(against) if against else None, []
    if lengths and max(lengths) > llm.context:
        raise MoekitError(f"The window is {max(lengths):,}. Give 1 to {llm.context:,} tokens.")
    for length in sorted(set(lengths or [min(llm.context, 2048)])):
        with console.counting(f"Scoring in windows of {length:,}", "tokens") as advance:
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
            header, ([shown(each[name], form) for name, form in forms.items()] for each in results)
        )
    if out:
        with publishing(out, overwrite) as chart:
            charts.draw_perplexity(results, chart)
