"""Guessing the next layers' experts, so that they can be read while this layer computes.

The residual stream changes little from layer to layer, so later routers are shown this layer's.
A kind of guess is acted on only while it keeps coming true.
"""

from collections.abc import Container

import numpy as np

from moekit.weights.residency import Key

LAYERS_AHEAD = 3
TRUSTED = 0.7
REMEMBERED = 0.98


class Foresight:
    def __init__(self, routers: np.ndarray, gains: np.ndarray, chosen: int) -> None:
        """`routers` is `[layers, experts, width]`, and `gains` are the norms' before them."""
        self._routers, self._chosen = routers * gains[:, None], chosen
        self._undoing = np.divide(1, gains, np.zeros_like(gains), where=gains != 0)
        self._precision = [[TRUSTED] * chosen for _ in range(LAYERS_AHEAD)]  # by distance and rank
        self._open: list[list[tuple[int, int, int]]] = [[] for _ in routers]

    def expect(
        self, layer: int, needed: Container[int], x: np.ndarray, slots: np.ndarray
    ) -> list[Key]:
        """From one token's input to a layer, the experts that later ones lack, nearest first."""
        for distance, rank, expert in self._open[layer]:
            precision = self._precision[distance]
            precision[rank] += (1 - REMEMBERED) * ((expert in needed) - precision[rank])
        self._open[layer].clear()

        later = slice(layer + 1, layer + 1 + LAYERS_AHEAD)
        # Not `@`, whose threads would spin against the kernels'.
        logits = np.einsum("lew,w->le", self._routers[later], x * self._undoing[layer])
        guesses, expected = (-logits).argsort()[:, : self._chosen].tolist(), []
        for distance, (experts, held) in enumerate(
            zip(guesses, slots[later].tolist(), strict=True)
        ):
            for rank, expert in enumerate(experts):
                if held[expert] < 0:
                    self._open[layer + 1 + distance].append((distance, rank, expert))
                    if self._precision[distance][rank] >= TRUSTED:
                        expected.append((layer + 1 + distance, expert))
        return expected
