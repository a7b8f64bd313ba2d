"""Llama: a dense model, which `convert --upcycle` can turn into a mixture of experts."""

from moekit.checkpoint.config_reader import ConfigReader, JsonDict
from moekit.checkpoint.families import decoder
from moekit.checkpoint.families.base import Family, GgufMapping


def parse_config(reader: ConfigReader) -> JsonDict:
    return decoder.parse_decoder(reader) | decoder.parse_dense_layers(reader)


FAMILY = Family(
    model_type="llama",
    transformers_class="LlamaForCausalLM",
    parse_config=parse_config,
    export_config=decoder.export_decoder,
    gguf=GgufMapping(
        architecture="llama",
        interleaves_rope=True,
        matches=lambda metadata: not metadata.get("expert_count", int),
    ),
)
