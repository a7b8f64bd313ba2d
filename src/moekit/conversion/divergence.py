"""Measures how far a conversion moves a model's predictions, as a KL divergence."""

from pathlib import Path

import torch
from torch import Tensor

from moekit.backends.cpu.train.ops import CpuTrainingOps
from moekit.backends.frozen import load_frozen_model
from moekit.checkpoint.lora import LoraAdapter
from moekit.checkpoint.model_config import read_config
from moekit.checkpoint.reader import Checkpoint
from moekit.checkpoint.resolve import resolve_source
from moekit.config import ModelConfig

SAMPLE_TEXT = (
    "Question: Why does the tide come in twice a day?\nAnswer: The Moon pulls on the near side of "
    "the Earth more than on the far side, so the sea bulges at both. As the Earth turns, a coast "
    "passes through each bulge, about 12 hours and 25 minutes apart."
)


@torch.no_grad()
def measure_kl_divergence(
    checkpoint: Checkpoint, config: ModelConfig, adapter: LoraAdapter | None, converted_path: Path
) -> dict[str, float]:
    """Return mean KL divergences from the original model with its adapter, run in float32.

    `conversion_kl` is that of the converted model. With an adapter, `adapter_kl` is that of the
    base model, which shows how much the adapter changes.
    """
    source = resolve_source(converted_path)
    tokenizer = source.load_tokenizer()
    sample = tokenizer.encode_prompt(SAMPLE_TEXT) if tokenizer else range(64)
    input_ids = torch.tensor(sample[: config.max_position_embeddings]) % config.vocab_size
    ops = CpuTrainingOps(torch.float32)

    model = load_frozen_model(checkpoint, config, "disk", ops)
    original_logits = base_logits = model(input_ids, ops)
    if adapter:
        adapter.attach_frozen(model)
        original_logits = model(input_ids, ops)
    del model

    def compute_logits(other: Checkpoint, ids: Tensor) -> Tensor:
        logits: Tensor = load_frozen_model(other, other.config, "disk", ops)(ids, ops)
        return logits

    if base := checkpoint.unadapted:  # It may lack the adapter's new tokens.
        base_logits = compute_logits(base, input_ids % base.config.vocab_size)
    converted_logits = compute_logits(Checkpoint(source, read_config(source)), input_ids)

    divergences = {"adapter_kl": _kl_divergence(original_logits, base_logits)} if adapter else {}
    divergences["conversion_kl"] = _kl_divergence(original_logits, converted_logits)
    return divergences


def _kl_divergence(p_logits: Tensor, q_logits: Tensor) -> float:
    """Return the mean of KL(p ‖ q) over the positions, on the tokens that both models have."""
    vocab_size = min(p_logits.shape[-1], q_logits.shape[-1])
    log_p = p_logits[..., :vocab_size].double().log_softmax(-1)
    log_q = q_logits[..., :vocab_size].double().log_softmax(-1)
    return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())
