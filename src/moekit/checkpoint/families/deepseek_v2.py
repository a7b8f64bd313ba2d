"""DeepSeek-V2-Lite: DeepSeekMoE's experts, with multi-head latent attention (MLA) and YaRN."""

import math

from moekit.checkpoint.config_reader import ConfigReader, JsonDict
from moekit.checkpoint.families import decoder, deepseek
from moekit.checkpoint.families.base import Family
from moekit.config import MlaConfig, YarnScaling
from moekit.errors import MoekitError

DEFAULT_Q_LORA_RANK = 1536
"""transformers assumes this if the field is absent. DeepSeek-V2-Lite sets it to null."""


def parse_yarn(values: JsonDict) -> JsonDict:
    """DeepSeek scales the rotated dimensions by one `mscale`, and all of them by another."""

    def get_mscale(coefficient: float) -> float:
        return 1 + 0.1 * coefficient * math.log(max(values["factor"], 1))

    all_dims = get_mscale(values.get("mscale_all_dim", 0))
    has_both = values.get("mscale") and values.get("mscale_all_dim")
    rotated_dims = get_mscale(values["mscale"]) / all_dims if has_both else get_mscale(1)
    yarn = YarnScaling(
        factor=values["factor"],
        original_max_position_embeddings=values["original_max_position_embeddings"],
        beta_fast=values.get("beta_fast") or 32.0,
        beta_slow=values.get("beta_slow") or 1.0,
        attention_factor=values.get("attention_factor", rotated_dims),
        truncate=values.get("truncate", True),
    )
    return {"yarn": yarn, "attention_scale": all_dims**2}


YARN = decoder.RopeType(
    required=("factor", "original_max_position_embeddings"),
    optional=("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor"),
    flags=("truncate",),
    parse=parse_yarn,
)


def parse_config(reader: ConfigReader) -> JsonDict:
    fields = decoder.parse_decoder(reader, rope_types=decoder.ROPE_TYPES | {"yarn": YARN})
    reader.check_supported({"num_key_value_heads": (fields["num_heads"],)})
    q_lora_rank = reader.get_nullable("q_lora_rank", int, DEFAULT_Q_LORA_RANK)
    if q_lora_rank is not None:
        raise MoekitError(
            f"{reader.file} implies a q_lora_rank of {q_lora_rank}, which is not implemented. "
            "Set it to null if the model does not compress its queries."
        )
    mla = MlaConfig(
        kv_lora_rank=reader.get_required("kv_lora_rank"),
        qk_rope_head_dim=reader.get_required("qk_rope_head_dim"),
        v_head_dim=reader.get_required("v_head_dim"),
    )
    head_dim = reader.get_required("qk_nope_head_dim") + mla.qk_rope_head_dim
    scale = fields.get("attention_scale", 1.0) / math.sqrt(max(head_dim, 1))
    attention = {"mla": mla, "head_dim": head_dim, "attention_scale": scale}
    return fields | attention | deepseek.parse_moe(reader, default_num_shared=2)


FAMILY = Family(
    model_type="deepseek_v2",
    transformers_class="DeepseekV2ForCausalLM",
    parse_config=parse_config,
    supported_values={
        "attention_bias": (False,),
        # DeepSeek's own code reads these two and transformers does not, so they would disagree.
        "norm_topk_prob": (False,),
        "moe_layer_freq": (1,),
    },
    tensor_names={
        "attention.q_kv_a.weight": "self_attn.{part}.weight",
        "attention.kv_a_norm": "self_attn.kv_a_layernorm.weight",
        "attention.kv_b.weight": "self_attn.kv_b_proj.weight",
    },
)
