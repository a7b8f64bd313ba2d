"""moekit's own config, for models that no other family describes, such as hash routing."""

from moekit.checkpoint.config_reader import ConfigReader, JsonDict
from moekit.checkpoint.families.base import Family, GgufMapping
from moekit.config import ModelConfig
from moekit.utils.files import require_version

FORMAT_VERSION = 1


def parse_config(reader: ConfigReader) -> JsonDict:
    require_version(reader.get_required("format_version"), FORMAT_VERSION, reader.file)
    config = ModelConfig.from_dict(reader.get_required("model", dict) | {"family": "moekit"})
    return {name: value for name, value in vars(config).items() if name != "family"}


def export_config(config: ModelConfig) -> JsonDict:
    fields = {name: value for name, value in config.to_dict().items() if name != "family"}
    return {"model_type": "moekit", "format_version": FORMAT_VERSION, "model": fields}


FAMILY = Family(
    model_type="moekit",
    transformers_class="",
    parse_config=parse_config,
    is_native=True,
    peft_renames={".shared_experts.": ".shared_expert."},  # These are spelled as in Qwen2-MoE.
    # A model that happens to be a Llama or a Mixtral is written to GGUF, and read back, as one.
    gguf=GgufMapping(architecture="llama", interleaves_rope=True, matches=lambda metadata: False),
)
