"""DeepSeekMoE: fine-grained routed experts beside shared ones, after some dense layers."""

from moekit.checkpoint.config_reader import ConfigReader, JsonDict
from moekit.checkpoint.families import decoder
from moekit.checkpoint.families.base import Family, GgufMapping
from moekit.config import ModelConfig


def parse_moe(reader: ConfigReader, default_num_shared: int = 0) -> JsonDict:
    """Read the experts and the dense layers, which later DeepSeek models describe alike."""
    first_moe_layer = reader.get("first_k_dense_replace", int, 0)
    moe_layer_freq = max(reader.get("moe_layer_freq", int, 1), 1)
    fields = decoder.parse_experts(reader, "moe_intermediate_size")
    fields["norm_topk_prob"] &= fields["top_k"] > 1
    num_shared = reader.get_nullable("n_shared_experts", int, default_num_shared) or 0
    fields["shared_intermediate_size"] = num_shared * fields["moe_intermediate_size"]
    return fields | decoder.parse_dense_layers(
        reader, lambda layer: layer >= first_moe_layer and layer % moe_layer_freq == 0
    )


def export_config(config: ModelConfig) -> JsonDict:
    return decoder.export_decoder(config) | {
        "n_routed_experts": config.num_experts,
        "num_experts_per_tok": config.top_k,
        "moe_intermediate_size": config.moe_intermediate_size,
        "n_shared_experts": config.shared_intermediate_size // config.moe_intermediate_size or None,
        "first_k_dense_replace": len(config.dense_layers),
        "norm_topk_prob": config.norm_topk_prob,
    }


FAMILY = Family(
    model_type="deepseek",
    transformers_class="DeepseekForCausalLM",
    parse_config=lambda reader: decoder.parse_decoder(reader) | parse_moe(reader),
    export_config=export_config,
    # transformers has no class for this family, so adapters use the names of Qwen2-MoE's.
    peft_renames={".shared_experts.": ".shared_expert."},
    aliases={r"\.shared_expert\.": ".shared_experts."},
    gguf=GgufMapping(
        architecture="deepseek",
        interleaves_rope=True,
        read=lambda metadata, shapes: {
            "n_routed_experts": metadata.get("expert_count", int, 0),
            "moe_intermediate_size": decoder.find_gguf_expert_size(shapes),
        },
        write=lambda config: {
            "expert_shared_count": config.shared_intermediate_size // config.moe_intermediate_size,
            "leading_dense_block_count": len(config.dense_layers),
        },
        unsupported=lambda config: {
            "no shared experts": not config.shared_intermediate_size,
            "heads of this size": config.num_heads * config.head_dim != config.hidden_size,
            "a bias after attention": config.out_bias,
        },
    ),
)
