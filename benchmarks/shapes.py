"""The true shapes of the models that the benchmarks use."""

from moekit.config import ModelConfig

SHAPES = {
    "mixtral": ModelConfig(
        family="mixtral", vocab_size=32000, width=4096, layers=32, context=32768,
        heads=32, kv_heads=8, head_size=128, experts=8, chosen=2, expert_width=14336,
    ),
    "deepseek": ModelConfig(
        family="deepseek", vocab_size=102400, width=2048, layers=28, context=4096,
        heads=16, kv_heads=16, head_size=128, experts=64, chosen=6, expert_width=1408,
        renormalise=False, shared_width=2816, dense_layers=(0,), dense_width=10944,
    ),
    "granite": ModelConfig(
        family="granitemoe", vocab_size=49155, width=1024, layers=24, context=131072, tied=True,
        heads=16, kv_heads=8, head_size=64, experts=32, chosen=8, expert_width=512,
    ),
    "mixtral-8x22b": ModelConfig(
        family="mixtral", vocab_size=32000, width=6144, layers=56, context=65536,
        heads=48, kv_heads=8, head_size=128, experts=8, chosen=2, expert_width=16384,
    ),
    "olmoe": ModelConfig(
        family="olmoe", vocab_size=50304, width=2048, layers=16, context=4096,
        heads=16, kv_heads=16, head_size=128, qk_norm="projection",
        experts=64, chosen=8, expert_width=1024, renormalise=False,
    ),
    "qwen3": ModelConfig(
        family="qwen3_moe", vocab_size=151936, width=2048, layers=48, context=40960,
        heads=32, kv_heads=4, head_size=128, qk_norm="head",
        experts=128, chosen=8, expert_width=768,
    ),
}  # fmt: skip

TUNED = ["mixtral", "deepseek", "granite"]
"""Those that the kernels were tuned on."""
