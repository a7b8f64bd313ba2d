"""Multi-head latent attention (MLA), from DeepSeek-V2 (arXiv 2405.04434).

Every head's keys and values are projections, by `kv_b`, of one low-rank latent for each token.
RoPE rotates only a small further key, which all heads share. The KV cache holds just those two.
"""

from torch import Tensor, nn

from moekit.config import ModelConfig
from moekit.model.layers import Linear, create_norm_weight, lora_weights
from moekit.model.specs import Part, Role, one_part
from moekit.ops.batch import Batch
from moekit.ops.interface import MlaWeights, Ops
from moekit.ops.specs import MlaSpec

LATENT_NORM_EPS = 1e-6
"""DeepSeek's code and transformers both use this, whatever `rms_norm_eps` says."""


class LatentAttention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        mla, hidden_size, num_heads = config.mla, config.hidden_size, config.num_heads
        assert mla is not None
        self.spec = spec = MlaSpec(
            layer=layer,
            num_heads=num_heads,
            kv_lora_rank=mla.kv_lora_rank,
            qk_nope_head_dim=config.head_dim - mla.qk_rope_head_dim,
            qk_rope_head_dim=mla.qk_rope_head_dim,
            v_head_dim=mla.v_head_dim,
            scale=config.attention_scale or config.head_dim**-0.5,
            rope_factor=config.yarn.attention_factor if config.yarn else 1.0,
            norm_eps=LATENT_NORM_EPS,
        )
        # Tensor parallelism divides the heads, and every rank computes and caches the whole latent.
        parts = (
            Part("q_proj", range(spec.q_size), "num_heads"),
            Part("kv_a_proj_with_mqa", range(spec.q_size, spec.q_size + spec.cache.key_dim)),
        )
        self.q_kv_a = Linear(Role.ATTENTION_INPUT, hidden_size, parts)
        self.kv_a_norm = create_norm_weight(mla.kv_lora_rank)
        kv_rows = one_part(num_heads * (spec.qk_nope_head_dim + mla.v_head_dim), "num_heads")
        self.kv_b = Linear(Role.ATTENTION_INPUT, mla.kv_lora_rank, kv_rows)
        self.out = Linear(
            Role.ATTENTION_OUTPUT,
            num_heads * mla.v_head_dim,
            one_part(hidden_size),
            columns_sharded_by="num_heads",
        )

    def forward(self, x: Tensor, cos_sin: Tensor, batch: Batch, ops: Ops) -> Tensor:
        weights = MlaWeights(self.kv_a_norm, self.kv_b.weight, lora_weights(self.kv_b.adapter))
        heads = ops.latent_attention(self.q_kv_a(x, ops), cos_sin, batch, self.spec, weights)
        y: Tensor = self.out(heads, ops)
        return y
