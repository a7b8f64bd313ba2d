"""Writing a checkpoint as transformers does, with a shard in memory at a time."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from moekit.checkpoint import formats
from moekit.checkpoint.families import (
    NATIVE_CONFIG_VERSION,
    QUANTIZED_FORMAT_VERSION,
    JsonDict,
    parse_hf_config,
)
from moekit.checkpoint.reader import parameter_shapes
from moekit.checkpoint.source import CheckpointSource
from moekit.checkpoint.weight_encoder import WeightEncoder
from moekit.checkpoint.weight_map import STACKED_EXPERT_NAMES, TENSOR_NAMES, split_layer_prefix
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.text.mistral import MISTRAL_CHAT_TEMPLATE
from moekit.text.tokenizer import load_declared_eos_ids, load_eos_ids
from moekit.text.tokenizer_files import CHAT_TEMPLATE_FILE
from moekit.utils.files import atomic_replace, read_json, write_json, write_safetensors

GENERATION = "generation_config.json"
SHARD_BYTES = 2 * 10**9
CLASSES = {"mixtral": "Mixtral", "deepseek": "Deepseek", "llama": "Llama", "mistral": "Mistral"}
SPELLINGS = {
    "mixtral": {
        ".mlp.": ".block_sparse_moe.",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
    },
    "granitemoe": {".mlp.": ".block_sparse_moe.", ".gate.": ".router.layer."},
    "qwen2_moe": {"shared_experts": "shared_expert"},
}
"""How a family's names differ from the first of `NAMES`."""

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
CARRIED = (*TOKEN_IDS, "rope_scaling", "rope_parameters")


def build_hf_config(config: ModelConfig, inherited: JsonDict) -> JsonDict:
    """The inherited config, else the family's own, else moekit's: the first that says it all."""
    carried = {name: inherited[name] for name in CARRIED if name in inherited}
    resized = {"vocab_size": config.vocab_size, "tie_word_embeddings": config.tie_word_embeddings}
    for fields in (inherited, inherited | resized, _family_fields(config) | carried):
        with suppress(MoekitError):
            if parse_hf_config(fields) == config:
                return fields
    tokens = {name: value for name, value in carried.items() if name in TOKEN_IDS}
    own = {name: value for name, value in config.to_dict().items() if name != "family"}
    return {"model_type": "moekit", "format_version": NATIVE_CONFIG_VERSION, "model": own} | tokens


def _family_fields(c: ModelConfig) -> JsonDict:
    fields = {
        "architectures": [f"{CLASSES.get(c.family)}ForCausalLM"],
        "model_type": c.family if c.family in CLASSES else None,
        "vocab_size": c.vocab_size,
        "hidden_size": c.hidden_size,
        "num_hidden_layers": c.num_layers,
        "max_position_embeddings": c.max_position_embeddings,
        "rms_norm_eps": c.norm_eps,
        "tie_word_embeddings": c.tie_word_embeddings,
        "num_attention_heads": c.num_heads,
        "num_key_value_heads": c.num_kv_heads,
        "head_dim": c.head_dim,
        "rope_theta": c.rope_theta,
        "sliding_window": c.sliding_windows[0],
        "hidden_act": "silu",
        "intermediate_size": c.intermediate_size or c.moe_intermediate_size,
    }
    if c.family == "mixtral":
        fields |= {"num_local_experts": c.num_experts, "num_experts_per_tok": c.top_k}
    if c.family == "deepseek":
        fields |= {
            "n_routed_experts": c.num_experts,
            "num_experts_per_tok": c.top_k,
            "moe_intermediate_size": c.moe_intermediate_size,
            "n_shared_experts": c.shared_intermediate_size // c.moe_intermediate_size or None,
            "first_k_dense_replace": len(c.dense_layers),
            "norm_topk_prob": c.norm_topk_prob,
        }
    return fields


def write_checkpoint(folder: Path, fields: JsonDict, encoder: WeightEncoder) -> None:
    """The config is written last, so a folder that has one is whole."""
    config, index, size = encoder.config, dict[str, str](), 0
    shards = _shards(formats.cpu_parameter_bytes(config, encoder.quant_types))
    with encoder.open_session() as whole:
        for number, names in enumerate(shards, 1):
            file = (
                "model" + f"-{number:05}-of-{len(shards):05}" * (len(shards) > 1) + ".safetensors"
            )
            stored = [(name, *pair) for name in names for pair in _stored(config, name, whole)]
            widths = {
                theirs: parameter_shapes(config)[name][-1]
                for name, theirs, tensor in stored
                if tensor.dtype == torch.uint8
            }
            own = {"widths": widths} if widths else {}
            write_safetensors(
                folder / file, {theirs: tensor for _, theirs, tensor in stored}, **own
            )
            index |= {theirs: file for _, theirs, _ in stored}
            size += sum(tensor.nbytes for *_, tensor in stored)
            del stored
    if len(shards) > 1:
        listing = {"metadata": {"total_size": size}, "weight_map": index}
        write_json(folder / "model.safetensors.index.json", listing)
    kept = {k: v for k, v in fields.items() if k not in ("torch_dtype", "quantization_config")}
    if encoder.weights in formats.FLOAT_DTYPES:
        kept["dtype"] = str(formats.FLOAT_DTYPES[encoder.weights]).removeprefix("torch.")
    else:
        version = {"quant_method": "moekit", "format_version": QUANTIZED_FORMAT_VERSION}
        kept["quantization_config"] = version | {"weights": encoder.weights}
    write_json(folder / "config.json", kept)


def copy_tokenizer_files(source: CheckpointSource, folder: Path) -> None:
    """The tokenizer, the chat template and the defaults for sampling."""
    files = {name: path.read_bytes() for name, path in source.get_tokenizer_files().items()}
    files |= {path.name: path.read_bytes() for path in source.folder.glob(GENERATION)}
    tokenizer = source.load_tokenizer()
    # transformers stops only at the tokens that this file lists.
    ends = load_eos_ids(source.folder, tokenizer)
    if ends != load_declared_eos_ids(source.folder, None if source.adapter else tokenizer):
        config = read_json(source.folder / "config.json")
        implied = {name: config[name] for name in TOKEN_IDS if name in config}
        generation = read_json(source.folder / GENERATION) or implied
        generation["eos_token_id"] = sorted(ends)
        files[GENERATION] = json.dumps(generation, indent=2).encode()
    if source.is_mistral_format and tokenizer:
        files[CHAT_TEMPLATE_FILE] = (
            tokenizer.config.get("chat_template") or MISTRAL_CHAT_TEMPLATE
        ).encode()
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        with atomic_replace(folder / name) as partial:
            partial.write_bytes(content)


def _shards(sizes: dict[str, int]) -> list[list[str]]:
    """A network's gate and up projection stay together, since they may be one tensor."""
    shards: list[list[str]] = [[]]
    used = 0
    for name, size in sizes.items():
        if used and used + size > SHARD_BYTES and not name.endswith(".up"):
            shards, used = [*shards, []], 0
        shards[-1].append(name)
        used += size
    return shards


def _stored(
    config: ModelConfig, name: str, whole: Callable[[str], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """The tensors that hold a parameter."""
    layer, key = split_layer_prefix(name)
    pattern = TENSOR_NAMES[key][0] if key == "head" else f"model.{layer}{TENSOR_NAMES[key][0]}"
    for usual, own in SPELLINGS.get(config.family, {}).items():
        pattern = pattern.replace(usual, own)

    if config.family == "granitemoe" and key in STACKED_EXPERT_NAMES:
        stem = pattern.partition("experts")[0]
        if key.endswith("gate"):
            halves = whole(name), whole(name.removesuffix("gate") + "up")
            yield f"{stem}input_linear.weight", torch.cat(halves, 1)
        elif key.endswith("down"):
            yield f"{stem}output_linear.weight", whole(name)
    elif "qkv" in key:
        fused = whole(name)
        for which, rows in config.qkv_rows.items():
            yield pattern.format(qkv=which), fused[rows.start : rows.stop]
    elif len(parameter_shapes(config)[name]) == 3:
        for expert, matrix in enumerate(whole(name)):
            yield pattern.format(e=expert), matrix
    else:
        yield pattern, whole(name)
