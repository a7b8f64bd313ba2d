"""OLMoE: QK-norm over the whole projection, and optional clipping of Q, K and V."""

from moekit.checkpoint.config_reader import ConfigReader, JsonDict
from moekit.checkpoint.families import decoder
from moekit.checkpoint.families.base import Family, GgufMapping


def parse_config(reader: ConfigReader) -> JsonDict:
    return (
        decoder.parse_decoder(reader, norm_eps=1e-5)
        | decoder.parse_experts(reader, "intermediate_size")
        | {"qk_norm": "projection", "clip_qkv": reader.get("clip_qkv", float)}
    )


FAMILY = Family(
    model_type="olmoe",
    transformers_class="OlmoeForCausalLM",
    parse_config=parse_config,
    gguf=GgufMapping(
        architecture="olmoe",
        needs_lm_head=True,
        read=lambda metadata, shapes: {
            "num_experts": metadata.get("expert_count", int, 0),
            "norm_topk_prob": False,
        },
        unsupported=lambda config: {
            "grouped heads": config.num_kv_heads != config.num_heads,
            "heads of this size": config.num_heads * config.head_dim != config.hidden_size,
            "a bias after attention": config.out_bias,
        },
    ),
    router_aux_loss_coef=0.01,
)
