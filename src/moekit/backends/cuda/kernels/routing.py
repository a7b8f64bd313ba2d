"""The fused top-k routing kernel, which turns a router's logits into expert ids and gates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.ops.batch import RoutingOverride
from moekit.ops.interface import Routing
from moekit.ops.specs import RouterSpec

TOKENS_PER_PROGRAM = 4


def select_experts(
    logits: Tensor,
    spec: RouterSpec,
    bias: Tensor | None,
    override: RoutingOverride | None,
    num_actual_tokens: Tensor | None,
) -> Routing:
    """Select each token's top-k experts. Rows from `num_actual_tokens` on get the id -1."""
    num_tokens, num_experts = logits.shape
    max_top_k = spec.top_k
    rules = rule_indices = None
    if override:
        max_top_k = max(spec.top_k, override.max_top_k)
        rules = override.rules[:, override.layer].contiguous()
        rule_indices = override.rule_indices
    ids = logits.new_empty(num_tokens, max_top_k, dtype=torch.int64)
    gates = logits.new_empty(num_tokens, max_top_k)
    scores = torch.empty_like(logits)
    _select_experts_kernel[(triton.cdiv(num_tokens, TOKENS_PER_PROGRAM),)](
        logits, bias, rules, rule_indices, ids, gates, scores, num_actual_tokens, num_tokens,
        NUM_EXPERTS=num_experts, TOP_K=spec.top_k, MAX_TOP_K=max_top_k, SKIP_TOP_K=spec.skip_top_k,
        SIGMOID=spec.scoring == "sigmoid", RENORMALIZE=spec.renormalize, BLOCK_M=TOKENS_PER_PROGRAM,
        BLOCK_E=triton.next_power_of_2(num_experts), BLOCK_K=triton.next_power_of_2(max_top_k),
    )  # fmt: skip
    return Routing(ids, gates, scores)


@triton.jit(do_not_specialize=["num_tokens"])
def _select_experts_kernel(
    logits_ptr: tl.tensor, bias_ptr: tl.tensor, rules_ptr: tl.tensor, rule_indices_ptr: tl.tensor,
    ids_ptr: tl.tensor, gates_ptr: tl.tensor, scores_ptr: tl.tensor,
    num_actual_tokens_ptr: tl.tensor, num_tokens: tl.tensor,
    NUM_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, MAX_TOP_K: tl.constexpr,
    SKIP_TOP_K: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    experts = tl.arange(0, BLOCK_E)[None, :]
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    mask = (tokens < num_tokens) & (experts < NUM_EXPERTS)
    logits = tl.load(logits_ptr + tokens * NUM_EXPERTS + experts, mask, -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    tl.store(scores_ptr + tokens * NUM_EXPERTS + experts, scores, mask)
    ranking = logits
    if bias_ptr is not None:
        ranking = scores + tl.load(bias_ptr + experts, experts < NUM_EXPERTS)

    eligible = mask
    if num_actual_tokens_ptr is not None:
        eligible &= tokens < tl.load(num_actual_tokens_ptr)
    top_k = tl.full((BLOCK_M, 1), TOP_K, tl.int32)
    if rule_indices_ptr is not None:
        # A rule holds its top-k, and then a 1 for each expert that it disables.
        rule = tl.load(rule_indices_ptr + tokens, tokens < num_tokens, -1)
        rule_ptrs = rules_ptr + rule * (1 + NUM_EXPERTS)
        top_k = tl.load(rule_ptrs, rule >= 0, TOP_K).to(tl.int32)
        eligible &= tl.load(rule_ptrs + 1 + experts, mask & (rule >= 0), 0) == 0

    ids = tl.full((BLOCK_M, BLOCK_K), -1, tl.int32)
    gates = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    # Each iteration removes the best expert that is left. While `k` is negative, it is discarded.
    for k in tl.static_range(-SKIP_TOP_K, MAX_TOP_K):
        eligible &= top_k > k
        highest = tl.max(tl.where(eligible, ranking, -float("inf")), 1, keep_dims=True)
        tied = tl.where(eligible & (ranking == highest), experts, BLOCK_E)
        best = tl.min(tied, 1, keep_dims=True)
        gate = tl.sum(tl.where(experts == best, scores, 0.0), 1, keep_dims=True)
        ids = tl.where((offs_k == k) & (best < NUM_EXPERTS), best, ids)
        gates = tl.where(offs_k == k, gate, gates)
        eligible &= experts != best
    if RENORMALIZE:
        gates /= tl.maximum(tl.sum(gates, 1, keep_dims=True), 1e-30)
    out_mask = (tokens < num_tokens) & (offs_k < MAX_TOP_K)
    tl.store(ids_ptr + tokens * MAX_TOP_K + offs_k, ids, out_mask)
    tl.store(gates_ptr + tokens * MAX_TOP_K + offs_k, gates, out_mask)
