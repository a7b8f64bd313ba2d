"""Choosing experts, sorting the choices by expert, and adding up what the experts return."""

import numpy as np

from moekit.backends.cpu.kernel_args import (
    CombineArgs,
    Float32Ptr,
    GroupByExpertArgs,
    RouterLogitsArgs,
    TopKArgs,
)
from moekit.backends.cpu.kernels.intrinsics import cast_ptr, not_null
from moekit.backends.cpu.kernels.registry import kernel_helper, kernel_plan, kernel_work
from moekit.backends.cpu.kernels.rowwise import padded_width, row_ptr
from moekit.backends.cpu.kernels.simd import (
    LANES,
    LOG2_E,
    LOWEST,
    exp2,
    lane_sum,
    load,
    mask_lanes,
    multiply_add,
    sigmoid,
    splat,
    store,
)
from moekit.backends.cpu.layout import MAX_GROUP_ROWS

SCORED_TOKENS = 16
SCORED_EXPERTS = 4


@kernel_helper
def ceil_div(total: int, size: int) -> int:
    return (total + size - 1) // size


@kernel_plan
def plan_router_logits(a: RouterLogitsArgs) -> int:
    return ceil_div(a.x.live[0], SCORED_TOKENS) * ceil_div(a.out.width, SCORED_EXPERTS)


@kernel_work
def router_logits(a: RouterLogitsArgs, task: int, scratch: Float32Ptr) -> None:
    """The router's logits, in float32. The weight has rows of zeros up to a whole panel."""
    quartets, width = ceil_div(a.out.width, SCORED_EXPERTS), padded_width(a.x)
    first, expert = task // quartets * SCORED_TOKENS, task % quartets * SCORED_EXPERTS
    w = a.weight[expert * width :]
    for token in range(first, min(first + SCORED_TOKENS, a.x.live[0])):
        x, out = row_ptr(a.x, token), row_ptr(a.out, token)[expert:]
        s0 = s1 = s2 = s3 = splat(0.0)
        for i in range(0, width, LANES):
            values = load(x, i)
            s0 = multiply_add(values, load(w, i), s0)
            s1 = multiply_add(values, load(w, width + i), s1)
            s2 = multiply_add(values, load(w, 2 * width + i), s2)
            s3 = multiply_add(values, load(w, 3 * width + i), s3)
        out[0], out[1], out[2], out[3] = lane_sum(s0), lane_sum(s1), lane_sum(s2), lane_sum(s3)


@kernel_plan
def plan_top_k(a: TopKArgs) -> int:
    return a.scores.live[0]


@kernel_work
def select_top_k(a: TopKArgs, token: int, scratch: Float32Ptr) -> None:
    """Turn logits into scores, in place, and pick the best. Ids are in range even for NaN."""
    scores, experts = row_ptr(a.scores, token), a.scores.width
    ids, gates = a.ids[token * a.gates.width :], row_ptr(a.gates, token)
    chosen, top, total = a.chosen, scores[0], splat(0.0)
    for expert in range(experts):
        scratch[expert], top = scores[expert], max(top, scores[expert])
    for i in range(0, padded_width(a.scores), LANES):
        logits = load(scores, i)
        values = sigmoid(logits) if a.sigmoid else exp2((logits - top) * LOG2_E)
        values = mask_lanes(values, 0, experts - i, 0.0)
        store(scores, i, values)
        total += values
    for i in range(0, experts, LANES):
        if not a.sigmoid:
            store(scores, i, load(scores, i) / lane_sum(total))
        if not_null(a.bias):
            store(scratch, i, load(scores, i) + load(a.bias, i))

    if not_null(a.rules.picks):
        pick = a.rules.picks[token]
        if pick >= 0:
            rule = a.rules.values[pick * a.rules.stride :]
            chosen = min(int(rule[0]), a.gates.width)
            for expert in range(experts):
                scratch[expert] = LOWEST if rule[1 + expert] else scratch[expert]
    for choice in range(chosen, a.gates.width):
        ids[choice], gates[choice] = -1, 0
    for choice in range(-a.passed_over, chosen):
        best, highest = 0, scratch[0]
        for expert in range(1, experts):
            if scratch[expert] > highest:
                best, highest = expert, scratch[expert]
        ids[max(choice, 0)], scratch[best] = best, LOWEST

    chosen_total = np.float32(1e-37)  # in case every expert that is left has underflowed
    for choice in range(chosen):
        chosen_total += scores[ids[choice]]
    for choice in range(chosen):
        gates[choice] = scores[ids[choice]] / (chosen_total if a.renormalise else np.float32(1))


@kernel_helper
def matrix_of(a: GroupByExpertArgs, choice: int) -> int:
    """The matrix that a choice needs, or -1. A host call may have written any id."""
    expert = a.ids[choice] if not_null(a.ids) else 0
    if not 0 <= expert < a.experts:
        return -1
    matrix = a.slots[expert] if not_null(a.slots) else expert
    return matrix if 0 <= matrix < a.matrices else -1


@kernel_plan
def plan_group_by_expert(a: GroupByExpertArgs) -> int:
    return 1


@kernel_work
def group_by_expert(a: GroupByExpertArgs, task: int, scratch: Float32Ptr) -> None:
    """A counting sort, with each matrix's rows cut into even groups."""
    cursors, choices = cast_ptr(scratch, np.int64), a.live[0] * a.chosen
    for matrix in range(a.matrices):
        cursors[matrix] = 0
    for choice in range(choices):
        a.out.places[choice] = matrix = matrix_of(a, choice)
        if matrix >= 0:
            cursors[matrix] += 1

    groups = first = 0
    for matrix in range(a.matrices):
        rows, cursors[matrix] = cursors[matrix], first
        for left in range(ceil_div(rows, MAX_GROUP_ROWS), 0, -1):
            entry, taken = a.out.table[3 * groups :], rows // left
            entry[0], entry[1], entry[2] = matrix, first, taken
            groups, first, rows = groups + 1, first + taken, rows - taken
    a.out.total[0] = groups

    for choice in range(choices):
        matrix = a.out.places[choice]
        if matrix >= 0:
            a.out.places[choice] = cursors[matrix]
            a.out.sources[cursors[matrix]] = choice // a.chosen
            cursors[matrix] += 1


@kernel_plan
def plan_combine(a: CombineArgs) -> int:
    return a.out.live[0]


@kernel_work
def combine(a: CombineArgs, token: int, scratch: Float32Ptr) -> None:
    """A panel of columns at a time, so that the choices' rows stream in side by side."""
    out, onto, gates = row_ptr(a.out, token), row_ptr(a.onto, token), row_ptr(a.gates, token)
    places = a.places[token * a.chosen :]
    for i in range(0, padded_width(a.out), 2 * LANES):
        left = right = splat(0.0)
        if not_null(a.onto.values):
            left, right = load(onto, i), load(onto, i + LANES)
        for choice in range(a.chosen):
            if places[choice] >= 0:
                gate = gates[choice] if not_null(a.gates.values) else np.float32(1)
                output = row_ptr(a.outputs, places[choice])
                left = multiply_add(load(output, i), gate, left)
                right = multiply_add(load(output, i + LANES), gate, right)
        store(out, i, left)
        store(out, i + LANES, right)
