"""Saving and loading the training state, from which an interrupted run resumes.

The state is `Optimizer.state_dict` and DPO's reference logprobs. One process saves it as a
safetensors file, and several ranks save it as a folder of shards. Any number of ranks can load
either. Loading writes into the tensors that it is given.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moekit.checkpoint.v1_names import get_v1_parameters
from moekit.model.specs import ParamSpec
from moekit.utils.files import (
    open_safetensors,
    read_moekit_metadata,
    require_version,
    write_safetensors,
)

STATE_VERSION = 2
"""Version 1 holds the gate and up projections as two parameters, which are joined on loading."""

DAMAGED_FILE_REMEDY = "Delete it to start again."

State = Mapping[str, Tensor]
StateReader = Callable[[State], None]
"""A reader fills each tensor from the stored one with the same key."""


def save_state_file(path: Path, state: State, step: int) -> None:
    write_safetensors(path, state, format=STATE_VERSION, step=step)


def save_state_shards(folder: Path, state: State, step: int) -> dict[str, Any]:
    """Save this rank's shards, and return the manifest that `load_state_shards` needs."""
    from moekit.distributed.checkpoint import save_sharded_checkpoint  # It is slow to import.

    return {"step": step, "format": STATE_VERSION, "sizes": save_sharded_checkpoint(folder, state)}


def load_state_file(
    path: Path, state: State, specs: Mapping[str, ParamSpec], world_size: int
) -> int:
    """Load the state from one file, and return its step."""
    with open_safetensors(path, DAMAGED_FILE_REMEDY) as file:
        metadata = read_moekit_metadata(file)
    # Several ranks read the file as if it were the only shard in its folder.
    read = partial(_read_file, path) if world_size == 1 else partial(_read_shards, path.parent, {})
    _load_state(read, state, specs, metadata.get("format"), path)
    return int(metadata["step"])


def load_state_shards(
    folder: Path, manifest: Mapping[str, Any], state: State, specs: Mapping[str, ParamSpec]
) -> int:
    """Load the state from a folder of shards, and return its step."""
    read = partial(_read_shards, folder, manifest["sizes"])
    _load_state(read, state, specs, manifest.get("format", 1), folder)
    return int(manifest["step"])


def _read_file(path: Path, state: State) -> None:
    with open_safetensors(path, DAMAGED_FILE_REMEDY) as file:
        for key, tensor in state.items():
            tensor.copy_(file.get_tensor(key))


def _read_shards(folder: Path, file_sizes: Mapping[str, int], state: State) -> None:
    from moekit.distributed.checkpoint import load_sharded_checkpoint  # It is slow to import.

    load_sharded_checkpoint(folder, state, file_sizes)


def _load_state(
    read: StateReader, state: State, specs: Mapping[str, ParamSpec], version: Any, path: Path
) -> None:
    require_version(version, STATE_VERSION, path)
    if int(version) == 1:
        _load_v1_state(read, state, specs)
    else:
        read(state)


def _load_v1_state(read: StateReader, state: State, specs: Mapping[str, ParamSpec]) -> None:
    """Join each gate projection and its moments to the up projection's, one tensor at a time."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    read_directly = {}
    for key, tensor in state.items():
        name = key.partition("/")[0]
        if name not in specs or not specs[name].gated:
            read_directly[key] = tensor
            continue
        rows_by_v1_key = {
            key.replace(name, v1_name): rows
            for v1_name, rows in get_v1_parameters(specs[name]).items()
        }
        if key == f"{name}/step":  # Both projections have taken the same number of steps.
            read_directly[next(iter(rows_by_v1_key))] = tensor
            continue
        num_experts, _, hidden_size = tensor.shape
        parts = {
            v1_key: torch.empty(num_experts, len(rows), hidden_size)
            for v1_key, rows in rows_by_v1_key.items()
        }
        read(parts)
        joined = torch.cat(list(parts.values()), dim=1)
        if isinstance(tensor, DTensor):
            joined = distribute_tensor(
                joined, tensor.device_mesh, tensor.placements, src_data_rank=None
            )
        tensor.copy_(joined)
    read(read_directly)
