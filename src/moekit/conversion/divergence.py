"""How far a conversion moves a model's output."""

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

SAMPLE = (
    "Question: Why does the tide come in twice a day?\nAnswer: The Moon pulls on the near side of "
    "the Earth more than on the far side, so the sea bulges at both. As the Earth turns, a coast "
    "passes through each bulge, about 12 hours and 25 minutes apart."
)


@torch.no_grad()
def measure_kl_divergence(
    checkpoint: Checkpoint, config: ModelConfig, adapter: LoraAdapter | None, written: Path
) -> dict[str, float]:
    """Mean KL divergences from the adapted model, in float32: the result's, and the base's."""
    result, ops = resolve_source(written), CpuTrainingOps(torch.float32)
    sample = (
        tokenizer.encode_prompt(SAMPLE) if (tokenizer := result.load_tokenizer()) else range(64)
    )
    ids = torch.tensor(sample[: config.max_position_embeddings]) % config.vocab_size
    model = load_frozen_model(checkpoint, config, "disk", ops)
    meant = base = model(ids, ops)
    if adapter:
        adapter.attach_frozen(model)
        meant = model(ids, ops)
    del model
    if unadapted := checkpoint.unadapted:  # which may lack the adapter's new tokens
        known = ids % unadapted.config.vocab_size
        base = load_frozen_model(unadapted, unadapted.config, "disk", ops)(known, ops)
    config = read_config(result)
    converted = load_frozen_model(Checkpoint(result, config), config, "disk", ops)(ids, ops)
    of_adapter = {"adapter_kl": _divergence(meant, base)} if adapter else {}
    return of_adapter | {"conversion_kl": _divergence(meant, converted)}


def _divergence(logits: Tensor, others: Tensor) -> float:
    shared = min(logits.shape[-1], others.shape[-1])
    p, q = (each[..., :shared].double().log_softmax(-1) for each in (logits, others))
    return float((p.exp() * (p - q)).sum(-1).mean())
