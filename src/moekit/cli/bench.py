from typing import Annotated, Any

import typer
from typer import Context

from moekit import DEFAULT_MODEL
from moekit.cli import options as o
from moekit.cli.formatting import print_json
from moekit.cli.model_options import ModelOptions
from moekit.errors import MoekitError
from moekit.utils import console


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
    from moekit.bench.cases import (
        CPU_CASES,
        GPU_CASES,
        BenchmarkCase,
        estimate_max_throughput,
        measure_roofline,
        measure_throughput,
    )
    from moekit.bench.random_model import build_random_llm, truncate_layers
    from moekit.checkpoint.model_config import read_config
    from moekit.checkpoint.resolve import resolve_source
    from moekit.llm import LLMLoader

    wishes = ModelOptions.from_context(command).engine_args
    if random or layers:
        config = read_config(resolve_source(model), fetch=False)
        llm = build_random_llm(truncate_layers(config, layers or config.num_layers), wishes)
    else:
        llm = LLMLoader(model, wishes, adapter).load()
    placement = llm.engine.runner.memory_plan
    asked = [BenchmarkCase(depth, 0), BenchmarkCase(depth)] if depth else []
    cases = [
        case
        for case in dict.fromkeys([*(GPU_CASES if placement.gpu else CPU_CASES), *asked])
        if case.fits(llm.max_model_len)
    ]
    if not cases or not set(asked) <= set(cases):
        raise MoekitError(
            f"A context of {llm.max_model_len:,} is too short for this. Raise --context."
        )

    limits, results = measure_roofline(placement), list[dict[str, Any]]()
    with console.progress_bar("Measuring", len(cases)) as advance:
        for case in cases:
            rate, missed = measure_throughput(llm, case, repeats)
            bound = estimate_max_throughput(placement, case, limits, missed)
            results.append({"case": case.name, "tokens_per_second": rate, "limit": bound})
            results[-1] |= {"hit_rate": 1 - missed} if placement.offloads_experts else {}
            advance(1)
    if as_json:
        setting = {
            "model": model,
            "weights": placement.format_label,
            "device": placement.backend.device,
        }
        print_json(
            setting
            | {"threads": placement.backend.num_threads, **limits._asdict(), "results": results}
        )
        return
    gpu, paged = placement.gpu, limits.paged_bytes_per_second
    machine, numbers = (
        (gpu.name, "bf16") if gpu else (f"{placement.backend.num_threads} threads", "int8")
    )
    paging = f"; experts are paged at {paged / 1e9:,.1f} GB/s" if paged else ""
    print(
        f"{machine}: {limits.bytes_per_second / 1e9:,.1f} GB/s, "
        f"{limits.products_per_second / 1e9:,.0f} G {numbers} multiply-adds a second{paging}.\n"
    )
    print(f"{'':<24}{'tokens/s':>10}{'limit':>10}{'reached':>10}" + f"{'hits':>8}" * bool(paged))
    for name, rate, bound, *hits in map(dict.values, results):
        shares = f"{rate / bound:>10.0%}" + "".join(f"{share:>8.0%}" for share in hits)
        print(f"{name:<24}{rate:>10,.1f}{bound:>10,.1f}{shares}")
