"""The operations in plain PyTorch: any device, differentiable, and the specification."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.ops.batch import Batch, Steering
from moekit.ops.interface import AttentionSpec, ExpertWeights, Routing, Scoring


class Reference:
    """Its cache is `[pages, layers, tokens in a page, 2 * kv_heads, head size]`."""

    def embed(self, ids: Tensor, table: Tensor, scale: float) -> Tensor:
        return F.embedding(ids, table) * scale

    def rotations(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        angles = positions[:, None].float() * frequencies.to(positions.device)
        return torch.cat([angles.cos(), angles.sin()], -1)

    def add_norm(
        self, stream: Tensor, branch: Tensor | None, branch_scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        if branch is not None:
            stream = stream + branch * branch_scale
        return stream, _rms_norm(stream, weight, eps)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        y = F.linear(x, weight, None if bias is None else bias.to(x.dtype))
        return y if scale == 1 else y.float() * scale

    def attention(
        self,
        qkv: Tensor,
        rotations: Tensor,
        batch: Batch,
        spec: AttentionSpec,
        qk_norms: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        sizes = [heads * spec.head_size for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        q, k, v = qkv.split(sizes, -1)
        if qk_norms:
            q, k = (_rms_norm(x, w, spec.norm_eps) for x, w in zip((q, k), qk_norms, strict=True))
        if spec.clip is not None:
            q, k, v = (x.clamp(-spec.clip, spec.clip) for x in (q, k, v))
        q, k, v = (x.unflatten(-1, (-1, spec.head_size)) for x in (q, k, v))
        q, kv = _rotate(q, rotations), torch.cat([_rotate(k, rotations), v], 1)

        outputs = []
        for sequence, (start, stop) in enumerate(pairwise(batch.bounds.tolist())):
            k, v = _with_history(kv[start:stop], batch, sequence, spec.layer).chunk(2, 1)
            outputs.append(_attend(q[start:stop], k, v, spec))
        return torch.cat(outputs).flatten(1)

    def route(
        self,
        x: Tensor,
        weight: Tensor,
        chosen: int,
        scoring: Scoring,
        renormalise: bool,
        steering: Steering | None = None,
    ) -> Routing:
        logits = F.linear(x.float(), weight.float())
        scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
        if steering is None:
            ids = logits.argsort(dim=-1, descending=True, stable=True)[:, :chosen]
            gates = scores.gather(-1, ids)
        else:
            ids = _steered(logits, chosen, steering)
            gates = scores.gather(-1, ids.clamp(min=0)) * (ids >= 0)
        return Routing(ids, gates / gates.sum(-1, keepdim=True) if renormalise else gates, scores)

    def experts(
        self,
        x: Tensor,
        weights: ExpertWeights,
        routing: Routing | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        gate, up, down = (stack.unbind() for stack in weights[:3])

        def network(slot: int, rows: Tensor) -> Tensor:
            hidden = F.silu(F.linear(rows, gate[slot])) * F.linear(rows, up[slot])
            return F.linear(hidden, down[slot])

        if routing is None:
            return network(0, x) if onto is None else onto + network(0, x)
        slots = routing.ids
        if weights.slots is not None:
            slots = torch.where(slots < 0, -1, weights.slots[slots])
        outputs = x.new_zeros(*slots.shape, x.shape[-1], dtype=torch.float32)
        for slot in slots[slots >= 0].unique().tolist():
            tokens, choices = torch.where(slots == slot)
            gates = routing.gates[tokens, choices, None]
            outputs[tokens, choices] = network(slot, x[tokens]) * gates
        first = torch.zeros_like(x) if onto is None else onto
        return sum(outputs.unbind(1), first).to(x.dtype)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def on_host(self, function: Callable[..., object], *tensors: Tensor) -> None:
        function(*tensors)


REFERENCE = Reference()


def _steered(logits: Tensor, chosen: int, steering: Steering) -> Tensor:
    picks = steering.picks if steering.rows is None else steering.picks[steering.rows]
    rules, is_steered = steering.rules[picks, steering.layer], picks[:, None] >= 0
    allowed = logits.masked_fill(is_steered & rules[:, 1:].bool(), -torch.inf)
    ids = allowed.argsort(dim=-1, descending=True, stable=True)[:, : max(chosen, steering.most)]
    counts = torch.where(is_steered, rules[:, :1], chosen)
    return ids.masked_fill(torch.arange(ids.shape[1], device=ids.device) >= counts, -1)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    spans = x.float().unflatten(-1, (-1, len(weight)))
    return F.rms_norm(spans, weight.shape, weight.float(), eps).flatten(-2).to(x.dtype)


def _rotate(x: Tensor, rotations: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, -1), rotations[:, None].chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _with_history(kv: Tensor, batch: Batch, sequence: int, layer: int) -> Tensor:
    """Store a sequence's new keys and values, and return all that it has."""
    if batch.cache is None or batch.pages is None or batch.page_bounds is None:
        return kv
    cache, page_size = batch.cache[:, layer], batch.cache.shape[2]
    positions = torch.arange(int(batch.positions[batch.bounds[sequence + 1] - 1]) + 1)
    pages = batch.pages[batch.page_bounds[sequence] + positions // page_size]
    slots = positions % page_size
    cache[pages[-len(kv) :], slots[-len(kv) :]] = kv
    return cache[pages, slots]


def _attend(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
    """Causal attention, where the queries are the last of the keys' tokens."""
    mask = None
    if len(q) < len(k) or spec.window:
        keys = torch.arange(len(k), device=k.device)
        queries = keys[-len(q) :, None]
        mask = (keys <= queries) & (keys > queries - (spec.window or len(k)))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=spec.scale, enable_gqa=True
    )
    return out[0].transpose(0, 1)
