"""The interface of a model runner, which owns a model and its KV cache and runs steps on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from moekit.engine.memory import MemoryPlan
from moekit.engine.routing import StepRouting
from moekit.engine.sampling import SamplingMetadata
from moekit.ops.batch import Chunk

PageCopies = Sequence[tuple[int, int]]
"""The source and target of each KV cache page to copy."""


class RunnerInput(NamedTuple):
    """One request's part of a step.

    A runner that samples on its device needs `sampling_metadata` for each row of logits. If that
    list is empty, or `needs_logits` is set, the logits come back to the host.
    """

    chunk: Chunk
    sampling_metadata: list[SamplingMetadata]
    needs_logits: bool


class ChunkRouting(NamedTuple):
    """The routing of every token in a chunk, as `[num_tokens, num_moe_layers, max_top_k]`."""

    ids: np.ndarray = np.empty(0)
    gates: np.ndarray = np.empty(0)


class RunnerOutput(NamedTuple):
    """One request's output, with a row for each token that needed logits.

    The next step may overwrite its arrays. The last two fields are empty unless a request in the
    step needs routing.
    """

    logits: np.ndarray  # This has no rows if the logits stayed on the device.
    token_ids: list[int]  # This is empty unless the runner sampled.
    expert_ids: np.ndarray = np.empty(0)  # [rows, num_moe_layers, max_top_k]
    chunk_routing: ChunkRouting = ChunkRouting()

    def slice_rows(self, start: int, stop: int) -> "RunnerOutput":
        return RunnerOutput(
            self.logits[start:stop], self.token_ids[start:stop], self.expert_ids[start:stop]
        )


@dataclass
class StepHandle:
    """A step that has been launched. Both of its functions block until their result is ready."""

    wait: Callable[[], list[RunnerOutput]]
    get_routing: Callable[[], StepRouting[np.ndarray]]  # It is empty without `return_routing`.
    token_ids: Tensor | None = None  # All of the step's sampled tokens, on the device.


class ModelRunner(Protocol):
    """Runs the engine's steps on a CPU, a GPU or several ranks."""

    memory_plan: MemoryPlan
    samples_on_device: bool  # If so, a step can follow another without waiting for the host.

    @property
    def is_lost(self) -> bool:
        """Whether a device that the runner needs is permanently gone."""

    def launch(
        self,
        inputs: Sequence[RunnerInput],
        page_copies: PageCopies = (),
        previous: tuple[StepHandle, list[int]] | None = None,
        return_routing: bool = False,
    ) -> StepHandle:
        """Copy the pages, and then launch a step.

        `previous` is an earlier step and indices into its sampled tokens. If it is given, those
        tokens replace the inputs' token ids.
        """


def slices_from_lengths(lengths: Sequence[int]) -> list[slice]:
    """Return consecutive slices of these lengths, starting at 0."""
    ends = accumulate(lengths)
    return [slice(end - length, end) for length, end in zip(lengths, ends, strict=True)]
