"""Writes GGUF files of random weights, so that llama.cpp can be timed at any model's shape."""

import subprocess
from pathlib import Path

import gguf
import numpy as np

from moekit.config import ModelConfig


def random_gguf(config: ModelConfig, gguf_type: str, folder: Path, quantizer: Path) -> Path:
    """Return a shape's file in Q8_0 or Q4_K_M, and write it if the folder does not have it."""
    path = folder / f"{config.family}-{gguf_type}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if gguf_type == "Q8_0":
            _write_q8(config, partial)
        else:
            source = random_gguf(config, "Q8_0", folder, quantizer)
            command: list[str | Path] = [
                quantizer,
                "--allow-requantize",
                source,
                partial,
                gguf_type,
            ]
            subprocess.run(command, check=True, capture_output=True)
        partial.rename(path)
    return path


def _write_q8(config: ModelConfig, path: Path) -> None:
    writer = gguf.GGUFWriter(
        path, "qwen2moe" if config.shared_intermediate_size else "llama", use_temp_file=True
    )
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_layers)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_feed_forward_length(config.shared_intermediate_size or config.moe_intermediate_size)
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    writer.add_expert_count(config.num_experts)
    writer.add_expert_used_count(config.top_k)
    rng = np.random.default_rng(0)

    def add_floats(name: str, *shape: int, mean: float = 0, std: float = 0) -> None:
        writer.add_tensor(name, rng.normal(mean, std, shape).astype(np.float32))

    def add_q8(name: str, *shape: int, std: float = 0.02) -> None:
        """A Q8_0 block is a float16 scale and then 32 codes."""
        data = rng.integers(-127, 128, (*shape[:-1], shape[-1] // 32, 34), np.int8)
        data[..., :2] = np.array([std * 12**0.5 / 256], np.float16).view(np.int8)
        rows = data.view(np.uint8).reshape(*shape[:-1], -1)
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=gguf.GGMLQuantizationType.Q8_0)

    # As in moekit's random models, large embeddings send the tokens to different experts.
    add_q8("token_embd", config.vocab_size, config.hidden_size, std=50)
    add_q8("output", config.vocab_size, config.hidden_size)
    add_floats("output_norm.weight", config.hidden_size, mean=1)
    for layer in (f"blk.{index}" for index in range(config.num_layers)):
        add_floats(f"{layer}.attn_norm.weight", config.hidden_size, mean=1)
        add_floats(f"{layer}.ffn_norm.weight", config.hidden_size, mean=1)
        add_floats(f"{layer}.ffn_gate_inp.weight", config.num_experts, config.hidden_size, std=0.02)
        add_q8(f"{layer}.attn_output", config.hidden_size, config.num_heads * config.head_dim)
        for projection, heads in (
            ("q", config.num_heads),
            ("k", config.num_kv_heads),
            ("v", config.num_kv_heads),
        ):
            add_q8(f"{layer}.attn_{projection}", heads * config.head_dim, config.hidden_size)
            if config.shared_intermediate_size:
                add_floats(f"{layer}.attn_{projection}.bias", heads * config.head_dim)
        ffns: dict[str, tuple[tuple[int, ...], int]] = {}
        ffns["exps"] = (config.num_experts,), config.moe_intermediate_size
        if config.shared_intermediate_size:
            ffns["shexp"] = (), config.shared_intermediate_size
            add_floats(f"{layer}.ffn_gate_inp_shexp.weight", config.hidden_size)
        for suffix, (stack, size) in ffns.items():
            add_q8(f"{layer}.ffn_gate_{suffix}", *stack, size, config.hidden_size)
            add_q8(f"{layer}.ffn_up_{suffix}", *stack, size, config.hidden_size)
            add_q8(f"{layer}.ffn_down_{suffix}", *stack, config.hidden_size, size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
