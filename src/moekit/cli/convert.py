import json
from pathlib import Path
from typing import Annotated

from typer import Option

from moekit import DEFAULT_MODEL
from moekit.cli import options as o
from moekit.cli.signals import install_sigterm_handler
from moekit.utils.console import format_bytes


def convert(
    out: Annotated[Path, Option(help="A new or empty folder, or a file whose name ends in .gguf.")],
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: Annotated[
        str, Option(help="f32, bf16, q8 or q4. auto is f32 for a merge, else the model's own.")
    ] = "auto",
    device: o.Device = "auto",
    upcycle: Annotated[
        int | None,
        Option(min=2, help="Turn each dense FFN into this many experts.", metavar="EXPERTS"),
    ] = None,
    experts_per_token: Annotated[
        int | None,
        Option(min=1, help="With --upcycle: how many experts a token takes, by default 2."),
    ] = None,
    seed: Annotated[int, Option(min=0, help="For the new routers.")] = 0,
    prune: Annotated[
        int | None, Option(min=1, help="Keep this many experts in each layer.", metavar="EXPERTS")
    ] = None,
    data: Annotated[
        str | None, Option(help="With --prune: the text that they are kept for.")
    ] = None,
    calibrate: Annotated[
        str | None, Option(help="Fit q4 to what each expert sees of this text.", metavar="FILE")
    ] = None,
    max_tokens: Annotated[int, Option(min=1, help="Read this many of either text.")] = 65536,
    columns: o.ColumnMap = None,
    ignore_columns: o.IgnoreColumns = None,
    as_json: o.Json = False,
) -> None:
    """Write a checkpoint or a GGUF file: quantise, merge an adapter, upcycle or prune."""
    from moekit.conversion.convert import convert

    install_sigterm_handler()  # so that nothing half written is left

    result = convert(
        model,
        out,
        adapter=adapter,
        weights=weights,
        upcycle=upcycle,
        experts_per_token=experts_per_token,
        seed=seed,
        prune=prune,
        data=data,
        max_tokens=max_tokens,
        device=device,
        calibrate=calibrate,
        columns=columns,
        ignore_columns=ignore_columns,
    )
    if as_json:
        print(json.dumps(result, indent=2))
        return
    print(
        f"Wrote {result['out']} ({format_bytes(result['bytes'])}): {result['family']} "
        f"in {result['weights']}, with {result['total_parameters']:,} parameters, "
        f"{result['active_parameters']:,} active."
    )
    if calibrate:
        print(
            f"{result['calibration_tokens']:,} tokens reached "
            f"{result['experts'] - result['unreached_experts']:,} of {result['experts']:,} "
            f"experts, with a median of {result['median_expert_tokens']:,} each."
            + " The others are rounded plainly."
            * bool(result["unreached_experts"])
        )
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
