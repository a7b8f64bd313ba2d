"""Reads a checkpoint's `ModelConfig`, through the family that its config file names."""

from dataclasses import replace

from moekit.checkpoint.config_reader import ConfigReader, JsonDict
from moekit.checkpoint.families import get_families, mistral
from moekit.checkpoint.families.decoder import SUPPORTED_VALUES
from moekit.checkpoint.peft_files import read_peft_files
from moekit.checkpoint.peft_saved_weights import AdapterSavedWeights
from moekit.checkpoint.reader import Checkpoint
from moekit.checkpoint.source import CheckpointSource
from moekit.checkpoint.tensor_layouts import LAYOUTS
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.utils.files import read_json, require_version

QUANTIZED_FORMAT_VERSION = 1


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
    reader, families = ConfigReader(values, file), get_families()
    model_type = reader.get_required("model_type", str)
    if model_type not in families:
        raise MoekitError(
            f"{file} describes a {model_type!r} model, an architecture that is not supported. "
            f"Use one of: {', '.join(families)}."
        )
    family = families[model_type]
    reader.check_supported({**SUPPORTED_VALUES, **family.supported_values})
    get_native_quant_type(reader)
    try:
        return ModelConfig(family=model_type, **family.parse_config(reader))
    except TypeError as error:
        raise MoekitError(f"{file} is damaged ({error}). Restore the original file.") from error


def parse_mistral_params(params: JsonDict, file: str = "params.json") -> ModelConfig:
    values = mistral.translate_params(params, file)
    if not isinstance(windows := values.get("sliding_window"), list):
        return parse_hf_config(values, file)
    if not windows or not all(window is None or type(window) is int for window in windows):
        ConfigReader(params, file).raise_unsupported("sliding_window")
    return replace(
        parse_hf_config(values | {"sliding_window": None}, file), sliding_windows=tuple(windows)
    )


def read_config_file(source: CheckpointSource) -> ModelConfig:
    """What the config file says, before any tensor is looked at."""
    for file, parse in (("config.json", parse_hf_config), ("params.json", parse_mistral_params)):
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
    stored = {key for each in LAYOUTS for key, name in each.names.items() if name in names}
    if not {"embedding", "head"} <= stored:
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
