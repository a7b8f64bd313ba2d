"""Examples end to end on one axis, with no padding and no attention from one to another."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit.distributed.group import DistributedContext
from moekit.ops.batch import Batch
from moekit.training.conversations import unmask_ids
from moekit.training.encoding import Example

NOTHING = [np.array([0, ~0], np.int32)] * 2
"""What a rank with no example runs, since the others need it to. Nothing in it is learned."""


class PackedBatch(NamedTuple):
    """A micro-batch, or this rank's part of as many as there are ranks."""

    batch: Batch  # its bounds stay on the host
    sequence_ids: Tensor  # each token's sequence
    loss_indices: Tensor  # the tokens whose successors are learned
    labels: Tensor
    micro_batch_mask: Tensor  # [those of all ranks, tokens]: 1 where a token is in one
    example_slice: slice  # of the step

    @classmethod
    def from_examples(
        cls, step: Sequence[Example], examples: slice, ends: list[int], device: torch.device
    ) -> "PackedBatch":
        """`ends` are those of the micro-batches, as indices into the step."""
        own = step[examples]
        sequences = [sequence for example in own for sequence in example] or NOTHING
        lengths = [len(sequence) - 1 for sequence in sequences]
        following = np.concatenate([sequence[1:] for sequence in sequences])
        homes = np.searchsorted(ends, range(len(step))[examples], "right")
        homes = homes.repeat([*map(count_tokens, own)]) if own else np.full(len(following), -1)
        arrays = (
            unmask_ids(np.concatenate([sequence[:-1] for sequence in sequences])),
            np.concatenate([np.arange(length) for length in lengths]),
            np.arange(len(lengths)).repeat(lengths),
            np.flatnonzero(following >= 0),
            following[following >= 0],
            homes == np.arange(len(ends))[:, None],
        )
        ids, positions, *rest = (torch.from_numpy(a.astype(np.int64)).to(device) for a in arrays)
        batch = Batch(ids, positions, torch.from_numpy(np.cumsum([0, *lengths])))
        return cls(batch, rest[0], rest[1], rest[2], rest[3].float(), examples)

    @property
    def num_sequences(self) -> int:
        return len(self.batch.cu_seqlens) - 1


def count_tokens(example: Example) -> int:
    return sum(len(sequence) - 1 for sequence in example)


def iter_micro_batches(
    step: Sequence[Example], max_tokens: int, device: torch.device, ranks: DistributedContext
) -> Iterator[PackedBatch]:
    """A step is cut alike for any number of ranks. They take that many pieces at a time, and
    share out their examples evenly."""
    sizes = [count_tokens(example) for example in step]
    ends = [0, *_ends(sizes, max_tokens)]
    for turn in range(0, len(ends) - 1, ranks.world_size):
        first, *taken = ends[turn : turn + ranks.world_size + 1]
        own = np.array(sizes[first : taken[-1]])
        takers = (own.cumsum() - own / 2) * ranks.world_size // own.sum()
        start, stop = first + np.searchsorted(takers, [ranks.rank, ranks.rank + 1])
        yield PackedBatch.from_examples(step, slice(start, stop), taken, device)


def _ends(sizes: list[int], most: int) -> Iterator[int]:
    """Of runs of about equal size, within `most` tokens unless a single example is longer."""
    first = 0
    while first < len(sizes):
        left, stop = sum(sizes[first:]), first + 1
        even = left / -(-left // most)
        while (
            stop < len(sizes)
            and sum(sizes[first:stop]) < even
            and sum(sizes[first : stop + 1]) <= most
        ):
            stop += 1
        yield stop
        first = stop
