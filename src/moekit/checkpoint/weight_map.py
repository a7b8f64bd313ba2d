"""Where each of the model's parameters lies among a checkpoint's tensors."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.quant import Shape


def _ffn(ours: str, gguf: str, *theirs: str) -> dict[str, list[str]]:
    """One network's three matrices. A name that ends in `w` is numbered as Mistral does."""
    return {
        f"{ours}.{role}": [
            *(f"{n}{number if n[-1] == 'w' else f'{role}_proj'}.weight" for n in theirs),
            f"ffn_{role}{gguf}.weight",
        ]
        for role, number in (("gate", 1), ("down", 2), ("up", 3))
    }


TENSOR_NAMES = {
    "embedding": ["embed_tokens.weight", "tok_embeddings.weight", "token_embd.weight"],
    "norm.weight": ["norm.weight", "output_norm.weight"],
    "head": ["lm_head.weight", "output.weight"],
    "attention_norm.weight": [
        "input_layernorm.weight",
        "attention_norm.weight",
        "attn_norm.weight",
    ],
    "attention.qkv.weight": [
        "self_attn.{qkv}_proj.weight",
        "attention.w{qkv}.weight",
        "attn_{qkv}.weight",
    ],
    "attention.qkv.bias": ["self_attn.{qkv}_proj.bias", "attn_{qkv}.bias"],
    "attention.out.weight": [
        "self_attn.o_proj.weight",
        "attention.wo.weight",
        "attn_output.weight",
    ],
    "attention.out.bias": ["self_attn.o_proj.bias", "attn_output.bias"],
    "attention.q_norm": ["self_attn.q_norm.weight", "attn_q_norm.weight"],
    "attention.k_norm": ["self_attn.k_norm.weight", "attn_k_norm.weight"],
    "ffn_norm.weight": ["post_attention_layernorm.weight", "ffn_norm.weight"],
    "ffn.router.weight": [
        "mlp.gate.weight",
        "mlp.router.weight",
        "mlp.router.layer.weight",
        "feed_forward.gate.weight",
        "ffn_gate_inp.weight",
    ],
    "ffn.router.bias": ["mlp.gate.e_score_correction_bias"],
    "hashes": ["mlp.hashes.weight"],
    "ffn.shared_router.weight": ["mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"],
    **_ffn("ffn", "", "mlp.", "feed_forward.w"),
    **_ffn("ffn.shared", "_shexp", "mlp.shared_experts.", "mlp.shared_expert."),
    **_ffn(
        "ffn.experts", ".{e}", "mlp.experts.{e}.", "mlp.experts.{e}.w", "feed_forward.experts.{e}.w"
    ),
}
"""Our names, and those of every layout, with GGUF's last.

`model.` is dropped, `block_sparse_moe` is `mlp`, and `blk` is `layers`.
"""

FUSED = ["mlp.experts.gate_up_proj", "mlp.input_linear.weight", "ffn_gate_up_exps.weight"]
"""Each expert has its gate's rows and then its up's."""

STACKED_EXPERT_NAMES = {
    "ffn.experts.gate": [*FUSED, "ffn_gate_exps.weight"],
    "ffn.experts.up": [*FUSED, "ffn_up_exps.weight"],
    "ffn.experts.down": [
        "mlp.experts.down_proj",
        "mlp.output_linear.weight",
        "ffn_down_exps.weight",
    ],
}
"""Layouts with all experts in one tensor."""

GGUF_INTERLEAVED_ROPE_FAMILIES = ("mixtral", "mistral", "llama", "deepseek", "granitemoe")
"""The families whose queries and keys are in Mistral's order there."""

DERIVED = re.compile(r".*rotary_emb\.inv_freq|rope_freqs\.weight|lm_head\.weight|output\.weight")
"""Tensors that a checkpoint may repeat: RoPE's frequencies, and a tied head."""


class TensorSpan(NamedTuple):
    """Rows of a stored tensor, counted as if its leading axes were flattened."""

    tensor_name: str
    first_row: int
    num_rows: int
    interleaved_head_dim: int = 0  # the head size, if RoPE's pairs are neighbours (Mistral's order)


def split_layer_prefix(name: str) -> tuple[str, str]:
    """`layers.3.`, or nothing, and the rest."""
    key = re.sub(r"^layers\.\d+\.", "", name)
    return name.removesuffix(key), key


def get_fused_names(name: str) -> list[str]:
    """The parameters that are multiplied as one with this: a gate and its up projection."""
    stem, _, role = name.rpartition(".")
    return [f"{stem}.gate", f"{stem}.up"] if role in ("gate", "up") else [name]


class NameMapper:
    """Matches parameters to tensors, and checks that each tensor has its shape and a use."""

    def __init__(self, config: ModelConfig, stored: Mapping[str, Shape], model: str) -> None:
        self._config, self._stored, self._model = config, stored, model
        self._by_normalized_name = {
            re.sub(r"^blk", "layers", name.removeprefix("model.")).replace(
                "block_sparse_moe", "mlp"
            ): name
            for name in stored
        }
        self.unused = {name for name in stored if not DERIVED.fullmatch(name)}

    def find_spans(self, name: str, shape: Shape) -> list[list[TensorSpan]]:
        """For each matrix of a parameter (one, unless it is a stack), the rows that make it up."""
        layer, key = split_layer_prefix(name)
        patterns = [layer + pattern for pattern in TENSOR_NAMES[key]]
        if (
            key == "embedding" and self._config.tie_word_embeddings
        ):  # a tied pair may be stored under either name
            patterns += TENSOR_NAMES["head"]
        if "qkv" in key:
            return [[self._projection(layer, key, which, shape) for which in "qkv"]]
        if len(shape) < 3:
            return [[TensorSpan(self._match_tensor(patterns, shape), 0, shape[0])]]
        count, rows, width = shape
        for stack in STACKED_EXPERT_NAMES.get(key, ()):
            if layer + stack in self._by_normalized_name:
                stride = rows * (1 + (stack in FUSED))
                tensor = self._match_tensor([layer + stack], (count, stride, width))
                first = (stride - rows) * key.endswith("up")
                return [
                    [TensorSpan(tensor, expert * stride + first, rows)] for expert in range(count)
                ]
        each = ([pattern.format(e=expert) for pattern in patterns] for expert in range(count))
        return [[TensorSpan(self._match_tensor(names, (rows, width)), 0, rows)] for names in each]

    def check_all_used(self) -> None:
        if self.unused:
            raise MoekitError(
                f"{self._model} has {len(self.unused)} tensor(s) that its config has no place "
                f"for, such as {min(self.unused)}. Check that the config belongs to the weights."
            )

    def _projection(self, layer: str, key: str, which: str, shape: Shape) -> TensorSpan:
        rows, fused = self._config.qkv_rows[which], layer + TENSOR_NAMES[key][-1].format(qkv="qkv")
        if fused in self._by_normalized_name:
            tensor, first = self._match_tensor([fused], shape), rows.start
        else:
            names = [layer + pattern.format(qkv=which) for pattern in TENSOR_NAMES[key]]
            tensor, first = self._match_tensor(names, (len(rows), *shape[1:])), 0
        in_gguf = ".attn_" in tensor and self._config.family in GGUF_INTERLEAVED_ROPE_FAMILIES
        is_interleaved = which != "v" and (in_gguf or "attention.w" in tensor)
        return TensorSpan(tensor, first, len(rows), self._config.head_dim if is_interleaved else 0)

    def _in_this_layout(self, candidates: list[str]) -> str:
        """A missing tensor's name, spelled like its siblings in other layers and experts."""
        index = re.compile(r"(?<=\.)\d+(?=\.)")
        siblings = {
            index.sub("{}", plain): name for plain, name in self._by_normalized_name.items()
        }
        for candidate in candidates:
            if sibling := siblings.get(index.sub("{}", candidate)):
                return index.sub("{}", sibling).format(*index.findall(candidate))
        is_gguf = "token_embd.weight" in self._stored
        return candidates[-1].replace("layers", "blk") if is_gguf else candidates[0]

    def _match_tensor(self, candidates: list[str], shape: Shape) -> str:
        found = [
            self._by_normalized_name[name]
            for name in candidates
            if name in self._by_normalized_name
        ]
        if not found:
            raise MoekitError(
                f"{self._model} lacks the tensor {self._in_this_layout(candidates)}. "
                "Check that the config belongs to the weights, or download them again."
            )
        if self._stored[found[0]] != shape:
            raise MoekitError(
                f"{self._model}: {found[0]} is {list(self._stored[found[0]])}, but the config "
                f"implies {list(shape)}. Check that the config belongs to the weights."
            )
        self.unused.discard(found[0])
        return found[0]
