import json
from pathlib import Path
from typing import Annotated

from typer import Option

from moekit import DEFAULT_MODEL
from moekit.cli import options as o


def convert(
    out: Annotated[Path, Option(help="A new folder.")],
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: Annotated[
        str, Option(help="f32 or bf16. auto loses nothing: f32 for a merge, else the model's own.")
    ] = "auto",
    device: Annotated[str, Option(hidden=True)] = "auto",
    upcycle: Annotated[
        int | None,
        Option(min=2, help="Turn each dense FFN into this many experts.", metavar="EXPERTS"),
    ] = None,
    experts_per_token: Annotated[int, Option(min=1, help="With --upcycle.")] = 2,
    seed: Annotated[int, Option(min=0, help="For the new routers.")] = 0,
    as_json: o.Json = False,
) -> None:
    """Write a checkpoint for transformers: merge an adapter, change the layout, or upcycle."""
    from moekit.conversion import convert

    result = convert(
        model,
        out,
        adapter=adapter,
        weights=weights,
        upcycle=upcycle,
        experts_per_token=experts_per_token,
        seed=seed,
    )
    if as_json:
        print(json.dumps(result, indent=2))
        return
    print(
        f"Wrote {result['out']}: {result['family']} in {result['weights']}, with "
        f"{result['total_parameters']:,} parameters, {result['active_parameters']:,} active."
    )
    if "adapter_kl" in result:
        print(f"The adapter moves the output by a KL of {result['adapter_kl']:.2g} on a sample.")
    if "conversion_kl" in result:
        print(f"The conversion moves it by {result['conversion_kl']:.2g}.")
