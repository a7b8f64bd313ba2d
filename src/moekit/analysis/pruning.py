"""Expert pruning: keeping the experts that a corpus uses most, and measuring the cost."""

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

WINDOW = 512
HELD_OUT_EVERY = 5


class ExpertPruner:
    """Chooses `keep` experts for each layer, and drops the others as the weights are read.

    An expert's importance is the sum of its gates over `data`. Every fifth window is held out to
    measure the perplexity before and after.
    """

    def __init__(self, llm: LLM, keep: int, data: DatasetLike, max_tokens: int) -> None:
        tokenizer = llm.input_processor.require_tokenizer()
        self._window = min(WINDOW, llm.max_model_len - 1)
        chunks = iter_token_chunks(data, tokenizer, self._window, max_tokens)
        texts = [tokenizer.decode(chunk.ids) for chunk in chunks]
        self._held_out = texts[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
        if not self._held_out:
            raise MoekitError(
                "There is too little text to prune by. "
                f"Give {HELD_OUT_EVERY} windows of {self._window} tokens or more."
            )
        del texts[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
        with console.progress_counter("Tracing", "tokens") as advance:
            numbers = routing(llm, {"": texts}, window=self._window, advance=advance).numbers
        self._specs = parameter_specs(llm.config)
        importance = np.array(numbers["mean_gate"])
        best = np.sort(np.argsort(-importance, kind="stable")[:, :keep])
        self._kept_experts: dict[int, list[int]] = dict(
            zip(numbers["layers"], best.tolist(), strict=True)
        )
        kept_importance = np.take_along_axis(importance, best, 1)
        self._kept_gate_fraction = float(kept_importance.sum() / importance.sum())
        self._before = perplexity(llm, self._held_out, window=self._window)

    def wrap_reader(self, read: WeightReader) -> WeightReader:
        """Return a reader that sees only the kept experts, and their rows of each router."""

        def read_pruned(row_slice: RowSlice) -> Tensor:
            spec = self._specs[row_slice.parameter]
            if spec.role not in (Role.ROUTED_EXPERT, Role.ROUTER, Role.ROUTER_BIAS):
                return read(row_slice)
            assert spec.layer is not None
            kept = self._kept_experts[spec.layer]
            if spec.is_routed_expert:
                return read(row_slice._replace(matrix=kept[row_slice.matrix]))
            experts = kept[row_slice.start : row_slice.stop]
            return torch.cat([read(row_slice._replace(start=e, stop=e + 1)) for e in experts])

        return read_pruned

    def evaluate(self, pruned: LLM) -> dict[str, Any]:
        """Return the kept experts, and the held-out perplexity before and after pruning."""
        after = perplexity(pruned, self._held_out, window=self._window)
        return {
            "kept": self._kept_experts,
            "gate_share": self._kept_gate_fraction,
            "held_out_tokens": after["tokens"],
            "perplexity_before": self._before["perplexity"],
            "perplexity": after["perplexity"],
        }
