"""The reference implementation of every operation, in plain PyTorch.

It is differentiable, runs on any device, and is the specification that each kernel is tested
against. `interface.py` documents the operations.
"""

from collections.abc import Callable
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.ops import PAGE_SIZE
from moekit.ops.batch import Batch, RoutingOverride
from moekit.ops.interface import ExpertWeights, LoraWeights, MlaWeights, Routing, Weight
from moekit.ops.kv_cache import PageLayout
from moekit.ops.specs import AttentionSpec, CacheSpec, MlaSpec, RouterSpec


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
            q_norm, k_norm = qk_norms
            kv_size = spec.num_kv_heads * spec.head_dim
            q, k, v = qkv.split([spec.num_heads * spec.head_dim, kv_size, kv_size], 1)
            q, k = _rms_norm(q, q_norm, spec.norm_eps), _rms_norm(k, k_norm, spec.norm_eps)
            qkv = torch.cat([q, k, v], 1)
        if spec.clip_qkv is not None:
            qkv = qkv.clamp(-spec.clip_qkv, spec.clip_qkv)
        heads = qkv.unflatten(1, (-1, spec.head_dim))
        heads = self.apply_rope(heads, cos_sin, spec.num_heads + spec.num_kv_heads)
        return self.attend(heads, batch, spec)

    def apply_rope(self, heads: Tensor, cos_sin: Tensor, num_rotated: int) -> Tensor:
        """Rotate each token's first `num_rotated` heads, in pairs `(i, i + head_dim / 2)`."""
        x1, x2 = heads[:, :num_rotated].chunk(2, -1)
        cos, sin = cos_sin[:, None].chunk(2, -1)
        rotated = torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1)
        return torch.cat([rotated.to(heads.dtype), heads[:, num_rotated:]], 1)

    def attend(self, heads: Tensor, batch: Batch, spec: AttentionSpec) -> Tensor:
        """Attend over `[num_tokens, heads, head_dim]`, which holds Q's heads, then K's and V's."""
        seq_lens = batch.cu_seqlens.diff().tolist()
        if batch.kv_cache is None:  # Whole sequences of one length can attend in one call.
            groups = [list(group) for _, group in groupby(seq_lens)]
        else:
            groups = [[seq_len] for seq_len in seq_lens]
        outputs = []
        for index, rows in enumerate(heads.split([sum(group) for group in groups])):
            q, kv = rows.unflatten(0, (len(groups[index]), -1)).tensor_split([spec.num_heads], 2)
            k, v = _update_kv_cache(kv, batch, index, spec.layer).chunk(2, 2)
            output = _causal_attention(q, k, v, spec.scale, spec.sliding_window)
            outputs.append(output.reshape(len(rows), -1))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def latent_attention(
        self, q_kv: Tensor, cos_sin: Tensor, batch: Batch, spec: MlaSpec, weights: MlaWeights
    ) -> Tensor:
        q_nope, q_rope, latent, k_rope = split_mla_inputs(q_kv, cos_sin, spec, weights.kv_a_norm)
        if batch.kv_cache is None:
            # Whole sequences cost least as ordinary heads. Their values are padded to a key's size.
            kv = self.linear(latent, weights.kv_b, lora=weights.kv_b_lora)
            k_nope, v = kv.unflatten(1, (spec.num_heads, -1)).tensor_split(
                [spec.qk_nope_head_dim], 2
            )
            q = torch.cat([q_nope, q_rope], 2)
            k = torch.cat([k_nope, k_rope[:, None].expand_as(q_rope)], 2)
            head_dim = max(spec.qk_head_dim, spec.v_head_dim)
            heads = torch.cat([F.pad(x, (0, head_dim - x.shape[2])) for x in (q, k, v)], 1)
            mha = AttentionSpec(spec.layer, spec.num_heads, spec.num_heads, head_dim, spec.scale)
            out = self.attend(heads, batch, mha).unflatten(1, (spec.num_heads, head_dim))
            return out[..., : spec.v_head_dim].flatten(1)

        # With a cache, `kv_b` is absorbed into the queries and the outputs, so that the heads
        # attend over the latents themselves, as in multi-query attention.
        w_k, w_v = split_kv_b(weights.kv_b, weights.kv_b_lora, spec, q_kv.dtype)
        queries = torch.cat([torch.einsum("thn,hnr->thr", q_nope, w_k), q_rope], 2)
        keys = torch.cat([latent, k_rope], 1)[:, None]
        seq_lens, outputs = batch.cu_seqlens.diff().tolist(), []
        for index, (q, k) in enumerate(
            zip(queries.split(seq_lens), keys.split(seq_lens), strict=True)
        ):
            k = _update_kv_cache(k[None], batch, index, spec.layer)
            outputs.append(
                _causal_attention(q[None], k, k, spec.scale)[0, ..., : spec.kv_lora_rank]
            )
        return torch.einsum("thr,hvr->thv", torch.cat(outputs), w_v).flatten(1)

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
            ids = _argsort_descending(ranking)[:, spec.skip_top_k : spec.skip_top_k + spec.top_k]
            gates = scores.gather(-1, ids)
        else:
            ids = _overridden_top_k(ranking, spec, override)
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
        start = torch.zeros_like(x) if add_to is None else add_to
        return sum(outputs.unbind(1), start).to(x.dtype)

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def host_callback(
        self, function: Callable[..., object], *tensors: Tensor, capturable: bool = False
    ) -> None:
        function(*tensors)


REFERENCE = ReferenceOps()


def split_mla_inputs(
    q_kv: Tensor, cos_sin: Tensor, spec: MlaSpec, norm_weight: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the queries' plain and rotated parts, the normalised latent, and the rotated key."""
    q, latent, k_rope = q_kv.split([spec.q_size, spec.kv_lora_rank, spec.qk_rope_head_dim], 1)
    q_nope, q_rope = q.unflatten(1, (spec.num_heads, -1)).tensor_split([spec.qk_nope_head_dim], 2)
    x1, x2 = torch.cat([q_rope, k_rope[:, None]], 1).unflatten(2, (-1, 2)).unbind(3)
    cos, sin = (cos_sin[:, None] * spec.rope_factor).chunk(2, -1)
    rotated = torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1).to(q_kv.dtype)
    return q_nope, rotated[:, :-1], _rms_norm(latent, norm_weight, spec.norm_eps), rotated[:, -1]


def split_kv_b(
    kv_b: Tensor, lora: LoraWeights | None, spec: MlaSpec, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return each head's key and value projections, `[num_heads, out, kv_lora_rank]`."""
    if lora:
        kv_b = torch.addmm(kv_b.float(), lora.b.float(), lora.a.float())
    heads = kv_b.to(dtype).unflatten(0, (spec.num_heads, -1))
    return heads[:, : spec.qk_nope_head_dim], heads[:, spec.qk_nope_head_dim :]


def _unbind(stack: Weight) -> Weight:
    """Indexing a tensor for each expert would give each one a gradient the size of the stack."""
    return stack.unbind() if isinstance(stack, Tensor) else stack


def _argsort_descending(ranking: Tensor) -> Tensor:
    return ranking.argsort(dim=-1, descending=True, stable=True)


def _overridden_top_k(ranking: Tensor, spec: RouterSpec, override: RoutingOverride) -> Tensor:
    """Return each token's expert ids, padded with -1 to the largest top-k in the batch."""
    rules = override.rules[override.rule_indices, override.layer]
    has_rule = override.rule_indices[:, None] >= 0
    allowed = ranking.masked_fill(has_rule & rules[:, 1:].bool(), -torch.inf)
    max_top_k = max(spec.top_k, override.max_top_k)
    ids = _argsort_descending(allowed)[:, spec.skip_top_k : spec.skip_top_k + max_top_k]
    top_k = torch.where(has_rule, rules[:, :1], spec.top_k)
    return ids.masked_fill(torch.arange(ids.shape[1], device=ids.device) >= top_k, -1)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    groups = x.float().unflatten(-1, (-1, len(weight)))
    return F.rms_norm(groups, weight.shape, weight.float(), eps).flatten(-2).to(x.dtype)


def _update_kv_cache(kv: Tensor, batch: Batch, sequence: int, layer: int) -> Tensor:
    """Write a sequence's new keys and values, `[1, tokens, ...]`, and return all that it has."""
    if batch.kv_cache is None or batch.page_table is None or batch.page_indptr is None:
        return kv
    cache, num_new = batch.kv_cache.layers[layer], kv.shape[1]
    length = int(batch.positions[batch.cu_seqlens[sequence + 1] - 1]) + 1
    positions = torch.arange(length, device=kv.device)
    pages = batch.page_table[batch.page_indptr[sequence] + positions // PAGE_SIZE]
    offsets = positions % PAGE_SIZE
    cache[pages[-num_new:], offsets[-num_new:]] = kv[0].flatten(1)
    return cache[pages, offsets].view(1, length, *kv.shape[2:])


def _causal_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, sliding_window: int | None = None
) -> Tensor:
    """Attend over `[sequences, tokens, heads, head_dim]`. The queries are the last tokens."""
    num_queries, num_keys = q.shape[1], k.shape[1]
    window, mask = sliding_window or num_keys, None
    if num_queries < num_keys or window < num_keys:
        key_positions = torch.arange(num_keys, device=k.device)
        query_positions = key_positions[-num_queries:, None]
        mask = (key_positions <= query_positions) & (key_positions > query_positions - window)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return out.transpose(1, 2)
