"""A model, its cache, and the back end that runs a step over them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moekit import console
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.transformer import Transformer
from moekit.ops.batch import Batch, Chunk
from moekit.ops.cpu.layout import PAGE, head_bytes
from moekit.ops.cpu.recording import Recording, empty_cache

BATCH_TOKENS = 32768
"""By default the cache holds at least this much, so that a short context still runs in batches."""

MEMORY_SHARE = 0.75
"""The most that the cache may take of the memory left beside the weights."""


def page_bytes(config: ModelConfig, dtype: torch.dtype | None) -> int:
    """The memory of one cache page: in the reference back end's `dtype`, else the kernels'."""
    head = 2 * PAGE * config.head_size * dtype.itemsize if dtype else head_bytes(config.head_size)
    return config.layers * config.kv_heads * head


def plan_cache(
    config: ModelConfig, dtype: torch.dtype | None, context: int | None, spare_memory: int
) -> tuple[int, int]:
    """The longest sequence, and the pages in the cache."""
    fitting = int(spare_memory * MEMORY_SHARE) // page_bytes(config, dtype)
    if context is None:
        pages = max(min(-(-max(config.context, BATCH_TOKENS) // PAGE), fitting), 1)
        return min(config.context, pages * PAGE), pages
    if context > config.context:
        raise MoekitError(
            f"A context of {context:,} tokens is more than the model's {config.context:,}. "
            "Lower it."
        )
    pages = -(-context // PAGE)
    if pages > fitting:
        needed = console.size(pages * page_bytes(config, dtype))
        raise MoekitError(
            f"A context of {context:,} tokens needs {needed} beside the weights, "
            f"and there is room for {fitting * PAGE:,} tokens. Lower it."
        )
    return context, pages


class Runner:
    """Packed weights run as a recording of CPU kernels, and tensors run eagerly."""

    def __init__(self, model: Transformer, pages: int, step_tokens: int, threads: int) -> None:
        config = model.config
        self.pages, self.page_size, self.step_tokens = pages, PAGE, step_tokens
        self._step: Callable[[Batch], Tensor]
        if isinstance(model.embedding, Tensor):
            shape = (pages, config.layers, PAGE, 2 * config.kv_heads, config.head_size)
            self._cache = torch.empty(shape, dtype=model.embedding.dtype)
            self._step = torch.no_grad()(lambda batch: _on_threads(model, batch, threads))
        else:
            self._cache = empty_cache(pages, config.layers, config.kv_heads, config.head_size)
            self._step = Recording(model, self._cache, step_tokens, threads)

    def run(self, chunks: Sequence[Chunk], copies: Sequence[tuple[int, int]] = ()) -> Tensor:
        """Float32 logits of the wanted rows, which the next step may overwrite."""
        for source, target in copies:
            # In NumPy, because torch would wake its own threads to spin against the kernels'.
            pages = self._cache.view(torch.uint8).numpy()
            pages[target] = pages[source]
        return self._step(Batch.of_chunks(chunks, self._cache))


def _on_threads(model: Transformer, batch: Batch, threads: int) -> Tensor:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        logits: Tensor = model(batch)
        return logits.float()
    finally:
        torch.set_num_threads(before)
