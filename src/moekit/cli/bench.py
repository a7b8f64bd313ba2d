import json
import statistics
from typing import Annotated

import typer

from moekit import DEFAULT_MODEL, console
from moekit.cli import options as o
from moekit.errors import MoekitError


def bench(
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    context: o.ContextLength = None,
    threads: o.Threads = None,
    random: Annotated[
        bool, typer.Option("--random", help="Use random weights, for which a config is enough.")
    ] = False,
    layers: Annotated[
        int | None, typer.Option(min=1, help="Keep this many layers. Implies --random.")
    ] = None,
    depth: Annotated[
        int | None, typer.Option(min=16, help="Also prefill this many tokens, and decode there.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each case; the median counts.")] = 3,
    as_json: o.Json = False,
) -> None:
    """Measure prefill and decode, beside this machine's limits."""
    from moekit import load
    from moekit.bench import gpu_limits
    from moekit.bench.cases import CASES, GPU_CASES, Case, limit, tokens_per_second
    from moekit.bench.limits import measure_limits
    from moekit.bench.random_model import first_layers, random_llm
    from moekit.checkpoint.families import read_config
    from moekit.checkpoint.source import locate
    from moekit.engine.placement import Wishes

    if random or layers:
        config = read_config(locate(model))
        llm = random_llm(
            first_layers(config, layers or config.layers), Wishes(weights, device, context, threads)
        )
    else:
        llm = load(model, weights, device, adapter=adapter, context=context, threads=threads)
    placement = llm.engine.runner.placement
    gpu, threads = placement.gpu, placement.threads
    asked = [Case(depth, 0), Case(depth)] if depth else []
    cases = [
        case
        for case in dict.fromkeys([*(GPU_CASES if gpu else CASES), *asked])
        if case.fits(llm.context)
    ]
    if not cases or not set(asked) <= set(cases):
        raise MoekitError(f"A context of {llm.context:,} is too short for this. Raise --context.")

    limits, results = gpu_limits.measure(gpu) if gpu else measure_limits(threads), []
    with console.progress("Measuring", len(cases)) as advance:
        for case in cases:
            rate = statistics.median(tokens_per_second(llm, case, repeats))
            bound = limit(placement, case, limits)
            results.append((case.name, rate, bound))
            advance(1)
    if as_json:
        setting = {
            "model": model,
            "weights": placement.weights,
            "device": placement.device,
            "threads": threads,
        }
        rows = [dict(zip(("case", "tokens_per_second", "limit"), r, strict=True)) for r in results]
        print(json.dumps(setting | limits._asdict() | {"results": rows}, indent=2))
        return
    machine, numbers = (gpu.name, "bf16") if gpu else (f"{threads} threads", "int8")
    print(
        f"{machine}: {limits.bytes_per_second / 1e9:,.1f} GB/s, "
        f"{limits.products_per_second / 1e9:,.0f} G {numbers} multiply-adds a second.\n"
    )
    print(f"{'':<24}{'tokens/s':>10}{'limit':>10}{'reached':>10}")
    for name, rate, bound in results:
        print(f"{name:<24}{rate:>10,.1f}{bound:>10,.1f}{rate / bound:>10.0%}")
