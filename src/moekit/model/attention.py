"""Grouped-query attention (GQA) with rotary position embeddings."""

from torch import Tensor, nn

from moekit.config import ModelConfig
from moekit.model.layers import Linear, create_norm_weight
from moekit.model.specs import Part, Role, one_part
from moekit.ops.batch import Batch
from moekit.ops.interface import Ops
from moekit.ops.specs import AttentionSpec


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        hidden_size, head_dim = config.hidden_size, config.head_dim
        q_size, kv_size = config.num_heads * head_dim, config.num_kv_heads * head_dim
        parts = (
            Part("q", range(q_size), "num_heads", rope_head_dim=head_dim),
            Part("k", range(q_size, q_size + kv_size), "num_kv_heads", rope_head_dim=head_dim),
            Part("v", range(q_size + kv_size, q_size + 2 * kv_size), "num_kv_heads"),
        )
        self.qkv = Linear(Role.ATTENTION_INPUT, hidden_size, parts, config.qkv_bias)
        self.out = Linear(
            Role.ATTENTION_OUTPUT, q_size, one_part(hidden_size), config.out_bias, "num_heads"
        )
        self.has_qk_norm = config.qk_norm is not None
        if self.has_qk_norm:
            self.q_norm = create_norm_weight(head_dim if config.qk_norm == "head" else q_size)
            self.k_norm = create_norm_weight(head_dim if config.qk_norm == "head" else kv_size)
        scale = head_dim**-0.5 if config.attention_scale is None else config.attention_scale
        if config.yarn:  # RoPE rotates the whole head, so its factor can scale the scores instead.
            scale *= config.yarn.attention_factor**2
        self.spec = AttentionSpec(
            layer=layer,
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_dim=head_dim,
            scale=scale,
            sliding_window=config.sliding_window(layer),
            clip_qkv=config.clip_qkv,
            norm_eps=config.norm_eps,
        )

    def forward(self, x: Tensor, cos_sin: Tensor, batch: Batch, ops: Ops) -> Tensor:
        qk_norms = (self.q_norm, self.k_norm) if self.has_qk_norm else None
        heads = ops.attention(self.qkv(x, ops), cos_sin, batch, self.spec, qk_norms)
        y: Tensor = self.out(heads, ops)
        return y
