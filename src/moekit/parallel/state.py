"""Distributed checkpoints, as safetensors. Any number of ranks can read what any number wrote."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor

from moekit.errors import MoekitError


def save_shards(folder: Path, state: Mapping[str, Tensor]) -> None:
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    with _explaining(f"Cannot write {folder}", "Check the disk."):
        dcp.save(dict(state), storage_writer=writer)


def load_shards(folder: Path, state: Mapping[str, Tensor]) -> None:
    """In place, from every safetensors file in the folder."""
    remedy = "Every rank must see the same --out. If they do, delete it to start again."
    with _explaining(f"{folder} is damaged", remedy), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # as one process may read it
        dcp.load(dict(state), storage_reader=dcp.HuggingFaceStorageReader(str(folder)))


@contextmanager
def _explaining(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise MoekitError(f"{what} ({cause}). {remedy}") from error
    except SafetensorError as error:
        raise MoekitError(f"{what} ({error}). {remedy}") from error
