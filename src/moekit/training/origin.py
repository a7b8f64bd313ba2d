"""What a run starts from, a checkpoint or nothing."""

import dataclasses
import math
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from moekit.checkpoint import peft
from moekit.checkpoint.adapters import targets
from moekit.checkpoint.families import read_config, saved_weights
from moekit.checkpoint.formats import is_small
from moekit.checkpoint.hub import HubSource
from moekit.checkpoint.load import quantisation
from moekit.checkpoint.locate import locate
from moekit.checkpoint.source import Source
from moekit.checkpoint.tensors import Checkpoint, parameter_shapes
from moekit.errors import MoekitError
from moekit.files import read_json
from moekit.text.mistral import MISTRAL_TEMPLATE
from moekit.text.tokenizer import Tokenizer, end_of_text_ids, stated_eos_ids
from moekit.training.architectures import new_config
from moekit.training.data import Corpus
from moekit.training.encoding import PLAIN_TEMPLATE
from moekit.training.settings import Settings, SftSettings, TrainSettings
from moekit.training.vocabulary import train_tokenizer

CONTEXT, NEW_CONTEXT = 2048, 256
WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}


class Origin:
    """Making one fetches no weights."""

    def __init__(self, settings: Settings, corpora: Sequence[Corpus]) -> None:
        s = self._settings = settings
        self.source = locate(s.model, s.adapter) if s.model else None
        self.is_new = self.source is None or not self.source.has_weights
        self.fields = read_json(self.source.folder / "config.json") if self.source else {}
        given = read_config(self.source) if self.source else None
        self._refuse_contradictions()

        self.text = self._find_tokenizer(corpora)
        self.tokenizer = self._read_tokenizer()
        self.eos_ids = end_of_text_ids(self.text.folder, self.tokenizer)
        self.stated_eos_ids = stated_eos_ids(self.text.folder, self.tokenizer)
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
        self.adapter = peft.read_adapter(self.source, given) if self.source else None
        saved = saved_weights(self.source) if self.source else None
        self.saved_parameters = saved.parameters if saved else []
        self._refuse_saved_matrices()

    @property
    def trained(self) -> int:
        """The number of parameters that will be."""
        if self._settings.full:
            return sum(map(math.prod, parameter_shapes(self.config).values()))
        ranks = {t: self._settings.rank for t in targets(self.config) if not t.is_router}
        ranks |= (
            {t: a.shape[-2] for t, (a, _) in self.adapter.factors.items()} if self.adapter else {}
        )
        return sum(r * math.prod(t.shape[:-2]) * sum(t.shape[-2:]) for t, r in ranks.items())

    @property
    def fingerprint(self) -> list[object]:
        """Of the weights that it starts from."""
        if self.is_new:
            return [repr(self.config)]
        adapter = self.adapter and self.adapter.fingerprint
        return [self.checkpoint.base.fingerprint, adapter]

    @property
    def checksum(self) -> str | None:
        """A hash of all the weights that it starts from, of which `fingerprint` has a sample."""
        return None if self.is_new else self.checkpoint.checksum

    @cached_property
    def checkpoint(self) -> Checkpoint:
        assert self.source is not None
        return peft.open_checkpoint(self.source, self.stored)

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

    def _refuse_saved_matrices(self) -> None:
        """PEFT's files have no way to hold both a matrix and LoRA factors for it."""
        shapes = parameter_shapes(self.config)
        for name in self.saved_parameters:
            has_lora = name.startswith("layers.") and not is_small(name, shapes[name])
            if has_lora and not self._settings.full:
                raise MoekitError(
                    f"The adapter's modules_to_save replaces {name}, so LoRA cannot go on from it. "
                    "Add --full, or first merge it with `moekit convert`."
                )

    def _find_tokenizer(self, corpora: Sequence[Corpus]) -> Source:
        s = self._settings
        if not isinstance(s, TrainSettings) or not self.is_new:
            assert self.source is not None
            return self.source
        if s.tokenizer:
            return locate(Path(s.tokenizer).parent if Path(s.tokenizer).is_file() else s.tokenizer)
        if self.source and self.source.has_tokenizer:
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
        if (tokenizer := self.text.tokenizer()) is None:
            raise MoekitError(
                f"{self.text.name} has no tokenizer.json or tokenizer.model. Add one."
            )
        s, self.new_template = self._settings, ""
        if isinstance(s, SftSettings) and not s.raw and not tokenizer.settings.get("chat_template"):
            self.new_template = MISTRAL_TEMPLATE if self.text.is_mistrals else PLAIN_TEMPLATE
            tokenizer.settings["chat_template"] = self.new_template
        return tokenizer


def _is_shape(source: Source) -> bool:
    """A folder with no weights of any kind, so that nobody can mean to go on from them."""
    suffixes = {path.suffix for path in source.folder.iterdir()}
    return not isinstance(source, HubSource) and not suffixes & WEIGHT_SUFFIXES
