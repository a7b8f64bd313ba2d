"""What a user would run on a GPU without moekit."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers

from moekit.config import ModelConfig


def random_experts(c: ModelConfig, device: torch.device) -> list[torch.Tensor]:
    return [
        torch.empty(c.num_experts, *shape, dtype=torch.bfloat16, device=device).normal_(0, 0.02)
        for shape in (
            (2 * c.moe_intermediate_size, c.hidden_size),
            (c.hidden_size, c.moe_intermediate_size),
        )
    ]


def grouped_experts(
    c: ModelConfig, router: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Routing, a sort and two `grouped_mm` calls, with no wait for the host."""
    experts = torch.arange(c.num_experts, device=router.device)

    def layer(x: torch.Tensor) -> torch.Tensor:
        logits, ids = F.linear(x.float(), router).topk(c.top_k)
        ids, order = ids.flatten().sort()
        ends = torch.searchsorted(ids, experts, right=True, out_int32=True)
        gate, up = F.grouped_mm(x[order // c.top_k], gate_up.mT, offs=ends).chunk(2, -1)
        y = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)
        y = torch.empty_like(y).index_copy_(0, order, y).view(len(x), c.top_k, -1)
        return (y * logits.softmax(-1).to(y.dtype)[..., None]).sum(1)

    return layer


def transformers_config(c: ModelConfig) -> transformers.PreTrainedConfig:
    """It has no DeepSeekMoE, so that shape runs as Qwen2-MoE."""
    fields = {
        "vocab_size": c.vocab_size,
        "hidden_size": c.hidden_size,
        "num_hidden_layers": c.num_layers,
        "num_attention_heads": c.num_heads,
        "num_key_value_heads": c.num_kv_heads,
        "num_experts_per_tok": c.top_k,
        "tie_word_embeddings": c.tie_word_embeddings,
    }
    if c.shared_intermediate_size:
        return transformers.Qwen2MoeConfig(
            num_experts=c.num_experts,
            moe_intermediate_size=c.moe_intermediate_size,
            shared_expert_intermediate_size=c.shared_intermediate_size,
            intermediate_size=c.intermediate_size,
            mlp_only_layers=list(c.dense_layers),
            **fields,
        )
    fields |= {"num_local_experts": c.num_experts, "intermediate_size": c.moe_intermediate_size}
    return transformers.AutoConfig.for_model(c.family, **fields)


class Transformers:
    """In bf16."""

    def __init__(self, c: ModelConfig, device: torch.device) -> None:
        config = transformers_config(c)
        with device:
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self.model.eval().get_input_embeddings().weight.data.normal_(0, 50)  # as in moekit's

    @torch.no_grad()
    def prefill(self, tokens: int) -> float:
        ids = self._prompt(tokens)
        return tokens / _seconds(lambda: self.model(ids, logits_to_keep=1).logits)

    def compiled_decode(self, tokens: int) -> float:
        """A static cache makes `generate` compile its step into CUDA graphs."""
        ids = self._prompt(8)
        options = {
            "min_new_tokens": tokens,
            "max_new_tokens": tokens,
            "do_sample": True,
            "top_k": 0,
        }
        return tokens / _seconds(
            lambda: self.model.generate(ids, cache_implementation="static", **options)
        )

    def _prompt(self, tokens: int) -> torch.Tensor:
        return torch.randint(3, self.model.config.vocab_size, (1, tokens), device=self.model.device)


def _seconds(call: Callable[[], torch.Tensor]) -> float:
    """The best of four, of which the first two may compile."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        call().cpu()
        times.append(time.perf_counter() - start)
    return min(times)
