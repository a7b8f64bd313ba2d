"""Translates between a GGUF file's hyperparameters and the fields of `config.json`."""

import math
from collections.abc import Mapping

import numpy as np

from moekit.checkpoint.config_reader import ConfigReader, JsonDict
from moekit.checkpoint.families import get_families
from moekit.checkpoint.families.base import GgufMapping
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.quant import Shape

CONFIG_FIELDS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.clamp_kqv": "clip_qkv",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "leading_dense_block_count": "first_k_dense_replace",
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
"""Maps GGUF's keys, without the architecture's prefix, to the fields of `config.json`."""

REQUIRED_KEYS = (
    "context_length",
    "embedding_length",
    "block_count",
    "attention.head_count",
    "attention.layer_norm_rms_epsilon",
)

SUPPORTED_VALUES = {
    "attention.causal": (True,),
    "expert_weights_scale": (0, 1),
    "expert_gating_func": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.type": ("linear", "none"),
}
"""Keys that change the mathematics, and the values that are implemented."""

ROPE_FREQS_TENSOR = "rope_freqs.weight"
"""GGUF states Llama 3's RoPE scaling as this tensor, which has a divisor for each frequency."""

LLAMA3_ROPE = {
    "original_max_position_embeddings": 8192,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}

SAMPLING_KEYS = {
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
}
"""Maps the fields of `generation_config.json` to the keys under `general.sampling`."""


def to_hf_config(metadata: JsonDict, shapes: Mapping[str, Shape], file: str) -> JsonDict:
    """Build `config.json`. `metadata` also holds the values of `ROPE_FREQS_TENSOR`, if any."""
    architecture = metadata.get("general.architecture")
    mappings = [(family, family.gguf) for family in get_families().values() if family.gguf]
    architectures = sorted({mapping.architecture for _, mapping in mappings})
    if architecture not in architectures:
        raise MoekitError(
            f"{file} holds a {architecture!r} model, an architecture that is not supported. "
            f"Use one of: {', '.join(architectures)}."
        )
    if metadata.get("general.type", "model") != "model":
        raise MoekitError(f"{file} is a GGUF {metadata['general.type']}. Give a whole model.")
    values = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    missing = [key for key in REQUIRED_KEYS if key not in values]
    if "token_embd.weight" not in shapes:
        missing.append("token_embd.weight")
    if missing:
        raise MoekitError(f"{file} lacks {missing[0]}. Download or convert it again.")

    reader = ConfigReader(values, file)
    hidden_size = reader.get_required("embedding_length")
    num_heads = reader.get_required("attention.head_count")
    head_dim = reader.get("attention.key_length", int, hidden_size // max(num_heads, 1))
    reader.check_supported(SUPPORTED_VALUES | {"rope.dimension_count": (head_dim,)})
    if reader.get_required("block_count") > len(shapes):
        raise MoekitError(f"{file} states more layers than it has. Download or convert it again.")

    family, mapping = next(
        (family, mapping)
        for family, mapping in mappings
        if mapping.architecture == architecture and mapping.matches(reader)
    )
    rope_theta = reader.get("rope.freq_base", float, 1e4)
    return {
        **family.identity,
        **{field: values[key] for key, field in CONFIG_FIELDS.items() if key in values},
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": "blk.0.attn_output.bias" in shapes,
        "rope_theta": rope_theta,
        "rope_scaling": _read_rope_scaling(reader, rope_theta, head_dim),
        **mapping.read(ConfigReader(values | {"attention.key_length": head_dim}, file), shapes),
    }


def to_gguf_metadata(config: ModelConfig, mapping: GgufMapping) -> JsonDict:
    """Describe a model as far as GGUF can. `to_hf_config` of the result shows what is lost."""
    values: JsonDict = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_layers,
        "feed_forward_length": config.intermediate_size or config.moe_intermediate_size,
        "attention.head_count": config.num_heads,
        "attention.head_count_kv": config.num_kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.norm_eps),
        "rope.dimension_count": config.head_dim,
        "rope.freq_base": float(config.rope_theta),
    }
    if config.num_moe_layers:
        values["expert_count"] = config.num_experts
        values["expert_used_count"] = config.top_k
        values["expert_feed_forward_length"] = config.moe_intermediate_size
    values |= mapping.write(config)

    metadata: JsonDict = {"general.architecture": mapping.architecture}
    scaling = config.rope_scaling
    if scaling and scaling.long_wavelength:
        divisors = _compute_llama3_divisors(scaling.factor, config.rope_theta, config.head_dim)
        metadata[ROPE_FREQS_TENSOR] = divisors
    elif scaling:
        values["rope.scaling.type"] = "linear"
        values["rope.scaling.factor"] = float(scaling.factor)
    return metadata | {f"{mapping.architecture}.{key}": value for key, value in values.items()}


def _read_rope_scaling(reader: ConfigReader, theta: float, head_dim: int) -> JsonDict | None:
    if divisors := reader.get(ROPE_FREQS_TENSOR, list):
        factor = max(divisors)
        if not np.allclose(divisors, _compute_llama3_divisors(factor, theta, head_dim), rtol=1e-4):
            reader.raise_unsupported(ROPE_FREQS_TENSOR)
        return {"rope_type": "llama3", "factor": factor, **LLAMA3_ROPE}
    rope_type = reader.get("rope.scaling.type", str, "linear")
    factor = reader.get("rope.scaling.factor", float, reader.get("rope.scale_linear", float))
    return {"rope_type": rope_type, "factor": factor} if rope_type == "linear" and factor else None


def _compute_llama3_divisors(factor: float, theta: float, head_dim: int) -> list[float]:
    """Return what Llama 3's scaling divides each of RoPE's frequencies by."""
    low, high = LLAMA3_ROPE["low_freq_factor"], LLAMA3_ROPE["high_freq_factor"]
    wavelengths = 2 * math.pi * theta ** (np.arange(0, head_dim, 2) / head_dim)
    num_turns = LLAMA3_ROPE["original_max_position_embeddings"] / wavelengths
    unscaled_fraction = np.clip((num_turns - low) / (high - low), 0, 1)
    return list((1 / ((1 - unscaled_fraction) / factor + unscaled_fraction)).tolist())
