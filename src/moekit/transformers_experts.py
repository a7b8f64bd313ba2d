"""moekit's experts, forward and backward, inside transformers' own models."""

from typing import Any

import torch
from torch import Tensor

from moekit.backends.cpu.train.ops import CpuTrainingOps
from moekit.backends.cuda.device import GpuUnavailableError, find_gpu
from moekit.errors import MoekitError
from moekit.ops.autograd.base import TrainingOps
from moekit.ops.interface import ExpertWeights, Routing

_BACK_ENDS: dict[tuple[torch.device, torch.dtype], TrainingOps] = {}


def register_experts() -> None:
    """After this, `from_pretrained(..., experts_implementation="moekit")` works."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("moekit", _experts)


def _experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    from transformers.integrations.moe import _default_apply_gate

    x, kind = hidden_states, hidden_states.device.type
    is_swiglu = module.has_gate and type(module)._apply_gate is _default_apply_gate
    if (
        not is_swiglu
        or module.has_bias
        or module.is_transposed
        or "SiLU" not in repr(module.act_fn)
    ):
        raise MoekitError(
            f"{type(module).__name__} is not plain SwiGLU. Use another implementation."
        )
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    if (x.device, dtype) not in _BACK_ENDS:
        _BACK_ENDS[x.device, dtype] = _back_end(x.device, dtype)
    gate_up = module.gate_up_proj  # which an adapter makes anew at each read
    # An id past the last expert is transformers' way to skip a choice, and is ours too.
    routing = Routing(top_k_index, top_k_weights.float(), top_k_weights)
    with torch.autocast(kind, enabled=False), torch.cuda.device_of(x):
        weights = ExpertWeights(gate_up, module.down_proj)
        return _BACK_ENDS[x.device, dtype].experts(x.to(dtype), weights, routing).to(x.dtype)


def _back_end(device: torch.device, dtype: torch.dtype) -> TrainingOps:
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
