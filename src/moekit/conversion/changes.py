"""How far a conversion moves a model's output."""

from pathlib import Path

import torch
from torch import Tensor

from moekit.checkpoint.adapters import Adapter
from moekit.checkpoint.families import read_config
from moekit.checkpoint.frozen import frozen_model
from moekit.checkpoint.locate import locate
from moekit.checkpoint.tensors import Checkpoint
from moekit.config import ModelConfig
from moekit.ops.cpu.training.operations import CpuTraining

SAMPLE = (
    "Question: Why does the tide come in twice a day?\nAnswer: The Moon pulls on the near side of "
    "the Earth more than on the far side, so the sea bulges at both. As the Earth turns, a coast "
    "passes through each bulge, about 12 hours and 25 minutes apart."
)


@torch.no_grad()
def changes(
    checkpoint: Checkpoint, config: ModelConfig, adapter: Adapter | None, written: Path
) -> dict[str, float]:
    """Mean KL divergences from the adapted model, in float32: the result's, and the base's."""
    result, ops = locate(written), CpuTraining(torch.float32)
    sample = tokenizer.encode_prompt(SAMPLE) if (tokenizer := result.tokenizer()) else range(64)
    ids = torch.tensor(sample[: config.context]) % config.vocab_size
    model = frozen_model(checkpoint, config, "disk", ops)
    meant = base = model(ids, ops)
    if adapter:
        adapter.attach_frozen(model)
        meant = model(ids, ops)
    del model
    if unadapted := checkpoint.unadapted:  # which may lack the adapter's new tokens
        known = ids % unadapted.config.vocab_size
        base = frozen_model(unadapted, unadapted.config, "disk", ops)(known, ops)
    config = read_config(result)
    converted = frozen_model(Checkpoint(result, config), config, "disk", ops)(ids, ops)
    of_adapter = {"adapter_kl": _divergence(meant, base)} if adapter else {}
    return of_adapter | {"conversion_kl": _divergence(meant, converted)}


def _divergence(logits: Tensor, others: Tensor) -> float:
    shared = min(logits.shape[-1], others.shape[-1])
    p, q = (each[..., :shared].double().log_softmax(-1) for each in (logits, others))
    return float((p.exp() * (p - q)).sum(-1).mean())
