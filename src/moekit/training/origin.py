"""What a run starts from, a checkpoint or nothing, and how its result is written."""

import dataclasses
import math
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.checkpoint import export, peft
from moekit.checkpoint.adapters import Adapter, targets
from moekit.checkpoint.encoder import Encoder
from moekit.checkpoint.families import read_config
from moekit.checkpoint.frozen import frozen_model
from moekit.checkpoint.hub import HubSource
from moekit.checkpoint.load import quantisation, read_tensors
from moekit.checkpoint.locate import locate
from moekit.checkpoint.source import Source
from moekit.checkpoint.tensors import Band, Checkpoint, Reader, parameter_shapes
from moekit.errors import MoekitError
from moekit.files import read_json, replacing
from moekit.model.transformer import Transformer
from moekit.ops.training.operations import Training
from moekit.text.tokenizer import Tokenizer, end_of_text_ids
from moekit.training.architectures import new_config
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

    def build(self, weights: str, ops: Training) -> Transformer:
        s, generator = self._settings, torch.Generator().manual_seed(self._settings.seed)
        if s.full:
            model = read_tensors(
                self._first_weights(generator), self.config, torch.float32, ops.device
            )
            for name, parameter in model.named_parameters():
                is_fixed = name.endswith(("hashes", "router.bias"))
                is_fixed |= self.config.hashed and name.endswith("router.weight")
                parameter.requires_grad_(not is_fixed)
            return model
        model = frozen_model(self._checkpoint, self.config, weights, ops)
        begun = self._adapter or Adapter({}, (s.alpha or 2 * s.rank) / s.rank)
        self._tuned = begun.completed(self.config, s.rank, generator)
        self._tuned.attach(model, ops.device)
        return model

    def write(self, model: Transformer, balance: Balance, folder: Path) -> None:
        export.copy_text_files(self._text, folder)
        if self._new_template:
            with replacing(folder / "chat_template.jinja") as partial:
                partial.write_text(self._new_template)
        if not self._settings.full:
            assert self.source is not None
            peft.write_adapter(
                folder, self._tuned, self.config, self.source, self._checkpoint.fingerprint
            )
            return

        def read(band: Band) -> Tensor:
            weight = model.get_parameter(band.parameter).detach()
            return (weight[band.matrix] if weight.ndim == 3 else weight)[band.start : band.stop]

        fields = export.config_fields(self.config, self.fields)
        family = dataclasses.replace(self.config, family=fields["model_type"])
        encoder = Encoder(family, "f32", read)
        export.write_checkpoint(folder, fields | balance.as_fields(family), encoder)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        assert self.source is not None
        return peft.open_checkpoint(self.source, self.stored)

    def _first_weights(self, generator: torch.Generator) -> Reader:
        shapes, config = parameter_shapes(self.config), self.config
        std = self._settings.init_std if isinstance(self._settings, TrainSettings) else 0.0

        def fresh(band: Band) -> Tensor:
            name, rows = band.parameter, band.stop - band.start
            if len(shapes[name]) == 1:
                return torch.full((rows,), float("norm" in name))
            if name.endswith("hashes"):
                dealt = torch.randperm(rows, generator=generator) % config.experts
                return F.one_hot(dealt, config.experts).float()
            if config.hashed and name.endswith("router.weight"):
                return torch.eye(config.experts)[band.start : band.stop]
            return torch.randn(rows, shapes[name][-1], generator=generator) * std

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
