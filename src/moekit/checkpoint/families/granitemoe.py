"""Granite MoE: Mixtral's architecture with four fixed multipliers."""

from collections.abc import Mapping

from moekit.checkpoint.config_reader import ConfigReader, JsonDict
from moekit.checkpoint.families import decoder
from moekit.checkpoint.families.base import Family, GgufMapping
from moekit.quant import Shape


def parse_config(reader: ConfigReader) -> JsonDict:
    multipliers = {
        "embedding_scale": reader.get("embedding_multiplier", float, 1.0),
        "attention_scale": reader.get_nullable("attention_multiplier", float, 1.0),
        "residual_scale": reader.get("residual_multiplier", float, 1.0),
        "logit_scale": 1 / (reader.get("logits_scaling", float) or 1),
    }
    experts = decoder.parse_experts(reader, "intermediate_size", norm_topk_prob=True)
    return decoder.parse_decoder(reader) | experts | multipliers


def read_gguf(metadata: ConfigReader, shapes: Mapping[str, Shape]) -> JsonDict:
    head_dim = metadata.get_required("attention.key_length")
    return {
        "num_local_experts": metadata.get("expert_count", int, 0),
        "attention_multiplier": metadata.get("attention.scale", float) or head_dim**-0.5,
    }


FAMILY = Family(
    model_type="granitemoe",
    transformers_class="GraniteMoeForCausalLM",
    parse_config=parse_config,
    stacks_experts=True,
    renames={
        ".mlp.": ".block_sparse_moe.",
        ".gate.": ".router.layer.",
        ".experts.gate_up_proj": ".input_linear.weight",
        ".experts.down_proj": ".output_linear.weight",
    },
    aliases={r"\.router\.": ".gate.", r"\.(input|output)_linear\.": ".experts."},
    peft_renames={".mlp.": ".block_sparse_moe.", ".gate.": ".router."},
    gguf=GgufMapping(
        architecture="granitemoe",
        interleaves_rope=True,
        read=read_gguf,
        write=lambda config: {
            "embedding_scale": config.embedding_scale,
            "attention.scale": config.attention_scale,
            "residual_scale": config.residual_scale,
            "logit_scale": 1 / config.logit_scale,
        },
    ),
    router_aux_loss_coef=0.001,
)
