"""The GPU back end beside torch's `grouped_mm`, transformers and the card's limits, as Markdown.

Weights are random, at the true shapes. Mixtral has half of its layers wherever bf16 is involved,
since all of them do not fit in 80 GB.
"""

import argparse
import gc
import time
from collections.abc import Callable

import torch
from gpu_peers import Transformers, grouped_experts, random_experts
from shapes import SHAPES, TUNED
from tables import header, row

from moekit.backends.cuda.device import HOPPER, Gpu, find_gpu
from moekit.backends.cuda.ops import CudaOps
from moekit.backends.cuda.train import CudaTrainingOps
from moekit.backends.cuda.weights import CudaWeight
from moekit.bench import gpu_roofline
from moekit.bench.cases import BenchmarkCase, estimate_max_throughput, measure_throughput
from moekit.bench.random_model import build_random_llm, randomize_weight, truncate_layers
from moekit.bench.roofline import Roofline
from moekit.config import ModelConfig
from moekit.engine.args import EngineArgs
from moekit.engine.memory import plan_memory
from moekit.ops.interface import ExpertWeights

TOKENS = (1, 2, 4, 16, 64, 256, 1024, 4096, 16384)
PREFILL, DECODE, STREAMS = (
    BenchmarkCase(4096, 0),
    BenchmarkCase(output_len=256),
    BenchmarkCase(output_len=128, batch_size=64),
)
CASES = (PREFILL, DECODE, BenchmarkCase(3584, 256), STREAMS)
TRAINED_TOKENS = 8192
ROUTINGS = 8
"""Inputs in one timed graph. They choose different experts, so L2 cannot hold the weights."""


def formats(gpu: Gpu) -> list[str]:
    return ["bf16", "q8", "q4"] + ["fp8"] * gpu.has_fp8


def fits(c: ModelConfig, weights: str) -> bool:
    return plan_memory(c, EngineArgs(weights, "cuda")).fits_context(PREFILL.input_len)


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def microseconds(
    gpu: Gpu, layer: Callable[[torch.Tensor], torch.Tensor], xs: torch.Tensor
) -> float:
    def each() -> tuple[torch.Tensor]:
        for x in xs:
            y = layer(x)
        return (y,)

    # On other chips `grouped_mm` waits for the host, which a graph cannot hold.
    run = gpu.capture_graph(each) if gpu.capability == HOPPER else each
    return 1e6 * gpu_roofline.time_gpu_call(gpu, lambda: run()[0], repeats=3) / len(xs)


def our_experts(gpu: Gpu, c: ModelConfig, kind: str, router: torch.Tensor) -> Callable:
    ops = CudaOps(gpu, torch.bfloat16)
    gate_up = CudaWeight.empty(
        kind, (c.num_experts, c.moe_intermediate_size, c.hidden_size), gpu.device, True, False
    )
    down = CudaWeight.empty(
        kind, (c.num_experts, c.hidden_size, c.moe_intermediate_size), gpu.device, False, False
    )
    for weight in (gate_up, down):
        randomize_weight("experts", weight)
    weights = ExpertWeights(gate_up, gate_up, down)
    return lambda x: ops.experts(x, weights, ops.route(x, router, c.top_k, "softmax", True))


def expert_layer(gpu: Gpu, name: str, c: ModelConfig, limits: Roofline) -> None:
    header(
        f"{name}: routed experts with routing, µs",
        "Tokens",
        "bf16 limit",
        "`grouped_mm`",
        *formats(gpu),
    )
    router, values = (
        torch.randn(c.num_experts, c.hidden_size, device=gpu.device) / 50,
        3 * c.hidden_size * c.moe_intermediate_size,
    )
    layers = [
        grouped_experts(c, router, *random_experts(c, gpu.device)),
        *(our_experts(gpu, c, kind, router) for kind in formats(gpu)),
    ]
    for tokens in TOKENS:
        xs = torch.randn(ROUTINGS, tokens, c.hidden_size, dtype=torch.bfloat16, device=gpu.device)
        woken = c.num_experts * (1 - (1 - c.top_k / c.num_experts) ** tokens)
        floor = values * max(
            2 * woken / limits.bytes_per_second, tokens * c.top_k / limits.products_per_second
        )
        peer, *ours = (microseconds(gpu, layer, xs) for layer in layers)
        row(
            tokens,
            f"{1e6 * floor:,.0f}",
            f"{peer:,.0f}",
            *(f"{t:,.0f} ({peer / t:.2f}×)" for t in ours),
        )


def expert_gradients(gpu: Gpu, name: str, c: ModelConfig) -> None:
    router = torch.randn(c.num_experts, c.hidden_size, device=gpu.device) / 50
    x = torch.randn(TRAINED_TOKENS, c.hidden_size, dtype=torch.bfloat16, device=gpu.device)
    leaves = [t.requires_grad_() for t in (x, router, *random_experts(c, gpu.device))]
    ops, weights = CudaTrainingOps(gpu, x.dtype), ExpertWeights(leaves[2], leaves[2], leaves[3])

    def ours(x: torch.Tensor) -> torch.Tensor:
        return ops.experts(x, weights, ops.route(x, router, c.top_k, "softmax", True))

    def cost(layer: Callable[[torch.Tensor], torch.Tensor]) -> tuple[float, float]:
        seconds = gpu_roofline.time_gpu_call(
            gpu, lambda: torch.autograd.grad(layer(x), leaves, x)[0], 10
        )
        before, y = torch.cuda.memory_allocated(), layer(x)
        return seconds, (torch.cuda.memory_allocated() - before - y.nbytes + x.nbytes) / 2**20

    (peer, peer_kept), (seconds, kept) = cost(grouped_experts(c, *leaves[1:])), cost(ours)
    teraflops = (
        18 * TRAINED_TOKENS * c.top_k * c.hidden_size * c.moe_intermediate_size / seconds / 1e12
    )
    shown = f"{1e3 * seconds:.1f} ({kept:,.0f}), {peer / seconds:.2f}×"
    row(name, f"{1e3 * peer:.1f} ({peer_kept:,.0f})", shown, f"{teraflops:.0f}")


def our_model(
    c: ModelConfig, weights: str, limits: Roofline, peer: dict[BenchmarkCase, float]
) -> None:
    start = time.perf_counter()
    llm = build_random_llm(c, EngineArgs(weights, "cuda"))
    llm.generate([1] * 8, max_tokens=2)
    ready, cells = time.perf_counter() - start, []
    for case in CASES:
        measure_throughput(llm, case, 1)  # compiles
        rate, _ = measure_throughput(llm, case, 3)
        share = rate / estimate_max_throughput(llm.engine.runner.memory_plan, case, limits)
        cells.append(
            f"**{rate:,.0f}** ({share:.0%}"
            + (f", {rate / peer[case]:.2f}×)" if case in peer else ")")
        )
    row(f"`{weights}`", *cells, f"{ready:.0f} s, context {llm.max_model_len:,}")


def model(name: str, c: ModelConfig, weights: list[str], limits: Roofline, with_peer: bool) -> None:
    title = f"{name}, {c.num_layers} layers: tokens a second (of the limit, against transformers)"
    header(title, "Weights", *(case.name for case in CASES), "Ready")
    peer = {}
    if with_peer and fits(c, "bf16"):
        theirs = Transformers(c, torch.device("cuda"))
        peer = {
            PREFILL: theirs.prefill(PREFILL.input_len),
            DECODE: theirs.compiled_decode(DECODE.output_len),
        }
        row("transformers", *(f"{peer[case]:,.0f}" if case in peer else "" for case in CASES), "")
        del theirs
        torch.compiler.reset()
    for kind in weights:
        release()
        if fits(c, kind):
            our_model(c, kind, limits, peer)
    release()


def offloading(c: ModelConfig, memory: str) -> None:
    header(f"Whole Mixtral in `q4` within {memory} of the GPU", "Case", "Tokens a second", "Hits")
    llm = build_random_llm(c, EngineArgs("q4", "cuda", 8192, memory=memory))
    for case in (PREFILL, DECODE):
        measure_throughput(llm, case, 1)
        rate, missed = measure_throughput(llm, case, 3)
        row(case.name, f"{rate:,.1f}", f"{1 - missed:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=TUNED)
    parts = ["experts", "gradients", "models", "offloading"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--no-peer", action="store_true", help="skip transformers, which starts slowly"
    )
    args = parser.parse_args()
    if (gpu := find_gpu(None)) is None:
        parser.error("torch finds no GPU")
    limits = gpu_roofline.measure_gpu_roofline(gpu)
    terabytes, teraflops = limits.bytes_per_second / 1e12, 2 * limits.products_per_second / 1e12
    print(f"{gpu.name}: {terabytes:.2f} TB/s, {teraflops:.0f} TFLOP/s")
    for name in args.shapes if "experts" in args.parts else ():
        expert_layer(gpu, name, SHAPES[name], limits)
        release()
    if "gradients" in args.parts:
        title = f"Experts forward and backward, {TRAINED_TOKENS:,} tokens: ms (MiB kept between)"
        header(title, "Shape", "`grouped_mm`", "moekit", "TFLOP/s")
        for name in args.shapes:
            expert_gradients(gpu, name, SHAPES[name])
            release()
    for name in args.shapes if "models" in args.parts else ():
        config = SHAPES[name]
        halved = truncate_layers(config, config.num_layers // 2) if name == "mixtral" else config
        model(name, halved, formats(gpu), limits, not args.no_peer)
        if halved != config:
            model(name, config, formats(gpu)[1:], limits, with_peer=False)
    if "offloading" in args.parts:
        offloading(SHAPES["mixtral"], "24GB")


if __name__ == "__main__":
    main()
