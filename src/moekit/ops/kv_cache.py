"""The memory of the paged KV cache. `engine/kv_cache.py` decides which request owns each page."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class PageLayout(NamedTuple):
    """The tensor that one layer has in each page."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class KVCache:
    """Divides a byte buffer of `[num_pages, page_bytes]` among the layers.

    A page is contiguous across all layers, so it is copied in one piece, and the operating system
    commits memory only for the pages that are in use.
    """

    def __init__(self, pages: Tensor, layouts: Sequence[PageLayout]) -> None:
        self.pages, self.num_pages = pages, len(pages)
        parts = pages.split([layout.nbytes for layout in layouts], dim=1)
        self.layers = [
            part.view(layout.dtype).unflatten(1, layout.shape)
            for part, layout in zip(parts, layouts, strict=True)
        ]
