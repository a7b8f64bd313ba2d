"""Whole matrices into panels, and back."""

import numpy as np

from moekit.ops.cpu.buffers import allocate
from moekit.ops.cpu.layout import PANEL, PLANES, padded
from moekit.ops.cpu.panels import Panels, pack_rows, packed_size


def pack(values, bits):
    data = allocate(packed_size(values.shape, bits), np.uint8)
    for matrix, rows in enumerate(values.reshape(-1, *values.shape[-2:])):
        for offset, piece in pack_rows(rows, matrix, 0, values.shape, bits):
            data[offset : offset + piece.nbytes] = piece.reshape(-1).view(np.uint8)
    return Panels(data, values.shape, bits)


def unpack(panels):
    """The float32 values that the codes stand for."""
    (*stack, rows, width), (scales, codes) = panels.shape, panels.parts()
    steps = codes.reshape(len(codes), PLANES, *scales.shape[1:3], -1, PANEL, 1, 4)
    if panels.bits == 4:
        steps = np.concatenate([steps & 15, steps >> 4], -2)
    levels = (
        steps.transpose(0, 2, 5, 3, 4, 1, 6, 7).reshape(*scales.mT.shape, -1).astype(np.float32)
    )
    values = (levels - 2 ** (panels.bits - 1)) * scales.mT[..., None]
    return values.reshape(*stack, padded(rows), -1)[..., :rows, :width]
