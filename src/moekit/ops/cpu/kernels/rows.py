"""Kernels that treat each row of activations by itself."""

import math

import numpy as np

from moekit.ops.cpu.arguments import (
    AddNorm,
    Bytes,
    Embed,
    Floats,
    Matrices,
    NormHeads,
    Quantise,
    Rotations,
    Rows,
    Select,
)
from moekit.ops.cpu.kernels.pointers import call, present, view
from moekit.ops.cpu.kernels.registry import compiled, plan, work
from moekit.ops.cpu.kernels.vectors import LANES, keep, lane_sum, load, multiply_add, splat, store
from moekit.ops.cpu.layout import ACTIVATION_BYTES, PANEL, PLANES, STEP_BYTES
from moekit.weights import BLOCK


@compiled
def row(rows: Rows, index: int) -> Floats:
    return rows.values[index * rows.stride :]


@compiled
def columns(rows: Rows) -> int:
    """The width with its padding."""
    return (rows.width + PANEL - 1) // PANEL * PANEL


@compiled
def clear_padding(rows: Rows, index: int) -> None:
    out = row(rows, index)
    for i in range(rows.width, columns(rows)):
        out[i] = 0


@compiled
def panel_of(weights: Matrices, matrix: int, panel: int) -> tuple[Bytes, Bytes, int]:
    """A panel's factors, its codes in the first plane, and the distance to the next plane."""
    blocks, before = weights.panels * weights.blocks, panel * weights.blocks
    slot = weights.slots[matrix] if present(weights.slots) else matrix
    start = weights.values[slot * weights.stride :]
    codes = start[blocks * weights.factor_bytes + before * weights.plane_bytes :]
    return start[before * weights.factor_bytes :], codes, blocks * weights.plane_bytes


@compiled
def sum_of_squares(x: Floats, size: int) -> np.float32:
    total = splat(0.0)
    for i in range(0, size, LANES):
        values = load(x, i)
        if size - i < LANES:
            values = keep(values, 0, size - i, 0.0)
        total = multiply_add(values, values, total)
    return lane_sum(total)


@compiled
def inverse_rms(x: Floats, size: int, eps: float) -> np.float32:
    return np.float32(1 / math.sqrt(sum_of_squares(x, size) / size + eps))


@plan
def plan_embed(a: Embed) -> int:
    return a.out.live[0]


@work
def embed(a: Embed, token: int, scratch: Floats) -> None:
    """Expand one column of a panel, so that a tied head and embedding share their bytes."""
    panel, column = a.ids[token] // PANEL, a.ids[token] % PANEL
    out = row(a.out, token)
    scales, codes, plane = panel_of(a.table, 0, panel)
    for block in range(a.table.blocks):
        half = view(scales, np.int16)[block * PANEL + column]
        view(scratch, np.int32)[0] = (half << 13) & 0x8FFFE000
        scale = np.float32(scratch[0] * 2.0**112 * a.scale)
        for i in range(BLOCK):
            step = (
                block * a.table.plane_bytes
                + i // 4 % PLANES * plane
                + i // 4 // PLANES * STEP_BYTES
            )
            value = codes[step + 4 * column + i % 4]
            out[block * BLOCK + i] = (np.float32(value) - np.float32(128)) * scale


@plan
def plan_rotations(a: Rotations) -> int:
    return a.out.live[0]


@work
def rotations(a: Rotations, token: int, scratch: Floats) -> None:
    out, half = row(a.out, token), a.out.width // 2
    for i in range(half):
        angle = np.float32(a.positions[token]) * a.frequencies[i]
        out[i], out[half + i] = math.cos(angle), math.sin(angle)


@plan
def plan_select(a: Select) -> int:
    return a.live[0]


@work
def select(a: Select, index: int, scratch: Floats) -> None:
    for i in range(a.stride):
        a.out[index * a.stride + i] = a.x[a.wanted[index] * a.stride + i]


@plan
def plan_add_norm(a: AddNorm) -> int:
    return a.stream.live[0]


@work
def add_norm(a: AddNorm, token: int, scratch: Floats) -> None:
    stream, total, normed = row(a.stream, token), row(a.total, token), row(a.normed, token)
    if present(a.branch.values):
        branch = row(a.branch, token)
        for i in range(0, columns(a.stream), LANES):
            store(total, i, multiply_add(load(branch, i), a.branch_scale, load(stream, i)))
    inverse = inverse_rms(total, a.stream.width, a.eps)
    for i in range(0, columns(a.stream), LANES):
        store(normed, i, load(total, i) * inverse * load(a.weight, i))


@plan
def plan_norm_heads(a: NormHeads) -> int:
    return a.qkv.live[0]


@work
def norm_heads(a: NormHeads, token: int, scratch: Floats) -> None:
    for head in range(a.columns // a.size):
        x = row(a.qkv, token)[a.first + head * a.size :]
        inverse = inverse_rms(x, a.size, a.eps)
        for i in range(a.size):
            x[i] = x[i] * inverse * a.weight[i]


@plan
def plan_quantise(a: Quantise) -> int:
    return a.x.live[0]


@work
def quantise(a: Quantise, token: int, scratch: Floats) -> None:
    out = a.out.values[token * a.out.blocks * ACTIVATION_BYTES :]
    call(a.out.quantise, row(a.x, token), out, a.out.blocks)
