"""Each family's config file, mapped onto `ModelConfig`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from moekit.checkpoint.config_reader import ConfigReader
from moekit.checkpoint.peft_files import read_peft_files
from moekit.checkpoint.peft_saved_weights import AdapterSavedWeights
from moekit.checkpoint.reader import Checkpoint
from moekit.checkpoint.source import CheckpointSource
from moekit.checkpoint.weight_map import TENSOR_NAMES
from moekit.config import ModelConfig, RopeScaling
from moekit.errors import MoekitError
from moekit.utils.files import read_json, require_version

JsonDict = dict[str, Any]

NATIVE_CONFIG_VERSION = QUANTIZED_FORMAT_VERSION = 1
NUM_EXPERTS_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")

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


def _decoder(f: ConfigReader, theta: float = 1e4, eps: float = 1e-6) -> JsonDict:
    width, heads = f.get_required("hidden_size"), f.get_required("num_attention_heads")
    bias = f.get("attention_bias", bool, False)
    return {
        "vocab_size": f.get_required("vocab_size"),
        "hidden_size": width,
        "num_layers": f.get_required("num_hidden_layers"),
        "max_position_embeddings": f.get_required("max_position_embeddings"),
        "norm_eps": f.get("rms_norm_eps", float, eps),
        "tie_word_embeddings": f.get("tie_word_embeddings", bool, False),
        "num_heads": heads,
        "num_kv_heads": f.get("num_key_value_heads", int, heads),
        "head_dim": f.get("head_dim", int, width // max(heads, 1)),
        "qkv_bias": bias,
        "out_bias": bias,
        **_rope(f, theta),
    }


def _rope(f: ConfigReader, theta: float) -> JsonDict:
    field = "rope_scaling" if f.get("rope_scaling", dict) else "rope_parameters"
    nested = f.get(field, dict, {})
    values = {name: value for name, value in nested.items() if value is not None}
    rope = ConfigReader({"rope_type": values.get("type")} | values, f"{f.file} ({field})")
    rope.check_supported(IMPLEMENTED)
    kind = rope.get("rope_type", str, "default")
    for name in values.keys() - {"type", "rope_theta", *IMPLEMENTED, *ROPE_FIELDS[kind]}:
        rope.raise_unsupported(name)
    for name in ROPE_FIELDS[kind]:
        if not rope.get_required(name, float) > 0:
            rope.raise_unsupported(name)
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


def _window(f: ConfigReader, default: int | None = None) -> JsonDict:
    window = f.get_nullable("sliding_window", int, default)
    kinds = f.get("layer_types", list) or ["sliding_attention"]
    if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        f.raise_unsupported("layer_types")
    return {
        "sliding_windows": tuple(None if kind == "full_attention" else window for kind in kinds)
    }


def _experts(f: ConfigReader, width: str, renormalise: bool | None = None) -> JsonDict:
    counts = [name for name in NUM_EXPERTS_KEYS if f.get(name, int) is not None]
    return {
        "num_experts": f.get_required(counts[0] if counts else NUM_EXPERTS_KEYS[-1]),
        "top_k": f.get_required("num_experts_per_tok"),
        "moe_intermediate_size": f.get_required(width),
        "norm_topk_prob": f.get("norm_topk_prob", bool, False)
        if renormalise is None
        else renormalise,
    }


def _dense(f: ConfigReader, is_sparse: Callable[[int], bool] = lambda _: False) -> JsonDict:
    layers = tuple(
        layer for layer in range(f.get_required("num_hidden_layers")) if not is_sparse(layer)
    )
    return {
        "dense_layers": layers,
        "intermediate_size": f.get_required("intermediate_size") if layers else 0,
    }


def mixtral(f: ConfigReader) -> JsonDict:
    f.check_supported({"attention_bias": (False,)})  # transformers would drop the biases
    if set(_window(f)["sliding_windows"]) != {f.get("sliding_window", int)}:
        f.raise_unsupported("layer_types")  # transformers would give every layer the window
    return _decoder(f, 1e6, 1e-5) | _window(f) | _experts(f, "intermediate_size", renormalise=True)


def deepseek(f: ConfigReader) -> JsonDict:
    first, every = f.get("first_k_dense_replace", int, 0), max(f.get("moe_layer_freq", int, 1), 1)
    settings = _decoder(f) | _experts(f, "moe_intermediate_size")
    settings["norm_topk_prob"] &= settings["top_k"] > 1
    settings["shared_intermediate_size"] = (
        f.get("n_shared_experts", int, 0) * settings["moe_intermediate_size"]
    )
    return settings | _dense(f, lambda layer: layer >= first and layer % every == 0)


def granitemoe(f: ConfigReader) -> JsonDict:
    scales = {
        "embedding_scale": f.get("embedding_multiplier", float, 1.0),
        "attention_scale": f.get_nullable("attention_multiplier", float, 1.0),
        "residual_scale": f.get("residual_multiplier", float, 1.0),
        "logit_scale": 1 / (f.get("logits_scaling", float) or 1),
    }
    return _decoder(f) | _experts(f, "intermediate_size", renormalise=True) | scales


def olmoe(f: ConfigReader) -> JsonDict:
    attention = {"qk_norm": "projection", "clip_qkv": f.get("clip_qkv", float)}
    return _decoder(f, eps=1e-5) | _experts(f, "intermediate_size") | attention


def _qwen(f: ConfigReader) -> JsonDict:
    if "sliding_attention" in f.get("layer_types", list, []):
        f.raise_unsupported("layer_types")
    dense, every = f.get("mlp_only_layers", list, []), max(f.get("decoder_sparse_step", int, 1), 1)
    layers = _dense(f, lambda layer: layer not in dense and (layer + 1) % every == 0)
    return _decoder(f) | _experts(f, "moe_intermediate_size") | layers


def qwen2_moe(f: ConfigReader) -> JsonDict:
    shared = {
        "shared_intermediate_size": f.get_required("shared_expert_intermediate_size"),
        "shared_expert_gate": True,
    }
    return _qwen(f) | shared | {"qkv_bias": f.get("qkv_bias", bool, True), "out_bias": False}


def qwen3_moe(f: ConfigReader) -> JsonDict:
    return _qwen(f) | {"qk_norm": "head"}


def mistral(f: ConfigReader) -> JsonDict:
    f.check_supported({"attention_bias": (False,)})
    return _decoder(f) | _window(f, default=4096) | _dense(f)


def llama(f: ConfigReader) -> JsonDict:
    return _decoder(f) | _dense(f)


def moekit(f: ConfigReader) -> JsonDict:
    """What only moekit trains, such as hash routing. Its config holds `ModelConfig`'s fields."""
    require_version(f.get_required("format_version"), NATIVE_CONFIG_VERSION, f.file)
    config = ModelConfig.from_dict(f.get_required("model", dict) | {"family": "moekit"})
    return {name: value for name, value in vars(config).items() if name != "family"}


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


def get_native_quant_type(fields: ConfigReader) -> str | None:
    """`q8` or `q4`, if moekit quantised the checkpoint. Other quantisers' are refused."""
    if (given := fields.get("quantization_config", dict)) is None:
        return None
    if given.get("quant_method") == "moekit":
        require_version(given.get("format_version"), QUANTIZED_FORMAT_VERSION, fields.file)
    if given.get("quant_method") != "moekit" or given.get("weights") not in ("q8", "q4"):
        fields.raise_unsupported("quantization_config")
    return str(given["weights"])


def parse_hf_config(values: JsonDict, file: str = "config.json") -> ModelConfig:
    fields = ConfigReader(values, file)
    family = fields.get_required("model_type", str)
    if family not in FAMILIES:
        raise MoekitError(
            f"{file} describes a {family!r} model, an architecture that is not supported. "
            f"Use one of: {', '.join(FAMILIES)}."
        )
    fields.check_supported(IMPLEMENTED)
    get_native_quant_type(fields)
    try:
        return ModelConfig(family=family, **FAMILIES[family](fields))
    except TypeError as error:
        raise MoekitError(f"{file} is damaged ({error}). Restore the original file.") from error


def from_params(params: JsonDict, file: str = "params.json") -> ModelConfig:
    moe = ConfigReader(params, file).get("moe", dict, {})
    values: JsonDict = {"model_type": "mixtral" if moe else "mistral"}
    values |= {"rope_theta": 1e6, "max_position_embeddings": 32768, "sliding_window": None}
    for name, value in (params | moe).items():
        if name in MISTRAL_PARAMS and value is not None:
            values[MISTRAL_PARAMS[name]] = value
        elif value and name not in ("moe", "model_type", "max_batch_size"):
            ConfigReader({name: value}, file).raise_unsupported(name)
    if not isinstance(windows := values.get("sliding_window"), list):
        return parse_hf_config(values, file)
    if not windows or not all(window is None or type(window) is int for window in windows):
        ConfigReader(params, file).raise_unsupported("sliding_window")
    return replace(
        parse_hf_config(values | {"sliding_window": None}, file), sliding_windows=tuple(windows)
    )


def read_config_file(source: CheckpointSource) -> ModelConfig:
    """What the config file says, before any tensor is looked at."""
    for file, parse in (("config.json", parse_hf_config), ("params.json", from_params)):
        if (source.folder / file).exists():
            return parse(read_json(source.folder / file), f"{source.name.rstrip('/')}/{file}")
    raise MoekitError(f"{source.name} has no config.json or params.json. Give the model's folder.")


def read_base_config(source: CheckpointSource, fetch: bool = True) -> ModelConfig:
    """As in transformers, a tied model is untied if it stores a head that differs.

    Only a tied model that stores both is fetched to find out, and only with `fetch`.
    """
    config = read_config_file(source)
    if not config.tie_word_embeddings or not (
        source.has_weights if fetch else source.is_downloaded
    ):
        return config
    names = {name.removeprefix("model.") for name in source.read_tensor_infos()}
    if any(names.isdisjoint(TENSOR_NAMES[parameter]) for parameter in ("embedding", "head")):
        return config
    untied = replace(config, tie_word_embeddings=False)
    return config if Checkpoint(source, untied).head_equals_embedding() else untied


def read_saved_weights(source: CheckpointSource, fetch: bool = True) -> AdapterSavedWeights | None:
    """The weights that the source's adapter changes beside its layers' factors, if it has any."""
    if source.adapter is None:
        return None
    saved = AdapterSavedWeights(
        read_peft_files(source.adapter), read_base_config(source, fetch), source.name
    )
    return saved if saved.parameters else None


def read_config(source: CheckpointSource, fetch: bool = True) -> ModelConfig:
    """The model as it will run, with the tokens that its adapter adds."""
    saved = read_saved_weights(source, fetch)
    return saved.config if saved else read_base_config(source, fetch)
