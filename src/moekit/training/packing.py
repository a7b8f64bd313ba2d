"""Examples end to end on one axis, with no padding and no attention from one to another."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit.ops.batch import Batch
from moekit.training.encoding import Example, unmarked


class Packed(NamedTuple):
    """A micro-batch."""

    batch: Batch  # its bounds stay on the host
    owners: Tensor  # each token's sequence
    rows: Tensor  # the tokens whose successors are learned
    targets: Tensor
    examples: slice  # of the step

    @classmethod
    def of(cls, step: Sequence[Example], examples: slice, device: torch.device) -> "Packed":
        sequences = [sequence for example in step[examples] for sequence in example]
        lengths = [len(sequence) - 1 for sequence in sequences]
        following = np.concatenate([sequence[1:] for sequence in sequences])
        arrays = (
            unmarked(np.concatenate([sequence[:-1] for sequence in sequences])),
            np.concatenate([np.arange(length) for length in lengths]),
            np.arange(len(lengths)).repeat(lengths),
            np.flatnonzero(following >= 0),
            following[following >= 0],
        )
        ids, positions, *rest = (torch.from_numpy(a.astype(np.int64)).to(device) for a in arrays)
        batch = Batch(ids, positions, torch.from_numpy(np.cumsum([0, *lengths])))
        return cls(batch, rest[0], rest[1], rest[2], examples)

    @property
    def sequences(self) -> int:
        return len(self.batch.bounds) - 1


def tokens_of(example: Example) -> int:
    return sum(len(sequence) - 1 for sequence in example)


def micro_batches(step: Sequence[Example], most: int, device: torch.device) -> Iterator[Packed]:
    """Of about equal size, within `most` tokens unless a single example is longer."""
    sizes, first = [tokens_of(example) for example in step], 0
    while first < len(step):
        left, stop = sum(sizes[first:]), first + 1
        even = left / -(-left // most)
        while (
            stop < len(step)
            and sum(sizes[first:stop]) < even
            and sum(sizes[first : stop + 1]) <= most
        ):
            stop += 1
        yield Packed.of(step, slice(first, stop), device)
        first = stop
