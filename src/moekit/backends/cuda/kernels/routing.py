"""From a router's logits to its choices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.ops.batch import RoutingOverride
from moekit.ops.interface import Routing
from moekit.ops.specs import RouterSpec

TOKENS = 4


def select_experts(
    logits: Tensor,
    spec: RouterSpec,
    bias: Tensor | None,
    steering: RoutingOverride | None,
    live: Tensor | None,
) -> Routing:
    """Rows from `live` on are padding, and choose nobody."""
    (tokens, experts), most, rules, picks = logits.shape, spec.top_k, None, None
    if steering:
        most, rules = (
            max(spec.top_k, steering.max_top_k),
            steering.rules[:, steering.layer].contiguous(),
        )
        picks = steering.rule_indices
    ids, gates = logits.new_empty(tokens, most, dtype=torch.int64), logits.new_empty(tokens, most)
    scores = torch.empty_like(logits)
    _choose[(triton.cdiv(tokens, TOKENS),)](
        logits, bias, rules, picks, ids, gates, scores, live, tokens, EXPERTS=experts,
        CHOSEN=spec.top_k, MOST=most, SIGMOID=spec.scoring == "sigmoid", RENORMALISE=spec.renormalize,
        TOKENS=TOKENS, ALL_EXPERTS=triton.next_power_of_2(experts),
        ALL_CHOSEN=triton.next_power_of_2(most), PASSED_OVER=spec.skip_top_k,
    )  # fmt: skip
    return Routing(ids, gates, scores)


@triton.jit(do_not_specialize=["tokens"])
def _choose(
    table: tl.tensor, bias: tl.tensor, rules: tl.tensor, picks: tl.tensor, ids_out: tl.tensor,
    gates_out: tl.tensor, scores_out: tl.tensor, live: tl.tensor, tokens: tl.tensor,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, MOST: tl.constexpr, SIGMOID: tl.constexpr,
    RENORMALISE: tl.constexpr, TOKENS: tl.constexpr, ALL_EXPERTS: tl.constexpr,
    ALL_CHOSEN: tl.constexpr, PASSED_OVER: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    experts, choices = tl.arange(0, ALL_EXPERTS)[None, :], tl.arange(0, ALL_CHOSEN)[None, :]
    inside = (rows < tokens) & (experts < EXPERTS)
    logits = tl.load(table + rows * EXPERTS + experts, inside, -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    tl.store(scores_out + rows * EXPERTS + experts, scores, inside)
    merits = logits if bias is None else scores + tl.load(bias + experts, experts < EXPERTS)

    left = inside if live is None else inside & (rows < tl.load(live))
    count = tl.full((TOKENS, 1), CHOSEN, tl.int32)
    if picks is not None:
        pick = tl.load(picks + rows, rows < tokens, -1)
        rule = rules + pick * (1 + EXPERTS)
        count = tl.load(rule, pick >= 0, CHOSEN).to(tl.int32)
        left &= tl.load(rule + 1 + experts, inside & (pick >= 0), 0) == 0
    ids = tl.full((TOKENS, ALL_CHOSEN), -1, tl.int32)
    gates = tl.zeros((TOKENS, ALL_CHOSEN), tl.float32)
    for choice in tl.static_range(-PASSED_OVER, MOST):
        left &= count > choice
        highest = tl.max(tl.where(left, merits, -float("inf")), 1, keep_dims=True)
        best = tl.min(tl.where(left & (merits == highest), experts, ALL_EXPERTS), 1, keep_dims=True)
        gate = tl.sum(tl.where(experts == best, scores, 0.0), 1, keep_dims=True)
        ids = tl.where((choices == choice) & (best < EXPERTS), best, ids)
        gates = tl.where(choices == choice, gate, gates)
        left &= experts != best
    if RENORMALISE:
        gates /= tl.maximum(tl.sum(gates, 1, keep_dims=True), 1e-30)
    kept = (rows < tokens) & (choices < MOST)
    tl.store(ids_out + rows * MOST + choices, ids, kept)
    tl.store(gates_out + rows * MOST + choices, gates, kept)
