"""Building the model that a run trains, for full training or LoRA, and saving it at the end."""

import dataclasses
from abc import ABC, abstractmethod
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

MAX_LOADER_THREADS = 4
"""There are few, because each one starts its own pool of torch's threads."""

GatheredWeights = Iterator[tuple[str, Tensor]]


class TrainableModel(ABC):
    """Builds, shards and loads the model, which is then in `model`.

    The parameters are sharded while they are still empty. Memory is committed only when it is
    written, so no rank holds or reads more than its own shards.
    """

    def __init__(
        self,
        base_model: BaseModel,
        args: TrainingArgs,
        weights: str,
        ops: TrainingOps,
        strategy: SingleDevice,
    ) -> None:
        self._base_model = base_model
        self._args = args
        self._strategy = strategy
        init_device = ops.device if strategy.dist_context.world_size == 1 else torch.device("cpu")
        self.model, read = self._build_empty_model(weights, ops, init_device)
        strategy.parallelize(self.model, ops.device)

        def load_parameter(name: str) -> None:
            shard = strategy.to_local(strategy.parameters[name])
            read_into(shard, name, read, *strategy.get_shard_offset(name))

        names = strategy.parameters.keys() & parameter_specs(base_model.config).keys()
        with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_LOADER_THREADS)) as pool:
            list(pool.map(load_parameter, names))

    def save(self, aux_loss_config: AuxLossConfig, folder: Path) -> None:
        """Gather the weights, one parameter at a time, and write them from the main rank."""
        gathered = (
            (name, self._strategy.gather_parameter(name).cpu()) for name in self._names_to_save()
        )
        if not self._strategy.dist_context.is_main:
            for _ in gathered:  # Every rank must take part in each gather.
                pass
            return
        export.copy_tokenizer_files(self._base_model.tokenizer_source, folder)
        if self._base_model.new_chat_template:
            with atomic_replace(folder / CHAT_TEMPLATE_FILE) as staged:
                staged.write_text(self._base_model.new_chat_template)
        self._write_weights(gathered, aux_loss_config, folder)

    @abstractmethod
    def _build_empty_model(
        self, weights: str, ops: TrainingOps, device: torch.device
    ) -> tuple[Transformer, WeightReader]:
        """Return the model with this rank's experts, and a reader of the values that it lacks."""

    @abstractmethod
    def _names_to_save(self) -> Iterable[str]:
        """Return the names of the parameters to save, in the order in which they are written."""

    @abstractmethod
    def _write_weights(
        self, gathered: GatheredWeights, aux_loss_config: AuxLossConfig, folder: Path
    ) -> None: ...


class FullTrainableModel(TrainableModel):
    """A model whose weights are all trained, and are saved as a float32 checkpoint."""

    def _build_empty_model(
        self, weights: str, ops: TrainingOps, device: torch.device
    ) -> tuple[Transformer, WeightReader]:
        read = self._make_initial_weight_reader()
        shard_spec = self._strategy.shard_spec
        config = shard_spec.shard_config(self._base_model.config)
        specs = parameter_specs(config)
        model = build_model(
            config, {name: torch.empty(spec.shape, device=device) for name, spec in specs.items()}
        )
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(specs[name].trainable)

        def read_local(row_slice: RowSlice) -> Tensor:
            if specs[row_slice.parameter].is_routed_expert:
                first_expert = shard_spec.experts.chunk_range(config.num_experts).start
                row_slice = row_slice._replace(matrix=first_expert + row_slice.matrix)
            return read(row_slice)

        return model, read_local

    def _make_initial_weight_reader(self) -> WeightReader:
        """Read the checkpoint with any adapter merged, and initialise whatever it lacks."""
        base_model = self._base_model
        std = self._args.init_std if isinstance(self._args, PretrainArgs) else 0
        read_new = make_random_weight_reader(base_model.config, std, self._args.seed)
        if base_model.is_from_scratch:
            return read_new
        stored_specs = parameter_specs(base_model.checkpoint_config)
        read_stored: WeightReader = base_model.checkpoint.read_tensor
        if base_model.adapter:
            read_stored = base_model.adapter.build_merged_reader(read_stored)

        def read(row_slice: RowSlice) -> Tensor:
            is_stored = row_slice.parameter in stored_specs
            return read_stored(row_slice) if is_stored else read_new(row_slice)

        return read

    def _names_to_save(self) -> Iterable[str]:
        return parameter_specs(self._base_model.config)

    def _write_weights(
        self, gathered: GatheredWeights, aux_loss_config: AuxLossConfig, folder: Path
    ) -> None:
        name, weight = next(gathered)

        def read(row_slice: RowSlice) -> Tensor:
            nonlocal name, weight
            if row_slice.parameter != name:
                name, weight = next(gathered)
            assert row_slice.parameter == name, "A checkpoint is written in the model's order."
            matrix = weight[row_slice.matrix] if weight.ndim == 3 else weight
            return matrix[row_slice.start : row_slice.stop]

        fields = export.build_hf_config(self._base_model.config, self._base_model.config_fields)
        config = dataclasses.replace(self._base_model.config, family=fields["model_type"])
        fields = fields | aux_loss_config.to_config_fields(config)
        export.write_checkpoint(folder, fields, WeightEncoder(config, "f32", read))


class LoraTrainableModel(TrainableModel):
    """A frozen model with trainable LoRA weights, which are saved as a PEFT adapter."""

    def _build_empty_model(
        self, weights: str, ops: TrainingOps, device: torch.device
    ) -> tuple[Transformer, WeightReader]:
        args = self._args
        config = self._base_model.config
        shard_spec = self._strategy.shard_spec
        checkpoint = shard_spec.shard_checkpoint(self._base_model.checkpoint, config)
        shard_config = shard_spec.shard_config(config)
        model = build_empty_frozen_model(checkpoint, shard_config, weights, ops, device)

        alpha = args.alpha or 2 * args.rank
        adapter = self._base_model.adapter or LoraAdapter({}, alpha / args.rank)
        self._lora_scale = adapter.scale
        generator = torch.Generator().manual_seed(args.seed)
        initial_weights = adapter.with_all_targets(config, args.rank, generator).lora_weights
        local_weights = {
            target: make_trainable_lora(*shard_spec.shard_lora_weights(config, target.spec, lora))
            for target, lora in initial_weights.items()
        }
        LoraAdapter(local_weights, self._lora_scale).attach(model, device)

        names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._lora_names = {
            target: (names[lora_a], names[lora_b])
            for target, (lora_a, lora_b) in local_weights.items()
        }
        return model, checkpoint.read_tensor

    def _names_to_save(self) -> Iterable[str]:
        return chain.from_iterable(self._lora_names.values())

    def _write_weights(
        self, gathered: GatheredWeights, aux_loss_config: AuxLossConfig, folder: Path
    ) -> None:
        base_model = self._base_model
        assert base_model.source is not None
        tensors = dict(gathered)
        lora_weights = {
            target: LoraWeights(tensors[a_name], tensors[b_name])
            for target, (a_name, b_name) in self._lora_names.items()
        }
        checkpoint = base_model.checkpoint
        specs = parameter_specs(base_model.config)
        saved_weights = {
            name: read_into(torch.empty(specs[name].shape), name, checkpoint.read_tensor)
            for name in base_model.saved_parameters
        }
        peft.write_adapter(
            folder,
            LoraAdapter(lora_weights, self._lora_scale),
            base_model.config,
            base_model.source,
            checkpoint.base.checksum,
            saved_weights,
        )
