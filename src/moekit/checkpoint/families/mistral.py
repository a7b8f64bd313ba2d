"""Mistral 7B, which is dense, and the `params.json` of Mistral's own downloads."""

from moekit.checkpoint.config_reader import ConfigReader, JsonDict
from moekit.checkpoint.families import decoder
from moekit.checkpoint.families.base import Family, GgufMapping

PARAMS_KEYS = {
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
"""Maps the keys of `params.json` to those of `config.json`."""


def parse_config(reader: ConfigReader) -> JsonDict:
    return (
        decoder.parse_decoder(reader)
        | decoder.parse_sliding_window(reader, default=4096)
        | decoder.parse_dense_layers(reader)
    )


def translate_params(params: JsonDict, file: str) -> JsonDict:
    """Translate `params.json`, which describes a Mixtral if it has `moe`, into `config.json`."""
    moe = ConfigReader(params, file).get("moe", dict, {})
    values: JsonDict = {"model_type": "mixtral" if moe else "mistral"}
    values |= {"rope_theta": 1e6, "max_position_embeddings": 32768, "sliding_window": None}
    for name, value in (params | moe).items():
        if name in PARAMS_KEYS and value is not None:
            values[PARAMS_KEYS[name]] = value
        elif value and name not in ("moe", "model_type", "max_batch_size"):
            ConfigReader({name: value}, file).raise_unsupported(name)
    return values


FAMILY = Family(
    model_type="mistral",
    transformers_class="MistralForCausalLM",
    parse_config=parse_config,
    export_config=decoder.export_decoder,
    supported_values={"attention_bias": (False,)},
    # Its GGUF files are read back as Llama's.
    gguf=GgufMapping(architecture="llama", interleaves_rope=True, matches=lambda metadata: False),
)
