"""Packs whole matrices for the CPU kernels, and unpacks them independently of moekit's own code."""

import numpy as np

from moekit.backends.cpu.buffers import aligned_zeros
from moekit.backends.cpu.layout import NUM_PLANES, PANEL_SIZE, pad_to_panel
from moekit.backends.cpu.weights import PackedWeight, pack_rows, packed_matrix_bytes
from moekit.quant.formats import QuantizedMatrix
from moekit.quant.rtn import quantize


def _quantize(matrix, quant_type):
    """moekit cannot write `q4_1`, so its blocks are those of `q4`, shifted by up to one level."""
    if quant_type != "q4_1":
        return quantize(matrix, quant_type)
    _, codes, scales = quantize(matrix, "q4")
    mins = scales * np.random.default_rng(0).uniform(-9, -7, scales.shape).astype(np.float16)
    return QuantizedMatrix(quant_type, codes, np.concatenate([scales, mins], -1))


def pack(values, quant_type, num_parts=1):
    """Quantise and pack a matrix or a stack. A fused `gate_up` weight has two parts."""
    parts = values.reshape(-1, values.shape[-2] // num_parts, values.shape[-1])
    data = aligned_zeros((len(parts), packed_matrix_bytes(parts.shape, quant_type)), np.uint8)
    for target, matrix in zip(data, parts, strict=True):
        for offset, piece in pack_rows(_quantize(matrix, quant_type), 0, parts.shape):
            target[offset : offset + piece.nbytes] = piece.reshape(-1).view(np.uint8)
    data = data.reshape(len(parts) // num_parts, -1)
    return PackedWeight(data, values.shape, quant_type, num_parts=num_parts)


def unpack(weight):
    """Dequantise a `PackedWeight` to float32."""
    return np.concatenate([_unpack_part(part) for part in weight.split()], -2)


def _unpack_part(weight):
    *stack_shape, out_features, in_features = weight.shape
    block_params, codes = weight.scales_and_codes()
    scales, *mins = np.moveaxis(block_params.astype(np.float32), -2, 0)
    k_steps = codes.reshape(len(codes), NUM_PLANES, *scales.shape[1:3], -1, PANEL_SIZE, 1, 4)
    if weight.bits == 4:
        k_steps = np.concatenate([k_steps & 15, k_steps >> 4], -2)
    levels = k_steps.transpose(0, 2, 5, 3, 4, 1, 6, 7).reshape(*scales.mT.shape, -1)
    offsets = mins[0] if mins else -(2 ** (weight.bits - 1)) * scales
    values = levels.astype(np.float32) * scales.mT[..., None] + offsets.mT[..., None]
    padded = values.reshape(*stack_shape, pad_to_panel(out_features), -1)
    return padded[..., :out_features, :in_features]
