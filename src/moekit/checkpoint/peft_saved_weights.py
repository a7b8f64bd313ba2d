"""The weights that a PEFT adapter changes in its base model, besides the layers' LoRA weights.

They are whole tensors (`modules_to_save`, biases, a resized embedding), the rows of some tokens
(`trainable_token_indices`), and LoRA on the embedding or the LM head. All are applied as the
checkpoint is read, so every weight format and backend sees an ordinary model.
"""

import hashlib
import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from moekit.checkpoint.peft_files import PeftFiles, matches_module_suffix
from moekit.checkpoint.reader import Checkpoint, RowSlice
from moekit.checkpoint.tensor_info import TensorInfo
from moekit.checkpoint.weight_map import NameMapper, TensorSpan
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.specs import ParamSpec, Part
from moekit.model.transformer import parameter_specs
from moekit.quant.formats import QuantizedMatrix

VOCAB_MODULES = {"embedding": "model.embed_tokens", "head": "lm_head"}
"""The parameters that have a row for each token, and their modules in transformers."""

PEFT_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.)")
TRAINABLE_TOKENS_KEY = "trainable_tokens_delta"

ADAPTER_PREFIX = "adapter:"
"""This prefix keeps the names of an adapter's tensors apart from those of its base model."""

SpanMap = dict[str, list[list[TensorSpan]]]
"""The type of `WeightMap.spans`."""


def is_layer_lora_weight(tensor_name: str) -> bool:
    return ".layers." in tensor_name and ".lora_" in tensor_name


@dataclass(frozen=True)
class EmbeddingUpdate:
    """A change to the embedding or the LM head. LoRA is added, and then some rows are replaced."""

    lora: tuple[np.ndarray, np.ndarray] | None = None  # `[vocab, rank]` and `[rank, hidden]`
    token_ids: tuple[int, ...] = ()
    token_rows: np.ndarray | None = None

    def apply(self, values: np.ndarray, row_slice: RowSlice) -> np.ndarray:
        """Return the updated rows. `values` lacks those of any new tokens, which come last."""
        start, stop = row_slice.start, row_slice.stop
        values = np.pad(values, ((0, stop - start - len(values)), (0, 0)))
        if self.lora is not None:
            by_token, shared = self.lora
            values += by_token[start:stop] @ shared
        if self.token_rows is not None:
            ids = np.array(self.token_ids)
            in_slice = (start <= ids) & (ids < stop)
            values[ids[in_slice] - start] = self.token_rows[in_slice]
        return values


class AdapterSavedWeights:
    """Sorts an adapter's tensors, other than the layers' LoRA weights, by what they change.

    `config` describes the adapted model, whose vocabulary and tying may differ from the base's.
    """

    def __init__(self, files: PeftFiles, base_config: ModelConfig, base_name: str) -> None:
        self.files = files
        self._base_config = base_config
        self._base_name = base_name
        # The `_take` methods below remove the tensors of the embedding and the LM head from this.
        self._remaining = {
            PEFT_WRAPPERS.sub("", name): info
            for name, info in files.tensors.items()
            if not is_layer_lora_weight(name)
        }
        self._vocab_tensors = self._take_vocab_tensors()
        self._token_ids = self._read_trainable_tokens()
        self.config = self._build_config()
        self.updates = {
            parameter: EmbeddingUpdate(
                self._take_lora(parameter), *self._take_token_rows(parameter)
            )
            for parameter, module in VOCAB_MODULES.items()
            if parameter in self._token_ids or self._has_tensor_of(module)
        }
        self._check_new_tokens()
        self._layer_spans = self._find_layer_spans()
        infos = self._remaining | self._vocab_tensors
        self.tensor_infos = {ADAPTER_PREFIX + name: info for name, info in infos.items()}

    @property
    def parameters(self) -> list[str]:
        """The names of the parameters that differ from the base model's, in the model's order."""
        changed = {*self._layer_spans, *self._vocab_tensors, *self.updates}
        return [name for name in parameter_specs(self.config) if name in changed]

    def get_spans(self, base_spans: SpanMap) -> SpanMap:
        """Return the base model's spans, with those of the saved tensors in their places."""
        spans = dict(base_spans)
        if self._base_config.tie_word_embeddings:
            spans["head"] = base_spans["embedding"]
        for name, info in self._vocab_tensors.items():
            spans[name] = [[TensorSpan(ADAPTER_PREFIX + name, 0, info.shape[0])]]
        for name, matrices in self._layer_spans.items():
            spans[name] = [
                [new if new.tensor_name else old for new, old in zip(saved, base, strict=True)]
                for saved, base in zip(matrices, base_spans[name], strict=True)
            ]
        return {name: spans[name] for name in parameter_specs(self.config)}

    def unchanged_quant_types(self, quant_types: dict[str, str]) -> dict[str, str]:
        """Drop the changed parameters, since only the base model's blocks can stay in four bits."""
        changed = self.parameters
        return {name: quant_type for name, quant_type in quant_types.items() if name not in changed}

    def _has_tensor_of(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self._remaining)

    def _take_vocab_tensors(self) -> dict[str, TensorInfo]:
        """Take a whole embedding or LM head.

        A module in `modules_to_save` is a copy. Any other tensor replaces both of a tied pair.
        """
        found = {}
        tied = None
        for parameter, module in VOCAB_MODULES.items():
            saved = self._remaining.pop(f"{module}.weight", None)
            original = self._remaining.pop(f"{module}.original_module.weight", None)
            if saved:
                found[parameter] = saved
                self._remaining.pop(f"{module}.modules_to_save.weight", None)  # It is a duplicate.
            copied_modules = self.files.config.get("modules_to_save", list, [])
            tied = (original if matches_module_suffix(module, copied_modules) else saved) or tied
        if self._base_config.tie_word_embeddings and tied:
            return dict.fromkeys(VOCAB_MODULES, tied) | found
        return found

    def _read_trainable_tokens(self) -> dict[str, tuple[int, ...]]:
        indices = self.files.raw_config.get("trainable_token_indices") or {}
        by_suffix = indices if isinstance(indices, dict) else {"embed_tokens": indices}
        for ids in by_suffix.values():
            if not isinstance(ids, list) or not all(type(i) is int and i >= 0 for i in ids):
                self.files.config.raise_unsupported("trainable_token_indices")
        token_ids = {
            parameter: tuple(ids)
            for parameter, module in VOCAB_MODULES.items()
            for suffix, ids in by_suffix.items()
            if ids and matches_module_suffix(module, [suffix])
        }
        if self._base_config.tie_word_embeddings and "embedding" in token_ids:
            if "lm_head.lora_A.weight" in self._remaining:  # PEFT would leave that LoRA unused.
                self.files.config.raise_unsupported("trainable_token_indices")
            token_ids.setdefault("head", token_ids["embedding"])
        return token_ids

    def _build_config(self) -> ModelConfig:
        """A change to the embedding or the LM head unties them, as it seldom treats both alike."""
        base = self._base_config
        for parameter, info in self._vocab_tensors.items():
            if info.shape[1:] != (base.hidden_size,):
                raise self.files.mismatch_error([VOCAB_MODULES[parameter]], self._base_name)
        vocab_sizes = [info.shape[0] for info in self._vocab_tensors.values()] or [base.vocab_size]
        vocab_sizes += [max(ids) + 1 for ids in self._token_ids.values()]
        is_changed = self._vocab_tensors or any(map(self._has_tensor_of, VOCAB_MODULES.values()))
        is_tied = base.tie_word_embeddings and not is_changed
        return replace(base, vocab_size=max(vocab_sizes), tie_word_embeddings=is_tied)

    def _take_lora(self, parameter: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Take `EmbeddingUpdate.lora`. PEFT holds an embedding's for the transposed matrix."""
        module = VOCAB_MODULES[parameter]
        is_head = parameter == "head"
        if is_head:
            a_key, b_key = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
            in_features, out_features = self.config.hidden_size, self.config.vocab_size
        else:
            a_key, b_key = f"{module}.lora_embedding_A", f"{module}.lora_embedding_B"
            in_features, out_features = self.config.vocab_size, self.config.hidden_size
        a = self._remaining.pop(a_key, None)
        b = self._remaining.pop(b_key, None)
        if a is None and b is None:
            return None
        # With this field, PEFT gives a tied LM head the embedding's LoRA without listing it.
        is_tied = is_head and self.files.config.get("ensure_weight_tying", bool)
        if (
            a is None
            or b is None
            or a.shape[1:] != (in_features,)
            or b.shape != (out_features, a.shape[0])
            or not (is_tied or self.files.targets_module(module))
        ):
            raise self.files.mismatch_error([a_key], self._base_name)
        lora_a = a.read_float32() * np.float32(self.files.get_module_scale(module, a.shape[0]))
        lora_b = b.read_float32()
        return (lora_b, lora_a) if is_head else (lora_a.T, lora_b.T)

    def _take_token_rows(self, parameter: str) -> tuple[tuple[int, ...], np.ndarray | None]:
        """Take the trainable tokens' rows. Despite their name, they replace the matrix's own."""
        if not (ids := self._token_ids.get(parameter)):
            return (), None
        key = f"{VOCAB_MODULES[parameter]}.{TRAINABLE_TOKENS_KEY}"
        rows = self._remaining.pop(key, None)
        if rows is None and self._base_config.tie_word_embeddings:
            embedding_key = f"model.embed_tokens.token_adapter.{TRAINABLE_TOKENS_KEY}"
            rows = self.files.tensors.get(embedding_key)
        if rows is None or rows.shape != (len(ids), self.config.hidden_size):
            raise self.files.mismatch_error([key], self._base_name)
        return ids, rows.read_float32()

    def _check_new_tokens(self) -> None:
        """PEFT would fill the rows that an adapter has not saved with random numbers."""
        for parameter, module in VOCAB_MODULES.items():
            saved = self._vocab_tensors.get(parameter)
            num_rows = saved.shape[0] if saved else self._base_config.vocab_size
            new_tokens = {each for each in self._token_ids.get(parameter, ()) if each >= num_rows}
            if num_rows + len(new_tokens) < self.config.vocab_size:
                raise MoekitError(
                    f"{self.files.name} adds tokens, but has not saved their rows of {module}. "
                    "Save the resized base model, and use it as -m BASE with --adapter."
                )

    def _find_layer_spans(self) -> SpanMap:
        """Match the remaining tensors to parameters. A part that is not saved has no name."""
        if not self._remaining:
            return {}
        shapes = {name: info.shape for name, info in self._remaining.items()}
        mapper = _PartialNameMapper(self.config, shapes, self.files.name)
        found = {}
        for name, spec in parameter_specs(self.config).items():
            matrices = mapper.find_spans(spec)
            if any(span.tensor_name for spans in matrices for span in spans):
                found[name] = matrices
        if mapper.unused:
            raise self.files.mismatch_error([*mapper.unused], self._base_name)
        return found


class _PartialNameMapper(NameMapper):
    """Finds the tensors that an adapter has saved. The span of any other has no name."""

    def _find_span(self, spec: ParamSpec, matrix: int, part: Part) -> TensorSpan:
        span = super()._find_span(spec, matrix, part)
        if not span.tensor_name:
            return span
        return span._replace(tensor_name=ADAPTER_PREFIX + span.tensor_name)

    def _handle_missing(self, spec: ParamSpec, matrix: int, part: Part) -> TensorSpan:
        return TensorSpan("", 0, len(part.rows))


class AdaptedCheckpoint(Checkpoint):
    """A base model's checkpoint, read with an adapter's saved weights in their places."""

    def __init__(self, base: Checkpoint, saved: AdapterSavedWeights) -> None:
        self._saved = saved
        self.unadapted = base
        self.changed_parameters = saved.parameters
        self.name = base.name
        self.short_name = f"{base.short_name}-{saved.files.short_name}"
        self.config = saved.config
        self.specs = parameter_specs(saved.config)
        self.tensor_infos = {**base.tensor_infos, **saved.tensor_infos}
        self.spans = saved.get_spans(base.spans)
        self.paths = [saved.files.config_path, saved.files.weights_path, *base.paths]
        self.quant_types = saved.unchanged_quant_types(base.quant_types)
        self.shard_columns = {}
        self.is_bf16 = base.is_bf16

    def read(self, row_slice: RowSlice) -> np.ndarray:
        if (update := self._saved.updates.get(row_slice.parameter)) is None:
            return super().read(row_slice)
        pieces = [info.to_float32(rows) for info, rows in self._iter_raw_rows(row_slice)]
        no_rows = np.empty((0, self._saved.config.hidden_size), np.float32)  # All may be new.
        return update.apply(np.concatenate([no_rows, *pieces]), row_slice)

    def read_blocks(self, row_slice: RowSlice, quant_type: str) -> QuantizedMatrix:
        if row_slice.parameter not in self._saved.updates:
            return super().read_blocks(row_slice, quant_type)
        from moekit.quant.rtn import quantize  # This imports Numba, which a warm start avoids.

        return quantize(self.read(row_slice), quant_type)

    @cached_property
    def checksum(self) -> str:
        digest = hashlib.sha256(self.base.checksum.encode())
        for path in (self._saved.files.config_path, self._saved.files.weights_path):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:20]
