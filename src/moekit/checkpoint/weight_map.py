"""The weight map, which says where each parameter lies among a checkpoint's stored tensors."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from moekit.checkpoint.families import get_tensor_names, standardize_name
from moekit.checkpoint.tensor_info import TensorInfo
from moekit.checkpoint.tensor_layouts import (
    GGUF,
    LAYOUTS,
    TensorLayout,
    get_gguf_name,
    interleaves_rope,
)
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.specs import ParamSpec, Part, Role
from moekit.model.transformer import parameter_specs
from moekit.quant import Shape
from moekit.quant.formats import BLOCK_FORMATS, GGML_TO_QUANT_TYPE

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


class WeightMap:
    """Maps every parameter to spans of stored tensors, and checks that no tensor is left over.

    `spans[name][matrix][part]` holds the rows of one part of one matrix of a parameter.
    """

    def __init__(
        self, config: ModelConfig, tensor_infos: Mapping[str, TensorInfo], model_name: str
    ) -> None:
        shapes = {name: info.shape for name, info in tensor_infos.items()}
        mapper = NameMapper(config, shapes, model_name)
        self.tensor_infos = tensor_infos
        self.specs = parameter_specs(config)
        self.spans = {name: mapper.find_spans(spec) for name, spec in self.specs.items()}
        mapper.check_all_used()

    def get_stored_dtypes(self, parameter: str) -> set[str]:
        return {
            self.tensor_infos[span.tensor_name].dtype
            for spans in self.spans[parameter]
            for span in spans
        }

    @cached_property
    def quant_types(self) -> dict[str, str]:
        """The `quant_type` of each parameter that can stay in the four bits that it is stored in.

        All of such a parameter's tensors have the same type, and it is not the embedding.
        """
        quant_types = {}
        for name, spec in self.specs.items():
            dtypes = self.get_stored_dtypes(name)
            quant_type, *others = {GGML_TO_QUANT_TYPE.get(dtype, "q8") for dtype in dtypes}
            is_4bit = not others and BLOCK_FORMATS[quant_type].bits == 4
            if is_4bit and spec.role is not Role.EMBEDDING:
                quant_types[name] = quant_type
        return quant_types


class NameMapper:
    """Matches parameters to tensors, and checks that each tensor has the right shape and a use."""

    def __init__(self, config: ModelConfig, shapes: Mapping[str, Shape], model_name: str) -> None:
        self._config = config
        self._shapes = shapes
        self._model_name = model_name
        layouts = TensorLayout(get_tensor_names(config.family)), *LAYOUTS
        self._layouts = [(each, interleaves_rope(config.family, each)) for each in layouts]
        self._stored_names: dict[str, str] = {}  # Its keys are spelled as in the layouts' tables.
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
        """Yield the place of these rows in each layout that has a name for the parameter."""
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
                    first_row += matrix * num_rows
                    shape = (spec.shape[0], *shape)
                head_dim = part.rope_head_dim if is_interleaved else 0
                yield Candidate(TensorSpan(name, first_row, len(part.rows), head_dim), shape)

    def _handle_missing(self, spec: ParamSpec, matrix: int, part: Part) -> TensorSpan:
        """Raise an error that names the missing tensor as this checkpoint would."""
        names = [span.tensor_name for span, _ in self._iter_candidates(spec, matrix, part)]
        expected = self._spell_like_siblings(names) or names[0]
        if GGUF.names["embedding"] in self._shapes and expected == names[0]:
            expected = get_gguf_name(spec).format(part=part.name)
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
