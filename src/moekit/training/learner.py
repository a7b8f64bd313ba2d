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

from moekit.checkpoint import export, peft
from moekit.checkpoint.adapters import Adapter, trainable
from moekit.checkpoint.encoder import Encoder
from moekit.checkpoint.formats import is_routed
from moekit.checkpoint.frozen import frozen_shell
from moekit.checkpoint.load import assemble, read_into
from moekit.checkpoint.tensors import Band, Reader, parameter_shapes
from moekit.files import replacing
from moekit.model.transformer import Transformer
from moekit.ops.interface import Factors
from moekit.ops.training.operations import Training
from moekit.parallel.spread import Spread
from moekit.text.tokenizer_files import TEMPLATE_FILE
from moekit.training.architectures import fresh_weights
from moekit.training.balance import Balance
from moekit.training.origin import Origin
from moekit.training.settings import Settings, TrainSettings

Gathered = Iterator[tuple[str, Tensor]]


class Learner(ABC):
    """Memory is taken only as it is written, so no rank holds or reads more than its part."""

    def __init__(
        self, origin: Origin, settings: Settings, weights: str, ops: Training, spread: Spread
    ) -> None:
        self._origin, self._settings, self._spread = origin, settings, spread
        home = ops.device if spread.ranks.count == 1 else torch.device("cpu")
        self.model, read = self._empty(weights, ops, home)
        spread.distribute(self.model, ops.device)

        def fill(name: str) -> None:
            read_into(spread.local(spread.parameters[name]), name, read, *spread.corner(name))

        names = spread.parameters.keys() & parameter_shapes(origin.config).keys()
        # Few, because each one starts its own team of torch's threads.
        with ThreadPoolExecutor(min(torch.get_num_threads(), 4)) as pool:
            deque(pool.map(fill, names), 0)

    def write(self, balance: Balance, folder: Path) -> None:
        """The leader does. The others send it their parts, a parameter at a time."""
        gathered = ((name, self._spread.gathered(name).cpu()) for name in self._written())
        if not self._spread.ranks.is_leader:
            deque(gathered, 0)
            return
        export.copy_text_files(self._origin.text, folder)
        if self._origin.new_template:
            with replacing(folder / TEMPLATE_FILE) as partial:
                partial.write_text(self._origin.new_template)
        self._write_weights(gathered, balance, folder)

    @abstractmethod
    def _empty(self, weights: str, ops: Training, home: torch.device) -> tuple[Transformer, Reader]:
        """This rank's share of the model, and what reads the values that it lacks."""

    @abstractmethod
    def _written(self) -> Iterable[str]:
        """The parameters of the result, in the order in which they are written."""

    @abstractmethod
    def _write_weights(self, gathered: Gathered, balance: Balance, folder: Path) -> None: ...


class WholeModel(Learner):
    def _empty(self, weights: str, ops: Training, home: torch.device) -> tuple[Transformer, Reader]:
        share, read = self._spread.share, self._first_weights()
        config = share.config(self._origin.config)
        shapes = parameter_shapes(config)
        model = assemble(config, {name: torch.empty(s, device=home) for name, s in shapes.items()})
        for name, parameter in model.named_parameters():
            is_fixed = name.endswith(("hashes", "router.bias"))
            is_fixed |= config.hashed and name.endswith("router.weight")
            parameter.requires_grad_(not is_fixed)

        def own(band: Band) -> Tensor:
            first = share.experts.chunk_of(config.experts).start if is_routed(band.parameter) else 0
            return read(band._replace(matrix=first + band.matrix))

        return model, own

    def _first_weights(self) -> Reader:
        origin, s = self._origin, self._settings
        std = s.init_std if isinstance(s, TrainSettings) else 0
        fresh = fresh_weights(origin.config, std, s.seed)
        if origin.is_new:
            return fresh
        known, stored = parameter_shapes(origin.stored), origin.checkpoint.tensor
        read = origin.adapter.merging(origin.stored, stored) if origin.adapter else stored
        return lambda band: read(band) if band.parameter in known else fresh(band)

    def _written(self) -> Iterable[str]:
        return parameter_shapes(self._origin.config)

    def _write_weights(self, gathered: Gathered, balance: Balance, folder: Path) -> None:
        name, weight = next(gathered)

        def read(band: Band) -> Tensor:
            nonlocal name, weight
            if band.parameter != name:
                name, weight = next(gathered)
            assert band.parameter == name, "a checkpoint is written in the model's order"
            return (weight[band.matrix] if weight.ndim == 3 else weight)[band.start : band.stop]

        fields = export.config_fields(self._origin.config, self._origin.fields)
        config = dataclasses.replace(self._origin.config, family=fields["model_type"])
        export.write_checkpoint(
            folder, fields | balance.as_fields(config), Encoder(config, "f32", read)
        )


class AdapterOnly(Learner):
    def _empty(self, weights: str, ops: Training, home: torch.device) -> tuple[Transformer, Reader]:
        s, config, share = self._settings, self._origin.config, self._spread.share
        checkpoint = share.checkpoint(self._origin.checkpoint, config)
        model, read = frozen_shell(checkpoint, share.config(config), weights, ops, home)
        begun = self._origin.adapter or Adapter({}, (s.alpha or 2 * s.rank) / s.rank)
        whole = begun.completed(config, s.rank, torch.Generator().manual_seed(s.seed)).factors
        own = {t: trainable(*share.factors(config, t.site, f)) for t, f in whole.items()}
        Adapter(own, begun.scale).attach(model, home)
        names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._names = {target: (names[a], names[b]) for target, (a, b) in own.items()}
        self._scale = begun.scale
        return model, read

    def _written(self) -> Iterable[str]:
        return chain(*self._names.values())

    def _write_weights(self, gathered: Gathered, balance: Balance, folder: Path) -> None:
        origin, values = self._origin, dict(gathered)
        assert origin.source is not None
        factors = {target: Factors(values[a], values[b]) for target, (a, b) in self._names.items()}
        adapter, checkpoint = Adapter(factors, self._scale), origin.checkpoint
        shapes = parameter_shapes(origin.config)
        saved = {
            name: read_into(torch.empty(shapes[name]), name, checkpoint.tensor)
            for name in origin.saved_parameters
        }
        checksum = checkpoint.base.checksum
        peft.write_adapter(folder, adapter, origin.config, origin.source, checksum, saved)
