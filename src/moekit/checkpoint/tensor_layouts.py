"""The names that each checkpoint format gives to the standard decoder's tensors.

The tables are keyed by `ParamSpec.key`, and leave out each layer's prefix. A name with `{part}`
stands for one tensor for each part of a fused parameter, and a name with `{expert}` for one tensor
for each expert. A family lists its differences in its own file.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from moekit.checkpoint.families import get_family, get_tensor_names
from moekit.model.specs import ParamSpec, Role


@dataclass(frozen=True)
class TensorLayout:
    """One way to name the tensors. A checkpoint may mix several, as each table can be partial."""

    names: Mapping[str, str]
    part_names: Mapping[str, str] = field(default_factory=dict)  # These differ from `Part.name`.


TRANSFORMERS = TensorLayout(
    {
        "embedding": "embed_tokens.weight",
        "norm.weight": "norm.weight",
        "head": "lm_head.weight",
        "attention_norm.weight": "input_layernorm.weight",
        "attention.qkv.weight": "self_attn.{part}_proj.weight",
        "attention.qkv.bias": "self_attn.{part}_proj.bias",
        "attention.out.weight": "self_attn.o_proj.weight",
        "attention.out.bias": "self_attn.o_proj.bias",
        "attention.q_norm": "self_attn.q_norm.weight",
        "attention.k_norm": "self_attn.k_norm.weight",
        "ffn_norm.weight": "post_attention_layernorm.weight",
        "ffn.gate_up": "mlp.{part}_proj.weight",
        "ffn.down": "mlp.down_proj.weight",
        "ffn.router.weight": "mlp.gate.weight",
        "ffn.router.bias": "mlp.gate.e_score_correction_bias",
        "ffn.experts.gate_up": "mlp.experts.{expert}.{part}_proj.weight",
        "ffn.experts.down": "mlp.experts.{expert}.down_proj.weight",
        "ffn.shared.gate_up": "mlp.shared_experts.{part}_proj.weight",
        "ffn.shared.down": "mlp.shared_experts.down_proj.weight",
        "ffn.shared_router.weight": "mlp.shared_expert_gate.weight",
        "hashes": "mlp.hashes.weight",
    }
)

TRANSFORMERS_STACKED = TensorLayout(
    {"ffn.experts.gate_up": "mlp.experts.gate_up_proj", "ffn.experts.down": "mlp.experts.down_proj"}
)
"""transformers 5 holds the experts like this in memory, so PEFT targets these names."""

MISTRAL = TensorLayout(
    {
        "embedding": "tok_embeddings.weight",
        "head": "output.weight",
        "attention_norm.weight": "attention_norm.weight",
        "attention.qkv.weight": "attention.w{part}.weight",
        "attention.out.weight": "attention.wo.weight",
        "ffn_norm.weight": "ffn_norm.weight",
        "ffn.gate_up": "feed_forward.w{part}.weight",
        "ffn.down": "feed_forward.w2.weight",
        "ffn.router.weight": "feed_forward.gate.weight",
        "ffn.experts.gate_up": "feed_forward.experts.{expert}.w{part}.weight",
        "ffn.experts.down": "feed_forward.experts.{expert}.w2.weight",
    },
    part_names={"gate": "1", "up": "3"},
)

GGUF = TensorLayout(
    {
        "embedding": "token_embd.weight",
        "norm.weight": "output_norm.weight",
        "head": "output.weight",
        "attention_norm.weight": "attn_norm.weight",
        "attention.qkv.weight": "attn_{part}.weight",
        "attention.qkv.bias": "attn_{part}.bias",
        "attention.out.weight": "attn_output.weight",
        "attention.out.bias": "attn_output.bias",
        "attention.q_norm": "attn_q_norm.weight",
        "attention.k_norm": "attn_k_norm.weight",
        "ffn_norm.weight": "ffn_norm.weight",
        "ffn.gate_up": "ffn_{part}.weight",
        "ffn.down": "ffn_down.weight",
        "ffn.router.weight": "ffn_gate_inp.weight",
        "ffn.experts.gate_up": "ffn_{part}_exps.weight",
        "ffn.experts.down": "ffn_down_exps.weight",
        "ffn.shared.gate_up": "ffn_{part}_shexp.weight",
        "ffn.shared.down": "ffn_down_shexp.weight",
        "ffn.shared_router.weight": "ffn_gate_inp_shexp.weight",
    }
)

GGUF_FUSED = TensorLayout(
    {
        "attention.qkv.weight": "attn_qkv.weight",
        "attention.qkv.bias": "attn_qkv.bias",
        "ffn.experts.gate_up": "ffn_gate_up_exps.weight",
    }
)

GGUF_UNSTACKED = TensorLayout(
    {
        "ffn.experts.gate_up": "ffn_{part}.{expert}.weight",
        "ffn.experts.down": "ffn_down.{expert}.weight",
    }
)
"""The first GGUF files of Mixtral have a tensor for each expert."""

GGUF_LAYOUTS = (GGUF, GGUF_FUSED, GGUF_UNSTACKED)
LAYOUTS = (TRANSFORMERS, TRANSFORMERS_STACKED, MISTRAL, *GGUF_LAYOUTS)


def get_transformers_name(model_type: str, spec: ParamSpec, stacked: bool) -> str:
    """Return the pattern of a parameter's full name in transformers, in the standard spelling."""
    names = {**TRANSFORMERS.names, **get_tensor_names(model_type)}
    if stacked:
        names |= TRANSFORMERS_STACKED.names
    name = spec.layer_prefix + names[spec.key]
    return name if spec.role is Role.LM_HEAD else f"model.{name}"


def get_gguf_name(spec: ParamSpec) -> str:
    """Return the pattern of a parameter's full name in GGUF, or its own name if GGUF has none."""
    return spec.layer_prefix.replace("layers", "blk") + GGUF.names.get(spec.key, spec.key)


def interleaves_rope(model_type: str, layout: TensorLayout) -> bool:
    """Return whether the two rows of each pair that RoPE rotates are neighbours in this layout."""
    gguf = get_family(model_type).gguf
    return layout is MISTRAL or (layout in GGUF_LAYOUTS and bool(gguf and gguf.interleaves_rope))
