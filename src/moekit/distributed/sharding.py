"""Tensor parallelism and expert parallelism: each rank's shard, and inference's all-reduces.

A rank's shard looks like a smaller model to the code that loads and runs it. In inference every
rank runs every token, so the output of its attention or its FFN is a partial sum. An all-reduce
completes each one. All ranks then hold the same residual stream, and their routers agree.
"""

import copy
from dataclasses import dataclass, replace
from functools import cache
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
    """One rank's place among the ranks that divide an axis."""

    rank: int = 0
    num_shards: int = 1

    def chunk_size(self, total: int) -> int:
        return -(-total // self.num_shards)

    def chunk_range(self, total: int) -> range:
        """Return this rank's range as `torch.chunk` and DTensor cut: the last may be shorter."""
        size = self.chunk_size(total)
        return range(total)[self.rank * size : (self.rank + 1) * size]

    def block_aligned_range(self, total: int) -> range:
        """Return this rank's range, in whole quantisation blocks if there is one for each rank.

        Each block is then quantised exactly as it is in the unsharded matrix.
        """
        unit = BLOCK_SIZE if total >= BLOCK_SIZE * self.num_shards else 1
        num_units = -(-total // unit)
        start = -(-num_units * self.rank // self.num_shards) * unit
        stop = -(-num_units * (self.rank + 1) // self.num_shards) * unit
        return range(start, min(stop, total))


UNSHARDED = Partition()


@dataclass(frozen=True)
class ShardSpec:
    """What one rank holds under expert parallelism and tensor parallelism."""

    experts: Partition = UNSHARDED  # It divides each layer's routed experts.
    tensor: Partition = UNSHARDED  # It divides the heads and a routed expert's intermediate size.
    dense: Partition = UNSHARDED  # It divides a shared expert's or dense FFN's intermediate size.

    @classmethod
    def for_rank(cls, rank: int, expert_parallel: int, tensor_parallel: int) -> "ShardSpec":
        """Consecutive ranks divide the same experts, as they also all-reduce after attention."""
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
        self._check_divisible(config)
        sizes: dict[str, Any] = {name: len(own) for name, own in self._own_ranges(config).items()}
        local_experts = len(self.experts.chunk_range(config.num_experts))
        return replace(config, local_experts=local_experts, **sizes)

    def shard_checkpoint(self, whole: Checkpoint, config: ModelConfig) -> Checkpoint:
        """Return a view of the checkpoint that reads only this rank's shards."""
        if self == ShardSpec():
            return whole
        shard = copy.copy(whole)
        shard.short_name = f"{whole.short_name}-{self._name}"
        shard.quant_types = whole.quant_types
        shard.config = self.shard_config(whole.config)
        shard.specs = parameter_specs(shard.config)
        shard.spans = {}
        shard.shard_columns = {}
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
        if any(part_rows := self._own_part_rows(config, spec)):
            own_rows = [
                part.rows if rows is None else part.rows[rows.start : rows.stop]
                for part, rows in zip(spec.parts, part_rows, strict=True)
            ]
            b = b[..., [row for rows in own_rows for row in rows], :]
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
            group_size = config.num_heads // config.num_kv_heads
            ranges["num_kv_heads"] = range(heads.start // group_size, -(-heads.stop // group_size))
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

    def _check_divisible(self, config: ModelConfig) -> None:
        expert_parallel = self.experts.num_shards
        last_rank_experts = Partition(expert_parallel - 1, expert_parallel).chunk_range(
            config.num_experts
        )
        if expert_parallel > 1 and not (config.num_moe_layers and last_rank_experts):
            raise MoekitError(
                f"{config.num_experts} experts cannot be divided among {expert_parallel} ranks in "
                "equal groups. Lower --expert-parallel."
            )
        if not self.shards_heads(config):
            return
        tensor_parallel = self.tensor.num_shards
        can_divide_kv_heads = (
            config.num_kv_heads % tensor_parallel == 0 or tensor_parallel % config.num_kv_heads == 0
        )
        if config.num_heads % tensor_parallel or not can_divide_kv_heads:
            raise MoekitError(
                f"{config.num_heads} attention heads and {config.num_kv_heads} KV heads cannot be "
                f"divided among {tensor_parallel} ranks. Use a --tensor-parallel that divides them."
            )


def _narrow(span: TensorSpan, rows: range | None) -> TensorSpan:
    if rows is None:
        return span
    return span._replace(first_row=span.first_row + rows.start, num_rows=len(rows))


def parallelize_model(
    model: Transformer, full_config: ModelConfig, shard: ShardSpec, device: torch.device
) -> None:
    """Prepare a rank's shard for inference: map its experts, and add the all-reduces."""
    own_experts = shard.experts.chunk_range(full_config.num_experts)
    expert_map = torch.full((full_config.num_experts,), -1)
    expert_map[own_experts.start : own_experts.stop] = torch.arange(len(own_experts))
    tensor_parallel_group = _get_tensor_parallel_group(
        device.type, shard.experts.num_shards, shard.tensor.num_shards
    )
    for layer in cast(list[DecoderLayer], model.layers):
        _all_reduce_output(layer.ffn, group=None)
        if isinstance(layer.ffn, MoE) and shard.experts.num_shards > 1:
            layer.ffn.experts.expert_map = expert_map.to(device)
        if shard.shards_heads(full_config):
            _all_reduce_output(layer.attention, tensor_parallel_group)
            if shard.tensor.rank > 0 and layer.attention.out.bias is not None:
                layer.attention.out.bias.data.zero_()  # Only one rank may add it to the sum.


@cache
def _get_tensor_parallel_group(
    device_type: str, expert_parallel: int, tensor_parallel: int
) -> dist.ProcessGroup:
    shape = tensor_parallel, expert_parallel
    return build_device_mesh(shape, device_type, DISTRIBUTED_TIMEOUT_SECONDS).get_group("inner")


def _all_reduce_output(module: nn.Module, group: dist.ProcessGroup | None) -> None:
    """Sum a module's output over a group after each forward pass. `None` is all ranks."""

    def all_reduce(output: Tensor) -> None:
        contiguous = output.contiguous()
        dist.all_reduce(contiguous, group=group)
        if contiguous is not output:
            # This uses NumPy, because torch's threads would compete with those of the kernels.
            output.numpy()[:] = contiguous.numpy()

    def hook(_module: nn.Module, _args: object, kwargs: dict[str, Any], output: Tensor) -> None:
        kwargs["ops"].host_callback(all_reduce, output, capturable=True)

    module.register_forward_hook(hook, with_kwargs=True)
