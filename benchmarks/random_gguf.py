"""GGUF files of random weights, for the peers."""

import subprocess
from pathlib import Path

import gguf
import numpy as np

from moekit.config import ModelConfig


def random_gguf(c: ModelConfig, kind: str, folder: Path, quantiser: Path) -> Path:
    """The file for a shape in Q8_0 or Q4_K_M, written if it is not in the folder yet."""
    path = folder / f"{c.family}-{kind}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if kind == "Q8_0":
            _write_q8(c, partial)
        else:
            source = random_gguf(c, "Q8_0", folder, quantiser)
            command = [quantiser, "--allow-requantize", source, partial, kind]
            subprocess.run(command, check=True, capture_output=True)
        partial.rename(path)
    return path


def _write_q8(c: ModelConfig, path: Path) -> None:
    writer = gguf.GGUFWriter(
        path, "qwen2moe" if c.shared_intermediate_size else "llama", use_temp_file=True
    )
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(c.vocab_size)
    writer.add_context_length(c.max_position_embeddings)
    writer.add_embedding_length(c.hidden_size)
    writer.add_block_count(c.num_layers)
    writer.add_head_count(c.num_heads)
    writer.add_head_count_kv(c.num_kv_heads)
    writer.add_rope_dimension_count(c.head_dim)
    writer.add_layer_norm_rms_eps(c.norm_eps)
    writer.add_feed_forward_length(c.shared_intermediate_size or c.moe_intermediate_size)
    writer.add_expert_feed_forward_length(c.moe_intermediate_size)
    writer.add_expert_count(c.num_experts)
    writer.add_expert_used_count(c.top_k)
    random = np.random.default_rng(0)

    def floats(name: str, *shape: int, mean: float = 0, std: float = 0) -> None:
        writer.add_tensor(name, random.normal(mean, std, shape).astype(np.float32))

    def blocks(name: str, *shape: int, std: float = 0.02) -> None:
        data = random.integers(-127, 128, (*shape[:-1], shape[-1] // 32, 34), np.int8)
        data[..., :2] = np.array([std * 12**0.5 / 256], np.float16).view(np.int8)
        data = data.view(np.uint8).reshape(*shape[:-1], -1)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType.Q8_0)

    blocks("token_embd", c.vocab_size, c.hidden_size, std=50)  # as in moekit's random weights
    blocks("output", c.vocab_size, c.hidden_size)
    floats("output_norm.weight", c.hidden_size, mean=1)
    for layer in (f"blk.{index}" for index in range(c.num_layers)):
        floats(f"{layer}.attn_norm.weight", c.hidden_size, mean=1)
        floats(f"{layer}.ffn_norm.weight", c.hidden_size, mean=1)
        floats(f"{layer}.ffn_gate_inp.weight", c.num_experts, c.hidden_size, std=0.02)
        blocks(f"{layer}.attn_output", c.hidden_size, c.num_heads * c.head_dim)
        for role, heads in (("q", c.num_heads), ("k", c.num_kv_heads), ("v", c.num_kv_heads)):
            blocks(f"{layer}.attn_{role}", heads * c.head_dim, c.hidden_size)
            if c.shared_intermediate_size:
                floats(f"{layer}.attn_{role}.bias", heads * c.head_dim)
        networks = {"exps": ((c.num_experts,), c.moe_intermediate_size)}
        if c.shared_intermediate_size:
            networks["shexp"] = (), c.shared_intermediate_size
            floats(f"{layer}.ffn_gate_inp_shexp.weight", c.hidden_size)
        for kind, (stack, width) in networks.items():
            blocks(f"{layer}.ffn_gate_{kind}", *stack, width, c.hidden_size)
            blocks(f"{layer}.ffn_up_{kind}", *stack, width, c.hidden_size)
            blocks(f"{layer}.ffn_down_{kind}", *stack, c.hidden_size, width)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
