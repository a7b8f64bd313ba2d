"""`moekit eval passkey`: retrieval from a long context."""

from typing import Annotated

from typer import Option

from moekit.cli.evaluate.options import ChartOption, SeedOption, int_list_option, parse_int_list
from moekit.cli.formatting import print_json, print_table
from moekit.cli.model_options import ModelOptions
from moekit.cli.options import JsonFlag, OverwriteFlag, option_group
from moekit.utils.output_paths import stage_output


@option_group("model_options", ModelOptions, exclude=("context",))
def passkey(
    model_options: ModelOptions,
    lengths: Annotated[
        list[str] | None,
        int_list_option(
            "The context lengths to test, in tokens. The default is the powers of two from 1024 "
            "to 32768 that fit."
        ),
    ] = None,
    positions: Annotated[
        int, Option(min=1, help="Hide the key at this many evenly spaced depths.")
    ] = 5,
    trials: Annotated[int, Option(min=1, help="Try this many keys at each length and depth.")] = 3,
    seed: SeedOption = 0,
    out: ChartOption = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Test long-context retrieval of a number that is hidden in filler text."""
    from moekit import evaluation
    from moekit.evaluation import charts

    charts.check_chart_path(out, overwrite)
    context_lengths = parse_int_list(lengths)
    result = evaluation.passkey(
        model_options.load(), lengths=context_lengths, positions=positions, trials=trials, seed=seed
    )
    if as_json:
        print_json(result)
    else:
        rows = [
            [f"{length:,}", *(f"{accuracy:.0%}" for accuracy in accuracies)]
            for length, accuracies in zip(result["lengths"], result["grid"], strict=True)
        ]
        print_table(["Length, by depth", *(f"{depth:.0%}" for depth in result["depths"])], rows)
    if out:
        with stage_output(out, overwrite) as staged:
            charts.draw_passkey(result, staged)
