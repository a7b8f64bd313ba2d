"""An experts implementation for transformers' models, using moekit's training kernels."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from moekit.backends.cpu.train.ops import CpuTrainingOps
from moekit.backends.cuda.device import GpuUnavailableError, find_gpu
from moekit.errors import MoekitError
from moekit.ops.autograd.base import TrainingOps
from moekit.ops.interface import ExpertWeights, Routing


def register_experts() -> None:
    """Make `from_pretrained(..., experts_implementation="moekit")` available in transformers."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("moekit", _experts_forward)


def _experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if not _is_plain_swiglu(module):
        raise MoekitError(
            f"{type(module).__name__} is not plain SwiGLU. Use another implementation."
        )
    device_type = hidden_states.device.type
    dtype = hidden_states.dtype
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    ops = _get_ops(hidden_states.device, dtype)

    gate_up = module.gate_up_proj  # A PEFT adapter computes this again each time that it is read.
    # transformers skips a choice with the id after the last expert's, and `ops.experts` does too.
    routing = Routing(top_k_index, top_k_weights.float(), top_k_weights)
    with torch.autocast(device_type, enabled=False), torch.cuda.device_of(hidden_states):
        weights = ExpertWeights(gate_up, module.down_proj)
        return ops.experts(hidden_states.to(dtype), weights, routing).to(hidden_states.dtype)


def _is_plain_swiglu(module: Any) -> bool:
    from transformers.integrations.moe import _default_apply_gate

    return (
        module.has_gate
        and type(module)._apply_gate is _default_apply_gate
        and not module.has_bias
        and not module.is_transposed
        and "SiLU" in repr(module.act_fn)
    )


@cache
def _get_ops(device: torch.device, dtype: torch.dtype) -> TrainingOps:
    if dtype not in (torch.float32, torch.bfloat16) or device.type not in ("cpu", "cuda"):
        raise MoekitError(
            f"The experts cannot run in {dtype} on {device}. Use bfloat16 or float32."
        )
    if device.type == "cpu":
        return CpuTrainingOps(dtype)
    from moekit.backends.cuda.train import CudaTrainingOps

    try:
        gpu = find_gpu(device.index)
    except GpuUnavailableError as error:
        raise MoekitError(f"The experts cannot run on {device}: {error}. Use grouped_mm.") from None
    assert gpu is not None
    return CudaTrainingOps(gpu, dtype)
