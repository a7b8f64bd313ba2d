"""Compile the GPU kernels for a chip that need not be here, and list what each one uses.

Steps of models at their true shapes run on tensors without memory, and each launch only compiles.
The sizes reach every tile in the tables.
"""

import argparse
import json
import re
import subprocess
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from shapes import SHAPES, TUNED
from triton.backends.compiler import GPUTarget

from moekit.backends.cuda.device import Gpu
from moekit.backends.cuda.kernels.kv_cache import get_kv_cache_shape
from moekit.backends.cuda.kernels.sampling import sample_batch
from moekit.backends.cuda.ops import CudaOps
from moekit.backends.cuda.train import CudaTrainingOps
from moekit.backends.cuda.weights import FLOAT_DTYPES, CudaWeight, allocate_weights
from moekit.checkpoint.formats import get_quant_types
from moekit.checkpoint.load import build_model
from moekit.config import ModelConfig
from moekit.engine.sampling import Sampler, SamplingParams
from moekit.ops.batch import Batch, Chunk, RoutingOverride
from moekit.ops.interface import ExpertWeights, LoraWeights
from moekit.quant import QUANT_BITS

META = torch.device("meta")
MULTIPROCESSORS = {80: 108, 86: 84, 89: 128, 90: 132}


class Absent(Gpu):
    def upload(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(META)

    def torch_compile(self, function: object) -> object:
        return function


def compile_only(architecture: int) -> tuple[Gpu, dict[str, object]]:
    """From now on a launch compiles its kernel into the returned dict, and does not run it."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def warm_up(self: triton.JITFunction, *arguments: object, **options: object) -> None:
        kernel = run(self, *arguments, **options | {"warmup": True})
        shown = {
            k: v
            for k, v in options.items()
            if k in ("ROWS", "WIDTH", "BITS", "M", "N", "K", "QUERIES")
        }
        kernel.label = f"{self.__module__.rpartition('.')[2]}.{kernel.name}", shown
        compiled.setdefault(kernel.hash, kernel)

    triton.JITFunction.run = warm_up
    capability = divmod(architecture, 10)
    return Absent(META, "absent", capability, MULTIPROCESSORS[architecture]), compiled


def step(gpu: Gpu, config: ModelConfig, weights: str, tokens: int, streams: int = 1) -> None:
    config = replace(config, num_layers=1 + len(config.dense_layers))
    kinds = get_quant_types(config, weights.removesuffix("m"))
    kinds = {name: weights if kind == "q4" else kind for name, kind in kinds.items()}
    model = build_model(config, allocate_weights(config, kinds, META))
    dtype = torch.float32 if weights == "f32" else torch.bfloat16
    shape = get_kv_cache_shape(64, config.num_layers, config.num_kv_heads, config.head_dim)
    batch = Batch.from_chunks(
        [Chunk([0] * tokens, 0, [0])] * streams, torch.empty(shape, dtype=dtype, device=META)
    )
    indices = {name: v.to(META) for name, v in vars(batch).items() if v is not None}
    rules = torch.empty(
        1, config.num_layers, 1 + config.num_experts, dtype=torch.uint8, device=META
    )
    steering = RoutingOverride(rules, indices["input_ids"], config.top_k) if streams == 16 else None
    batch = Batch(**indices | {"logits_indices": None}, routing_override=steering)
    with torch.no_grad():
        logits = model(
            batch, CudaOps(gpu, dtype, tokens, batch.cu_seqlens[:1] if tokens == 1 else None)
        )
    for options in (SamplingParams(), SamplingParams(top_p=0.9)):
        sample_batch(gpu, logits[:1], [Sampler(options, []).get_metadata()])


def adapted_experts(gpu: Gpu, c: ModelConfig, weights: str, tokens: int, rank: int = 64) -> None:
    """The experts under a LoRA adapter, whose factors are floats whatever the weights are."""

    def stack(kind: str, outputs: int, inputs: int, swiglu: bool = False) -> CudaWeight:
        return CudaWeight.empty(kind, (c.num_experts, outputs, inputs), META, swiglu, False)

    floats = "f32" if weights == "f32" else "bf16"
    ops = CudaOps(gpu, FLOAT_DTYPES[floats])
    gate_up = stack(weights, c.moe_intermediate_size, c.hidden_size, swiglu=True)
    down = stack(weights, c.hidden_size, c.moe_intermediate_size)
    factors = [
        LoraWeights(stack(floats, rank, each.shape[-1]), stack(floats, each.rows, rank))
        for each in (gate_up, down)
    ]
    x = torch.empty(tokens, c.hidden_size, dtype=ops.dtype, device=META)
    routing = ops.route(
        x, torch.empty(c.num_experts, c.hidden_size, device=META), c.top_k, "softmax", True
    )
    ops.experts(x, ExpertWeights(gate_up, gate_up, down, None, *factors), routing)


def training_step(gpu: Gpu, c: ModelConfig, weights: str, tokens: int) -> None:
    """The experts, forward and backward: under an adapter if they are blocks, and else trained."""

    def trained(*shape: int) -> torch.Tensor:
        return torch.empty(c.num_experts, *shape, device=META, requires_grad=True)

    ops = CudaTrainingOps(gpu, torch.float32 if weights == "f32" else torch.bfloat16)
    first, last = (
        (2 * c.moe_intermediate_size, c.hidden_size),
        (c.hidden_size, c.moe_intermediate_size),
    )
    gate_up, down, factors = trained(*first), trained(*last), []
    if weights in QUANT_BITS:
        gate_up = CudaWeight.empty(
            weights, (c.num_experts, c.moe_intermediate_size, c.hidden_size), META, True, False
        )
        down = CudaWeight.empty(weights, (c.num_experts, *last), META, False, False)
        factors = [
            LoraWeights(trained(8, width), trained(rows, 8)) for rows, width in (first, last)
        ]
    x = torch.empty(tokens, c.hidden_size, dtype=ops.dtype, device=META, requires_grad=True)
    routing = ops.route(x, trained(c.hidden_size), c.top_k, "softmax", True)
    ops.experts(x, ExpertWeights(gate_up, gate_up, down, None, *factors), routing).sum().backward()


def usage(kernel: object) -> dict[str, object]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    features = ("wgmma", "mma.sync", "dp4a", "cp.async.bulk.tensor", "cp.async.cg")
    return {
        "kernel": kernel.label[0],
        "sizes": kernel.label[1],
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": stack,
        "overlaps": bool(re.search(r"pendings = [1-9]", kernel.asm["ttgir"])),
        "uses": [feature for feature in features if feature in kernel.asm["ptx"]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int, choices=MULTIPROCESSORS)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=TUNED)
    parser.add_argument("--weights", nargs="+", default=["bf16", "q8", "q4", "q4m", "fp8", "f32"])
    args = parser.parse_args()
    gpu, compiled = compile_only(args.architecture)
    for shape in args.shapes:
        for weights in args.weights:
            if weights != "fp8" or gpu.has_fp8:
                for tokens, streams in ((1, 1), (1, 16), (1, 64), (512, 1), (4096, 1)):
                    step(gpu, SHAPES[shape], weights, tokens, streams)
                for tokens in (16, 128, 4096):
                    adapted_experts(gpu, SHAPES[shape], weights, tokens)
            for tokens in (32, 128, 8192) if weights != "fp8" else ():
                training_step(gpu, SHAPES[shape], weights, tokens)
    for kernel in compiled.values():
        print(json.dumps(usage(kernel)))


if __name__ == "__main__":
    main()
