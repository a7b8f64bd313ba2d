"""Steps on a GPU. A launch only queues work, so the host prepares one while the last is running."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moekit.engine.gpu_sampling import choose_all
from moekit.engine.placement import Placement
from moekit.engine.runner import Copies, Job, Launch, Prediction, spans
from moekit.engine.steering import steering_limits, traced
from moekit.model.transformer import Transformer
from moekit.ops.cuda.cache import cache_shape
from moekit.ops.cuda.steps import Steps


class GpuRunner:
    samples, is_lost = True, False

    def __init__(self, model: Transformer, placement: Placement) -> None:
        assert placement.gpu is not None
        self.placement, self._gpu, config = placement, placement.gpu, model.config
        shape = cache_shape(placement.pages, config.layers, config.kv_heads, config.head_size)
        self._cache = torch.empty(shape, dtype=placement.dtype, device=self._gpu.device)
        model.frequencies = model.frequencies.to(self._gpu.device)
        step, limits = partial(traced, model), steering_limits(config)
        self._steps = Steps(step, self._gpu, self._cache, limits, graphs=not placement.is_paged)

    def launch(
        self,
        jobs: Sequence[Job],
        copies: Copies = (),
        after: tuple[Launch, list[int]] | None = None,
        trace: bool = False,
    ) -> Launch:
        with self._gpu.current(), self.placement.explaining_memory(), torch.no_grad():
            for source, target in copies:
                self._cache[target] = self._cache[source]
            ids = None
            if after and (earlier := after[0].tokens) is not None:
                ids = self._rows(earlier, after[1])
            logits, *routes = self._steps([job.chunk for job in jobs], ids)
            return self._predict(jobs, logits, self._send(routes) if trace and routes else list)

    def _send(self, routes: list[Tensor]) -> Callable[[], list[np.ndarray]]:
        halves = routes[: len(routes) // 2], routes[len(routes) // 2 :]
        ids, gates = (self._gpu.download(torch.stack(half)) for half in halves)
        return lambda: [*ids().numpy(), *gates().numpy()]

    def _predict(
        self, jobs: Sequence[Job], logits: Tensor, routes: Callable[[], list[np.ndarray]]
    ) -> Launch:
        """Choose tokens, and send the host only the logits that it needs."""
        wanted = [range(len(logits))[rows] for rows in spans([job.chunk.wanted for job in jobs])]
        drawn = [rows[: len(job.draws)] for job, rows in zip(jobs, wanted, strict=True)]
        sent = [
            rows if job.wants_logits or not job.draws else range(0)
            for job, rows in zip(jobs, wanted, strict=True)
        ]
        sent_logits = self._gpu.download(self._rows(logits, [r for rows in sent for r in rows]))
        draws = [draw for job in jobs for draw in job.draws]
        tokens = choose_all(
            self._gpu, self._rows(logits, [r for rows in drawn for r in rows]), draws
        )
        sent_tokens = self._gpu.download(tokens)

        def wait() -> list[Prediction]:
            chosen: list[int] = sent_tokens().tolist()
            values: np.ndarray = sent_logits().numpy()
            places = zip(spans([*map(len, sent)]), spans([*map(len, drawn)]), strict=True)
            return [Prediction(values[s], chosen[d]) for s, d in places]

        return Launch(wait, routes, tokens)

    def _rows(self, values: Tensor, rows: list[int]) -> Tensor:
        if rows == list(range(len(rows))):
            return values[: len(rows)]
        return values.index_select(0, self._gpu.upload(torch.tensor(rows)))
