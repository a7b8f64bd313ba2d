"""Compare the CUDA backend with torch's `grouped_mm`, transformers and the GPU's roofline.

It prints Markdown tables. Weights are random, at the true shapes. Mixtral has half of its layers
wherever bf16 is involved, since all of them do not fit in 80 GB.
"""

import argparse
import gc
import time

import torch
from gpu_peers import ExpertLayer, TransformersBaseline, grouped_mm_experts, random_experts
from shapes import SHAPES, TUNED_SHAPES
from tables import header, row

from moekit.backends.cuda.device import HOPPER, Gpu, find_gpu
from moekit.backends.cuda.ops import CudaOps
from moekit.backends.cuda.train import CudaTrainingOps
from moekit.backends.cuda.weights import allocate_weight
from moekit.bench import gpu_roofline
from moekit.bench.cases import BenchmarkCase, estimate_max_throughput, measure_throughput
from moekit.bench.random_model import build_random_llm, randomize_weight, truncate_layers
from moekit.bench.roofline import Roofline
from moekit.config import ModelConfig
from moekit.engine.args import EngineArgs
from moekit.engine.memory import plan_memory
from moekit.model.transformer import parameter_specs
from moekit.ops.interface import ExpertWeights, Weight
from moekit.ops.specs import RouterSpec

TOKEN_COUNTS = (1, 2, 4, 16, 64, 256, 1024, 4096, 16384)
TRAINING_TOKENS = 8192

PREFILL = BenchmarkCase(4096, 0)
DECODE = BenchmarkCase(output_len=256)
CASES = (PREFILL, DECODE, BenchmarkCase(3584, 256), BenchmarkCase(output_len=128, batch_size=64))

INPUTS_PER_GRAPH = 8
"""The inputs of one timed graph select different experts, so L2 cannot hold all the weights."""


def get_weight_formats(gpu: Gpu) -> list[str]:
    return ["bf16", "q8", "q4", "fp8"] if gpu.has_fp8 else ["bf16", "q8", "q4"]


def fits(config: ModelConfig, weight_format: str) -> bool:
    return plan_memory(config, EngineArgs(weight_format, "cuda")).fits_context(PREFILL.input_len)


def free_gpu_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def random_router(gpu: Gpu, config: ModelConfig) -> torch.Tensor:
    return torch.randn(config.num_experts, config.hidden_size, device=gpu.device) / 50


def time_layer(gpu: Gpu, layer: ExpertLayer, inputs: torch.Tensor) -> float:
    """Return the microseconds that `layer` takes for one of the `inputs`."""

    def run_all() -> tuple[torch.Tensor]:
        for x in inputs:
            y = layer(x)
        return (y,)

    # On other architectures `grouped_mm` waits for the host, so it cannot be in a CUDA graph.
    run = gpu.capture_graph(run_all) if gpu.capability == HOPPER else run_all
    return 1e6 * gpu_roofline.time_gpu_call(gpu, lambda: run()[0], repeats=3) / len(inputs)


def moekit_experts(
    gpu: Gpu, config: ModelConfig, quant_type: str, router: torch.Tensor
) -> ExpertLayer:
    specs = [spec for spec in parameter_specs(config).values() if spec.is_routed_expert]

    def random_stack(gated: bool) -> Weight:
        spec = next(spec for spec in specs if spec.gated == gated)
        weight = allocate_weight(spec, quant_type, gpu.device)
        randomize_weight(weight, spec)
        return weight

    ops = CudaOps(gpu, torch.bfloat16)
    weights = ExpertWeights(gate_up=random_stack(gated=True), down=random_stack(gated=False))
    return lambda x: ops.experts(x, weights, ops.route(x, router, RouterSpec(config.top_k)))


def bench_experts(gpu: Gpu, name: str, config: ModelConfig, roofline: Roofline) -> None:
    weight_formats = get_weight_formats(gpu)
    title = f"{name}: routed experts with routing, µs"
    header(title, "Tokens", "bf16 roofline", "`grouped_mm`", *weight_formats)
    router = random_router(gpu, config)
    baseline = grouped_mm_experts(config, router, *random_experts(config, gpu.device))
    layers = [moekit_experts(gpu, config, each, router) for each in weight_formats]
    params_per_expert = 3 * config.hidden_size * config.moe_intermediate_size
    for num_tokens in TOKEN_COUNTS:
        shape = (INPUTS_PER_GRAPH, num_tokens, config.hidden_size)
        inputs = torch.randn(shape, dtype=torch.bfloat16, device=gpu.device)
        idle_probability = (1 - config.top_k / config.num_experts) ** num_tokens
        num_active_experts = config.num_experts * (1 - idle_probability)
        min_seconds = params_per_expert * max(
            2 * num_active_experts / roofline.bytes_per_second,
            num_tokens * config.top_k / roofline.products_per_second,
        )
        baseline_time = time_layer(gpu, baseline, inputs)
        times = [time_layer(gpu, layer, inputs) for layer in layers]
        cells = [f"{each:,.0f} ({baseline_time / each:.2f}×)" for each in times]
        row(num_tokens, f"{1e6 * min_seconds:,.0f}", f"{baseline_time:,.0f}", *cells)


def bench_expert_gradients(gpu: Gpu, name: str, config: ModelConfig) -> None:
    router = random_router(gpu, config)
    x = torch.randn(TRAINING_TOKENS, config.hidden_size, dtype=torch.bfloat16, device=gpu.device)
    gate_up, down = random_experts(config, gpu.device)
    leaves = [tensor.requires_grad_() for tensor in (x, router, gate_up, down)]
    ops = CudaTrainingOps(gpu, x.dtype)
    weights = ExpertWeights(gate_up, down)

    def moekit_layer(x: torch.Tensor) -> torch.Tensor:
        return ops.experts(x, weights, ops.route(x, router, RouterSpec(config.top_k)))

    def measure(layer: ExpertLayer) -> tuple[float, float]:
        """Return the seconds for both passes, and the MiB that are saved for the backward pass."""
        seconds = gpu_roofline.time_gpu_call(
            gpu, lambda: torch.autograd.grad(layer(x), leaves, x)[0], 10
        )
        before = torch.cuda.memory_allocated()
        y = layer(x)
        return seconds, (torch.cuda.memory_allocated() - before - y.nbytes + x.nbytes) / 2**20

    baseline_seconds, baseline_mib = measure(grouped_mm_experts(config, router, gate_up, down))
    seconds, mib = measure(moekit_layer)
    # Each of three matrices takes part in three matmuls, at two FLOPs for each multiply-add.
    flops = 18 * TRAINING_TOKENS * config.top_k * config.hidden_size * config.moe_intermediate_size
    row(
        name,
        f"{1e3 * baseline_seconds:.1f} ({baseline_mib:,.0f})",
        f"{1e3 * seconds:.1f} ({mib:,.0f}), {baseline_seconds / seconds:.2f}×",
        f"{flops / seconds / 1e12:.0f}",
    )


def bench_weight_format(
    config: ModelConfig,
    weight_format: str,
    roofline: Roofline,
    baseline_rates: dict[BenchmarkCase, float],
) -> None:
    start = time.perf_counter()
    llm = build_random_llm(config, EngineArgs(weight_format, "cuda"))
    llm.generate([1] * 8, max_tokens=2)
    startup_seconds = time.perf_counter() - start
    cells = []
    for case in CASES:
        measure_throughput(llm, case, 1)  # This compiles the kernels.
        rate, _ = measure_throughput(llm, case, 3)
        max_rate = estimate_max_throughput(llm.engine.runner.memory_plan, case, roofline)
        speedup = f", {rate / baseline_rates[case]:.2f}×" if case in baseline_rates else ""
        cells.append(f"**{rate:,.0f}** ({rate / max_rate:.0%}{speedup})")
    row(f"`{weight_format}`", *cells, f"{startup_seconds:.0f} s, context {llm.max_model_len:,}")


def bench_model(
    name: str, config: ModelConfig, weight_formats: list[str], roofline: Roofline, with_peer: bool
) -> None:
    units = "tokens a second (of the roofline, against transformers)"
    title = f"{name}, {config.num_layers} layers: {units}"
    header(title, "Weights", *(case.name for case in CASES), "Ready")
    baseline_rates = {}
    if with_peer and fits(config, "bf16"):
        baseline = TransformersBaseline(config, torch.device("cuda"))
        baseline_rates[PREFILL] = baseline.prefill(PREFILL.input_len)
        baseline_rates[DECODE] = baseline.compiled_decode(DECODE.output_len)
        cells = [f"{baseline_rates[case]:,.0f}" if case in baseline_rates else "" for case in CASES]
        row("transformers", *cells, "")
        del baseline
        torch.compiler.reset()
    for weight_format in weight_formats:
        free_gpu_memory()
        if fits(config, weight_format):
            bench_weight_format(config, weight_format, roofline, baseline_rates)
    free_gpu_memory()


def bench_offload(config: ModelConfig, memory: str) -> None:
    header(f"Whole Mixtral in `q4` within {memory} of the GPU", "Case", "Tokens a second", "Hits")
    llm = build_random_llm(config, EngineArgs("q4", "cuda", 8192, memory=memory))
    for case in (PREFILL, DECODE):
        measure_throughput(llm, case, 1)
        rate, miss_rate = measure_throughput(llm, case, 3)
        row(case.name, f"{rate:,.1f}", f"{1 - miss_rate:.0%}")


def main() -> None:
    parts = ["experts", "gradients", "models", "offloading"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=TUNED_SHAPES)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--no-peer", action="store_true", help="skip transformers, which starts slowly"
    )
    args = parser.parse_args()
    if (gpu := find_gpu(None)) is None:
        parser.error("torch finds no GPU")
    roofline = gpu_roofline.measure_gpu_roofline(gpu)
    terabytes = roofline.bytes_per_second / 1e12
    teraflops = 2 * roofline.products_per_second / 1e12
    print(f"{gpu.name}: {terabytes:.2f} TB/s, {teraflops:.0f} TFLOP/s")

    if "experts" in args.parts:
        for name in args.shapes:
            bench_experts(gpu, name, SHAPES[name], roofline)
            free_gpu_memory()
    if "gradients" in args.parts:
        title = f"Experts forward and backward, {TRAINING_TOKENS:,} tokens: ms (MiB kept between)"
        header(title, "Shape", "`grouped_mm`", "moekit", "TFLOP/s")
        for name in args.shapes:
            bench_expert_gradients(gpu, name, SHAPES[name])
            free_gpu_memory()
    if "models" in args.parts:
        weight_formats = get_weight_formats(gpu)
        for name in args.shapes:
            config = SHAPES[name]
            if name == "mixtral":
                halved = truncate_layers(config, config.num_layers // 2)
                bench_model(name, halved, weight_formats, roofline, with_peer=not args.no_peer)
                quantized = [each for each in weight_formats if each != "bf16"]
                bench_model(name, config, quantized, roofline, with_peer=False)
            else:
                bench_model(name, config, weight_formats, roofline, with_peer=not args.no_peer)
    if "offloading" in args.parts:
        bench_offload(SHAPES["mixtral"], "24GB")


if __name__ == "__main__":
    main()
