"""A checkpoint's weights, put where a placement wants them."""

from collections.abc import Callable

from moekit.backends.cpu.packed_file import get_packed_file
from moekit.backends.cuda.weights import upload_lora_weights, upload_weights
from moekit.backends.offload.hybrid import offload_experts
from moekit.backends.offload.policy import EvictionPolicy
from moekit.checkpoint import formats
from moekit.checkpoint.load import build_model, load_transformer
from moekit.checkpoint.lora import LoraAdapter
from moekit.checkpoint.reader import Checkpoint
from moekit.engine.memory import MemoryPlan
from moekit.model.transformer import Transformer
from moekit.ops.interface import LoraWeights


def load_planned_model(
    checkpoint: Checkpoint,
    placement: MemoryPlan,
    adapter: LoraAdapter | None,
    cut: Callable[[str, LoraWeights], LoraWeights],
) -> tuple[Transformer, list[EvictionPolicy]]:
    """The model, and the records of which experts are in their slots, if they are paged.

    `cut` takes this rank's share of an adapter's factors.
    """
    config, weights, gpu = placement.config, placement.weight_format, placement.gpu
    residencies = []
    if gpu:
        found = upload_weights(
            checkpoint, config, weights, gpu.device, not placement.offloads_experts
        )
        if placement.offloads_experts:
            routed = [name for name in placement.quant_types if formats.is_routed_expert(name)]
            found |= get_packed_file(checkpoint, config, weights).load_mmap(routed)
        model = build_model(config, found)
    elif placement.offloads_experts:
        residencies = [placement.build_eviction_policy()]
        model = build_model(
            config, get_packed_file(checkpoint, config, weights).load_offloaded(*residencies)
        )
    else:
        model = load_transformer(checkpoint, config, weights)

    def placed(site: str, factors: LoraWeights) -> LoraWeights:
        factors = cut(site, factors)
        if not gpu or (placement.offloads_experts and formats.is_routed_expert(site)):
            return factors
        return upload_lora_weights(site, factors, gpu.device, placement.dtype)

    if adapter:
        adapter.attach_frozen(model, placed)
    return model, offload_experts(
        model, placement
    ) if gpu and placement.offloads_experts else residencies
