"""GPTQ: quantises a matrix to 4 bits so that its outputs on the calibration inputs change least.

This is GPTQ (Frantar et al., 2022) in the form of LDLQ (Chee et al., 2023). The Hessian `Σ x xᵀ`
is factored as `A D Aᵀ`, with `A` unit upper triangular. Column `k` is rounded after adding
`Σ A[j, k] · error[j]` from the columns before it. The outputs' squared error is then
`Σ D[k] · (what rounding moved column k)²`, which is also the loss that selects each block's scale.

`conversion/calibration.py` collects the Hessians and damps them.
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
"""Each candidate scale maps a block's peak, its weight of largest magnitude, to one of these."""

MIN_LEVEL, MAX_LEVEL = map(np.float32, BLOCK_FORMATS["q4"].levels or ())

ROWS_PER_BATCH = 128
"""This many rows are rounded side by side, in the innermost loop, so that it vectorises."""


def gptq_quantize(weight: Tensor, hessian: Tensor) -> QuantizedMatrix:
    """Quantise `weight` to `q4`. The Hessian of its inputs must be positive definite."""
    num_rows = len(weight)
    padding = -weight.shape[1] % BLOCK_SIZE
    hessian = torch.block_diag(hessian, torch.eye(padding) * hessian.diagonal().min())
    order = _get_activation_order(hessian.diagonal())
    columns = F.pad(weight, (0, padding)).T[order].contiguous()

    # The Cholesky factor of the reversed Hessian, reversed again, is the upper triangular `A √D`.
    reversed_order = order.flip(0)
    upper = torch.linalg.cholesky(hessian[reversed_order][:, reversed_order]).flip(0, 1)
    feedback = (upper / upper.diagonal()).T.contiguous()
    costs = upper.diagonal().square()

    errors = torch.empty_like(columns)
    codes = np.empty(columns.shape, np.uint8)
    scales = np.empty((len(columns) // BLOCK_SIZE, num_rows), np.float32)
    for index, start in enumerate(range(0, len(columns), BLOCK_SIZE)):
        block = slice(start, start + BLOCK_SIZE)
        targets = torch.addmm(columns[block], feedback[block, :start], errors[:start]).numpy()
        highest, lowest = targets.max(0), targets.min(0)
        peaks = np.where(highest > -lowest, highest, lowest)
        candidate_scales = torch.from_numpy(peaks / PEAK_LEVELS[:, None]).half().float().numpy()
        _round_block(
            columns[block].numpy(),
            targets,
            feedback[block, block].contiguous().numpy(),
            costs[block].numpy(),
            candidate_scales,
            scales[index],
            codes[block],
            errors[block].numpy(),
        )

    inverse_order = order.argsort().numpy()
    row_codes = codes[inverse_order].T.reshape(num_rows, -1, BLOCK_SIZE)
    row_scales = scales[inverse_order[::BLOCK_SIZE] // BLOCK_SIZE].T[..., None]
    return QuantizedMatrix(
        "q4", np.ascontiguousarray(row_codes), row_scales.astype(np.float16, order="C")
    )


def _get_activation_order(hessian_diagonal: Tensor) -> Tensor:
    """Order the columns as GPTQ's act-order does, but keep each block together.

    The strongest inputs come first, while the others can still make up for their errors.
    """
    by_block = hessian_diagonal.view(-1, BLOCK_SIZE)
    strengths, order_in_block = by_block.sort(dim=1, descending=True, stable=True)
    block_order = strengths[:, 0].argsort(descending=True, stable=True)
    return (block_order[:, None] * BLOCK_SIZE + order_in_block[block_order]).flatten()


@njit(nogil=True, error_model="numpy", fastmath={"contract"})
def _round_block(
    columns: np.ndarray,
    targets: np.ndarray,
    feedback: np.ndarray,
    costs: np.ndarray,
    candidate_scales: np.ndarray,
    scales: np.ndarray,
    codes: np.ndarray,
    errors: np.ndarray,
) -> None:
    """Round one block of every row with each candidate scale, and once more with the best.

    `targets` is `columns` plus the feedback from earlier blocks. The last three are outputs.
    """
    batch_errors = np.empty((BLOCK_SIZE, ROWS_PER_BATCH), np.float32)
    scratch = np.empty((5, ROWS_PER_BATCH), np.float32)
    scale = scratch[0]
    inv_scale = scratch[1]
    value = scratch[2]
    loss = scratch[3]
    best_loss = scratch[4]
    num_candidates = len(candidate_scales)
    for start in range(0, len(scales), ROWS_PER_BATCH):
        best_scale = scales[start : start + ROWS_PER_BATCH]
        num_rows = len(best_scale)
        best_loss[:] = np.inf
        best_scale[:] = np.nan
        for trial in range(num_candidates + 1):
            candidate = candidate_scales[trial, start:] if trial < num_candidates else best_scale
            for r in range(num_rows):
                scale[r] = candidate[r]
                inv_scale[r] = np.float32(1) / candidate[r] if candidate[r] else np.float32(0)
                loss[r] = 0
            for k in range(BLOCK_SIZE):
                target = targets[k, start:]
                exact = columns[k, start:]
                code = codes[k, start:]
                for r in range(num_rows):
                    value[r] = target[r]
                for j in range(k):
                    coefficient = feedback[k, j]
                    earlier_error = batch_errors[j]
                    for r in range(num_rows):
                        value[r] += coefficient * earlier_error[r]
                error = batch_errors[k]
                cost = costs[k]
                for r in range(num_rows):
                    level = round_and_clamp(value[r] * inv_scale[r], MIN_LEVEL, MAX_LEVEL)
                    moved = value[r] - level * scale[r]
                    error[r] = exact[r] - level * scale[r]
                    code[r] = np.int32(level - MIN_LEVEL)
                    loss[r] += cost * moved * moved
            for r in range(num_rows):
                if loss[r] < best_loss[r]:
                    best_loss[r] = loss[r]
                    best_scale[r] = scale[r]
        for k in range(BLOCK_SIZE):
            for r in range(num_rows):
                errors[k, start + r] = batch_errors[k, r]
