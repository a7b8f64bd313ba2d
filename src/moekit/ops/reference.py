"""The operations in plain PyTorch: any device, differentiable, and the specification."""

from collections.abc import Callable
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.ops import PAGE_SIZE
from moekit.ops.batch import Batch, RoutingOverride
from moekit.ops.interface import ExpertWeights, LoraWeights, Routing, Weight
from moekit.ops.kv_cache import PageLayout
from moekit.ops.specs import AttentionSpec, CacheSpec, RouterSpec


def reference_page_layout(spec: CacheSpec, dtype: torch.dtype) -> PageLayout:
    """The reference keeps one row for each token in a page of the KV cache."""
    return PageLayout((PAGE_SIZE, spec.elements_per_token), dtype)


class ReferenceOps:
    def embed(self, ids: Tensor, table: Tensor, scale: float) -> Tensor:
        return F.embedding(ids, table) * scale

    def rope_cos_sin(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        angles = positions[:, None].float() * inv_freq.to(positions.device)
        return torch.cat([angles.cos(), angles.sin()], -1)

    def add_rms_norm(
        self,
        residual: Tensor,
        hidden: Tensor | None,
        residual_scale: float,
        weight: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        if hidden is not None:
            residual = residual + hidden * residual_scale
        return residual, _rms_norm(residual, weight, eps)

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        scale: float = 1.0,
        lora: LoraWeights | None = None,
    ) -> Tensor:
        y = F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
        if lora:
            y = torch.addmm(y, F.linear(x, lora.a.to(x.dtype)), lora.b.to(x.dtype).T)
        return y if scale == 1 else y.float() * scale

    def attention(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        batch: Batch,
        spec: AttentionSpec,
        qk_norms: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        if qk_norms:
            q, k, v = qkv.split(
                [n * spec.head_dim for n in (spec.num_heads, *[spec.num_kv_heads] * 2)], 1
            )
            q, k = (_rms_norm(x, w, spec.norm_eps) for x, w in zip((q, k), qk_norms, strict=True))
            qkv = torch.cat([q, k, v], 1)
        if spec.clip_qkv is not None:
            qkv = qkv.clamp(-spec.clip_qkv, spec.clip_qkv)
        heads = self.apply_rope(
            qkv.unflatten(1, (-1, spec.head_dim)), cos_sin, spec.num_heads + spec.num_kv_heads
        )
        return self.attend(heads, batch, spec)

    def attend(self, heads: Tensor, batch: Batch, spec: AttentionSpec) -> Tensor:
        """Whole sequences of one length attend side by side."""
        lengths, outputs = batch.cu_seqlens.diff().tolist(), []
        runs = (
            [[*run] for _, run in groupby(lengths)] if batch.kv_cache is None else [*zip(lengths)]
        )
        for index, rows in enumerate(heads.split([sum(run) for run in runs])):
            q, kv = rows.unflatten(0, (len(runs[index]), -1)).tensor_split([spec.num_heads], 2)
            k, v = _with_history(kv, batch, index, spec.layer).chunk(2, 2)
            outputs.append(_attend(q, k, v, spec).reshape(len(rows), -1))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def apply_rope(self, heads: Tensor, rotations: Tensor, count: int) -> Tensor:
        """RoPE on the first `count` of each token's heads."""
        (first, second), (cos, sin) = heads[:, :count].chunk(2, -1), rotations[:, None].chunk(2, -1)
        turned = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
        return torch.cat([turned.to(heads.dtype), heads[:, count:]], 1)

    def route(
        self,
        x: Tensor,
        weight: Tensor,
        spec: RouterSpec,
        bias: Tensor | None = None,
        override: RoutingOverride | None = None,
    ) -> Routing:
        logits = F.linear(x.float(), weight.float())
        scores = logits.softmax(-1) if spec.scoring == "softmax" else logits.sigmoid()
        ranking = (logits if bias is None else scores + bias).detach()
        if override is None:
            ids = _ranked(ranking)[:, spec.skip_top_k : spec.skip_top_k + spec.top_k]
            gates = scores.gather(-1, ids)
        else:
            ids = _steered(ranking, spec.top_k, override, spec.skip_top_k)
            gates = scores.gather(-1, ids.clamp(min=0)) * (ids >= 0)
        if spec.renormalize:
            gates = gates / gates.sum(-1, keepdim=True)
        return Routing(ids, gates, scores)

    def experts(
        self,
        x: Tensor,
        weights: ExpertWeights,
        routing: Routing | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        gate_up, down = _unbind(weights.gate_up), _unbind(weights.down)

        def lora_of(stack: LoraWeights | None, slot: int) -> LoraWeights | None:
            return stack and LoraWeights(stack.a[slot], stack.b[slot])

        def network(slot: int, rows: Tensor) -> Tensor:
            projected = self.linear(rows, gate_up[slot], lora=lora_of(weights.gate_up_lora, slot))
            hidden = weights.activation(*projected.chunk(2, -1))
            return self.linear(hidden, down[slot], lora=lora_of(weights.down_lora, slot))

        if routing is None:
            return network(0, x) if add_to is None else add_to + network(0, x)
        slots = routing.ids
        if weights.expert_map is not None:
            slots = torch.where(slots < 0, -1, weights.expert_map[slots])
        outputs = x.new_zeros(*slots.shape, x.shape[-1], dtype=torch.float32)
        for slot in slots[slots >= 0].unique().tolist():
            tokens, choices = torch.where(slots == slot)
            gates = routing.gates[tokens, choices, None]
            outputs[tokens, choices] = network(slot, x[tokens]) * gates
        first = torch.zeros_like(x) if add_to is None else add_to
        return sum(outputs.unbind(1), first).to(x.dtype)

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def host_callback(
        self, function: Callable[..., object], *tensors: Tensor, capturable: bool = False
    ) -> None:
        function(*tensors)


REFERENCE = ReferenceOps()


def _unbind(stack: Weight) -> Weight:
    """Indexing a tensor for each expert would give each one a gradient the size of the stack."""
    return stack.unbind() if isinstance(stack, Tensor) else stack


def _ranked(merits: Tensor) -> Tensor:
    return merits.argsort(dim=-1, descending=True, stable=True)


def _steered(merits: Tensor, chosen: int, steering: RoutingOverride, passed_over: int) -> Tensor:
    picks = steering.rule_indices
    rules, is_steered = steering.rules[picks, steering.layer], picks[:, None] >= 0
    allowed = merits.masked_fill(is_steered & rules[:, 1:].bool(), -torch.inf)
    ids = _ranked(allowed)[:, passed_over : passed_over + max(chosen, steering.max_top_k)]
    counts = torch.where(is_steered, rules[:, :1], chosen)
    return ids.masked_fill(torch.arange(ids.shape[1], device=ids.device) >= counts, -1)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    spans = x.float().unflatten(-1, (-1, len(weight)))
    return F.rms_norm(spans, weight.shape, weight.float(), eps).flatten(-2).to(x.dtype)


def _with_history(kv: Tensor, batch: Batch, sequence: int, layer: int) -> Tensor:
    """Store a sequence's new keys and values, `[1, tokens, ...]`, and return all that it has."""
    if batch.kv_cache is None or batch.page_table is None or batch.page_indptr is None:
        return kv
    cache, num_new = batch.kv_cache.layers[layer], kv.shape[1]
    length = int(batch.positions[batch.cu_seqlens[sequence + 1] - 1]) + 1
    positions = torch.arange(length, device=kv.device)
    pages = batch.page_table[batch.page_indptr[sequence] + positions // PAGE_SIZE]
    offsets = positions % PAGE_SIZE
    cache[pages[-num_new:], offsets[-num_new:]] = kv[0].flatten(1)
    return cache[pages, offsets].view(1, length, *kv.shape[2:])


def _attend(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
    """Causal attention over `[sequences, tokens, heads, size]`. The queries are the last tokens."""
    mask, new, length = None, q.shape[1], k.shape[1]
    if new < length or (spec.sliding_window or length) < length:
        keys = torch.arange(length, device=k.device)
        queries = keys[-new:, None]
        mask = (keys <= queries) & (keys > queries - (spec.sliding_window or length))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=spec.scale, enable_gqa=True
    )
    return out.transpose(1, 2)
