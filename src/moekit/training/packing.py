"""Sequence packing, and the split of a batch into micro-batches for gradient accumulation.

Sequences lie end to end on one token axis, with no padding and no attention between them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit.distributed.group import DistributedContext
from moekit.ops.batch import Batch
from moekit.training.conversations import unmask_ids
from moekit.training.encoding import Example

DUMMY_EXAMPLE = [np.array([0, ~0], np.int32)] * 2
"""A rank with no example runs this, to take part in the collectives. It has no labels."""


class PackedBatch(NamedTuple):
    """A packed micro-batch, or this rank's part of up to `world_size` micro-batches."""

    batch: Batch  # Its `cu_seqlens` stays on the CPU.
    sequence_ids: Tensor  # [num_tokens]: the index of each token's sequence
    loss_indices: Tensor  # [num_labels]: the tokens that have a label
    labels: Tensor  # [num_labels]
    micro_batch_mask: Tensor  # [micro-batches of all ranks, num_tokens]: 1 where a token is in one
    example_slice: slice  # These examples of the step's batch are packed here.

    @classmethod
    def from_examples(
        cls,
        examples: Sequence[Example],
        example_slice: slice,
        micro_batch_ends: list[int],
        device: torch.device,
    ) -> "PackedBatch":
        """Pack `examples[example_slice]`. `micro_batch_ends` are indices into `examples` too."""

        def to_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array.astype(np.int64)).to(device)

        local_examples = examples[example_slice]
        sequences = [sequence for example in local_examples for sequence in example]
        sequences = sequences or DUMMY_EXAMPLE
        lengths = [len(sequence) - 1 for sequence in sequences]
        input_ids = unmask_ids(np.concatenate([sequence[:-1] for sequence in sequences]))
        positions = np.concatenate([np.arange(length) for length in lengths])
        cu_seqlens = torch.from_numpy(np.cumsum([0, *lengths]))
        next_ids = np.concatenate([sequence[1:] for sequence in sequences])
        has_label = next_ids >= 0

        if local_examples:
            example_indices = range(len(examples))[example_slice]
            by_example = np.searchsorted(micro_batch_ends, example_indices, "right")
            micro_batch_ids = by_example.repeat([count_tokens(each) for each in local_examples])
        else:
            micro_batch_ids = np.full(len(input_ids), -1)
        micro_batch_mask = micro_batch_ids == np.arange(len(micro_batch_ends))[:, None]

        return cls(
            batch=Batch(to_device(input_ids), to_device(positions), cu_seqlens),
            sequence_ids=to_device(np.arange(len(lengths)).repeat(lengths)),
            loss_indices=to_device(np.flatnonzero(has_label)),
            labels=to_device(next_ids[has_label]),
            micro_batch_mask=to_device(micro_batch_mask).float(),
            example_slice=example_slice,
        )

    @property
    def num_sequences(self) -> int:
        return len(self.batch.cu_seqlens) - 1


def count_tokens(example: Example) -> int:
    """Count an example's input tokens. The last token of each sequence is only a label."""
    return sum(len(sequence) - 1 for sequence in example)


def count_labels(example: Example) -> int:
    """Count the tokens that are not masked from the loss."""
    return sum(int((sequence[1:] >= 0).sum()) for sequence in example)


def iter_micro_batches(
    examples: Sequence[Example],
    max_tokens: int,
    device: torch.device,
    dist_context: DistributedContext,
) -> Iterator[PackedBatch]:
    """Split a batch into micro-batches, and yield what this rank runs in each forward pass.

    The split is the same for any number of ranks. The ranks take `world_size` micro-batches at a
    time, and divide their examples so that each rank has about as many tokens.
    """
    rank = dist_context.rank
    world_size = dist_context.world_size
    lengths = [count_tokens(example) for example in examples]
    boundaries = [0, *_iter_micro_batch_ends(lengths, max_tokens)]
    for index in range(0, len(boundaries) - 1, world_size):
        first, *ends = boundaries[index : index + world_size + 1]
        group_lengths = np.array(lengths[first : ends[-1]])
        midpoints = group_lengths.cumsum() - group_lengths / 2
        example_ranks = midpoints * world_size // group_lengths.sum()
        start, stop = first + np.searchsorted(example_ranks, [rank, rank + 1])
        yield PackedBatch.from_examples(examples, slice(start, stop), ends, device)


def _iter_micro_batch_ends(lengths: list[int], max_tokens: int) -> Iterator[int]:
    """Make micro-batches of about equal size. Only a single example may exceed `max_tokens`."""
    start = 0
    while start < len(lengths):
        remaining_tokens = sum(lengths[start:])
        target_tokens = remaining_tokens / math.ceil(remaining_tokens / max_tokens)
        stop = start + 1
        while (
            stop < len(lengths)
            and sum(lengths[start:stop]) < target_tokens
            and sum(lengths[start : stop + 1]) <= max_tokens
        ):
            stop += 1
        yield stop
        start = stop
