"""Compile the Triton kernels for a GPU architecture, and print each one's resource usage as JSON.

No GPU is needed. Models run at their true shapes on meta tensors, and each launch only compiles its
kernel. The batch sizes are chosen to reach every GEMM config in the tables.
"""

import argparse
import json
import re
import subprocess
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from shapes import SHAPES, TUNED_SHAPES
from triton.backends.compiler import GPUTarget

from moekit.backends.cuda.backend import CudaBackend
from moekit.backends.cuda.device import Gpu
from moekit.backends.cuda.ops import CudaOps
from moekit.backends.cuda.train import CudaTrainingOps
from moekit.backends.cuda.weights import STORAGE_DTYPES, CudaWeight, allocate_weight
from moekit.checkpoint.load import build_model
from moekit.checkpoint.quant_config import get_quant_types
from moekit.config import ModelConfig
from moekit.engine.runners.gpu_sampler import sample_batch
from moekit.engine.sampling import Sampler, SamplingParams
from moekit.model.transformer import parameter_specs
from moekit.ops.batch import Batch, Chunk, RoutingOverride
from moekit.ops.interface import ExpertWeights, LoraWeights
from moekit.ops.specs import RouterSpec
from moekit.quant.formats import BLOCK_FORMATS

META = torch.device("meta")
NUM_SMS = {80: 108, 86: 84, 89: 128, 90: 132}
REPORTED_CONSTANTS = ("N", "K", "BITS", "BLOCK_M", "BLOCK_N", "BLOCK_K", "BLOCK_Q")
REPORTED_INSTRUCTIONS = ("wgmma", "mma.sync", "dp4a", "cp.async.bulk.tensor", "cp.async.cg")


class MetaGpu(Gpu):
    """A GPU whose tensors have no memory."""

    def upload(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(META)

    def torch_compile(self, function: Any) -> Any:
        return function


class Launch(NamedTuple):
    name: str
    constants: dict[str, int]
    kernel: Any


def patch_triton_to_compile_only(architecture: int) -> dict[str, Launch]:
    """Make each later launch compile its kernel without running it. Return them by their hashes."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    launches: dict[str, Launch] = {}
    run = triton.JITFunction.run

    def compile_only(self: triton.JITFunction, *args: Any, **kwargs: Any) -> None:
        kernel = run(self, *args, **kwargs | {"warmup": True})
        module = self.__module__.rpartition(".")[2]
        constants = {name: kwargs[name] for name in REPORTED_CONSTANTS if name in kwargs}
        launches.setdefault(kernel.hash, Launch(f"{module}.{kernel.name}", constants, kernel))

    triton.JITFunction.run = compile_only
    return launches


def inference_step(
    gpu: Gpu, config: ModelConfig, quant_type: str, query_len: int, num_seqs: int
) -> None:
    """Run the dense layers and one MoE layer, and then sample."""
    config = replace(config, num_layers=1 + len(config.dense_layers))
    # Only a checkpoint can ask for `q4_1`, so it takes the place of `q4` here.
    weight_format = "q4" if quant_type == "q4_1" else quant_type
    quant_types = {
        name: quant_type if default == "q4" else default
        for name, default in get_quant_types(config, weight_format).items()
    }
    backend = CudaBackend(
        gpu=gpu, config=config, weight_format=weight_format, quant_types=quant_types, num_threads=1
    )
    weights = {
        name: allocate_weight(spec, quant_types[name], META)
        for name, spec in parameter_specs(config).items()
    }
    model = build_model(config, weights)

    host_batch = Batch.from_chunks([Chunk([0] * query_len, 0, [0])] * num_seqs)
    indices = {name: t.to(META) for name, t in vars(host_batch).items() if t is not None}
    batch = Batch(**indices, kv_cache=backend.allocate_kv_cache(64))
    override = None
    if num_seqs == 16:  # One size is enough to compile routing with an override.
        shape = (1, config.num_layers, 1 + config.num_experts)
        rules = torch.empty(shape, dtype=torch.uint8, device=META)
        override = RoutingOverride(rules, batch.input_ids, config.top_k)
    batch = replace(batch, logits_indices=None, routing_override=override)
    # Decoding is compiled as it is in a CUDA graph, where some rows may be padding.
    num_actual_tokens = batch.cu_seqlens[:1] if query_len == 1 else None
    with torch.no_grad():
        logits = model(batch, CudaOps(gpu, backend.dtype, query_len, num_actual_tokens))
    for params in (SamplingParams(), SamplingParams(top_p=0.9)):
        sample_batch(gpu, logits[:1], [Sampler(params, []).get_metadata()])


def empty_experts(config: ModelConfig, quant_type: str) -> tuple[CudaWeight, CudaWeight]:
    num_experts, hidden_size = config.num_experts, config.hidden_size
    intermediate_size = config.moe_intermediate_size
    return (
        CudaWeight.empty(quant_type, (num_experts, intermediate_size, hidden_size), META, True),
        CudaWeight.empty(quant_type, (num_experts, hidden_size, intermediate_size), META),
    )


def experts_with_lora(
    gpu: Gpu, config: ModelConfig, quant_type: str, num_tokens: int, lora_rank: int = 64
) -> None:
    """Run the experts with LoRA weights, which are floats whatever the base weights are."""
    float_type = "f32" if quant_type == "f32" else "bf16"
    ops = CudaOps(gpu, STORAGE_DTYPES[float_type])

    def empty_lora(weight: CudaWeight) -> LoraWeights:
        return LoraWeights(
            CudaWeight.empty(float_type, (config.num_experts, lora_rank, weight.shape[-1]), META),
            CudaWeight.empty(float_type, (config.num_experts, weight.num_rows, lora_rank), META),
        )

    gate_up, down = empty_experts(config, quant_type)
    weights = ExpertWeights(gate_up, down, None, empty_lora(gate_up), empty_lora(down))
    x = torch.empty(num_tokens, config.hidden_size, dtype=ops.dtype, device=META)
    router = torch.empty(config.num_experts, config.hidden_size, device=META)
    ops.experts(x, weights, ops.route(x, router, RouterSpec(config.top_k)))


def training_step(gpu: Gpu, config: ModelConfig, quant_type: str, num_tokens: int) -> None:
    """Run the experts forward and backward. Quantised ones train LoRA, and floats train in full."""

    def trainable(*shape: int) -> torch.Tensor:
        return torch.empty(config.num_experts, *shape, device=META, requires_grad=True)

    hidden_size, intermediate_size = config.hidden_size, config.moe_intermediate_size
    if quant_type in BLOCK_FORMATS:
        gate_up, down = empty_experts(config, quant_type)
        gate_up_lora = LoraWeights(trainable(8, hidden_size), trainable(2 * intermediate_size, 8))
        down_lora = LoraWeights(trainable(8, intermediate_size), trainable(hidden_size, 8))
        weights = ExpertWeights(gate_up, down, None, gate_up_lora, down_lora)
    else:
        weights = ExpertWeights(
            trainable(2 * intermediate_size, hidden_size), trainable(hidden_size, intermediate_size)
        )
    ops = CudaTrainingOps(gpu, torch.float32 if quant_type == "f32" else torch.bfloat16)
    x = torch.empty(num_tokens, hidden_size, dtype=ops.dtype, device=META, requires_grad=True)
    routing = ops.route(x, trainable(hidden_size), RouterSpec(config.top_k))
    ops.experts(x, weights, routing).sum().backward()


def get_resource_usage(launch: Launch) -> dict[str, object]:
    """`overlaps` says whether an asynchronous dot may run on into the next iteration."""
    kernel = launch.kernel
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack_bytes = re.findall(r"REG:(\d+) STACK:(\d+)", report)[0]
    return {
        "kernel": launch.name,
        "sizes": launch.constants,
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": int(registers),
        "spilled": int(stack_bytes),
        "overlaps": bool(re.search(r"pendings = [1-9]", kernel.asm["ttgir"])),
        "uses": [name for name in REPORTED_INSTRUCTIONS if name in kernel.asm["ptx"]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int, choices=NUM_SMS, help="such as 90 for sm_90")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=TUNED_SHAPES)
    parser.add_argument("--weights", nargs="+", default=["bf16", "q8", "q4", "q4_1", "fp8", "f32"])
    args = parser.parse_args()
    launches = patch_triton_to_compile_only(args.architecture)
    gpu = MetaGpu(META, "meta", divmod(args.architecture, 10), NUM_SMS[args.architecture])
    for shape in args.shapes:
        config = SHAPES[shape]
        for quant_type in args.weights:
            if quant_type != "fp8" or gpu.has_fp8:
                for query_len, num_seqs in ((1, 1), (1, 16), (1, 64), (512, 1), (4096, 1)):
                    inference_step(gpu, config, quant_type, query_len, num_seqs)
                for num_tokens in (16, 128, 4096):
                    experts_with_lora(gpu, config, quant_type, num_tokens)
            if quant_type != "fp8":
                for num_tokens in (32, 128, 8192):
                    training_step(gpu, config, quant_type, num_tokens)
    for launch in launches.values():
        print(json.dumps(get_resource_usage(launch)))


if __name__ == "__main__":
    main()
