"""One rank's share of a model, which looks like a smaller model to whatever loads and runs it."""

import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit.checkpoint.formats import is_routed_expert
from moekit.checkpoint.reader import Checkpoint
from moekit.checkpoint.weight_map import TensorSpan
from moekit.config import ModelConfig
from moekit.distributed.group import build_device_mesh
from moekit.engine.args import EngineArgs
from moekit.engine.runners.distributed import DISTRIBUTED_TIMEOUT_SECONDS
from moekit.errors import MoekitError
from moekit.model.moe import MoE
from moekit.model.transformer import DecoderLayer, Transformer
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


@dataclass(frozen=True, kw_only=True)
class ShardedModelConfig(ModelConfig):
    held: int

    @property
    def num_local_experts(self) -> int:
        return self.held


@dataclass(frozen=True)
class ShardSpec:
    experts: Partition = UNSHARDED
    tensor: Partition = UNSHARDED  # of the heads, and of each routed expert's width
    dense: Partition = UNSHARDED  # of the width of shared experts and dense networks

    def shard_config(self, c: ModelConfig) -> ModelConfig:
        if self == ShardSpec():
            return c
        self._check(c)
        heads, kv_heads = self._heads(c)
        sizes: dict[str, Any] = {
            "num_heads": len(heads),
            "num_kv_heads": len(kv_heads),
            "moe_intermediate_size": len(self.tensor.block_aligned_range(c.moe_intermediate_size)),
            "shared_intermediate_size": len(
                self.dense.block_aligned_range(c.shared_intermediate_size)
            ),
            "intermediate_size": len(self.dense.block_aligned_range(c.intermediate_size)),
        }
        return ShardedModelConfig(
            **vars(replace(c, **sizes)), held=len(self.experts.chunk_range(c.num_experts))
        )

    def shards_heads(self, c: ModelConfig) -> bool:
        """Not where a norm spans all of them, as OLMoE's does."""
        return self.tensor.num_shards > 1 and c.qk_norm != "projection"

    def shard_checkpoint(self, whole: Checkpoint, c: ModelConfig) -> Checkpoint:
        if self == ShardSpec():
            return whole
        part = copy.copy(whole)
        part.short_name, part.spans, part.shard_columns = f"{whole.short_name}-{self._name}", {}, {}
        part.quant_types, part.config = whole.quant_types, self.shard_config(whole.config)
        part.unadapted = whole.unadapted and self.shard_checkpoint(whole.unadapted, c)
        for name, matrices in whole.spans.items():
            rows, columns = self._ranges(c, name)
            if is_routed_expert(name):
                matrices = [matrices[expert] for expert in self.experts.chunk_range(c.num_experts)]
            part.spans[name] = [_narrowed(parts, rows) for parts in matrices]
            part.shard_columns |= {name: columns} if columns else {}
        return part

    def shard_lora_weights(self, c: ModelConfig, site: str, factors: LoraWeights) -> LoraWeights:
        """A product that is cut along its inputs gives partial sums, and so do its factors."""
        module, _, attribute = site.rpartition(".")
        role = {"gate_up_adapter": "gate", "down_adapter": "down"}.get(attribute, "weight")
        (rows, columns), (a, b) = self._ranges(c, f"{module}.{role}"), factors
        if is_routed_expert(site) and self.experts.num_shards > 1:
            a, b = (factor[[*self.experts.chunk_range(c.num_experts)]] for factor in (a, b))
        if rows:
            runs = [(0, rows[0]), (b.shape[-2] // 2, rows[0])]  # the gate's, and the up's
            if role == "weight":
                runs = [
                    (whole.start, own) for whole, own in zip(c.qkv_rows.values(), rows, strict=True)
                ]
            b = b[..., [start + row for start, run in runs for row in run], :]
        return LoraWeights(a[..., [*columns]] if columns else a, b)

    @property
    def _name(self) -> str:
        return "_".join(f"{cut.rank}of{cut.num_shards}" for cut in vars(self).values())

    def _heads(self, c: ModelConfig) -> tuple[range, range]:
        """With more ranks than heads of keys and values, several hold the same one."""
        heads = self.tensor.chunk_range(c.num_heads) if self.shards_heads(c) else range(c.num_heads)
        group = c.num_heads // c.num_kv_heads
        return heads, range(heads.start // group, -(-heads.stop // group))

    def _ranges(self, c: ModelConfig, name: str) -> tuple[list[range], range | None]:
        """The rows to keep of each part of a parameter's matrices, and the columns."""
        if self.shards_heads(c) and (".qkv." in name or name.endswith(".out.weight")):
            q, kv = (range(h.start * c.head_dim, h.stop * c.head_dim) for h in self._heads(c))
            return ([q, kv, kv], None) if ".qkv." in name else ([], q)
        cut = self.tensor if is_routed_expert(name) else self.dense
        if cut.num_shards == 1 or not name.endswith((".gate", ".up", ".down")):
            return [], None
        always_on = c.shared_intermediate_size if ".shared." in name else c.intermediate_size
        hidden = cut.block_aligned_range(
            c.moe_intermediate_size if is_routed_expert(name) else always_on
        )
        return ([], hidden) if name.endswith(".down") else ([hidden], None)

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


def _narrowed(parts: list[TensorSpan], rows: list[range]) -> list[TensorSpan]:
    pairs = zip(parts, rows, strict=True) if rows else ()
    return [
        p._replace(first_row=p.first_row + run.start, num_rows=len(run)) for p, run in pairs
    ] or parts


# Expert and tensor parallelism for inference: every rank runs every token on its own share.
#
# What a rank's share makes of a token is a partial sum, which all ranks add up after attention and
# after the feed-forward network. So they hold the same stream, and their routers choose alike.


def get_shard_spec(wishes: EngineArgs, rank: int) -> ShardSpec:
    """Neighbours cut up the same experts, since they also add up after attention."""
    run, part = divmod(rank, wishes.tensor_parallel)
    cuts = Partition(run, wishes.expert_parallel), Partition(part, wishes.tensor_parallel)
    return ShardSpec(*cuts, dense=Partition(rank, wishes.world_size))


def parallelize_model(
    model: Transformer, whole: ModelConfig, share: ShardSpec, device: str
) -> None:
    held, slots = share.experts.chunk_range(whole.num_experts), torch.full((whole.num_experts,), -1)
    slots[held.start : held.stop] = torch.arange(len(held))
    same_experts = _neighbours(
        device.partition(":")[0], share.experts.num_shards, share.tensor.num_shards
    )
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
