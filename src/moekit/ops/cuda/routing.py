"""From a router's logits to its choices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.ops.interface import Routing, Scoring

TOKENS = 4


def choose(
    logits: Tensor, chosen: int, scoring: Scoring, renormalise: bool, live: Tensor | None
) -> Routing:
    """Turns `logits` into the scores. Rows from `live` on are padding, and choose nobody."""
    tokens, experts = logits.shape
    ids, gates = (
        logits.new_empty(tokens, chosen, dtype=torch.int64),
        logits.new_empty(tokens, chosen),
    )
    _choose[(triton.cdiv(tokens, TOKENS),)](
        logits, ids, gates, live, tokens, EXPERTS=experts, CHOSEN=chosen,
        SIGMOID=scoring == "sigmoid", RENORMALISE=renormalise, TOKENS=TOKENS,
        ALL_EXPERTS=triton.next_power_of_2(experts), ALL_CHOSEN=triton.next_power_of_2(chosen),
    )  # fmt: skip
    return Routing(ids, gates, logits)


@triton.jit(do_not_specialize=["tokens"])
def _choose(
    table: tl.tensor, ids_out: tl.tensor, gates_out: tl.tensor, live: tl.tensor, tokens: tl.tensor,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, SIGMOID: tl.constexpr, RENORMALISE: tl.constexpr,
    TOKENS: tl.constexpr, ALL_EXPERTS: tl.constexpr, ALL_CHOSEN: tl.constexpr,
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
    tl.store(table + rows * EXPERTS + experts, scores, inside)

    left = inside if live is None else inside & (rows < tl.load(live))
    ids = tl.full((TOKENS, ALL_CHOSEN), -1, tl.int32)
    gates = tl.zeros((TOKENS, ALL_CHOSEN), tl.float32)
    for choice in tl.static_range(CHOSEN):
        highest = tl.max(tl.where(left, logits, -float("inf")), 1, keep_dims=True)
        best = tl.min(tl.where(left & (logits == highest), experts, ALL_EXPERTS), 1, keep_dims=True)
        gate = tl.sum(tl.where(experts == best, scores, 0.0), 1, keep_dims=True)
        ids = tl.where((choices == choice) & (best < EXPERTS), best, ids)
        gates = tl.where(choices == choice, gate, gates)
        left &= experts != best
    if RENORMALISE:
        gates /= tl.maximum(tl.sum(gates, 1, keep_dims=True), 1e-30)
    kept = (rows < tokens) & (choices < CHOSEN)
    tl.store(ids_out + rows * CHOSEN + choices, ids, kept)
    tl.store(gates_out + rows * CHOSEN + choices, gates, kept)
