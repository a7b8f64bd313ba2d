"""One rank's share of a model, which looks like a smaller model to whatever loads and runs it."""

import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit.checkpoint.reader import Checkpoint
from moekit.checkpoint.weight_map import TensorSpan
from moekit.config import ModelConfig
from moekit.distributed.group import DISTRIBUTED_TIMEOUT_SECONDS, build_device_mesh
from moekit.errors import MoekitError
from moekit.model.moe import MoE
from moekit.model.specs import ParamSpec, ShardedSize
from moekit.model.transformer import DecoderLayer, Transformer, parameter_specs
from moekit.ops.interface import LoraWeights
from moekit.quant import BLOCK_SIZE


class Partition(NamedTuple):
    """One of several parts."""

    rank: int = 0
    num_shards: int = 1

    def chunk_size(self, total: int) -> int:
        return -(-total // self.num_shards)

    def chunk_range(self, total: int) -> range:
        """As `torch.chunk` and distributed tensors cut: all parts are equal but the last ones."""
        size = self.chunk_size(total)
        return range(total)[self.rank * size : (self.rank + 1) * size]

    def block_aligned_range(self, width: int) -> range:
        """Whole blocks if there are enough, so that each is rounded as in the whole matrix."""
        unit = BLOCK_SIZE if width >= BLOCK_SIZE * self.num_shards else 1
        units = -(-width // unit)
        start, stop = (-(-units * n // self.num_shards) * unit for n in (self.rank, self.rank + 1))
        return range(start, min(stop, width))


UNSHARDED = Partition()


@dataclass(frozen=True)
class ShardSpec:
    """What one rank holds under expert and tensor parallelism."""

    experts: Partition = UNSHARDED
    tensor: Partition = (
        UNSHARDED  # It divides the heads and each routed expert's intermediate size.
    )
    dense: Partition = (
        UNSHARDED  # It divides the shared experts' and dense FFNs' intermediate size.
    )

    @classmethod
    def for_rank(cls, rank: int, expert_parallel: int, tensor_parallel: int) -> "ShardSpec":
        """Neighbouring ranks divide the same experts, as they also all-reduce after attention."""
        expert_rank, tensor_rank = divmod(rank, tensor_parallel)
        return cls(
            experts=Partition(expert_rank, expert_parallel),
            tensor=Partition(tensor_rank, tensor_parallel),
            dense=Partition(rank, expert_parallel * tensor_parallel),
        )

    def shards_heads(self, config: ModelConfig) -> bool:
        """Attention is replicated if a norm spans all of the heads, as OLMoE's does."""
        return self.tensor.num_shards > 1 and config.qk_norm != "projection"

    def shard_config(self, config: ModelConfig) -> ModelConfig:
        """Return the config of the smaller model that this rank builds."""
        if self == ShardSpec():
            return config
        self._check(config)
        sizes: dict[str, Any] = {name: len(own) for name, own in self._own_ranges(config).items()}
        local_experts = len(self.experts.chunk_range(config.num_experts))
        return replace(config, local_experts=local_experts, **sizes)

    def shard_checkpoint(self, whole: Checkpoint, config: ModelConfig) -> Checkpoint:
        """Return a view of the checkpoint that reads only this rank's shards."""
        if self == ShardSpec():
            return whole
        shard = copy.copy(whole)
        shard.short_name = f"{whole.short_name}-{self._name}"
        shard.quant_types, shard.config = whole.quant_types, self.shard_config(whole.config)
        shard.specs, shard.spans, shard.shard_columns = parameter_specs(shard.config), {}, {}
        shard.unadapted = whole.unadapted and self.shard_checkpoint(whole.unadapted, config)
        for name, matrices in whole.spans.items():
            spec = whole.specs[name]
            if spec.is_routed_expert:
                matrices = [matrices[i] for i in self.experts.chunk_range(config.num_experts)]
            part_rows = self._own_part_rows(config, spec)
            shard.spans[name] = [
                [_narrow(span, rows) for span, rows in zip(spans, part_rows, strict=True)]
                for spans in matrices
            ]
            if columns := self._own_columns(config, spec):
                shard.shard_columns[name] = columns
        return shard

    def shard_lora_weights(
        self, config: ModelConfig, spec: ParamSpec, lora: LoraWeights
    ) -> LoraWeights:
        """Shard LoRA weights like their parameter. A row-parallel one gives partial sums too."""
        a, b = lora
        if spec.is_routed_expert and self.experts.num_shards > 1:
            own_experts = list(self.experts.chunk_range(config.num_experts))
            a, b = a[own_experts], b[own_experts]
        if part_rows := [rows for rows in self._own_part_rows(config, spec) if rows is not None]:
            pairs = zip(spec.parts, part_rows, strict=True)
            b = b[..., [part.rows[row] for part, rows in pairs for row in rows], :]
        if columns := self._own_columns(config, spec):
            a = a[..., list(columns)]
        return LoraWeights(a, b)

    @property
    def _name(self) -> str:
        return "_".join(f"{each.rank}of{each.num_shards}" for each in vars(self).values())

    def _own_ranges(self, config: ModelConfig) -> dict[ShardedSize, range]:
        """Return this rank's range of each size that is divided among several ranks."""
        ranges: dict[ShardedSize, range] = {}
        if self.shards_heads(config):
            heads = ranges["num_heads"] = self.tensor.chunk_range(config.num_heads)
            # With more ranks than KV heads, several ranks hold the same one.
            group = config.num_heads // config.num_kv_heads
            ranges["num_kv_heads"] = range(heads.start // group, -(-heads.stop // group))
        partitions: dict[ShardedSize, Partition] = {
            "moe_intermediate_size": self.tensor,
            "shared_intermediate_size": self.dense,
            "intermediate_size": self.dense,
        }
        for name, partition in partitions.items():
            if partition.num_shards > 1:
                ranges[name] = partition.block_aligned_range(getattr(config, name))
        return ranges

    def _own_indices(
        self, config: ModelConfig, length: int, sharded_by: ShardedSize | None
    ) -> range | None:
        """Return this rank's indices on an axis of this length, or `None` if it has them all."""
        if sharded_by is None or (own := self._own_ranges(config).get(sharded_by)) is None:
            return None
        unit = length // getattr(config, sharded_by)
        return range(own.start * unit, own.stop * unit)

    def _own_part_rows(self, config: ModelConfig, spec: ParamSpec) -> list[range | None]:
        return [self._own_indices(config, len(part.rows), part.sharded_by) for part in spec.parts]

    def _own_columns(self, config: ModelConfig, spec: ParamSpec) -> range | None:
        return self._own_indices(config, spec.shape[-1], spec.columns_sharded_by)

    def _check(self, c: ModelConfig) -> None:
        ranks, parts = self.experts.num_shards, self.tensor.num_shards
        if ranks > 1 and not (
            c.num_moe_layers and Partition(ranks - 1, ranks).chunk_range(c.num_experts)
        ):
            raise MoekitError(
                f"{c.num_experts} experts cannot be dealt to {ranks} ranks in equal runs. "
                "Lower --expert-parallel."
            )
        if self.shards_heads(c) and (
            c.num_heads % parts or (c.num_kv_heads % parts and parts % c.num_kv_heads)
        ):
            raise MoekitError(
                f"{c.num_heads} heads, with {c.num_kv_heads} for keys and values, cannot be cut into "
                f"{parts}. Use a --tensor-parallel that divides them."
            )


def _narrow(span: TensorSpan, rows: range | None) -> TensorSpan:
    if rows is None:
        return span
    return span._replace(first_row=span.first_row + rows.start, num_rows=len(rows))


# Expert and tensor parallelism for inference: every rank runs every token on its own share.
#
# What a rank's share makes of a token is a partial sum, which all ranks add up after attention and
# after the feed-forward network. So they hold the same stream, and their routers choose alike.


def parallelize_model(
    model: Transformer, whole: ModelConfig, share: ShardSpec, device: torch.device
) -> None:
    held, slots = share.experts.chunk_range(whole.num_experts), torch.full((whole.num_experts,), -1)
    slots[held.start : held.stop] = torch.arange(len(held))
    same_experts = _neighbours(device.type, share.experts.num_shards, share.tensor.num_shards)
    for layer in cast(list[DecoderLayer], model.layers):
        layer.ffn.register_forward_hook(partial(_all_reduce_hook, None), with_kwargs=True)
        if isinstance(layer.ffn, MoE) and share.experts.num_shards > 1:
            layer.ffn.experts.expert_map = slots.to(device)
        if share.shards_heads(whole):
            layer.attention.register_forward_hook(
                partial(_all_reduce_hook, same_experts), with_kwargs=True
            )
            if share.tensor.rank and layer.attention.out.bias is not None:
                layer.attention.out.bias.data.zero_()  # only one of them may add it


@cache
def _neighbours(device_type: str, runs: int, parts: int) -> dist.ProcessGroup:
    return build_device_mesh((parts, runs), device_type, DISTRIBUTED_TIMEOUT_SECONDS).get_group(
        "neighbours"
    )


def _all_reduce_hook(
    group: dist.ProcessGroup | None, _: nn.Module, __: object, named: dict[str, Any], y: Tensor
) -> None:
    named["ops"].host_callback(partial(_all_reduce, group), y, capturable=True)


def _all_reduce(group: dist.ProcessGroup | None, y: Tensor) -> None:
    dense = y.contiguous()
    dist.all_reduce(dense, group=group)
    if dense is not y:
        y.numpy()[:] = dense.numpy()  # torch's threads would spin against the kernels'
