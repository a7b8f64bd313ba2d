"""The weights that an adapter changes in its base model, beside the layers' LoRA factors.

They are whole tensors (PEFT's `modules_to_save`, biases, a resized embedding), the rows of some
tokens (`trainable_token_indices`), and LoRA on the embedding or the head. All are applied as the
checkpoint is read, so every weight format and back end sees an ordinary model.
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

VOCABULARY_MODULES = {"embedding": "model.embed_tokens", "head": "lm_head"}
"""The parameters that have a row for each token, and their modules in transformers."""

WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.)")
TOKEN_ROWS = "trainable_tokens_delta"
OWN = "adapter:"
"""This prefix keeps the names of an adapter's tensors apart from those of its base model."""


def is_layer_lora_weight(tensor: str) -> bool:
    return ".layers." in tensor and ".lora_" in tensor


@dataclass(frozen=True)
class EmbeddingUpdate:
    """What is done to the embedding or the head: LoRA is added, and some tokens' rows are set."""

    lora: tuple[np.ndarray, np.ndarray] | None = None  # `[tokens, rank]` and `[rank, width]`
    token_ids: tuple[int, ...] = ()
    token_rows: np.ndarray | None = None

    def applied(self, values: np.ndarray, band: RowSlice) -> np.ndarray:
        """`values` may end early, where the remaining rows are those of new tokens."""
        values = np.pad(values, ((0, band.stop - band.start - len(values)), (0, 0)))
        if self.lora is not None:
            by_token, shared = self.lora
            values += by_token[band.start : band.stop] @ shared
        if self.token_rows is not None:
            ids = np.array(self.token_ids)
            inside = (band.start <= ids) & (ids < band.stop)
            values[ids[inside] - band.start] = self.token_rows[inside]
        return values


class AdapterSavedWeights:
    """`config` describes the adapted model, whose vocabulary and tying may not be the base's."""

    def __init__(self, files: PeftFiles, base: ModelConfig, base_name: str) -> None:
        self.files, self._base, self._base_name = files, base, base_name
        self._unused = {
            WRAPPERS.sub("", name): tensor
            for name, tensor in files.tensors.items()
            if not is_layer_lora_weight(name)
        }
        self._whole = self._take_vocabulary_tensors()
        self._token_ids = self._trained_tokens()
        self.config = self._adapted_config()
        self.updates = {
            parameter: EmbeddingUpdate(
                self._take_lora(parameter), *self._take_token_rows(parameter)
            )
            for parameter, module in VOCABULARY_MODULES.items()
            if parameter in self._token_ids or self._has_tensor_of(module)
        }
        self._check_new_tokens()
        self._layers = self._take_layer_tensors()
        self.tensor_infos = {OWN + name: t for name, t in (self._unused | self._whole).items()}

    @property
    def parameters(self) -> list[str]:
        """The names of the parameters that differ from the base model's, in the model's order."""
        changed = {*self._layers, *self._whole, *self.updates}
        return [name for name in parameter_specs(self.config) if name in changed]

    def get_spans(
        self, base: dict[str, list[list[TensorSpan]]]
    ) -> dict[str, list[list[TensorSpan]]]:
        """Where each parameter lies, given where the base model's do."""
        parts = base | {"head": base["embedding"]} if self._base.tie_word_embeddings else dict(base)
        for name, tensor in self._whole.items():
            parts[name] = [[TensorSpan(OWN + name, 0, tensor.shape[0])]]
        for name, matrices in self._layers.items():
            parts[name] = [
                [new if new.tensor_name else old for new, old in zip(*pair, strict=True)]
                for pair in zip(matrices, base[name], strict=True)
            ]
        return {name: parts[name] for name in parameter_specs(self.config)}

    def unchanged_quant_types(self, kinds: dict[str, str]) -> dict[str, str]:
        """Only the base model's own blocks can stay in four bits."""
        changed = self.parameters
        return {name: kind for name, kind in kinds.items() if name not in changed}

    def _has_tensor_of(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self._unused)

    def _take_vocabulary_tensors(self) -> dict[str, TensorInfo]:
        """A module in `modules_to_save` is a copy. Any other tensor replaces a tied pair."""
        found, shared = {}, None
        for parameter, module in VOCABULARY_MODULES.items():
            own = self._unused.pop(f"{module}.weight", None)
            original = self._unused.pop(f"{module}.original_module.weight", None)
            if own:
                found[parameter] = own
                self._unused.pop(f"{module}.modules_to_save.weight", None)  # the same again
            is_copy = matches_module_suffix(
                module, self.files.config_reader.get("modules_to_save", list, [])
            )
            shared = (original if is_copy else own) or shared
        if self._base.tie_word_embeddings and shared:
            return dict.fromkeys(VOCABULARY_MODULES, shared) | found
        return found

    def _trained_tokens(self) -> dict[str, tuple[int, ...]]:
        given = self.files.raw_config.get("trainable_token_indices") or {}
        by_module = given if isinstance(given, dict) else {"embed_tokens": given}
        for ids in by_module.values():
            if not isinstance(ids, list) or not all(type(i) is int and i >= 0 for i in ids):
                self.files.config_reader.raise_unsupported("trainable_token_indices")
        found = {
            parameter: tuple(ids)
            for parameter, module in VOCABULARY_MODULES.items()
            for ending, ids in by_module.items()
            if ids and matches_module_suffix(module, [ending])
        }
        if self._base.tie_word_embeddings and "embedding" in found:
            if "lm_head.lora_A.weight" in self._unused:  # PEFT would leave those factors unused
                self.files.config_reader.raise_unsupported("trainable_token_indices")
            found.setdefault("head", found["embedding"])
        return found

    def _adapted_config(self) -> ModelConfig:
        """A change to the embedding or the head unties them, since it seldom treats both alike."""
        for parameter, tensor in self._whole.items():
            if tensor.shape[1:] != (self._base.hidden_size,):
                raise self.files.mismatch_error([VOCABULARY_MODULES[parameter]], self._base_name)
        rows = [tensor.shape[0] for tensor in self._whole.values()] or [self._base.vocab_size]
        rows += [max(ids) + 1 for ids in self._token_ids.values()]
        is_changed = self._whole or any(map(self._has_tensor_of, VOCABULARY_MODULES.values()))
        return replace(
            self._base,
            vocab_size=max(rows),
            tie_word_embeddings=self._base.tie_word_embeddings and not is_changed,
        )

    def _take_lora(self, parameter: str) -> tuple[np.ndarray, np.ndarray] | None:
        """PEFT holds an embedding's factors for the transposed matrix."""
        module, is_head = VOCABULARY_MODULES[parameter], parameter == "head"
        ending = "lora_{}.weight" if is_head else "lora_embedding_{}"
        a, b = (self._unused.pop(f"{module}.{ending.format(which)}", None) for which in "AB")
        if a is None and b is None:
            return None
        sizes = self.config.hidden_size, self.config.vocab_size
        inputs, outputs = sizes if is_head else reversed(sizes)
        # With this field, PEFT gives a tied head the embedding's factors without listing it.
        is_tied = is_head and self.files.config_reader.get("ensure_weight_tying", bool)
        if not (
            a
            and b
            and (a.shape[1:], b.shape) == ((inputs,), (outputs, *a.shape[:1]))
            and (is_tied or self.files.targets_module(module))
        ):
            raise self.files.mismatch_error([f"{module}.{ending.format('A')}"], self._base_name)
        first, second = (
            a.read_float32() * np.float32(self.files.get_module_scale(module, a.shape[0])),
            b.read_float32(),
        )
        return (second, first) if is_head else (first.T, second.T)

    def _take_token_rows(self, parameter: str) -> tuple[tuple[int, ...], np.ndarray | None]:
        """Despite the tensor's name, its rows take the place of the matrix's own."""
        if not (ids := self._token_ids.get(parameter)):
            return (), None
        name = f"{VOCABULARY_MODULES[parameter]}.{TOKEN_ROWS}"
        rows = self._unused.pop(name, None)
        if rows is None and self._base.tie_word_embeddings:
            rows = self.files.tensors.get(f"model.embed_tokens.token_adapter.{TOKEN_ROWS}")
        if rows is None or rows.shape != (len(ids), self.config.hidden_size):
            raise self.files.mismatch_error([name], self._base_name)
        return ids, rows.read_float32()

    def _check_new_tokens(self) -> None:
        """PEFT would fill the rows that an adapter has not saved with random numbers."""
        for parameter, module in VOCABULARY_MODULES.items():
            whole = self._whole.get(parameter)
            known = whole.shape[0] if whole else self._base.vocab_size
            trained = {token for token in self._token_ids.get(parameter, ()) if token >= known}
            if known + len(trained) < self.config.vocab_size:
                raise MoekitError(
                    f"{self.files.name} adds tokens, but has not saved their rows of {module}. "
                    "Save the resized base model, and use it as -m BASE with --adapter."
                )

    def _take_layer_tensors(self) -> dict[str, list[list[TensorSpan]]]:
        """For each parameter with a saved tensor, its parts. Those not saved have no name."""
        if not self._unused:
            return {}
        shapes = {name: tensor.shape for name, tensor in self._unused.items()}
        finder, found = _PartialNameMapper(self.config, shapes, self.files.name), {}
        for name, spec in parameter_specs(self.config).items():
            matrices = finder.find_spans(spec)
            if any(part.tensor_name for parts in matrices for part in parts):
                found[name] = matrices
        if finder.unused:
            raise self.files.mismatch_error([*finder.unused], self._base_name)
        return found


class _PartialNameMapper(NameMapper):
    """Finds the tensors that an adapter has saved. The span of any other has no name."""

    def _find_span(self, spec: ParamSpec, matrix: int, part: Part) -> TensorSpan:
        span = super()._find_span(spec, matrix, part)
        return span._replace(tensor_name=span.tensor_name and OWN + span.tensor_name)

    def _handle_missing(self, spec: ParamSpec, matrix: int, part: Part) -> TensorSpan:
        return TensorSpan("", 0, len(part.rows))


class AdaptedCheckpoint(Checkpoint):
    """A base model's checkpoint, read with an adapter's saved weights in their places."""

    def __init__(self, base: Checkpoint, saved: AdapterSavedWeights) -> None:
        self.unadapted, self._saved = base, saved
        self.config, self.changed_parameters = saved.config, saved.parameters
        self.specs = parameter_specs(saved.config)
        self.name, self.short_name = base.name, f"{base.short_name}-{saved.files.short_name}"
        self.tensor_infos, self.spans = (
            {**base.tensor_infos, **saved.tensor_infos},
            saved.get_spans(base.spans),
        )
        self.paths = [saved.files.config_path, saved.files.weights_path, *base.paths]
        self.quant_types = saved.unchanged_quant_types(base.quant_types)
        self.shard_columns, self.is_bf16 = {}, base.is_bf16

    def read(self, band: RowSlice) -> np.ndarray:
        if (update := self._saved.updates.get(band.parameter)) is None:
            return super().read(band)
        pieces = [stored.to_float32(rows) for stored, rows in self._iter_raw_rows(band)]
        nothing = np.empty((0, self._saved.config.hidden_size), np.float32)
        return update.applied(np.concatenate([nothing, *pieces]), band)

    def read_blocks(self, band: RowSlice, kind: str) -> QuantizedMatrix:
        if band.parameter not in self._saved.updates:
            return super().read_blocks(band, kind)
        from moekit.quant.rtn import quantize  # imports Numba: never in a warm start

        return quantize(self.read(band), kind)

    @cached_property
    def checksum(self) -> str:
        digest = hashlib.sha256(self.base.checksum.encode())
        for path in (self._saved.files.config_path, self._saved.files.weights_path):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:20]
