"""Writing a checkpoint as transformers does, with a shard in memory at a time."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from moekit.checkpoint import formats
from moekit.checkpoint.encoder import Encoder
from moekit.checkpoint.families import OWN_VERSION, QUANTISED_VERSION, Settings, from_config
from moekit.checkpoint.names import NAMES, STACKED, split_layer
from moekit.checkpoint.source import Source
from moekit.checkpoint.tensors import parameter_shapes
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.files import read_json, replacing, write_json, write_tensors
from moekit.text.mistral import MISTRAL_TEMPLATE
from moekit.text.tokenizer import end_of_text_ids, stated_eos_ids
from moekit.text.tokenizer_files import TEMPLATE_FILE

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


def config_fields(config: ModelConfig, inherited: Settings) -> Settings:
    """The inherited config, else the family's own, else moekit's: the first that says it all."""
    carried = {name: inherited[name] for name in CARRIED if name in inherited}
    resized = {"vocab_size": config.vocab_size, "tie_word_embeddings": config.tied}
    for fields in (inherited, inherited | resized, _family_fields(config) | carried):
        with suppress(MoekitError):
            if from_config(fields) == config:
                return fields
    tokens = {name: value for name, value in carried.items() if name in TOKEN_IDS}
    own = {name: value for name, value in dataclasses.asdict(config).items() if name != "family"}
    return {"model_type": "moekit", "format_version": OWN_VERSION, "model": own} | tokens


def _family_fields(c: ModelConfig) -> Settings:
    fields = {
        "architectures": [f"{CLASSES.get(c.family)}ForCausalLM"],
        "model_type": c.family if c.family in CLASSES else None,
        "vocab_size": c.vocab_size,
        "hidden_size": c.width,
        "num_hidden_layers": c.layers,
        "max_position_embeddings": c.context,
        "rms_norm_eps": c.norm_eps,
        "tie_word_embeddings": c.tied,
        "num_attention_heads": c.heads,
        "num_key_value_heads": c.kv_heads,
        "head_dim": c.head_size,
        "rope_theta": c.rope_theta,
        "sliding_window": c.windows[0],
        "hidden_act": "silu",
        "intermediate_size": c.dense_width or c.expert_width,
    }
    if c.family == "mixtral":
        fields |= {"num_local_experts": c.experts, "num_experts_per_tok": c.chosen}
    if c.family == "deepseek":
        fields |= {
            "n_routed_experts": c.experts,
            "num_experts_per_tok": c.chosen,
            "moe_intermediate_size": c.expert_width,
            "n_shared_experts": c.shared_width // c.expert_width or None,
            "first_k_dense_replace": len(c.dense_layers),
            "norm_topk_prob": c.renormalise,
        }
    return fields


def write_checkpoint(folder: Path, fields: Settings, encoder: Encoder) -> None:
    """The config is written last, so a folder that has one is whole."""
    config, index, size = encoder.config, dict[str, str](), 0
    shards = _shards(formats.cpu_sizes(config, encoder.kinds))
    with encoder.working() as whole:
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
            write_tensors(folder / file, {theirs: tensor for _, theirs, tensor in stored}, **own)
            index |= {theirs: file for _, theirs, _ in stored}
            size += sum(tensor.nbytes for *_, tensor in stored)
            del stored
    if len(shards) > 1:
        listing = {"metadata": {"total_size": size}, "weight_map": index}
        write_json(folder / "model.safetensors.index.json", listing)
    kept = {k: v for k, v in fields.items() if k not in ("torch_dtype", "quantization_config")}
    if encoder.weights in formats.FLOAT_TYPES:
        kept["dtype"] = str(formats.FLOAT_TYPES[encoder.weights]).removeprefix("torch.")
    else:
        version = {"quant_method": "moekit", "format_version": QUANTISED_VERSION}
        kept["quantization_config"] = version | {"weights": encoder.weights}
    write_json(folder / "config.json", kept)


def copy_text_files(source: Source, folder: Path) -> None:
    """The tokenizer, the chat template and the defaults for sampling."""
    files = {name: path.read_bytes() for name, path in source.text_files().items()}
    files |= {path.name: path.read_bytes() for path in source.folder.glob(GENERATION)}
    tokenizer = source.tokenizer()
    # transformers stops only at the tokens that this file lists.
    ends = end_of_text_ids(source.folder, tokenizer)
    if ends != stated_eos_ids(source.folder, None if source.adapter else tokenizer):
        config = read_json(source.folder / "config.json")
        implied = {name: config[name] for name in TOKEN_IDS if name in config}
        generation = read_json(source.folder / GENERATION) or implied
        generation["eos_token_id"] = sorted(ends)
        files[GENERATION] = json.dumps(generation, indent=2).encode()
    if source.is_mistrals and tokenizer:
        files[TEMPLATE_FILE] = (
            tokenizer.settings.get("chat_template") or MISTRAL_TEMPLATE
        ).encode()
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        with replacing(folder / name) as partial:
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
    layer, key = split_layer(name)
    pattern = NAMES[key][0] if key == "head" else f"model.{layer}{NAMES[key][0]}"
    for usual, own in SPELLINGS.get(config.family, {}).items():
        pattern = pattern.replace(usual, own)

    if config.family == "granitemoe" and key in STACKED:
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
