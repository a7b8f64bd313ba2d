"""A GGUF file's settings as a `config.json`, and a model's as GGUF's."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from moekit.checkpoint.config_reader import ConfigReader, JsonDict
from moekit.checkpoint.families import get_families
from moekit.checkpoint.families.base import GgufMapping
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.quant import Shape

FIELDS = {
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
"""Keys, which follow the architecture's name and a dot."""

REQUIRED = (*list(FIELDS)[:3], "attention.head_count", "attention.layer_norm_rms_epsilon")
IMPLEMENTED = {
    "attention.causal": (True,),
    "expert_weights_scale": (0, 1),
    "expert_gating_func": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.type": ("linear", "none"),
}
"""Keys that change the mathematics unless they have one of these values."""

ROPE_FREQS_TENSOR = "rope_freqs.weight"
LLAMA3 = {"original_max_position_embeddings": 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
SAMPLING_KEYS |= {name: name for name in ("top_k", "top_p", "min_p")}
"""From `generation_config.json` to the keys under `general.sampling`."""


def to_hf_config(metadata: JsonDict, shapes: Mapping[str, Shape], file: str) -> JsonDict:
    """`metadata` holds the values of the tensor `ROPE_DIVISORS` too, if there is one."""
    architecture = metadata.get("general.architecture")
    families = [(family, family.gguf) for family in get_families().values() if family.gguf]
    architectures = sorted({mapping.architecture for _, mapping in families})
    if architecture not in architectures:
        raise MoekitError(
            f"{file} holds a {architecture!r} model, an architecture that is not supported. "
            f"Use one of: {', '.join(architectures)}."
        )
    if metadata.get("general.type", "model") != "model":
        raise MoekitError(f"{file} is a GGUF {metadata['general.type']}. Give a whole model.")
    given = {k.removeprefix(f"{architecture}."): v for k, v in metadata.items()}
    missing = [key for key in REQUIRED if key not in given]
    if missing := missing + ["token_embd.weight"] * ("token_embd.weight" not in shapes):
        raise MoekitError(f"{file} lacks {missing[0]}. Download or convert it again.")
    f = ConfigReader(given, file)
    width, heads = f.get_required("embedding_length"), f.get_required("attention.head_count")
    size = f.get("attention.key_length", int, width // max(heads, 1))
    f.check_supported(IMPLEMENTED | {"rope.dimension_count": (size,)})
    if f.get_required("block_count") > len(shapes):
        raise MoekitError(f"{file} states more layers than it has. Download or convert it again.")

    family, mapping = next(
        (family, mapping)
        for family, mapping in families
        if mapping.architecture == architecture and mapping.matches(f)
    )
    config: JsonDict = {
        "architectures": [family.transformers_class],
        "model_type": family.model_type,
    }
    config |= {field: given[key] for key, field in FIELDS.items() if key in given}
    config |= {
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": "blk.0.attn_output.bias" in shapes,
        "rope_theta": f.get("rope.freq_base", float, 1e4),
    }
    config["rope_scaling"] = _rope_scaling(f, config["rope_theta"], size)
    return config | mapping.read(ConfigReader(given | {"attention.key_length": size}, file), shapes)


def _rope_scaling(f: ConfigReader, theta: float, size: int) -> JsonDict | None:
    if divisors := f.get(ROPE_FREQS_TENSOR, list):
        if not np.allclose(divisors, llama3_divisors(max(divisors), theta, size), rtol=1e-4):
            f.raise_unsupported(ROPE_FREQS_TENSOR)
        return {"rope_type": "llama3", "factor": max(divisors), **LLAMA3}
    kind = f.get("rope.scaling.type", str, "linear")
    factor = f.get("rope.scaling.factor", float, f.get("rope.scale_linear", float))
    return {"rope_type": kind, "factor": factor} if kind == "linear" and factor else None


def llama3_divisors(factor: float, theta: float, size: int) -> list[float]:
    """What each of RoPE's frequencies is divided by, which is how GGUF states this scaling."""
    trained, low, high = LLAMA3.values()
    turns = trained / (2 * math.pi * theta ** (np.arange(0, size, 2) / size))
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return list((1 / ((1 - kept) / factor + kept)).tolist())


def to_gguf_metadata(c: ModelConfig, mapping: GgufMapping) -> JsonDict:
    """As far as GGUF can say it. `as_config` of the result shows whether that is all."""
    architecture = mapping.architecture
    keys: dict[str, Any] = {
        "vocab_size": c.vocab_size,
        "context_length": c.max_position_embeddings,
        "embedding_length": c.hidden_size,
        "block_count": c.num_layers,
        "feed_forward_length": c.intermediate_size or c.moe_intermediate_size,
        "attention.head_count": c.num_heads,
        "attention.head_count_kv": c.num_kv_heads,
        "attention.key_length": c.head_dim,
        "attention.value_length": c.head_dim,
        "attention.layer_norm_rms_epsilon": float(c.norm_eps),
        "rope.dimension_count": c.head_dim,
        "rope.freq_base": float(c.rope_theta),
    }
    if c.num_moe_layers:
        keys |= {"expert_count": c.num_experts, "expert_used_count": c.top_k}
        keys["expert_feed_forward_length"] = c.moe_intermediate_size
    keys |= mapping.write(c)
    metadata: JsonDict = {"general.architecture": architecture}
    if (scaling := c.rope_scaling) and scaling.long_wavelength:
        metadata[ROPE_FREQS_TENSOR] = llama3_divisors(scaling.factor, c.rope_theta, c.head_dim)
    elif scaling:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(scaling.factor)}
    return metadata | {f"{architecture}.{key}": value for key, value in keys.items()}
