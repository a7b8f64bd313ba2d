"""A checkpoint's weights, put where a placement wants them."""

from collections.abc import Callable

from moekit.checkpoint import formats
from moekit.checkpoint.adapters import Adapter
from moekit.checkpoint.load import assemble, read_model
from moekit.checkpoint.packed import packed
from moekit.checkpoint.tensors import Checkpoint
from moekit.checkpoint.to_gpu import upload_factors, upload_weights
from moekit.engine.offloading import offload
from moekit.engine.placement import Placement
from moekit.model.transformer import Transformer
from moekit.ops.interface import Factors
from moekit.weights.residency import Residency


def build(
    checkpoint: Checkpoint,
    placement: Placement,
    adapter: Adapter | None,
    cut: Callable[[str, Factors], Factors],
) -> tuple[Transformer, list[Residency]]:
    """The model, and the records of which experts are in their slots, if they are paged.

    `cut` takes this rank's share of an adapter's factors.
    """
    config, weights, gpu = placement.config, placement.weights, placement.gpu
    residencies = []
    if gpu:
        found = upload_weights(checkpoint, config, weights, gpu.device, not placement.is_paged)
        if placement.is_paged:
            routed = [name for name in placement.kinds if formats.is_routed(name)]
            found |= packed(checkpoint, config, weights).mapped(routed)
        model = assemble(config, found)
    elif placement.is_paged:
        residencies = [placement.residency()]
        model = assemble(config, packed(checkpoint, config, weights).paged(*residencies))
    else:
        model = read_model(checkpoint, config, weights)

    def placed(site: str, factors: Factors) -> Factors:
        factors = cut(site, factors)
        if not gpu or (placement.is_paged and formats.is_routed(site)):
            return factors
        return upload_factors(site, factors, gpu.device, placement.dtype)

    if adapter:
        adapter.attach_frozen(model, placed)
    return model, offload(model, placement) if gpu and placement.is_paged else residencies
