"""Qwen3-MoE: QK-norm on each head, and no shared expert."""

from moekit.checkpoint.config_reader import ConfigReader, JsonDict
from moekit.checkpoint.families import decoder
from moekit.checkpoint.families.base import Family, GgufMapping
from moekit.checkpoint.families.qwen2_moe import parse_qwen_moe


def parse_config(reader: ConfigReader) -> JsonDict:
    return parse_qwen_moe(reader) | {"qk_norm": "head"}


FAMILY = Family(
    model_type="qwen3_moe",
    transformers_class="Qwen3MoeForCausalLM",
    parse_config=parse_config,
    gguf=GgufMapping(
        architecture="qwen3moe",
        read=lambda metadata, shapes: {
            "num_experts": metadata.get("expert_count", int, 0),
            "norm_topk_prob": True,
            "moe_intermediate_size": decoder.find_gguf_expert_size(shapes),
        },
        unsupported=lambda config: {"a bias after attention": config.out_bias},
    ),
    router_aux_loss_coef=0.001,
)
