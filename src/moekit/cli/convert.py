"""`moekit convert`: writes a quantised, merged, upcycled or pruned copy of a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from moekit.cli.formatting import print_json
from moekit.cli.model_options import PARALLEL_OPTIONS, ModelOptions
from moekit.cli.options import ColumnsOption, IgnoreColumnsOption, JsonFlag, option_group
from moekit.cli.signals import install_sigterm_handler
from moekit.utils.console import format_bytes


# This command declares its own --weights, which is the format to write.
@option_group(
    "model_options",
    ModelOptions,
    exclude=("weights", "context", "threads", "memory", *PARALLEL_OPTIONS),
)
def convert(
    out: Annotated[Path, Option(help="Write to this new or empty folder, or to this .gguf file.")],
    model_options: ModelOptions,
    weights: Annotated[
        str,
        Option(
            help="The weight format to write: f32, bf16, q8 or q4. auto is q4 with --calibrate, "
            "f32 when merging an adapter, and otherwise the model's own."
        ),
    ] = "auto",
    upcycle: Annotated[
        int | None,
        Option(min=2, help="Upcycle each dense FFN into this many experts.", metavar="EXPERTS"),
    ] = None,
    experts_per_token: Annotated[
        int | None,
        Option(
            min=1, help="With --upcycle, route each token to this many experts. The default is 2."
        ),
    ] = None,
    seed: Annotated[
        int, Option(min=0, help="With --upcycle, seed the initialisation of the new routers.")
    ] = 0,
    prune: Annotated[
        int | None,
        Option(min=1, help="Prune each layer to this many experts.", metavar="EXPERTS"),
    ] = None,
    data: Annotated[
        str | None,
        Option(help="With --prune, keep the experts that this dataset uses most."),
    ] = None,
    calibrate: Annotated[
        str | None,
        Option(help="Quantise to q4 with GPTQ, calibrated on this dataset.", metavar="FILE"),
    ] = None,
    max_tokens: Annotated[
        int, Option(min=1, help="Read at most this many tokens of --data or --calibrate.")
    ] = 65536,
    columns: ColumnsOption = None,
    ignore_columns: IgnoreColumnsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Quantise, upcycle or prune a model, merge a LoRA adapter, or export to GGUF."""
    from moekit.conversion.convert import convert

    install_sigterm_handler()  # so that a half-written output is removed
    result = convert(
        model_options.model,
        out,
        adapter=model_options.adapter,
        weights=weights,
        upcycle=upcycle,
        experts_per_token=experts_per_token,
        seed=seed,
        prune=prune,
        data=data,
        max_tokens=max_tokens,
        device=model_options.device,
        calibrate=calibrate,
        columns=columns,
        ignore_columns=ignore_columns,
    )
    if as_json:
        print_json(result, indent=2)
        return
    print(
        f"Wrote {result['out']} ({format_bytes(result['bytes'])}): {result['family']} "
        f"in {result['weights']}, with {result['total_parameters']:,} parameters, "
        f"{result['active_parameters']:,} active."
    )
    if calibrate:
        _print_calibration_coverage(result)
    if prune:
        print(
            f"The kept experts had {result['gate_share']:.1%} of the gates. On "
            f"{result['held_out_tokens']:,} held-out tokens, perplexity goes from "
            f"{result['perplexity_before']:.2f} to {result['perplexity']:.2f}."
        )
    if "adapter_kl" in result:
        print(f"The adapter moves the output by a KL of {result['adapter_kl']:.2g} on a sample.")
    if "conversion_kl" in result:
        print(f"The conversion moves it by {result['conversion_kl']:.2g}.")


def _print_calibration_coverage(result: dict[str, Any]) -> None:
    num_reached = result["experts"] - result["unreached_experts"]
    line = (
        f"{result['calibration_tokens']:,} tokens reached {num_reached:,} of {result['experts']:,} "
        f"experts, with a median of {result['median_expert_tokens']:,} each."
    )
    if result["unreached_experts"]:
        line += " The others are quantised by rounding to nearest."
    print(line)
