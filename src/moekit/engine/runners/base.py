"""A model, its cache, and the back end that runs a step over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from moekit.engine.memory import MemoryPlan
from moekit.engine.sampling import SamplingMetadata
from moekit.ops.batch import Chunk

PageCopies = Sequence[tuple[int, int]]


class RunnerInput(NamedTuple):
    chunk: Chunk
    sampling_metadata: list[
        SamplingMetadata
    ]  # for a runner that samples: one for each wanted row, or none
    needs_logits: bool


class RunnerOutput(NamedTuple):
    """For one job's wanted rows. The next step may overwrite its arrays."""

    logits: np.ndarray  # no rows if they were not asked for
    token_ids: list[int]  # one for each draw
    expert_ids: np.ndarray = np.empty(0)  # if asked for: [rows, layers with experts, most chosen]
    chunk_routing: tuple[
        np.ndarray, ...
    ] = ()  # with those: the ids and the gates of the whole chunk

    def slice_rows(self, start: int, stop: int) -> "RunnerOutput":
        return RunnerOutput(
            self.logits[start:stop], self.token_ids[start:stop], self.expert_ids[start:stop]
        )


@dataclass
class StepHandle:
    """A step that may still be running."""

    wait: Callable[[], list[RunnerOutput]]
    get_routing: Callable[
        [], list[np.ndarray]
    ]  # if traced: each router's ids, and then their gates
    token_ids: Tensor | None = None  # those of all draws, on the device


class ModelRunner(Protocol):
    memory_plan: MemoryPlan
    samples_on_device: bool  # it chooses tokens itself, so a step can follow without the host

    @property
    def is_lost(self) -> bool:
        """Whether a device that it needs has gone for good."""

    def launch(
        self,
        jobs: Sequence[RunnerInput],
        copies: PageCopies = (),
        previous: tuple[StepHandle, list[int]] | None = None,
        return_routing: bool = False,
    ) -> StepHandle:
        """Copy these pages, then run. `after` replaces the ids with those of earlier draws."""


def slices_from_lengths(lengths: Sequence[int]) -> list[slice]:
    """Where runs of these lengths lie when they are put end to end."""
    return [slice(end - n, end) for n, end in zip(lengths, accumulate(lengths), strict=True)]
