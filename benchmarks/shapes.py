"""The configs of the real models whose shapes the benchmarks use with random weights."""

from moekit.config import MlaConfig, ModelConfig

SHAPES = {
    "mixtral": ModelConfig(
        family="mixtral", vocab_size=32000, hidden_size=4096, num_layers=32,
        max_position_embeddings=32768, num_heads=32, num_kv_heads=8, head_dim=128, num_experts=8,
        top_k=2, moe_intermediate_size=14336,
    ),
    "deepseek": ModelConfig(
        family="deepseek", vocab_size=102400, hidden_size=2048, num_layers=28,
        max_position_embeddings=4096, num_heads=16, num_kv_heads=16, head_dim=128, num_experts=64,
        top_k=6, moe_intermediate_size=1408, norm_topk_prob=False, shared_intermediate_size=2816,
        dense_layers=(0,), intermediate_size=10944,
    ),
    "deepseek-v2-lite": ModelConfig(
        family="deepseek_v2", vocab_size=102400, hidden_size=2048, num_layers=27,
        max_position_embeddings=163840, num_heads=16, num_kv_heads=16, head_dim=192,
        mla=MlaConfig(kv_lora_rank=512, qk_rope_head_dim=64, v_head_dim=128), num_experts=64,
        top_k=6, moe_intermediate_size=1408, norm_topk_prob=False, shared_intermediate_size=2816,
        dense_layers=(0,), intermediate_size=10944,
    ),
    "granite": ModelConfig(
        family="granitemoe", vocab_size=49155, hidden_size=1024, num_layers=24,
        max_position_embeddings=131072, tie_word_embeddings=True, num_heads=16, num_kv_heads=8,
        head_dim=64, num_experts=32, top_k=8, moe_intermediate_size=512,
    ),
    "mixtral-8x22b": ModelConfig(
        family="mixtral", vocab_size=32000, hidden_size=6144, num_layers=56,
        max_position_embeddings=65536, num_heads=48, num_kv_heads=8, head_dim=128, num_experts=8,
        top_k=2, moe_intermediate_size=16384,
    ),
    "olmoe": ModelConfig(
        family="olmoe", vocab_size=50304, hidden_size=2048, num_layers=16,
        max_position_embeddings=4096, num_heads=16, num_kv_heads=16, head_dim=128,
        qk_norm="projection", num_experts=64, top_k=8, moe_intermediate_size=1024,
        norm_topk_prob=False,
    ),
    "qwen3": ModelConfig(
        family="qwen3_moe", vocab_size=151936, hidden_size=2048, num_layers=48,
        max_position_embeddings=40960, num_heads=32, num_kv_heads=4, head_dim=128, qk_norm="head",
        num_experts=128, top_k=8, moe_intermediate_size=768,
    ),
}  # fmt: skip

TUNED_SHAPES = ["mixtral", "deepseek", "granite"]
"""The shapes for which the kernels were tuned."""
