"""Writes GGUF files as llama.cpp does, with the `gguf` package's own names and quantisers."""

import json
import re

import gguf
import numpy as np
import sentencepiece
import torch
from safetensors.torch import load_file

ARCHITECTURES = {"mixtral": "llama", "qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe"}
WRITER_METHODS = {
    "max_position_embeddings": "add_context_length",
    "hidden_size": "add_embedding_length",
    "num_hidden_layers": "add_block_count",
    "intermediate_size": "add_feed_forward_length",
    "num_attention_heads": "add_head_count",
    "num_key_value_heads": "add_head_count_kv",
    "head_dim": "add_key_length",
    "clip_qkv": "add_clamp_kqv",
    "num_experts_per_tok": "add_expert_used_count",
    "n_shared_experts": "add_expert_shared_count",
    "first_k_dense_replace": "add_leading_dense_block_count",
    "embedding_multiplier": "add_embedding_scale",
    "attention_multiplier": "add_attention_scale",
    "residual_multiplier": "add_residual_scale",
    "logits_scaling": "add_logit_scale",
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), "add_expert_count"),
}
MIXTRAL_PROJECTIONS = {"w1": "gate", "w2": "down", "w3": "up"}


def write(model, path, types=None, legacy=False, change=None, **options):
    """Write a `SmallModel` as GGUF, and return the dequantised values of its tensors.

    `types` maps substrings of tensor names to GGUF types. `legacy` gives each expert its own
    tensors, and `change` may edit the writer before the file is written.
    """
    config = json.loads((model.folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(path, architecture, **options)
    for field, method in WRITER_METHODS.items():
        if config.get(field) is not None:
            getattr(writer, method)(config[field])
    writer.add_layer_norm_rms_eps(model.oracle.config.rms_norm_eps)
    writer.add_rope_freq_base(model.oracle.config.rope_parameters["rope_theta"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    if (model.folder / "tokenizer.model").exists():
        _add_vocab(writer, model.folder)
    values = {}
    for name, tensor in _to_gguf_tensors(model.folder, config, architecture, legacy).items():
        is_matrix = tensor.ndim > 1 and "gate_inp" not in name
        matches = [each for part, each in (types or {}).items() if part in name and is_matrix]
        ggml_type = gguf.GGMLQuantizationType[matches[0] if matches else "F32"]
        data = _quantize(tensor.numpy(), ggml_type)
        writer.add_tensor(name, data, raw_dtype=ggml_type)
        values[name] = gguf.dequantize(data, ggml_type)
    if change:
        change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def _quantize(values, ggml_type):
    """The package cannot make K-quants, so those are random bytes under small scales."""
    if not ggml_type.name.endswith("_K"):
        return gguf.quantize(values, ggml_type)
    shape = *values.shape[:-1], values.shape[-1] // 256, gguf.GGML_QUANT_SIZES[ggml_type][1]
    blocks = np.random.default_rng(values.view(np.uint32).flat[0]).integers(0, 256, shape, np.uint8)
    if ggml_type.name == "Q6_K":
        blocks[..., -2:] = np.array([4e-5], np.float16).view(np.uint8)
    else:
        blocks[..., :4] = np.array([2.1e-4, 1.57e-3], np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def _to_gguf_tensors(folder, config, architecture, legacy):
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, config["num_hidden_layers"])
    tensors = {}
    stacks = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if expert := re.search(r"(\d+)\.\w+\.experts\.(\d+)\.(w\d|gate|up|down)", name):
            stem = f"blk.{expert[1]}.ffn_{MIXTRAL_PROJECTIONS.get(expert[3], expert[3])}"
            stacks.setdefault(stem, {})[int(expert[2])] = tensor
        elif "input_linear" in name:
            stem = f"blk.{name.split('.')[2]}.ffn_"
            gate, up = tensor.chunk(2, 1)
            stacks[f"{stem}gate"] = dict(enumerate(gate))
            stacks[f"{stem}up"] = dict(enumerate(up))
        else:
            if architecture in ("llama", "deepseek", "granitemoe") and re.search("[qk]_proj", name):
                heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
                tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = tensor.squeeze()
    for stem, each in stacks.items():
        if legacy:
            tensors |= {f"{stem}.{index}.weight": t.contiguous() for index, t in each.items()}
        else:
            tensors[f"{stem}_exps.weight"] = torch.stack([each[index] for index in sorted(each)])
    return tensors


def _add_vocab(writer, folder):
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    ids = range(model.vocab_size())

    def get_token_type(token_id):
        if model.is_unknown(token_id):
            return gguf.TokenType.UNKNOWN
        if model.is_control(token_id):
            return gguf.TokenType.CONTROL
        return gguf.TokenType.BYTE if model.is_byte(token_id) else gguf.TokenType.NORMAL

    writer.add_tokenizer_model("llama")
    writer.add_token_list([model.id_to_piece(i) for i in ids])
    writer.add_token_scores([model.get_score(i) for i in ids])
    writer.add_token_types([int(get_token_type(i)) for i in ids])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template((folder / "chat_template.jinja").read_text())
