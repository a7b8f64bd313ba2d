"""Each family's config file, mapped onto `ModelConfig`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from moekit.checkpoint.fields import Fields
from moekit.checkpoint.names import NAMES
from moekit.checkpoint.peft_files import peft_files
from moekit.checkpoint.saved_weights import SavedWeights
from moekit.checkpoint.source import Source
from moekit.checkpoint.tensors import Checkpoint
from moekit.config import ModelConfig, RopeScaling
from moekit.errors import MoekitError
from moekit.files import read_json, require_version

Settings = dict[str, Any]

OWN_VERSION = QUANTISED_VERSION = 1
EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")

ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "high_freq_factor", "low_freq_factor"),
}
IMPLEMENTED: dict[str, tuple[object, ...]] = {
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
    "rope_type": tuple(ROPE_FIELDS),
}
"""Fields that change the mathematics, and the values besides null that are implemented."""


def _decoder(f: Fields, theta: float = 1e4, eps: float = 1e-6) -> Settings:
    width, heads = f.need("hidden_size"), f.need("num_attention_heads")
    bias = f.get("attention_bias", bool, False)
    return {
        "vocab_size": f.need("vocab_size"),
        "width": width,
        "layers": f.need("num_hidden_layers"),
        "context": f.need("max_position_embeddings"),
        "norm_eps": f.get("rms_norm_eps", float, eps),
        "tied": f.get("tie_word_embeddings", bool, False),
        "heads": heads,
        "kv_heads": f.get("num_key_value_heads", int, heads),
        "head_size": f.get("head_dim", int, width // max(heads, 1)),
        "qkv_bias": bias,
        "out_bias": bias,
        **_rope(f, theta),
    }


def _rope(f: Fields, theta: float) -> Settings:
    field = "rope_scaling" if f.get("rope_scaling", dict) else "rope_parameters"
    nested = f.get(field, dict, {})
    values = {name: value for name, value in nested.items() if value is not None}
    rope = Fields({"rope_type": values.get("type")} | values, f"{f.file} ({field})")
    rope.require(IMPLEMENTED)
    kind = rope.get("rope_type", str, "default")
    for name in values.keys() - {"type", "rope_theta", *IMPLEMENTED, *ROPE_FIELDS[kind]}:
        rope.refuse(name)
    for name in ROPE_FIELDS[kind]:
        if not rope.need(name, float) > 0:
            rope.refuse(name)
    scaling = None
    if kind == "linear":
        scaling = RopeScaling(values["factor"])
    elif kind == "llama3":
        factor, trained, high, low = (values[name] for name in ROPE_FIELDS[kind])
        trained = f.get("original_max_position_embeddings", float, trained)
        scaling = RopeScaling(factor, trained / high, trained / low)
    theta = rope.get("rope_theta", float, f.get("rope_theta", float, theta))
    if f.get("rope_parameters", dict, {}).get("rope_theta") not in (None, theta):
        raise MoekitError(
            f"{f.file} has rope_scaling, so transformers ignores the rope_theta in its "
            "rope_parameters. Put all of them in rope_parameters."
        )
    return {"rope_theta": theta, "rope_scaling": scaling}


def _window(f: Fields, default: int | None = None) -> Settings:
    window = f.nullable("sliding_window", int, default)
    kinds = f.get("layer_types", list) or ["sliding_attention"]
    if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        f.refuse("layer_types")
    return {"windows": tuple(None if kind == "full_attention" else window for kind in kinds)}


def _experts(f: Fields, width: str, renormalise: bool | None = None) -> Settings:
    counts = [name for name in EXPERT_COUNTS if f.get(name, int) is not None]
    return {
        "experts": f.need(counts[0] if counts else EXPERT_COUNTS[-1]),
        "chosen": f.need("num_experts_per_tok"),
        "expert_width": f.need(width),
        "renormalise": f.get("norm_topk_prob", bool, False) if renormalise is None else renormalise,
    }


def _dense(f: Fields, is_sparse: Callable[[int], bool] = lambda _: False) -> Settings:
    layers = tuple(layer for layer in range(f.need("num_hidden_layers")) if not is_sparse(layer))
    return {"dense_layers": layers, "dense_width": f.need("intermediate_size") if layers else 0}


def mixtral(f: Fields) -> Settings:
    f.require({"attention_bias": (False,)})  # transformers would drop the biases
    if set(_window(f)["windows"]) != {f.get("sliding_window", int)}:
        f.refuse("layer_types")  # transformers would give every layer the window
    return _decoder(f, 1e6, 1e-5) | _window(f) | _experts(f, "intermediate_size", renormalise=True)


def deepseek(f: Fields) -> Settings:
    first, every = f.get("first_k_dense_replace", int, 0), max(f.get("moe_layer_freq", int, 1), 1)
    settings = _decoder(f) | _experts(f, "moe_intermediate_size")
    settings["renormalise"] &= settings["chosen"] > 1
    settings["shared_width"] = f.get("n_shared_experts", int, 0) * settings["expert_width"]
    return settings | _dense(f, lambda layer: layer >= first and layer % every == 0)


def granitemoe(f: Fields) -> Settings:
    scales = {
        "embedding_scale": f.get("embedding_multiplier", float, 1.0),
        "attention_scale": f.nullable("attention_multiplier", float, 1.0),
        "residual_scale": f.get("residual_multiplier", float, 1.0),
        "logit_scale": 1 / (f.get("logits_scaling", float) or 1),
    }
    return _decoder(f) | _experts(f, "intermediate_size", renormalise=True) | scales


def olmoe(f: Fields) -> Settings:
    attention = {"qk_norm": "projection", "clip_qkv": f.get("clip_qkv", float)}
    return _decoder(f, eps=1e-5) | _experts(f, "intermediate_size") | attention


def _qwen(f: Fields) -> Settings:
    if "sliding_attention" in f.get("layer_types", list, []):
        f.refuse("layer_types")
    dense, every = f.get("mlp_only_layers", list, []), max(f.get("decoder_sparse_step", int, 1), 1)
    layers = _dense(f, lambda layer: layer not in dense and (layer + 1) % every == 0)
    return _decoder(f) | _experts(f, "moe_intermediate_size") | layers


def qwen2_moe(f: Fields) -> Settings:
    shared = {"shared_width": f.need("shared_expert_intermediate_size"), "shared_gate": True}
    return _qwen(f) | shared | {"qkv_bias": f.get("qkv_bias", bool, True), "out_bias": False}


def qwen3_moe(f: Fields) -> Settings:
    return _qwen(f) | {"qk_norm": "head"}


def mistral(f: Fields) -> Settings:
    f.require({"attention_bias": (False,)})
    return _decoder(f) | _window(f, default=4096) | _dense(f)


def llama(f: Fields) -> Settings:
    return _decoder(f) | _dense(f)


def moekit(f: Fields) -> Settings:
    """What only moekit trains, such as hash routing. Its config holds `ModelConfig`'s fields."""
    require_version(f.need("format_version"), OWN_VERSION, f.file)
    fields = {k: tuple(v) if isinstance(v, list) else v for k, v in f.need("model", dict).items()}
    scaling = f.need("model", dict).get("rope_scaling")
    return fields | {"rope_scaling": scaling and RopeScaling(**scaling)}


FAMILIES = {
    family.__name__: family
    for family in (
        mixtral,
        deepseek,
        granitemoe,
        olmoe,
        qwen2_moe,
        qwen3_moe,
        mistral,
        llama,
        moekit,
    )
}
"""By `model_type`."""

MISTRAL_PARAMS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "head_dim": "head_dim",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "vocab_size": "vocab_size",
    "rope_theta": "rope_theta",
    "sliding_window": "sliding_window",
    "max_seq_len": "max_position_embeddings",
    "max_position_embeddings": "max_position_embeddings",
    "tied_embeddings": "tie_word_embeddings",
    "num_experts": "num_local_experts",
    "num_experts_per_tok": "num_experts_per_tok",
}
"""Mistral's `params.json`, in the names of `config.json`."""


def own_format(fields: Fields) -> str | None:
    """`q8` or `q4`, if moekit quantised the checkpoint. Other quantisers' are refused."""
    if (given := fields.get("quantization_config", dict)) is None:
        return None
    if given.get("quant_method") == "moekit":
        require_version(given.get("format_version"), QUANTISED_VERSION, fields.file)
    if given.get("quant_method") != "moekit" or given.get("weights") not in ("q8", "q4"):
        fields.refuse("quantization_config")
    return str(given["weights"])


def from_config(values: Settings, file: str = "config.json") -> ModelConfig:
    fields = Fields(values, file)
    family = fields.need("model_type", str)
    if family not in FAMILIES:
        raise MoekitError(
            f"{file} describes a {family!r} model, an architecture that is not supported. "
            f"Use one of: {', '.join(FAMILIES)}."
        )
    fields.require(IMPLEMENTED)
    own_format(fields)
    try:
        return ModelConfig(family=family, **FAMILIES[family](fields))
    except TypeError as error:
        raise MoekitError(f"{file} is damaged ({error}). Restore the original file.") from error


def from_params(params: Settings, file: str = "params.json") -> ModelConfig:
    moe = Fields(params, file).get("moe", dict, {})
    values: Settings = {"model_type": "mixtral" if moe else "mistral"}
    values |= {"rope_theta": 1e6, "max_position_embeddings": 32768, "sliding_window": None}
    for name, value in (params | moe).items():
        if name in MISTRAL_PARAMS and value is not None:
            values[MISTRAL_PARAMS[name]] = value
        elif value and name not in ("moe", "model_type", "max_batch_size"):
            Fields({name: value}, file).refuse(name)
    if not isinstance(windows := values.get("sliding_window"), list):
        return from_config(values, file)
    if not windows or not all(window is None or type(window) is int for window in windows):
        Fields(params, file).refuse("sliding_window")
    return replace(from_config(values | {"sliding_window": None}, file), windows=tuple(windows))


def stated_config(source: Source) -> ModelConfig:
    """What the config file says, before any tensor is looked at."""
    for file, parse in (("config.json", from_config), ("params.json", from_params)):
        if (source.folder / file).exists():
            return parse(read_json(source.folder / file), f"{source.name.rstrip('/')}/{file}")
    raise MoekitError(f"{source.name} has no config.json or params.json. Give the model's folder.")


def base_config(source: Source, fetch: bool = True) -> ModelConfig:
    """As in transformers, a tied model is untied if it stores a head that differs.

    Only a tied model that stores both is fetched to find out, and only with `fetch`.
    """
    config = stated_config(source)
    if not config.tied or not (source.has_weights if fetch else source.is_fetched):
        return config
    names = {name.removeprefix("model.") for name in source.tensors()}
    if any(names.isdisjoint(NAMES[parameter]) for parameter in ("embedding", "head")):
        return config
    untied = replace(config, tied=False)
    return config if Checkpoint(source, untied).repeats_embedding() else untied


def saved_weights(source: Source, fetch: bool = True) -> SavedWeights | None:
    """The weights that the source's adapter changes beside its layers' factors, if it has any."""
    if source.adapter is None:
        return None
    saved = SavedWeights(peft_files(source.adapter), base_config(source, fetch), source.name)
    return saved if saved.parameters else None


def read_config(source: Source, fetch: bool = True) -> ModelConfig:
    """The model as it will run, with the tokens that its adapter adds."""
    saved = saved_weights(source, fetch)
    return saved.config if saved else base_config(source, fetch)
