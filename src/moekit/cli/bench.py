"""`moekit bench`: prefill and decode throughput, compared with the machine's roofline."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from moekit.cli.formatting import format_number, print_json, print_table
from moekit.cli.model_options import PARALLEL_OPTIONS, ModelOptions
from moekit.cli.options import JsonFlag, option_group
from moekit.errors import MoekitError
from moekit.utils import console

if TYPE_CHECKING:
    from moekit.bench.roofline import Roofline
    from moekit.engine.memory import MemoryPlan


@option_group("model_options", ModelOptions, exclude=PARALLEL_OPTIONS)
def bench(
    model_options: ModelOptions,
    random: Annotated[
        bool, Option("--random", help="Use random weights, so that only a config is needed.")
    ] = False,
    layers: Annotated[
        int | None, Option(min=1, help="Cut the model down to this many layers. Implies --random.")
    ] = None,
    depth: Annotated[
        int | None,
        Option(min=16, help="Also time the prefill of this many tokens, and decoding after them."),
    ] = None,
    repeats: Annotated[
        int, Option(min=1, help="Run each case this many times, and report the median.")
    ] = 3,
    as_json: JsonFlag = False,
) -> None:
    """Measure prefill and decode speed against this machine's roofline."""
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

    engine_args = model_options.to_engine_args()
    if random or layers:
        config = read_config(resolve_source(model_options.model), download=False)
        llm = build_random_llm(truncate_layers(config, layers or config.num_layers), engine_args)
    else:
        llm = LLMLoader(model_options.model, engine_args, model_options.adapter).load()
    plan = llm.engine.runner.memory_plan

    standard_cases = GPU_CASES if plan.gpu else CPU_CASES
    depth_cases = [BenchmarkCase(depth, 0), BenchmarkCase(depth)] if depth else []
    unique_cases = dict.fromkeys([*standard_cases, *depth_cases])
    cases = [case for case in unique_cases if case.fits(llm.max_model_len)]
    if not cases or not set(depth_cases) <= set(cases):
        raise MoekitError(
            f"A context of {llm.max_model_len:,} is too short for this benchmark. Raise --context."
        )

    roofline = measure_roofline(plan)
    results: list[dict[str, Any]] = []
    with console.progress_bar("Measuring", len(cases)) as advance:
        for case in cases:
            throughput, miss_rate = measure_throughput(llm, case, repeats)
            limit = estimate_max_throughput(plan, case, roofline, miss_rate)
            result = {"case": case.name, "tokens_per_second": throughput, "limit": limit}
            if plan.offloads_experts:
                result["hit_rate"] = 1 - miss_rate
            results.append(result)
            advance(1)

    if as_json:
        print_json(
            {
                "model": model_options.model,
                "weights": plan.format_label,
                "device": str(plan.backend.device),
                "threads": plan.backend.num_threads,
                **roofline._asdict(),
                "results": results,
            }
        )
    else:
        _print_roofline(plan, roofline)
        _print_results(results, plan.offloads_experts)


def _print_roofline(plan: "MemoryPlan", roofline: "Roofline") -> None:
    machine = plan.gpu.name if plan.gpu else f"{plan.backend.num_threads} threads"
    dtype = "bf16" if plan.gpu else "int8"
    line = (
        f"{machine}: {roofline.bytes_per_second / 1e9:,.1f} GB/s, "
        f"{roofline.products_per_second / 1e9:,.0f} G {dtype} multiply-adds a second"
    )
    if offload_bandwidth := roofline.paged_bytes_per_second:
        line += f"; offloaded experts are read at {offload_bandwidth / 1e9:,.1f} GB/s"
    print(f"{line}.\n")


def _print_results(results: list[dict[str, Any]], offloads_experts: bool) -> None:
    header = ["", "tokens/s", "limit", "reached"]
    if offloads_experts:
        header.append("hits")
    rows = []
    for result in results:
        throughput = result["tokens_per_second"]
        limit = result["limit"]
        row = [result["case"], f"{throughput:,.1f}", f"{limit:,.1f}", f"{throughput / limit:.0%}"]
        if offloads_experts:
            row.append(format_number(result["hit_rate"], ".0%"))
        rows.append(row)
    print_table(header, rows)
