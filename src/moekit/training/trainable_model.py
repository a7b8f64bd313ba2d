"""The model that a run trains: built from its origin, and in the end written out."""

import dataclasses
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from moekit.backends.frozen import build_empty_frozen_model
from moekit.checkpoint import export, peft
from moekit.checkpoint.load import build_model, read_into
from moekit.checkpoint.lora import LoraAdapter, make_trainable_lora
from moekit.checkpoint.reader import RowSlice, WeightReader
from moekit.checkpoint.weight_encoder import WeightEncoder
from moekit.distributed.single_device import SingleDevice
from moekit.model.transformer import Transformer, parameter_specs
from moekit.ops.autograd.base import TrainingOps
from moekit.ops.interface import LoraWeights
from moekit.text.tokenizer_files import CHAT_TEMPLATE_FILE
from moekit.training.architectures import make_random_weight_reader
from moekit.training.args import PretrainArgs, TrainingArgs
from moekit.training.base_model import BaseModel
from moekit.training.load_balancing import AuxLossConfig
from moekit.utils.files import atomic_replace

GatheredWeights = Iterator[tuple[str, Tensor]]


class TrainableModel(ABC):
    """Memory is taken only as it is written, so no rank holds or reads more than its part."""

    def __init__(
        self,
        origin: BaseModel,
        settings: TrainingArgs,
        weights: str,
        ops: TrainingOps,
        spread: SingleDevice,
    ) -> None:
        self._origin, self._settings, self._spread = origin, settings, spread
        home = ops.device if spread.dist_context.world_size == 1 else torch.device("cpu")
        self.model, read = self._empty(weights, ops, home)
        spread.parallelize(self.model, ops.device)

        def fill(name: str) -> None:
            read_into(
                spread.to_local(spread.parameters[name]), name, read, *spread.get_shard_offset(name)
            )

        names = spread.parameters.keys() & parameter_specs(origin.config).keys()
        # Few, because each one starts its own team of torch's threads.
        with ThreadPoolExecutor(min(torch.get_num_threads(), 4)) as pool:
            deque(pool.map(fill, names), 0)

    def save(self, balance: AuxLossConfig, folder: Path) -> None:
        """The leader does. The others send it their parts, a parameter at a time."""
        gathered = ((name, self._spread.gather_parameter(name).cpu()) for name in self._written())
        if not self._spread.dist_context.is_main:
            deque(gathered, 0)
            return
        export.copy_tokenizer_files(self._origin.tokenizer_source, folder)
        if self._origin.new_chat_template:
            with atomic_replace(folder / CHAT_TEMPLATE_FILE) as partial:
                partial.write_text(self._origin.new_chat_template)
        self._write_weights(gathered, balance, folder)

    @abstractmethod
    def _empty(
        self, weights: str, ops: TrainingOps, home: torch.device
    ) -> tuple[Transformer, WeightReader]:
        """This rank's share of the model, and what reads the values that it lacks."""

    @abstractmethod
    def _written(self) -> Iterable[str]:
        """The parameters of the result, in the order in which they are written."""

    @abstractmethod
    def _write_weights(
        self, gathered: GatheredWeights, balance: AuxLossConfig, folder: Path
    ) -> None: ...


class FullTrainableModel(TrainableModel):
    def _empty(
        self, weights: str, ops: TrainingOps, home: torch.device
    ) -> tuple[Transformer, WeightReader]:
        share, read = self._spread.shard_spec, self._first_weights()
        config = share.shard_config(self._origin.config)
        specs = parameter_specs(config)
        model = build_model(
            config, {name: torch.empty(spec.shape, device=home) for name, spec in specs.items()}
        )
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(specs[name].trainable)

        def own(band: RowSlice) -> Tensor:
            first = (
                share.experts.chunk_range(config.num_experts).start
                if specs[band.parameter].is_routed_expert
                else 0
            )
            return read(band._replace(matrix=first + band.matrix))

        return model, own

    def _first_weights(self) -> WeightReader:
        origin, s = self._origin, self._settings
        std = s.init_std if isinstance(s, PretrainArgs) else 0
        fresh = make_random_weight_reader(origin.config, std, s.seed)
        if origin.is_from_scratch:
            return fresh
        known, stored = parameter_specs(origin.checkpoint_config), origin.checkpoint.read_tensor
        read = origin.adapter.build_merged_reader(stored) if origin.adapter else stored
        return lambda band: read(band) if band.parameter in known else fresh(band)

    def _written(self) -> Iterable[str]:
        return parameter_specs(self._origin.config)

    def _write_weights(
        self, gathered: GatheredWeights, balance: AuxLossConfig, folder: Path
    ) -> None:
        name, weight = next(gathered)

        def read(band: RowSlice) -> Tensor:
            nonlocal name, weight
            if band.parameter != name:
                name, weight = next(gathered)
            assert band.parameter == name, "a checkpoint is written in the model's order"
            return (weight[band.matrix] if weight.ndim == 3 else weight)[band.start : band.stop]

        fields = export.build_hf_config(self._origin.config, self._origin.config_fields)
        config = dataclasses.replace(self._origin.config, family=fields["model_type"])
        export.write_checkpoint(
            folder, fields | balance.to_config_fields(config), WeightEncoder(config, "f32", read)
        )


class LoraTrainableModel(TrainableModel):
    def _empty(
        self, weights: str, ops: TrainingOps, home: torch.device
    ) -> tuple[Transformer, WeightReader]:
        s, config, share = self._settings, self._origin.config, self._spread.shard_spec
        checkpoint = share.shard_checkpoint(self._origin.checkpoint, config)
        model = build_empty_frozen_model(checkpoint, share.shard_config(config), weights, ops, home)
        begun = self._origin.adapter or LoraAdapter({}, (s.alpha or 2 * s.rank) / s.rank)
        whole = begun.with_all_targets(
            config, s.rank, torch.Generator().manual_seed(s.seed)
        ).lora_weights
        own = {
            t: make_trainable_lora(*share.shard_lora_weights(config, t.spec, f))
            for t, f in whole.items()
        }
        LoraAdapter(own, begun.scale).attach(model, home)
        names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._names = {target: (names[a], names[b]) for target, (a, b) in own.items()}
        self._scale = begun.scale
        return model, checkpoint.read_tensor

    def _written(self) -> Iterable[str]:
        return chain(*self._names.values())

    def _write_weights(
        self, gathered: GatheredWeights, balance: AuxLossConfig, folder: Path
    ) -> None:
        origin, values = self._origin, dict(gathered)
        assert origin.source is not None
        factors = {
            target: LoraWeights(values[a], values[b]) for target, (a, b) in self._names.items()
        }
        adapter, checkpoint = LoraAdapter(factors, self._scale), origin.checkpoint
        specs = parameter_specs(origin.config)
        saved = {
            name: read_into(torch.empty(specs[name].shape), name, checkpoint.read_tensor)
            for name in origin.saved_parameters
        }
        checksum = checkpoint.base.checksum
        peft.write_adapter(folder, adapter, origin.config, origin.source, checksum, saved)
