"""Mixtral 8x7B and 8x22B: top-2 of eight experts, with renormalised gates."""

from moekit.checkpoint.config_reader import ConfigReader, JsonDict
from moekit.checkpoint.families import decoder
from moekit.checkpoint.families.base import Family, GgufMapping
from moekit.config import ModelConfig


def parse_config(reader: ConfigReader) -> JsonDict:
    windows = decoder.parse_sliding_window(reader)
    if set(windows["sliding_windows"]) != {reader.get("sliding_window", int)}:
        reader.raise_unsupported("layer_types")  # transformers would give every layer the window.
    return (
        decoder.parse_decoder(reader, rope_theta=1e6, norm_eps=1e-5)
        | windows
        | decoder.parse_experts(reader, "intermediate_size", norm_topk_prob=True)
    )


def export_config(config: ModelConfig) -> JsonDict:
    experts = {"num_local_experts": config.num_experts, "num_experts_per_tok": config.top_k}
    return decoder.export_decoder(config) | experts


def get_warnings(config: ModelConfig) -> list[str]:
    if 4096 not in config.sliding_windows:
        return []
    return [
        "sliding_window is 4096, as Mixtral's earliest configs wrongly said. "
        "It degrades longer prompts: set it to null."
    ]


FAMILY = Family(
    model_type="mixtral",
    transformers_class="MixtralForCausalLM",
    parse_config=parse_config,
    export_config=export_config,
    supported_values={"attention_bias": (False,)},  # transformers would drop the biases.
    renames={
        ".mlp.": ".block_sparse_moe.",
        ".gate_proj.": ".w1.",
        ".down_proj.": ".w2.",
        ".up_proj.": ".w3.",
    },
    gguf=GgufMapping(
        architecture="llama",
        interleaves_rope=True,
        matches=lambda metadata: bool(metadata.get("expert_count", int)),
        read=lambda metadata, shapes: {"num_local_experts": metadata.get("expert_count", int)},
    ),
    router_aux_loss_coef=0.001,
    get_warnings=get_warnings,
    upcycled_fields={"router_aux_loss_coef": 0.02},  # This is Mixtral 8x7B's value.
)
