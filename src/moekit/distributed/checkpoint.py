"""Distributed checkpoints in safetensors. Any number of ranks can read what any number wrote."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor

from moekit.errors import MoekitError


def save_sharded_checkpoint(folder: Path, state: Mapping[str, Tensor]) -> dict[str, int]:
    """Write each rank's shards, and return the size of every file. All ranks must call this."""
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    with _explain_errors(f"Cannot write {folder}", "Check the disk."):
        dcp.save(dict(state), storage_writer=writer)
    return _get_file_sizes(folder)


def load_sharded_checkpoint(
    folder: Path, state: Mapping[str, Tensor], file_sizes: Mapping[str, int]
) -> None:
    """Fill `state` in place. File sizes are checked first, as torch overlooks a missing file."""
    remedy = "Restore it, or use another --out."
    if mismatched := file_sizes.items() - _get_file_sizes(folder).items():
        name, _ = min(mismatched)
        raise MoekitError(f"{folder / name} is missing or cut off. {remedy}")
    with _explain_errors(f"{folder} is damaged", remedy), warnings.catch_warnings():
        # torch warns if there is no process group, but a single process may read the checkpoint.
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.load(dict(state), storage_reader=dcp.HuggingFaceStorageReader(str(folder)))


def _get_file_sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.glob("*.safetensors")}


@contextmanager
def _explain_errors(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise MoekitError(f"{problem} ({cause}). {remedy}") from error
    except SafetensorError as error:
        raise MoekitError(f"{problem} ({error}). {remedy}") from error
