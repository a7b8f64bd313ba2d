"""Parsers and writers for the fields of `config.json` that most families share."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from moekit.checkpoint.config_reader import ConfigReader, JsonDict
from moekit.config import ModelConfig, RopeScaling
from moekit.errors import MoekitError
from moekit.quant import Shape

NUM_EXPERTS_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")


class RopeType(NamedTuple):
    """One `rope_type` of a config's RoPE parameters. Its required fields are positive numbers."""

    required: tuple[str, ...]
    parse: Callable[[JsonDict], JsonDict]  # Gives `ModelConfig`'s fields from these values.
    optional: tuple[str, ...] = ()  # These numbers may be absent, or zero.
    flags: tuple[str, ...] = ()  # These are optional booleans.


def _parse_llama3_rope(values: JsonDict) -> JsonDict:
    original_length = values["original_max_position_embeddings"]
    scaling = RopeScaling(
        values["factor"],
        short_wavelength=original_length / values["high_freq_factor"],
        long_wavelength=original_length / values["low_freq_factor"],
    )
    return {"rope_scaling": scaling}


ROPE_TYPES = {
    "default": RopeType((), lambda values: {}),
    "linear": RopeType(("factor",), lambda values: {"rope_scaling": RopeScaling(values["factor"])}),
    "llama3": RopeType(
        ("factor", "original_max_position_embeddings", "high_freq_factor", "low_freq_factor"),
        _parse_llama3_rope,
    ),
}
SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "scoring_func": ("softmax",),
    "topk_method": ("greedy",),
    "routed_scaling_factor": (1,),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "per_layer_config": ({},),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "rope_type": tuple(ROPE_TYPES),
}
"""Fields that change the mathematics, and the values besides null that are implemented."""


def parse_decoder(
    reader: ConfigReader,
    rope_theta: float = 1e4,
    norm_eps: float = 1e-6,
    rope_types: Mapping[str, RopeType] = ROPE_TYPES,
) -> JsonDict:
    """Read a Llama-style decoder's sizes. The arguments are the family's defaults."""
    hidden_size = reader.get_required("hidden_size")
    num_heads = reader.get_required("num_attention_heads")
    has_bias = reader.get("attention_bias", bool, False)
    return {
        "vocab_size": reader.get_required("vocab_size"),
        "hidden_size": hidden_size,
        "num_layers": reader.get_required("num_hidden_layers"),
        "max_position_embeddings": reader.get_required("max_position_embeddings"),
        "norm_eps": reader.get("rms_norm_eps", float, norm_eps),
        "tie_word_embeddings": reader.get("tie_word_embeddings", bool, False),
        "num_heads": num_heads,
        "num_kv_heads": reader.get("num_key_value_heads", int, num_heads),
        "head_dim": reader.get("head_dim", int, hidden_size // max(num_heads, 1)),
        "qkv_bias": has_bias,
        "out_bias": has_bias,
        **_parse_rope(reader, rope_theta, rope_types),
    }


def _parse_rope(reader: ConfigReader, theta: float, rope_types: Mapping[str, RopeType]) -> JsonDict:
    field = "rope_scaling" if reader.get("rope_scaling", dict) else "rope_parameters"
    nested = reader.get(field, dict, {})
    values = {name: value for name, value in nested.items() if value is not None}
    rope = ConfigReader({"rope_type": values.get("type")} | values, f"{reader.file} ({field})")
    rope.check_supported(SUPPORTED_VALUES | {"rope_type": tuple(rope_types)})
    rope_type = rope_types[rope.get("rope_type", str, "default")]
    known = {*rope_type.required, *rope_type.optional, *rope_type.flags}
    for name in values.keys() - {"type", "rope_theta", *SUPPORTED_VALUES, *known}:
        rope.raise_unsupported(name)
    for name in rope_type.required:
        if not rope.get_required(name, float) > 0:
            rope.raise_unsupported(name)
    for name in rope_type.optional:
        if not rope.get(name, float, 0.0) >= 0:
            rope.raise_unsupported(name)
    # transformers takes a flag that is null for false.
    values |= {name: rope.get(name, bool, False) for name in rope_type.flags if name in nested}
    # transformers prefers this field at the top level to the one among the RoPE parameters.
    if (key := "original_max_position_embeddings") in values:
        values[key] = reader.get(key, float, values[key])
        if not values[key] > 0:
            reader.raise_unsupported(key)
    theta = rope.get("rope_theta", float, reader.get("rope_theta", float, theta))
    if reader.get("rope_parameters", dict, {}).get("rope_theta") not in (None, theta):
        raise MoekitError(
            f"{reader.file} has rope_scaling, so transformers ignores the rope_theta in its "
            "rope_parameters. Put all of them in rope_parameters."
        )
    return {"rope_theta": theta} | rope_type.parse(values)


def parse_sliding_window(reader: ConfigReader, default: int | None = None) -> JsonDict:
    window = reader.get_nullable("sliding_window", int, default)
    layer_types = reader.get("layer_types", list) or ["sliding_attention"]
    if any(each not in ("full_attention", "sliding_attention") for each in layer_types):
        reader.raise_unsupported("layer_types")
    windows = (None if each == "full_attention" else window for each in layer_types)
    return {"sliding_windows": tuple(windows)}


def parse_experts(
    reader: ConfigReader, size_key: str, norm_topk_prob: bool | None = None
) -> JsonDict:
    """Read the routed experts, whose intermediate size is under `size_key`.

    A family that always renormalises its gates, or never does, passes `norm_topk_prob`.
    """
    count_keys = [key for key in NUM_EXPERTS_KEYS if reader.get(key, int) is not None]
    if norm_topk_prob is None:
        norm_topk_prob = reader.get("norm_topk_prob", bool, False)
    return {
        "num_experts": reader.get_required(count_keys[0] if count_keys else NUM_EXPERTS_KEYS[-1]),
        "top_k": reader.get_required("num_experts_per_tok"),
        "moe_intermediate_size": reader.get_required(size_key),
        "norm_topk_prob": norm_topk_prob,
    }


def parse_dense_layers(
    reader: ConfigReader, is_moe_layer: Callable[[int], bool] = lambda layer: False
) -> JsonDict:
    """Read which layers have a dense FFN, and its size. By default, all of them have."""
    layers = range(reader.get_required("num_hidden_layers"))
    dense_layers = tuple(layer for layer in layers if not is_moe_layer(layer))
    size = reader.get_required("intermediate_size") if dense_layers else 0
    return {"dense_layers": dense_layers, "intermediate_size": size}


def export_decoder(config: ModelConfig) -> JsonDict:
    """Return the fields of `config.json` that describe a Llama-style decoder."""
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.num_layers,
        "max_position_embeddings": config.max_position_embeddings,
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": config.tie_word_embeddings,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "rope_theta": config.rope_theta,
        "sliding_window": config.sliding_windows[0],
        "hidden_act": "silu",
        "intermediate_size": config.intermediate_size or config.moe_intermediate_size,
    }


def find_gguf_columns(shapes: Mapping[str, Shape], *endings: str) -> int | None:
    """Older GGUF files do not state every size, so some are read from a tensor's shape."""
    return next((shape[-1] for name, shape in shapes.items() if name.endswith(endings)), None)


def find_gguf_expert_size(shapes: Mapping[str, Shape]) -> int | None:
    return find_gguf_columns(shapes, ".ffn_down_exps.weight", ".ffn_down.0.weight")
