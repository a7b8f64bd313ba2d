"""Finds each of the model's parameters among a checkpoint's tensors."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from moekit.checkpoint.families import get_tensor_names, standardize_name
from moekit.checkpoint.tensor_layouts import GGUF, LAYOUTS, TensorLayout, interleaves_rope
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.specs import ParamSpec, Part, Role
from moekit.quant import Shape

REDUNDANT_TENSORS = re.compile(
    r".*rotary_emb\.inv_freq|rope_freqs\.weight|lm_head\.weight|output\.weight"
)
"""A checkpoint may store RoPE's frequencies and a tied LM head, which the model does not need."""


class TensorSpan(NamedTuple):
    """Consecutive rows of a stored tensor, counted as if its leading axes were flattened."""

    tensor_name: str
    first_row: int
    num_rows: int
    interleaved_head_dim: int = 0  # This is set if the pairs that RoPE rotates are neighbours.


class Candidate(NamedTuple):
    """Where one layout would keep some rows, and the shape that its tensor would have."""

    span: TensorSpan
    shape: Shape


class NameMapper:
    """Matches parameters to tensors, and checks that each tensor has the right shape and a use."""

    def __init__(self, config: ModelConfig, shapes: Mapping[str, Shape], model_name: str) -> None:
        self._config, self._shapes, self._model_name = config, shapes, model_name
        layouts = TensorLayout(get_tensor_names(config.family)), *LAYOUTS
        self._layouts = [(each, interleaves_rope(config.family, each)) for each in layouts]
        self._stored_names: dict[str, str] = {}
        for stored in shapes:
            name = re.sub(r"^blk", "layers", stored.removeprefix("model."))
            self._stored_names |= {name: stored, standardize_name(config.family, name): stored}
        self.unused = {name for name in shapes if not REDUNDANT_TENSORS.fullmatch(name)}

    def find_spans(self, spec: ParamSpec) -> list[list[TensorSpan]]:
        """Return the span of each part of each of a parameter's matrices."""
        num_matrices = spec.shape[0] if len(spec.shape) == 3 else 1
        return [
            [self._find_span(spec, matrix, part) for part in spec.parts]
            for matrix in range(num_matrices)
        ]

    def check_all_used(self) -> None:
        if self.unused:
            raise MoekitError(
                f"{self._model_name} has {len(self.unused)} tensor(s) that its config has no place "
                f"for, such as {min(self.unused)}. Check that the config belongs to the weights."
            )

    def _find_span(self, spec: ParamSpec, matrix: int, part: Part) -> TensorSpan:
        for span, shape in self._iter_candidates(spec, matrix, part):
            if (stored := self._stored_names.get(span.tensor_name)) is None:
                continue
            if self._shapes[stored] != shape:
                raise MoekitError(
                    f"{self._model_name}: {stored} is {list(self._shapes[stored])}, but the config "
                    f"implies {list(shape)}. Check that the config belongs to the weights."
                )
            self.unused.discard(stored)
            return span._replace(tensor_name=stored)
        return self._handle_missing(spec, matrix, part)

    def _iter_candidates(self, spec: ParamSpec, matrix: int, part: Part) -> Iterator[Candidate]:
        keys = [spec.key]
        if spec.role is Role.EMBEDDING and self._config.tie_word_embeddings:
            keys.append("head")  # A tied pair may be stored under either name.
        for key in keys:
            for layout, is_interleaved in self._layouts:
                if (pattern := layout.names.get(key)) is None:
                    continue
                part_name = layout.part_names.get(part.name, part.name)
                name = spec.layer_prefix + pattern.format(part=part_name, expert=matrix)
                is_fused = "{part}" not in pattern
                num_rows = spec.shape[spec.row_axis] if is_fused else len(part.rows)
                first_row = part.rows.start if is_fused else 0
                shape = (num_rows, *spec.shape[spec.row_axis + 1 :])
                if spec.is_routed_expert and "{expert}" not in pattern:
                    first_row, shape = first_row + matrix * num_rows, (spec.shape[0], *shape)
                head_dim = part.rope_head_dim if is_interleaved else 0
                yield Candidate(TensorSpan(name, first_row, len(part.rows), head_dim), shape)

    def _handle_missing(self, spec: ParamSpec, matrix: int, part: Part) -> TensorSpan:
        names = [span.tensor_name for span, _ in self._iter_candidates(spec, matrix, part)]
        expected = self._spell_like_siblings(names) or names[0]
        if GGUF.names["embedding"] in self._shapes and expected == names[0]:
            pattern = GGUF.names.get(spec.key, spec.key)
            expected = spec.layer_prefix.replace("layers", "blk") + pattern.format(part=part.name)
        raise MoekitError(
            f"{self._model_name} lacks the tensor {expected}. "
            "Check that the config belongs to the weights, or download them again."
        )

    def _spell_like_siblings(self, names: list[str]) -> str | None:
        """Spell a missing tensor's name as the checkpoint does in its other layers and experts."""
        index = re.compile(r"(?<=\.)\d+(?=\.)")
        siblings = {index.sub("{}", name): stored for name, stored in self._stored_names.items()}
        for name in names:
            if sibling := siblings.get(index.sub("{}", name)):
                return index.sub("{}", sibling).format(*index.findall(name))
        return None
