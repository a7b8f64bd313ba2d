"""The GPU baselines: an expert layer on torch's `grouped_mm`, and models in transformers."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from moekit.config import ModelConfig

ExpertLayer = Callable[[torch.Tensor], torch.Tensor]


def random_experts(config: ModelConfig, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `gate_up` and `down` stacks in bf16."""

    def random_stack(*shape: int) -> torch.Tensor:
        stack = torch.empty(config.num_experts, *shape, dtype=torch.bfloat16, device=device)
        return stack.normal_(0, 0.02)

    gate_up = random_stack(2 * config.moe_intermediate_size, config.hidden_size)
    return gate_up, random_stack(config.hidden_size, config.moe_intermediate_size)


def grouped_mm_experts(
    config: ModelConfig, router: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor
) -> ExpertLayer:
    """Return a layer that routes, sorts and calls `grouped_mm` twice, with no host sync."""
    experts = torch.arange(config.num_experts, device=router.device)

    def layer(x: torch.Tensor) -> torch.Tensor:
        logits, ids = F.linear(x.float(), router).topk(config.top_k)
        ids, order = ids.flatten().sort()
        ends = torch.searchsorted(ids, experts, right=True, out_int32=True)
        gate, up = F.grouped_mm(x[order // config.top_k], gate_up.mT, offs=ends).chunk(2, -1)
        y = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)
        y = torch.empty_like(y).index_copy_(0, order, y).view(len(x), config.top_k, -1)
        return (y * logits.softmax(-1).to(y.dtype)[..., None]).sum(1)

    return layer


def transformers_config(config: ModelConfig) -> transformers.PreTrainedConfig:
    """transformers has no DeepSeekMoE, so that shape runs as Qwen2-MoE."""
    fields: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "num_experts_per_tok": config.top_k,
        "tie_word_embeddings": config.tie_word_embeddings,
    }
    if config.shared_intermediate_size:
        return transformers.Qwen2MoeConfig(
            num_experts=config.num_experts,
            moe_intermediate_size=config.moe_intermediate_size,
            shared_expert_intermediate_size=config.shared_intermediate_size,
            intermediate_size=config.intermediate_size,
            mlp_only_layers=list(config.dense_layers),
            **fields,
        )
    fields |= {
        "num_local_experts": config.num_experts,
        "intermediate_size": config.moe_intermediate_size,
    }
    return transformers.AutoConfig.for_model(config.family, **fields)


class TransformersBaseline:
    """A random transformers model in bf16. Its methods return tokens a second."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        with device:
            self.model = transformers.AutoModelForCausalLM.from_config(
                transformers_config(config), dtype=torch.bfloat16
            )
        # As in moekit's random models, large embeddings send the tokens to different experts.
        self.model.eval().get_input_embeddings().weight.data.normal_(0, 50)

    @torch.no_grad()
    def prefill(self, num_tokens: int) -> float:
        ids = self._random_prompt(num_tokens)
        return num_tokens / _best_seconds(lambda: self.model(ids, logits_to_keep=1).logits)

    def compiled_decode(self, num_tokens: int) -> float:
        """A static cache makes `generate` compile its step into CUDA graphs."""
        ids = self._random_prompt(8)

        def generate() -> torch.Tensor:
            return self.model.generate(
                ids,
                cache_implementation="static",
                min_new_tokens=num_tokens,
                max_new_tokens=num_tokens,
                do_sample=True,
                top_k=0,
            )

        return num_tokens / _best_seconds(generate)

    def _random_prompt(self, length: int) -> torch.Tensor:
        return torch.randint(3, self.model.config.vocab_size, (1, length), device=self.model.device)


def _best_seconds(call: Callable[[], torch.Tensor]) -> float:
    """Return the shortest of four calls, of which the first two may compile."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        call().cpu()
        times.append(time.perf_counter() - start)
    return min(times)
