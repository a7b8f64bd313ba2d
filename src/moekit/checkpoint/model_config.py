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


def read_config(source: CheckpointSource, download: bool = True) -> ModelConfig:
    """Return the config of the model as it will run, with any tokens that its adapter adds."""
    saved = read_saved_weights(source, download)
    return saved.config if saved else read_base_config(source, download)


def read_saved_weights(
    source: CheckpointSource, download: bool = True
) -> AdapterSavedWeights | None:
    """Return what the source's adapter changes besides the layers' LoRA weights, if anything."""
    if source.adapter is None:
        return None
    files = read_peft_files(source.adapter)
    saved = AdapterSavedWeights(files, read_base_config(source, download), source.name)
    return saved if saved.parameters else None


def read_base_config(source: CheckpointSource, download: bool = True) -> ModelConfig:
    """Return the config without the adapter's changes.

    As in transformers, a tied model is untied if it stores an LM head that differs from its
    embedding. If `download` is set, a tied model that stores both is downloaded to find out.
    """
    config = read_config_file(source)
    if not config.tie_word_embeddings:
        return config
    can_read_weights = source.has_weights if download else source.is_downloaded
    if not can_read_weights:
        return config
    names = {name.removeprefix("model.") for name in source.read_tensor_infos()}
    stored = {key for layout in LAYOUTS for key, name in layout.names.items() if name in names}
    if not {"embedding", "head"} <= stored:
        return config
    untied = replace(config, tie_word_embeddings=False)
    return config if Checkpoint(source, untied).head_equals_embedding() else untied


def read_config_file(source: CheckpointSource) -> ModelConfig:
    """Return what `config.json` or `params.json` says, without looking at any tensor."""
    for file, parse in (("config.json", parse_hf_config), ("params.json", parse_mistral_params)):
        if (source.folder / file).exists():
            return parse(read_json(source.folder / file), f"{source.name.rstrip('/')}/{file}")
    raise MoekitError(f"{source.name} has no config.json or params.json. Give the model's folder.")


def parse_hf_config(values: JsonDict, file: str = "config.json") -> ModelConfig:
    """Parse a `config.json` in transformers' format, and refuse whatever is not implemented."""
    reader = ConfigReader(values, file)
    families = get_families()
    model_type = reader.get_required("model_type", str)
    if model_type not in families:
        raise MoekitError(
            f"{file} describes a {model_type!r} model, an architecture that is not supported. "
            f"Use one of: {', '.join(families)}."
        )
    family = families[model_type]
    reader.check_supported({**SUPPORTED_VALUES, **family.supported_values})
    get_native_quant_type(reader)  # This refuses the checkpoints of other quantisers.
    try:
        return ModelConfig(family=model_type, **family.parse_config(reader))
    except TypeError as error:
        raise MoekitError(f"{file} is damaged ({error}). Restore the original file.") from error


def parse_mistral_params(params: JsonDict, file: str = "params.json") -> ModelConfig:
    """Parse Mistral's `params.json`, whose sliding window may be a list over the layers."""
    values = mistral.translate_params(params, file)
    windows = values.get("sliding_window")
    if not isinstance(windows, list):
        return parse_hf_config(values, file)
    if not windows or not all(window is None or type(window) is int for window in windows):
        ConfigReader(params, file).raise_unsupported("sliding_window")
    config = parse_hf_config(values | {"sliding_window": None}, file)
    return replace(config, sliding_windows=tuple(windows))


def get_native_quant_type(reader: ConfigReader) -> str | None:
    """Return `q8` or `q4` if moekit quantised the checkpoint, and refuse other quantisers'."""
    quantization = reader.get("quantization_config", dict)
    if quantization is None:
        return None
    if quantization.get("quant_method") != "moekit":
        reader.raise_unsupported("quantization_config")
    require_version(quantization.get("format_version"), QUANTIZED_FORMAT_VERSION, reader.file)
    if quantization.get("weights") not in ("q8", "q4"):
        reader.raise_unsupported("quantization_config")
    return str(quantization["weights"])
