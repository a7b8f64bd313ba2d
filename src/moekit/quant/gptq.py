"""Rounding to 4 bits so that a matrix's outputs change least, for the inputs that it meets.

This is GPTQ (Frantar et al., 2022) in the form of LDLQ (Chee et al., 2023). With the inputs'
second moments factored as `A D Aᵀ`, `A` unit upper triangular, column `k` is rounded after
taking on `Σ A[j, k] · error[j]` from the columns before it. The outputs' squared error is then
`Σ D[k] · (what rounding moved column k)²`, which is also what picks each block's scale.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numba import njit
from torch import Tensor

from moekit.quant import BLOCK_SIZE
from moekit.quant.formats import BLOCK_FORMATS, QuantizedMatrix
from moekit.quant.rtn import round_and_clamp

PEAK_LEVELS = np.linspace(-9.6, -6.6, 16, dtype=np.float32)
"""The levels on which a block's largest value may land."""

LOWEST, HIGHEST = map(np.float32, BLOCK_FORMATS["q4"].levels or ())
BATCH = 128
"""Rows that are rounded side by side, which is the loop that vectorises."""


def gptq_quantize(weight: Tensor, hessian: Tensor) -> QuantizedMatrix:
    """`moments` is `Σ x xᵀ` over the inputs, and must be positive definite."""
    padding = -weight.shape[1] % BLOCK_SIZE
    hessian = torch.block_diag(hessian, torch.eye(padding) * hessian.diagonal().min())
    order = _order(hessian.diagonal())
    columns, backwards = F.pad(weight, (0, padding)).T[order].contiguous(), order.flip(0)
    root = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
    feedback, costs = (root / root.diagonal()).T.contiguous(), root.diagonal().square()

    errors, codes = torch.empty_like(columns), np.empty(columns.shape, np.uint8)
    scales = np.empty((len(columns) // BLOCK_SIZE, len(weight)), np.float32)
    for index, start in enumerate(range(0, len(columns), BLOCK_SIZE)):
        own = slice(start, start + BLOCK_SIZE)
        aims = torch.addmm(columns[own], feedback[own, :start], errors[:start]).numpy()
        high, low = aims.max(0), aims.min(0)
        peaks = np.where(high > -low, high, low)
        trials = torch.from_numpy(peaks / PEAK_LEVELS[:, None]).half().float().numpy()
        within = feedback[own, own].contiguous().numpy(), costs[own].numpy()
        _round_block(
            columns[own].numpy(),
            aims,
            *within,
            trials,
            scales[index],
            codes[own],
            errors[own].numpy(),
        )
    places = order.argsort().numpy()
    in_order = codes[places].T.reshape(len(weight), -1, BLOCK_SIZE)
    factors = scales[places[::BLOCK_SIZE] // BLOCK_SIZE].T[..., None]
    return QuantizedMatrix(
        "q4", np.ascontiguousarray(in_order), factors.astype(np.float16, order="C")
    )


def _order(energies: Tensor) -> Tensor:
    """The strongest inputs first, while others can still make up for them. Blocks stay whole."""
    strengths, within = energies.view(-1, BLOCK_SIZE).sort(dim=1, descending=True, stable=True)
    blocks = strengths[:, 0].argsort(descending=True, stable=True)
    return (blocks[:, None] * BLOCK_SIZE + within[blocks]).flatten()


@njit(nogil=True, error_model="numpy", fastmath={"contract"})
def _round_block(
    columns: np.ndarray,
    aims: np.ndarray,
    feedback: np.ndarray,
    costs: np.ndarray,
    trials: np.ndarray,
    scales: np.ndarray,
    codes: np.ndarray,
    errors: np.ndarray,
) -> None:
    """Round a block of every row with each trial scale, and once more with the best."""
    error, work = np.empty((BLOCK_SIZE, BATCH), np.float32), np.empty((5, BATCH), np.float32)
    scale, inverse, value, loss, least = work[0], work[1], work[2], work[3], work[4]
    for first in range(0, len(scales), BATCH):
        best = scales[first : first + BATCH]
        count = len(best)
        least[:], best[:] = np.inf, np.nan
        for trial in range(len(trials) + 1):
            tried = trials[trial, first:] if trial < len(trials) else best
            for r in range(count):
                scale[r], loss[r] = tried[r], 0
                inverse[r] = np.float32(1) / tried[r] if tried[r] else np.float32(0)
            for k in range(BLOCK_SIZE):
                aim, exact, code = aims[k, first:], columns[k, first:], codes[k, first:]
                for r in range(count):
                    value[r] = aim[r]
                for j in range(k):
                    share, earlier = feedback[k, j], error[j]
                    for r in range(count):
                        value[r] += share * earlier[r]
                own, cost = error[k], costs[k]
                for r in range(count):
                    level = round_and_clamp(value[r] * inverse[r], LOWEST, HIGHEST)
                    moved = value[r] - level * scale[r]
                    own[r], code[r] = exact[r] - level * scale[r], np.int32(level - LOWEST)
                    loss[r] += cost * moved * moved
            for r in range(count):
                if loss[r] < least[r]:
                    least[r], best[r] = loss[r], scale[r]
        for k in range(BLOCK_SIZE):
            for r in range(count):
                errors[k, first + r] = error[k, r]
