"""Small random checkpoints of every family. transformers writes them, and is also the oracle."""

import json
import shutil
from importlib.resources import files

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
REASONING_TEMPLATE = (
    "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}"
    "<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}<assistant>{{ '<think>\n' if enable_thinking is true }}"
    "{{ '<think></think>' if enable_thinking is false }}"
)
BASE_CONFIG = {
    "vocab_size": 211,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
}
FINE_GRAINED_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
FAMILIES = {
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "deepseek": FINE_GRAINED_EXPERTS
    | {"shared_expert_intermediate_size": 80, "mlp_only_layers": (0,)},
    "deepseek_v2": {
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "n_shared_experts": 2,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": None,
        "kv_lora_rank": 44,
        "qk_nope_head_dim": 20,
        "qk_rope_head_dim": 24,
        "v_head_dim": 28,
        "rope_scaling": {
            "type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 64,
            "beta_fast": 4.0,
            "mscale": 1.0,
            "mscale_all_dim": 0.707,
        },
    },
    "granitemoe": {
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 3, "clip_qkv": 1.5},
    "qwen2_moe": FINE_GRAINED_EXPERTS | {"shared_expert_intermediate_size": 72},
    "qwen3_moe": FINE_GRAINED_EXPERTS | {"head_dim": 40, "norm_topk_prob": True},
    "mistral": {"sliding_window": 16},
    "llama": {"attention_bias": True},
}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"enum": [1, 7]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {
    "type": "function",
    "function": {"name": "get_weather", "description": "Get a city's weather", "parameters": CITY},
}


def mistral_tokenizer(name):
    """Return the path of one of the SentencePiece models that come with mistral-common."""
    return files("mistral_common") / "data" / name


def random_token_ids(count, seed=0, vocab_size=211):
    """Return random token ids, none of which is a special token."""
    return np.random.default_rng(seed).integers(3, vocab_size, count).tolist()


def relative_error(logits, expected):
    """Return the largest difference, as a fraction of the expected values' range."""
    return ((logits - expected).abs().max() / (expected.max() - expected.min())).item()


def edit_json(path, *removed, **changed):
    """Remove and change fields in a JSON file."""
    fields = json.loads(path.read_text()) | changed
    path.write_text(json.dumps({key: value for key, value in fields.items() if key not in removed}))


def edit_tensors(folder, change):
    """Rewrite a checkpoint. `change` returns new tensors, or changes the given ones in place."""
    tensors = load_file(folder / "model.safetensors", backend="pread")
    save_file(change(tensors) or tensors, folder / "model.safetensors")


class SmallModel:
    """A random model saved in `folder`, with transformers' own module as `oracle`."""

    def __init__(self, folder, family, **config):
        self.folder = folder
        fields = json.loads(json.dumps(BASE_CONFIG | FAMILIES[family] | config))
        torch.manual_seed(0)
        model_type = "qwen2_moe" if family == "deepseek" else family
        config = transformers.AutoConfig.for_model(model_type, **fields)
        self.oracle = transformers.AutoModelForCausalLM.from_config(config).eval()
        self.oracle.set_experts_implementation("eager")
        for name, weight in self.oracle.named_parameters():
            mean, std = (1, 0.2) if "norm" in name else (0, 0.1)
            weight.data.normal_(mean, std)
            if family == "deepseek" and ("bias" in name or "shared_expert_gate" in name):
                weight.data.zero_()
        self.oracle.save_pretrained(folder)
        if family == "deepseek":
            self._rewrite_as_deepseek(fields)

    @torch.no_grad()
    def logits(self, ids):
        return self.oracle(torch.tensor([ids])).logits[0]

    def copy(self, target):
        return shutil.copytree(self.folder, target / "copy")

    def add_tokenizer(self):
        shutil.copy(mistral_tokenizer("tokenizer.model.v1"), self.folder / "tokenizer.model")
        (self.folder / "chat_template.jinja").write_text(TEMPLATE)

    def add_reasoning_tokenizer(self):
        """Add a tokenizer with Qwen3's reasoning and tool-call tokens, and a template for them."""
        self.add_tokenizer()
        (self.folder / "chat_template.jinja").write_text(REASONING_TEMPLATE)
        added = {32000 + i: {"content": m, "special": False} for i, m in enumerate(MARKERS)}
        (self.folder / "tokenizer_config.json").write_text(
            json.dumps({"added_tokens_decoder": added})
        )

    def _rewrite_as_deepseek(self, fields):
        """Qwen2-MoE with no biases and a shared gate stuck at one half is a DeepSeekMoE."""
        edit_tensors(
            self.folder,
            lambda tensors: {
                name.replace("shared_expert.", "shared_experts."): (
                    weight / 2 if "shared_expert.down" in name else weight
                )
                for name, weight in tensors.items()
                if "bias" not in name and "shared_expert_gate" not in name
            },
        )
        config = fields | {
            "model_type": "deepseek",
            "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekForCausalLM"},
            "n_routed_experts": fields.pop("num_experts"),
            "n_shared_experts": 2,
            "first_k_dense_replace": len(fields["mlp_only_layers"]),
        }
        (self.folder / "config.json").write_text(json.dumps(config))
        edit_json(self.folder / "config.json", "num_experts", "mlp_only_layers")
        (self.folder / "modeling_deepseek.py").write_text("raise SystemExit('remote code ran')")
