"""Distributed checkpoints, as safetensors. Any number of ranks can read what any number wrote."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor

from moekit.errors import MoekitError


def save_sharded_checkpoint(folder: Path, state: Mapping[str, Tensor]) -> dict[str, int]:
    """Returns each file's size."""
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    with _explaining(f"Cannot write {folder}", "Check the disk."):
        dcp.save(dict(state), storage_writer=writer)
    return _sizes(folder)


def load_sharded_checkpoint(
    folder: Path, state: Mapping[str, Tensor], sizes: Mapping[str, int]
) -> None:
    """In place. The reader would not notice a missing file, so the `sizes` are checked first."""
    remedy = "Restore it, or use another --out."
    if faulty := sizes.items() - _sizes(folder).items():
        raise MoekitError(f"{folder / min(faulty)[0]} is missing or cut off. {remedy}")
    with _explaining(f"{folder} is damaged", remedy), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # as one process may read it
        dcp.load(dict(state), storage_reader=dcp.HuggingFaceStorageReader(str(folder)))


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.glob("*.safetensors")}


@contextmanager
def _explaining(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise MoekitError(f"{what} ({cause}). {remedy}") from error
    except SafetensorError as error:
        raise MoekitError(f"{what} ({error}). {remedy}") from error
