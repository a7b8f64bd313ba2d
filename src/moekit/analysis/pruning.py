"""Keeping the experts that a corpus needs most, and what that costs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from moekit.analysis.report import routing
from moekit.checkpoint.reader import RowSlice, WeightReader
from moekit.data.reader import DatasetLike
from moekit.data.token_chunks import iter_token_chunks
from moekit.errors import MoekitError
from moekit.evaluation.perplexity import perplexity
from moekit.llm import LLM
from moekit.model.specs import Role
from moekit.model.transformer import parameter_specs
from moekit.utils import console

WINDOW, HELD_OUT_EVERY = 512, 5


class ExpertPruner:
    """An expert's worth is the sum of its gates. Every fifth window is kept to measure the cost."""

    def __init__(self, llm: LLM, keep: int, data: DatasetLike, max_tokens: int) -> None:
        tokenizer, self._window = (
            llm.input_processor.require_tokenizer(),
            min(WINDOW, llm.max_model_len - 1),
        )
        texts = [
            tokenizer.decode(p.ids)
            for p in iter_token_chunks(data, tokenizer, self._window, max_tokens)
        ]
        self._held_out = texts[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
        if not self._held_out:
            raise MoekitError(
                f"There is too little text to prune by. "
                f"Give {HELD_OUT_EVERY} windows of {self._window} tokens or more."
            )
        del texts[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
        with console.progress_counter("Tracing", "tokens") as advance:
            numbers = routing(llm, {"": texts}, window=self._window, advance=advance).numbers
        self._specs = parameter_specs(llm.config)
        worth = np.array(numbers["mean_gate"])
        best = np.sort(np.argsort(-worth, kind="stable")[:, :keep])
        self._kept: dict[int, list[int]] = dict(zip(numbers["layers"], best.tolist(), strict=True))
        self._gate_share = float(np.take_along_axis(worth, best, 1).sum() / worth.sum())
        self._before = perplexity(llm, self._held_out, window=self._window)

    def wrap_reader(self, read: WeightReader) -> WeightReader:
        """The kept experts, and their rows of each router."""

        def pruned(band: RowSlice) -> Tensor:
            spec = self._specs[band.parameter]
            if spec.role not in (Role.ROUTED_EXPERT, Role.ROUTER, Role.ROUTER_BIAS):
                return read(band)
            assert spec.layer is not None
            kept = self._kept[spec.layer]
            if spec.is_routed_expert:
                return read(band._replace(matrix=kept[band.matrix]))
            rows = kept[band.start : band.stop]
            return torch.cat([read(band._replace(start=row, stop=row + 1)) for row in rows])

        return pruned

    def evaluate(self, pruned: LLM) -> dict[str, Any]:
        after = perplexity(pruned, self._held_out, window=self._window)
        return {
            "kept": self._kept,
            "gate_share": self._gate_share,
            "held_out_tokens": after["tokens"],
            "perplexity_before": self._before["perplexity"],
            "perplexity": after["perplexity"],
        }
