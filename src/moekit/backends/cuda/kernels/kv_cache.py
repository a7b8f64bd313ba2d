"""The cache of keys and values, and the kernel that norms, rotates and writes into it."""

import triton
import triton.language as tl
from torch import Tensor

from moekit import ops
from moekit.ops.batch import Batch
from moekit.ops.specs import AttentionSpec

PAGE_SIZE = tl.constexpr(ops.PAGE_SIZE)
SEARCHED = tl.constexpr(256)


def rope_and_write_kv_cache(
    qkv: Tensor,
    rotations: Tensor,
    batch: Batch,
    spec: AttentionSpec,
    norms: tuple[Tensor, Tensor] | None,
) -> Tensor:
    """Returns the queries. Rows past the last sequence are padding, and write nothing."""
    assert batch.kv_cache is not None
    cache = batch.kv_cache.layers[spec.layer]
    queries, (q_norm, k_norm) = (
        qkv.new_empty(len(qkv), spec.num_heads * spec.head_dim),
        norms or (None, None),
    )
    _write[len(qkv), 3](
        qkv, rotations, q_norm, k_norm, spec.norm_eps, queries, cache,
        batch.positions, batch.cu_seqlens, batch.page_table, batch.page_indptr, len(batch.cu_seqlens) - 1,
        PAGE_STRIDE=cache.stride(0), HEADS=spec.num_heads, KV_HEADS=spec.num_kv_heads,
        HALF=spec.head_dim // 2, CLIP=spec.clip_qkv, ALL_HEADS=triton.next_power_of_2(spec.num_heads),
        NORM_HEADS=bool(norms and len(norms[0]) == spec.head_dim),
        SPAN=triton.next_power_of_2(spec.head_dim // 2),
    )  # fmt: skip
    return queries


@triton.jit
def find_sequence_index(
    index: tl.tensor,
    bounds: tl.tensor,
    sequences: tl.tensor,
    ROWS: tl.constexpr,
    SPARE: tl.constexpr,
) -> tl.tensor:
    """The last sequence `s` whose `bounds[s] // ROWS + SPARE * s` is at most `index`."""
    found = -1
    for start in range(0, sequences, SEARCHED):
        s = start + tl.arange(0, SEARCHED)
        firsts = tl.load(bounds + s, s < sequences, 0) // ROWS + SPARE * s
        found += tl.sum(((s < sequences) & (firsts <= index)).to(tl.int32))
    return found


@triton.jit(do_not_specialize=["sequences"])
def _write(
    qkv: tl.tensor, rotations: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, eps: tl.tensor,
    queries: tl.tensor, cache: tl.tensor, positions: tl.tensor, bounds: tl.tensor, pages: tl.tensor,
    page_bounds: tl.tensor, sequences: tl.tensor, PAGE_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, HALF: tl.constexpr, CLIP: tl.constexpr, NORM_HEADS: tl.constexpr,
    ALL_HEADS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a token's queries (0), keys (1) or values (2), as each head's halves."""
    SIZE: tl.constexpr = 2 * HALF
    row, role = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row < tl.load(bounds + sequences):
        heads, columns = tl.arange(0, ALL_HEADS)[:, None], tl.arange(0, SPAN)[None, :]
        count = tl.where(role == 0, HEADS, KV_HEADS)
        first = row * (HEADS + 2 * KV_HEADS) + tl.where(role == 0, 0, HEADS + (role - 1) * KV_HEADS)
        at, inside = heads * SIZE + columns, (heads < count) & (columns < HALF)
        low = tl.load(qkv + first * SIZE + at, inside, 0.0).to(tl.float32)
        high = tl.load(qkv + first * SIZE + HALF + at, inside, 0.0).to(tl.float32)

        if q_norm is not None:  # noqa: SIM102 (one test is the compiler's, the other the GPU's)
            if role < 2:
                gains, squares = tl.where(role == 0, q_norm, k_norm), low * low + high * high
                if NORM_HEADS:
                    gains += at - heads * SIZE
                    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / SIZE + eps)
                else:
                    gains += at
                    scale = tl.rsqrt(tl.sum(squares) / (count * SIZE) + eps)
                low *= scale * tl.load(gains, inside, 0.0)
                high *= scale * tl.load(gains + HALF, inside, 0.0)
        if CLIP is not None:
            low, high = tl.clamp(low, -CLIP, CLIP), tl.clamp(high, -CLIP, CLIP)
        if role < 2:
            cos = tl.load(rotations + row * SIZE + columns, columns < HALF)
            sin = tl.load(rotations + row * SIZE + HALF + columns, columns < HALF)
            low, high = low * cos - high * sin, high * cos + low * sin

        if role == 0:
            target = queries + row * HEADS * SIZE + at
        else:
            position, sequence = (
                tl.load(positions + row),
                find_sequence_index(row, bounds, sequences, 1, 0),
            )
            page = tl.load(pages + tl.load(page_bounds + sequence) + position // PAGE_SIZE)
            slot = ((role - 1) * KV_HEADS + heads) * PAGE_SIZE + position % PAGE_SIZE
            target = cache + page * PAGE_STRIDE + slot * SIZE + columns
        tl.store(target, low, inside)
        tl.store(target + HALF, high, inside)
