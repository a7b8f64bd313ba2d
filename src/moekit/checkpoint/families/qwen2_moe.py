"""Qwen1.5-MoE and Qwen2-MoE: a shared expert with a sigmoid gate, and biases on Q, K and V."""

from collections.abc import Mapping

from moekit.checkpoint.config_reader import ConfigReader, JsonDict
from moekit.checkpoint.families import decoder
from moekit.checkpoint.families.base import Family, GgufMapping
from moekit.quant import Shape


def parse_qwen_moe(reader: ConfigReader) -> JsonDict:
    """Read what this family has in common with Qwen3-MoE."""
    if "sliding_attention" in reader.get("layer_types", list, []):
        reader.raise_unsupported("layer_types")
    dense_layers = reader.get("mlp_only_layers", list, [])
    sparse_step = max(reader.get("decoder_sparse_step", int, 1), 1)

    def is_moe_layer(layer: int) -> bool:
        return layer not in dense_layers and (layer + 1) % sparse_step == 0

    return (
        decoder.parse_dense_layers(reader, is_moe_layer)
        | decoder.parse_decoder(reader)
        | decoder.parse_experts(reader, "moe_intermediate_size")
    )


def parse_config(reader: ConfigReader) -> JsonDict:
    return parse_qwen_moe(reader) | {
        "shared_intermediate_size": reader.get_required("shared_expert_intermediate_size"),
        "shared_expert_gate": True,
        "qkv_bias": reader.get("qkv_bias", bool, True),
        "out_bias": False,
    }


def read_gguf(metadata: ConfigReader, shapes: Mapping[str, Shape]) -> JsonDict:
    shared_size = decoder.find_gguf_columns(shapes, ".ffn_down_shexp.weight")
    return {
        "num_experts": metadata.get("expert_count", int, 0),
        "norm_topk_prob": False,
        "shared_expert_intermediate_size": shared_size or 0,
        "moe_intermediate_size": decoder.find_gguf_expert_size(shapes),
    }


FAMILY = Family(
    model_type="qwen2_moe",
    transformers_class="Qwen2MoeForCausalLM",
    parse_config=parse_config,
    renames={".shared_experts.": ".shared_expert."},
    peft_renames={".shared_experts.": ".shared_expert."},
    gguf=GgufMapping(
        architecture="qwen2moe",
        needs_lm_head=True,
        read=read_gguf,
        write=lambda config: {"expert_shared_feed_forward_length": config.shared_intermediate_size},
        unsupported=lambda config: {
            "heads of this size": config.num_heads * config.head_dim != config.hidden_size
        },
    ),
    router_aux_loss_coef=0.001,
)
