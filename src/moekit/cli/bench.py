from typing import Annotated, Any

import typer
from typer import Context

from moekit import DEFAULT_MODEL, console
from moekit.cli import options as o
from moekit.cli.loading import Loading
from moekit.cli.tables import print_json
from moekit.errors import MoekitError


def bench(
    command: Context,
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    context: o.ContextLength = None,
    threads: o.Threads = None,
    memory: o.Memory = None,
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
    from moekit.bench.cases import CASES, GPU_CASES, Case, limit, limits_of, timed
    from moekit.bench.random_model import first_layers, random_llm
    from moekit.checkpoint.families import read_config
    from moekit.checkpoint.locate import locate
    from moekit.loading import Loader

    wishes = Loading.of(command).wishes
    if random or layers:
        config = read_config(locate(model), fetch=False)
        llm = random_llm(first_layers(config, layers or config.layers), wishes)
    else:
        llm = Loader(model, wishes, adapter).load()
    placement = llm.engine.runner.placement
    asked = [Case(depth, 0), Case(depth)] if depth else []
    cases = [
        case
        for case in dict.fromkeys([*(GPU_CASES if placement.gpu else CASES), *asked])
        if case.fits(llm.context)
    ]
    if not cases or not set(asked) <= set(cases):
        raise MoekitError(f"A context of {llm.context:,} is too short for this. Raise --context.")

    limits, results = limits_of(placement), list[dict[str, Any]]()
    with console.progress("Measuring", len(cases)) as advance:
        for case in cases:
            rate, missed = timed(llm, case, repeats)
            bound = limit(placement, case, limits, missed)
            results.append({"case": case.name, "tokens_per_second": rate, "limit": bound})
            results[-1] |= {"hit_rate": 1 - missed} if placement.is_paged else {}
            advance(1)
    if as_json:
        setting = {"model": model, "weights": placement.label, "device": placement.device}
        print_json(setting | {"threads": placement.threads, **limits._asdict(), "results": results})
        return
    gpu, paged = placement.gpu, limits.paged_bytes_per_second
    machine, numbers = (gpu.name, "bf16") if gpu else (f"{placement.threads} threads", "int8")
    paging = f"; experts are paged at {paged / 1e9:,.1f} GB/s" if paged else ""
    print(
        f"{machine}: {limits.bytes_per_second / 1e9:,.1f} GB/s, "
        f"{limits.products_per_second / 1e9:,.0f} G {numbers} multiply-adds a second{paging}.\n"
    )
    print(f"{'':<24}{'tokens/s':>10}{'limit':>10}{'reached':>10}" + f"{'hits':>8}" * bool(paged))
    for name, rate, bound, *hits in map(dict.values, results):
        shares = f"{rate / bound:>10.0%}" + "".join(f"{share:>8.0%}" for share in hits)
        print(f"{name:<24}{rate:>10,.1f}{bound:>10,.1f}{shares}")
