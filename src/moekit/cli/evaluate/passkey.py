from typing import Annotated

from typer import Context, Option

from moekit import DEFAULT_MODEL
from moekit.cli import options as o
from moekit.cli.evaluate.options import ChartPath, Seed, int_list_option, parse_int_list
from moekit.cli.formatting import print_json, print_table
from moekit.cli.model_options import ModelOptions
from moekit.utils.output_paths import stage_output


def passkey(
    command: Context,
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    memory: o.Memory = None,
    expert_parallel: o.ExpertParallel = 1,
    tensor_parallel: o.TensorParallel = 1,
    lengths: Annotated[
        list[str] | None, int_list_option("By default, 1,024 and on to 32,768.")
    ] = None,
    positions: Annotated[int, Option(min=1, help="Depths of the key, evenly spaced.")] = 5,
    trials: Annotated[int, Option(min=1, help="Keys for each length and depth.")] = 3,
    seed: Seed = 0,
    out: ChartPath = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Find a number hidden in filler, over lengths and positions."""
    from moekit import evaluation
    from moekit.evaluation import charts

    charts.check_chart_path(out, overwrite)
    sizes, llm = parse_int_list(lengths), ModelOptions.from_context(command).load()
    result = evaluation.passkey(llm, lengths=sizes, positions=positions, trials=trials, seed=seed)
    if as_json:
        print_json(result)
    else:
        rows = zip(result["lengths"], result["grid"], strict=True)
        print_table(
            ["Length, by depth", *(f"{depth:.0%}" for depth in result["depths"])],
            ([f"{length:,}", *(f"{share:.0%}" for share in shares)] for length, shares in rows),
        )
    if out:
        with stage_output(out, overwrite) as chart:
            charts.draw_passkey(result, chart)
