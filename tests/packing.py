"""Whole matrices into panels, and back."""

import numpy as np

from moekit.backends.cpu.buffers import aligned_zeros
from moekit.backends.cpu.layout import NUM_PLANES, PANEL_SIZE, pad_to_panel
from moekit.backends.cpu.weights import PackedWeight, pack_rows, packed_matrix_bytes
from moekit.quant.formats import QuantizedMatrix
from moekit.quant.rtn import quantize


def rounded(rows, kind):
    """Only files have `q4m`, so its blocks are those of `q4`, shifted by up to a step."""
    if kind != "q4m":
        return quantize(rows, kind)
    _, codes, scales = quantize(rows, "q4")
    minima = scales * np.random.default_rng(0).uniform(-9, -7, scales.shape).astype(np.float16)
    return QuantizedMatrix(kind, codes, np.concatenate([scales, minima], -1))


def pack(values, kind):
    matrices = values.reshape(-1, *values.shape[-2:])
    data = aligned_zeros((len(matrices), packed_matrix_bytes(values.shape, kind)), np.uint8)
    for target, rows in zip(data, matrices, strict=True):
        for offset, piece in pack_rows(rounded(rows, kind), 0, values.shape):
            target[offset : offset + piece.nbytes] = piece.reshape(-1).view(np.uint8)
    return PackedWeight(data, values.shape, kind)


def unpack(panels):
    """The float32 values that the codes stand for."""
    (*stack, rows, width), (factors, codes) = panels.shape, panels.scales_and_codes()
    scales, *minima = np.moveaxis(factors.astype(np.float32), -2, 0)
    steps = codes.reshape(len(codes), NUM_PLANES, *scales.shape[1:3], -1, PANEL_SIZE, 1, 4)
    if panels.bits == 4:
        steps = np.concatenate([steps & 15, steps >> 4], -2)
    levels = (
        steps.transpose(0, 2, 5, 3, 4, 1, 6, 7).reshape(*scales.mT.shape, -1).astype(np.float32)
    )
    starts = minima[0] if minima else -(2 ** (panels.bits - 1)) * scales
    values = levels * scales.mT[..., None] + starts.mT[..., None]
    return values.reshape(*stack, pad_to_panel(rows), -1)[..., :rows, :width]
