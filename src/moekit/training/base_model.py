"""The model that a run starts from: a checkpoint, or only a config if it trains from scratch."""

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

DEFAULT_MAX_SEQ_LEN = 2048
NEW_MODEL_MAX_SEQ_LEN = 256
WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}


class BaseModel:
    """The starting model's config, tokenizer and adapter. Creating it fetches no model weights.

    `checkpoint_config` describes the stored weights. `config` describes the model that is
    trained, which may also have a router bias.
    """

    def __init__(self, args: TrainingArgs, corpora: Sequence[Corpus]) -> None:
        self._args = args
        self.source = source = resolve_source(args.model, args.adapter) if args.model else None
        self.is_from_scratch = source is None or not source.has_weights
        self.config_fields = read_json(source.folder / "config.json") if source else {}
        config = read_config(source) if source else None
        self._check_args()

        self.tokenizer_source = self._find_or_train_tokenizer(corpora)
        self.tokenizer = self._load_tokenizer()
        self.new_chat_template = self._add_missing_chat_template()
        self.eos_ids = load_eos_ids(self.tokenizer_source.folder, self.tokenizer)
        self.declared_eos_ids = load_declared_eos_ids(self.tokenizer_source.folder, self.tokenizer)

        if config is None:
            assert isinstance(args, PretrainArgs)
            vocab_size = max(self.tokenizer.vocab_size, 0 if args.tokenizer else args.vocab_size)
            config = build_model_config(args, vocab_size, args.context or NEW_MODEL_MAX_SEQ_LEN)
            self.config_fields = {
                "bos_token_id": self.tokenizer.bos_id,
                "eos_token_id": self.tokenizer.eos_id,
            }
        self.max_seq_len = args.context or min(config.max_position_embeddings, DEFAULT_MAX_SEQ_LEN)
        if self.max_seq_len > config.max_position_embeddings:
            raise MoekitError(
                f"context is more than the model's {config.max_position_embeddings:,}. Lower it."
            )
        self.checkpoint_config = config
        has_router_bias = config.router_bias or bool(args.bias_rate)
        self.config = dataclasses.replace(config, router_bias=has_router_bias)
        self.quantization = detect_quantization(source, config) if source else None

        self.adapter = peft.read_adapter(source, config) if source else None
        saved_weights = read_saved_weights(source) if source else None
        # These are the parameters that the adapter stores whole, as with PEFT's `modules_to_save`.
        self.saved_parameters = saved_weights.parameters if saved_weights else []
        self._check_saved_parameters()

    @property
    def num_trainable_parameters(self) -> int:
        if self._args.full:
            return sum(spec.numel for spec in parameter_specs(self.config).values())
        lora_ranks = {
            target: self._args.rank
            for target in iter_lora_targets(self.config)
            if not target.spec.is_router
        }
        if self.adapter:
            for target, (lora_a, _) in self.adapter.lora_weights.items():
                lora_ranks[target] = lora_a.shape[-2]
        total = 0
        for target, lora_rank in lora_ranks.items():
            *stack_shape, out_features, in_features = target.shape
            total += math.prod(stack_shape) * lora_rank * (out_features + in_features)
        return total

    @property
    def fingerprint(self) -> list[object]:
        """The starting model's identity in `run.json`, from its config or a sample of weights."""
        if self.is_from_scratch:
            # Stored runs hold this text, so its form must never change.
            fields = self.config.to_dict() | {"rope_scaling": self.config.rope_scaling}
            listed = ", ".join(f"{name}={value!r}" for name, value in fields.items())
            return [f"ModelConfig({listed})"]
        adapter_fingerprint = self.adapter.fingerprint if self.adapter else None
        return [self.checkpoint.base.fingerprint, adapter_fingerprint]

    @property
    def checksum(self) -> str | None:
        """A hash of all the starting weights, whereas `fingerprint` covers only a sample."""
        return None if self.is_from_scratch else self.checkpoint.checksum

    @cached_property
    def checkpoint(self) -> Checkpoint:
        assert self.source is not None
        return peft.open_checkpoint(self.source, self.checkpoint_config)

    def _check_args(self) -> None:
        """Refuse arguments that contradict one another or the model."""
        args = self._args
        is_pretraining = isinstance(args, PretrainArgs)
        if (
            self.is_from_scratch
            and self.source
            and not (is_pretraining and _is_config_only(self.source))
        ):
            self.source.get_weight_files()  # This raises an error that names the missing files.
        if self.is_from_scratch and (not args.full or args.adapter):
            raise MoekitError("An adapter needs a trained model. Give one with -m.")
        if not self.is_from_scratch and isinstance(args, PretrainArgs) and args.tokenizer:
            raise MoekitError("A trained model needs its own tokenizer. Leave out --tokenizer.")
        if args.full and args.weights in ("q8", "q4"):
            raise MoekitError(f"{args.weights} weights cannot be trained. Use --lora, or bf16.")
        if args.bias_rate and not args.full:
            raise MoekitError("An adapter cannot store a router's bias. Add --full.")

    def _check_saved_parameters(self) -> None:
        """PEFT's files cannot hold both a whole matrix and LoRA weights for it."""
        specs = parameter_specs(self.config)
        for name in self.saved_parameters:
            is_lora_target = specs[name].lora_path and not specs[name].is_router
            if is_lora_target and not self._args.full:
                raise MoekitError(
                    f"The adapter's modules_to_save replaces {name}, so LoRA cannot continue from "
                    "it. Add --full, or first merge it with `moekit convert`."
                )

    def _find_or_train_tokenizer(self, corpora: Sequence[Corpus]) -> CheckpointSource:
        args = self._args
        if not isinstance(args, PretrainArgs) or not self.is_from_scratch:
            assert self.source is not None
            return self.source
        if args.tokenizer:
            path = Path(args.tokenizer)
            return resolve_source(path.parent if path.is_file() else args.tokenizer)
        if self.source and self.source.has_tokenizer:
            return self.source
        if any(isinstance(corpus.data, Iterator) for corpus in corpora):
            raise MoekitError(
                "A new tokenizer would use up the iterator. Give a list, or a tokenizer."
            )
        folder = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, folder)
        vocab_size = read_config(self.source).vocab_size if self.source else args.vocab_size
        train_tokenizer([corpus.iter_texts() for corpus in corpora], vocab_size, folder)
        return CheckpointSource("the new tokenizer", folder)

    def _load_tokenizer(self) -> Tokenizer:
        tokenizer = self.tokenizer_source.load_tokenizer()
        if tokenizer is None:
            raise MoekitError(
                f"{self.tokenizer_source.name} has no tokenizer.json or tokenizer.model. Add one."
            )
        return tokenizer

    def _add_missing_chat_template(self) -> str:
        """Give the tokenizer a chat template if it needs one, and return any that was added."""
        uses_chat_template = isinstance(self._args, SftArgs) and not self._args.raw
        if not uses_chat_template or self.tokenizer.config.get("chat_template"):
            return ""
        is_mistral = self.tokenizer_source.is_mistral_format
        template = MISTRAL_CHAT_TEMPLATE if is_mistral else DEFAULT_CHAT_TEMPLATE
        self.tokenizer.config["chat_template"] = template
        return template


def _is_config_only(source: CheckpointSource) -> bool:
    """Whether this is a local folder with no weights in any format, even one that is not read."""
    suffixes = {path.suffix for path in source.folder.iterdir()}
    return not isinstance(source, HubSource) and not suffixes & WEIGHT_SUFFIXES
