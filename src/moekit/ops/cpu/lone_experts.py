"""The CPU's experts by themselves, for rows that come from another device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from moekit.ops.cpu import libraries
from moekit.ops.cpu.arguments import Rows
from moekit.ops.cpu.buffers import Buffers, live_rows
from moekit.ops.cpu.inputs import Inputs
from moekit.ops.cpu.recorder import Recorder
from moekit.ops.cpu.team import Team
from moekit.ops.interface import ExpertWeights, Routing


class LoneExperts:
    def __init__(
        self, layers: Sequence[ExpertWeights], capacity: int, most_chosen: int, threads: int
    ) -> None:
        self._inputs = inputs = Inputs(capacity, torch.empty(0), None)
        recorder, buffers = (
            Recorder(inputs, libraries.tiles(libraries.chosen_form())),
            Buffers(capacity),
        )
        x = buffers.tensor(inputs.tokens, layers[0].gate.shape[-1])
        ids = buffers.tensor(inputs.tokens, most_chosen, np.int64)
        gates = buffers.tensor(inputs.tokens, most_chosen)
        self._operands = x.rows, ids.rows, gates.rows
        self._spans: list[tuple[int, int, Rows]] = []
        for weights in layers:
            start = len(recorder.entries)
            out = recorder.experts(x, weights, Routing(ids, gates, gates)).rows  # type: ignore[attr-defined]
            self._spans.append((start, len(recorder.entries), out))
        self._team = Team(recorder.entries, threads, recorder.scratch_floats)

    def layer(self, index: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """From rows, ids and gates to the gated sums, which last until the next call of any."""
        start, stop, out = self._spans[index]

        def run(*operands: Tensor) -> Tensor:
            self._inputs.tokens[0] = len(operands[0])
            live_rows(self._operands[1])[:] = -1
            for rows, given in zip(self._operands, operands, strict=True):
                live_rows(rows)[:, : given.shape[1]] = given.numpy()
            self._team.run(start, stop)
            return torch.from_numpy(live_rows(out))

        return run
