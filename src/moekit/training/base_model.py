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
from moekit.checkpoint.hub import HubSource
from moekit.checkpoint.load import detect_quantization
from moekit.checkpoint.lora import iter_lora_targets
from moekit.checkpoint.model_config import read_config, read_saved_weights
from moekit.checkpoint.reader import Checkpoint
from moekit.checkpoint.resolve import resolve_source
from moekit.checkpoint.source import CheckpointSource
from moekit.errors import MoekitError
from moekit.model.transformer import parameter_specs
from moekit.text.mistral import MISTRAL_CHAT_TEMPLATE
from moekit.text.tokenizer import Tokenizer, load_declared_eos_ids, load_eos_ids
from moekit.training.architectures import build_model_config
from moekit.training.args import PretrainArgs, SftArgs, TrainingArgs
from moekit.training.dataset import Corpus
from moekit.training.encoding import DEFAULT_CHAT_TEMPLATE
from moekit.training.tokenizer_training import train_tokenizer
from moekit.utils.files import read_json

CONTEXT, NEW_CONTEXT = 2048, 256
WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}


class BaseModel:
    """Making one fetches no weights."""

    def __init__(self, settings: TrainingArgs, corpora: Sequence[Corpus]) -> None:
        s = self._settings = settings
        self.source = resolve_source(s.model, s.adapter) if s.model else None
        self.is_from_scratch = self.source is None or not self.source.has_weights
        self.config_fields = read_json(self.source.folder / "config.json") if self.source else {}
        given = read_config(self.source) if self.source else None
        self._refuse_contradictions()

        self.tokenizer_source = self._find_tokenizer(corpora)
        self.tokenizer = self._read_tokenizer()
        self.eos_ids = load_eos_ids(self.tokenizer_source.folder, self.tokenizer)
        self.stated_eos_ids = load_declared_eos_ids(self.tokenizer_source.folder, self.tokenizer)
        if given is None:
            assert isinstance(s, PretrainArgs)
            size = max(self.tokenizer.vocab_size, 0 if s.tokenizer else s.vocab_size)
            given = build_model_config(s, size, s.context or NEW_CONTEXT)
            self.config_fields = {
                "bos_token_id": self.tokenizer.bos_id,
                "eos_token_id": self.tokenizer.eos_id,
            }
        self.max_seq_len = s.context or min(given.max_position_embeddings, CONTEXT)
        if self.max_seq_len > given.max_position_embeddings:
            raise MoekitError(
                f"context is more than the model's {given.max_position_embeddings:,}. Lower it."
            )
        self.checkpoint_config = given
        self.quantization = detect_quantization(self.source, given) if self.source else None
        self.config = dataclasses.replace(given, router_bias=given.router_bias or bool(s.bias_rate))
        self.adapter = peft.read_adapter(self.source, given) if self.source else None
        saved = read_saved_weights(self.source) if self.source else None
        self.saved_parameters = saved.parameters if saved else []
        self._refuse_saved_matrices()

    @property
    def num_trainable_parameters(self) -> int:
        """The number of parameters that will be."""
        if self._settings.full:
            return sum(spec.numel for spec in parameter_specs(self.config).values())
        ranks = {
            t: self._settings.rank for t in iter_lora_targets(self.config) if not t.spec.is_router
        }
        ranks |= (
            {t: a.shape[-2] for t, (a, _) in self.adapter.lora_weights.items()}
            if self.adapter
            else {}
        )
        return sum(r * math.prod(t.shape[:-2]) * sum(t.shape[-2:]) for t, r in ranks.items())

    @property
    def fingerprint(self) -> list[object]:
        """Of the weights that it starts from."""
        if self.is_from_scratch:
            # Stored runs hold this text, so its form never changes.
            fields = self.config.to_dict() | {"rope_scaling": self.config.rope_scaling}
            return [f"ModelConfig({', '.join(f'{k}={v!r}' for k, v in fields.items())})"]
        adapter = self.adapter and self.adapter.fingerprint
        return [self.checkpoint.base.fingerprint, adapter]

    @property
    def checksum(self) -> str | None:
        """A hash of all the weights that it starts from, of which `fingerprint` has a sample."""
        return None if self.is_from_scratch else self.checkpoint.checksum

    @cached_property
    def checkpoint(self) -> Checkpoint:
        assert self.source is not None
        return peft.open_checkpoint(self.source, self.checkpoint_config)

    def _refuse_contradictions(self) -> None:
        s = self._settings
        if (
            self.is_from_scratch
            and self.source
            and not (isinstance(s, PretrainArgs) and _is_shape(self.source))
        ):
            self.source.weight_files()  # says what is missing
        if self.is_from_scratch and (not s.full or s.adapter):
            raise MoekitError("An adapter needs a trained model. Give one with -m.")
        if not self.is_from_scratch and isinstance(s, PretrainArgs) and s.tokenizer:
            raise MoekitError("A trained model needs its own tokenizer. Leave out --tokenizer.")
        if s.full and s.weights in ("q8", "q4"):
            raise MoekitError(f"{s.weights} weights cannot be trained. Use --lora, or bf16.")
        if s.bias_rate and not s.full:
            raise MoekitError("An adapter has no place for a router's bias. Add --full.")

    def _refuse_saved_matrices(self) -> None:
        """PEFT's files have no way to hold both a matrix and LoRA factors for it."""
        specs = parameter_specs(self.config)
        for name in self.saved_parameters:
            has_lora = specs[name].lora_path and not specs[name].is_router
            if has_lora and not self._settings.full:
                raise MoekitError(
                    f"The adapter's modules_to_save replaces {name}, so LoRA cannot go on from it. "
                    "Add --full, or first merge it with `moekit convert`."
                )

    def _find_tokenizer(self, corpora: Sequence[Corpus]) -> CheckpointSource:
        s = self._settings
        if not isinstance(s, PretrainArgs) or not self.is_from_scratch:
            assert self.source is not None
            return self.source
        if s.tokenizer:
            return resolve_source(
                Path(s.tokenizer).parent if Path(s.tokenizer).is_file() else s.tokenizer
            )
        if self.source and self.source.has_tokenizer:
            return self.source
        if any(isinstance(corpus.data, Iterator) for corpus in corpora):
            raise MoekitError(
                "A new tokenizer would use up the iterator. Give a list, or a tokenizer."
            )
        folder = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, folder)
        size = read_config(self.source).vocab_size if self.source else s.vocab_size
        train_tokenizer([corpus.iter_texts() for corpus in corpora], size, folder)
        return CheckpointSource("the new tokenizer", folder)

    def _read_tokenizer(self) -> Tokenizer:
        """A model that is to chat gets a template, if it has none."""
        if (tokenizer := self.tokenizer_source.load_tokenizer()) is None:
            raise MoekitError(
                f"{self.tokenizer_source.name} has no tokenizer.json or tokenizer.model. Add one."
            )
        s, self.new_chat_template = self._settings, ""
        if isinstance(s, SftArgs) and not s.raw and not tokenizer.config.get("chat_template"):
            self.new_chat_template = (
                MISTRAL_CHAT_TEMPLATE
                if self.tokenizer_source.is_mistral_format
                else DEFAULT_CHAT_TEMPLATE
            )
            tokenizer.config["chat_template"] = self.new_chat_template
        return tokenizer


def _is_shape(source: CheckpointSource) -> bool:
    """A folder with no weights of any kind, so that nobody can mean to go on from them."""
    suffixes = {path.suffix for path in source.folder.iterdir()}
    return not isinstance(source, HubSource) and not suffixes & WEIGHT_SUFFIXES
