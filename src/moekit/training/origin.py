"""What a run starts from, a checkpoint or nothing, and how its result is written."""

import dataclasses
import math
import shutil
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from moekit.checkpoint import export, peft
from moekit.checkpoint.adapters import Adapter, targets, trainable
from moekit.checkpoint.encoder import Encoder
from moekit.checkpoint.families import read_config
from moekit.checkpoint.formats import is_routed
from moekit.checkpoint.frozen import frozen_shell
from moekit.checkpoint.hub import HubSource
from moekit.checkpoint.load import assemble, quantisation, read_into
from moekit.checkpoint.locate import locate
from moekit.checkpoint.source import Source
from moekit.checkpoint.tensors import Band, Checkpoint, Reader, parameter_shapes
from moekit.errors import MoekitError
from moekit.files import read_json, replacing
from moekit.model.transformer import Transformer
from moekit.ops.interface import Factors
from moekit.ops.training.operations import Training
from moekit.parallel.spread import Spread
from moekit.text.tokenizer import Tokenizer, end_of_text_ids
from moekit.training.architectures import fresh_weights, new_config
from moekit.training.balance import Balance
from moekit.training.data import Corpus
from moekit.training.encoding import MISTRAL_TEMPLATE, PLAIN_TEMPLATE
from moekit.training.settings import Settings, SftSettings, TrainSettings
from moekit.training.vocabulary import train_tokenizer

CONTEXT, NEW_CONTEXT = 2048, 256


class Origin:
    """Making one fetches no weights."""

    def __init__(self, settings: Settings, corpora: Sequence[Corpus]) -> None:
        s = self._settings = settings
        self.source = locate(s.model, s.adapter) if s.model else None
        self.is_new = self.source is None or not self.source.has_weights
        self.fields = read_json(self.source.folder / "config.json") if self.source else {}
        given = read_config(self.source) if self.source else None
        self._refuse_contradictions()

        self._text = self._find_tokenizer(corpora)
        self.tokenizer = self._read_tokenizer()
        self.eos_ids = end_of_text_ids(self._text.folder, self.tokenizer)
        if given is None:
            assert isinstance(s, TrainSettings)
            size = max(self.tokenizer.size, 0 if s.tokenizer else s.vocab_size)
            given = new_config(s, size, s.context or NEW_CONTEXT)
            self.fields = {
                "bos_token_id": self.tokenizer.bos_id,
                "eos_token_id": self.tokenizer.eos_id,
            }
        self.context = s.context or min(given.context, CONTEXT)
        if self.context > given.context:
            raise MoekitError(f"context is more than the model's {given.context:,}. Lower it.")
        self.stored = given
        self.quantised = quantisation(self.source, given) if self.source else None
        self.config = dataclasses.replace(given, router_bias=given.router_bias or bool(s.bias_rate))
        self._adapter = peft.read_adapter(self.source, given) if self.source else None

    @property
    def trained(self) -> int:
        """The number of parameters that will be."""
        if self._settings.full:
            return sum(map(math.prod, parameter_shapes(self.config).values()))
        ranks = {t: self._settings.rank for t in targets(self.config) if not t.is_router}
        ranks |= (
            {t: a.shape[-2] for t, (a, _) in self._adapter.factors.items()} if self._adapter else {}
        )
        return sum(r * math.prod(t.shape[:-2]) * sum(t.shape[-2:]) for t, r in ranks.items())

    @property
    def fingerprint(self) -> list[object]:
        """Of the weights that it starts from."""
        if self.is_new:
            return [repr(self.config)]
        adapter = self._adapter and self._adapter.fingerprint
        return [self._checkpoint.fingerprint, adapter]

    def build(self, weights: str, ops: Training, spread: Spread) -> Transformer:
        """Memory is taken only as it is written, so no rank holds or reads more than its part."""
        home = ops.device if spread.ranks.count == 1 else torch.device("cpu")
        model, read = (
            self._whole(spread, home)
            if self._settings.full
            else self._adapted(weights, ops, spread, home)
        )
        spread.distribute(model, ops.device)
        for name in spread.parameters.keys() & parameter_shapes(self.config).keys():
            read_into(spread.local(spread.parameters[name]), name, read, *spread.corner(name))
        return model

    def write(self, spread: Spread, balance: Balance, folder: Path) -> None:
        """The leader does. The others send it their parts, a parameter at a time."""
        names = (
            parameter_shapes(self.config) if self._settings.full else chain(*self._factors.values())
        )
        gathered = ((name, spread.gathered(name).cpu()) for name in names)
        if not spread.ranks.is_leader:
            deque(gathered, 0)
            return
        export.copy_text_files(self._text, folder)
        if self._new_template:
            with replacing(folder / "chat_template.jinja") as partial:
                partial.write_text(self._new_template)
        if self._settings.full:
            self._write_checkpoint(gathered, balance, folder)
            return
        assert self.source is not None
        values = dict(gathered)
        factors = {
            target: Factors(values[a], values[b]) for target, (a, b) in self._factors.items()
        }
        adapter, base = Adapter(factors, self._scale), self._checkpoint.fingerprint
        peft.write_adapter(folder, adapter, self.config, self.source, base)

    def _whole(self, spread: Spread, home: torch.device) -> tuple[Transformer, Reader]:
        config, read = spread.share.config(self.config), self._first_weights()
        shapes, first = (
            parameter_shapes(config),
            spread.share.experts.chunk_of(config.experts).start,
        )
        model = assemble(config, {name: torch.empty(s, device=home) for name, s in shapes.items()})
        for name, parameter in model.named_parameters():
            is_fixed = name.endswith(("hashes", "router.bias"))
            is_fixed |= config.hashed and name.endswith("router.weight")
            parameter.requires_grad_(not is_fixed)
        return model, lambda b: read(b._replace(matrix=b.matrix + first * is_routed(b.parameter)))

    def _adapted(
        self, weights: str, ops: Training, spread: Spread, home: torch.device
    ) -> tuple[Transformer, Reader]:
        s, config, share = self._settings, self.config, spread.share
        checkpoint = share.checkpoint(self._checkpoint, config)
        model, read = frozen_shell(checkpoint, share.config(config), weights, ops, home)
        begun = self._adapter or Adapter({}, (s.alpha or 2 * s.rank) / s.rank)
        whole = begun.completed(config, s.rank, torch.Generator().manual_seed(s.seed)).factors
        own = {t: trainable(*share.factors(config, t.site, f)) for t, f in whole.items()}
        Adapter(own, begun.scale).attach(model, home)
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._factors = {target: (names[a], names[b]) for target, (a, b) in own.items()}
        self._scale = begun.scale
        return model, read

    def _write_checkpoint(
        self, gathered: Iterator[tuple[str, Tensor]], balance: Balance, folder: Path
    ) -> None:
        @lru_cache(1)
        def whole(name: str) -> Tensor:
            return next(tensor for each, tensor in gathered if each == name)

        def read(band: Band) -> Tensor:
            weight = whole(band.parameter)
            return (weight[band.matrix] if weight.ndim == 3 else weight)[band.start : band.stop]

        fields = export.config_fields(self.config, self.fields)
        family = dataclasses.replace(self.config, family=fields["model_type"])
        export.write_checkpoint(
            folder, fields | balance.as_fields(family), Encoder(family, "f32", read)
        )

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        assert self.source is not None
        return peft.open_checkpoint(self.source, self.stored)

    def _first_weights(self) -> Reader:
        s = self._settings
        fresh = fresh_weights(
            self.config, s.init_std if isinstance(s, TrainSettings) else 0, s.seed
        )
        if self.is_new:
            return fresh
        known, stored = parameter_shapes(self.stored), self._checkpoint.tensor
        read = self._adapter.merging(self.stored, stored) if self._adapter else stored
        return lambda band: read(band) if band.parameter in known else fresh(band)

    def _refuse_contradictions(self) -> None:
        s = self._settings
        if (
            self.is_new
            and self.source
            and not (isinstance(s, TrainSettings) and _is_shape(self.source))
        ):
            self.source.weight_files()  # says what is missing
        if self.is_new and (not s.full or s.adapter):
            raise MoekitError("An adapter needs a trained model. Give one with -m.")
        if not self.is_new and isinstance(s, TrainSettings) and s.tokenizer:
            raise MoekitError("A trained model needs its own tokenizer. Leave out --tokenizer.")
        if s.full and s.weights in ("q8", "q4"):
            raise MoekitError(f"{s.weights} weights cannot be trained. Use --lora, or bf16.")
        if s.bias_rate and not s.full:
            raise MoekitError("An adapter has no place for a router's bias. Add --full.")

    def _find_tokenizer(self, corpora: Sequence[Corpus]) -> Source:
        s = self._settings
        if not isinstance(s, TrainSettings) or not self.is_new:
            assert self.source is not None
            return self.source
        if s.tokenizer:
            return locate(Path(s.tokenizer).parent if Path(s.tokenizer).is_file() else s.tokenizer)
        if self.source and any(map(self.source.has, ("tokenizer.json", "tokenizer.model"))):
            return self.source
        if any(isinstance(corpus.data, Iterator) for corpus in corpora):
            raise MoekitError(
                "A new tokenizer would use up the iterator. Give a list, or a tokenizer."
            )
        folder = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, folder)
        size = read_config(self.source).vocab_size if self.source else s.vocab_size
        train_tokenizer([corpus.documents() for corpus in corpora], size, folder)
        return Source("the new tokenizer", folder)

    def _read_tokenizer(self) -> Tokenizer:
        """A model that is to chat gets a template, if it has none."""
        self._text.fetch_tokenizer()
        if (tokenizer := Tokenizer.from_folder(self._text.text_folder)) is None:
            raise MoekitError(
                f"{self._text.name} has no tokenizer.json or tokenizer.model. Add one."
            )
        s, self._new_template = self._settings, ""
        if isinstance(s, SftSettings) and not s.raw and not tokenizer.settings.get("chat_template"):
            self._new_template = PLAIN_TEMPLATE if self.fields else MISTRAL_TEMPLATE
            tokenizer.settings["chat_template"] = self._new_template
        return tokenizer


def _is_shape(source: Source) -> bool:
    """A folder with no weights of any kind, so that nobody can mean to go on from them."""
    suffixes = {path.suffix for path in source.folder.iterdir()}
    return not isinstance(source, HubSource) and not suffixes & {
        ".safetensors",
        ".bin",
        ".pt",
        ".pth",
        ".gguf",
    }
