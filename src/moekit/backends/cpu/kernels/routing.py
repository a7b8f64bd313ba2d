"""MoE routing: the router's logits, top-k, sorting by expert, and combining experts' outputs."""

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
from moekit.backends.cpu.layout import (
    GROUP_FIRST_ROW,
    GROUP_MATRIX,
    GROUP_NUM_ROWS,
    MAX_GROUP_ROWS,
    NUM_GROUP_FIELDS,
)

TOKENS_PER_TASK = 16
EXPERTS_PER_TASK = 4


@kernel_helper
def ceil_div(total: int, size: int) -> int:
    return (total + size - 1) // size


@kernel_plan
def plan_router_logits(args: RouterLogitsArgs) -> int:
    num_token_tiles = ceil_div(args.x.num_rows[0], TOKENS_PER_TASK)
    return num_token_tiles * ceil_div(args.out.width, EXPERTS_PER_TASK)


@kernel_work
def router_logits(args: RouterLogitsArgs, task: int, scratch: Float32Ptr) -> None:
    """Compute one tile of logits in float32. Rows of zeros pad the weight to a whole panel."""
    num_expert_tiles = ceil_div(args.out.width, EXPERTS_PER_TASK)
    width = padded_width(args.x)
    first_token = task // num_expert_tiles * TOKENS_PER_TASK
    first_expert = task % num_expert_tiles * EXPERTS_PER_TASK
    weight = args.weight[first_expert * width :]
    for token in range(first_token, min(first_token + TOKENS_PER_TASK, args.x.num_rows[0])):
        x = row_ptr(args.x, token)
        out = row_ptr(args.out, token)[first_expert:]
        sum0 = sum1 = sum2 = sum3 = splat(0.0)
        for i in range(0, width, LANES):
            values = load(x, i)
            sum0 = multiply_add(values, load(weight, i), sum0)
            sum1 = multiply_add(values, load(weight, width + i), sum1)
            sum2 = multiply_add(values, load(weight, 2 * width + i), sum2)
            sum3 = multiply_add(values, load(weight, 3 * width + i), sum3)
        out[0], out[1] = lane_sum(sum0), lane_sum(sum1)
        out[2], out[3] = lane_sum(sum2), lane_sum(sum3)


@kernel_plan
def plan_top_k(args: TopKArgs) -> int:
    return args.scores.num_rows[0]


@kernel_work
def select_top_k(args: TopKArgs, token: int, ranking: Float32Ptr) -> None:
    """Turn a token's logits into scores in place, and select its top-k experts and their gates.

    Experts are ranked by logit, or by score plus bias. The ids are in range even for NaN.
    """
    num_experts = args.scores.width
    scores = row_ptr(args.scores, token)
    ids = args.ids[token * args.gates.width :]
    gates = row_ptr(args.gates, token)

    max_logit = scores[0]
    for expert in range(num_experts):
        ranking[expert], max_logit = scores[expert], max(max_logit, scores[expert])
    total = splat(0.0)
    for i in range(0, padded_width(args.scores), LANES):
        logits = load(scores, i)
        values = sigmoid(logits) if args.use_sigmoid else exp2((logits - max_logit) * LOG2_E)
        values = mask_lanes(values, 0, num_experts - i, 0.0)
        store(scores, i, values)
        total += values
    for i in range(0, num_experts, LANES):
        if not args.use_sigmoid:
            store(scores, i, load(scores, i) / lane_sum(total))
        if not_null(args.bias):
            store(ranking, i, load(scores, i) + load(args.bias, i))

    top_k = args.top_k
    if not_null(args.rules.rule_indices):
        rule_index = args.rules.rule_indices[token]
        if rule_index >= 0:
            # A rule holds its top-k, and then a flag for each expert that it excludes.
            rule = args.rules.values[rule_index * args.rules.stride :]
            top_k = min(int(rule[0]), args.gates.width)
            for expert in range(num_experts):
                ranking[expert] = LOWEST if rule[1 + expert] else ranking[expert]
    for choice in range(top_k, args.gates.width):
        ids[choice] = -1
        gates[choice] = 0
    for choice in range(-args.skip_top_k, top_k):
        best, highest = 0, ranking[0]
        for expert in range(1, num_experts):
            if ranking[expert] > highest:
                best, highest = expert, ranking[expert]
        ids[max(choice, 0)] = best  # The first real choice overwrites any skipped ones.
        ranking[best] = LOWEST

    gate_sum = np.float32(1e-37)  # Every selected expert's score may have underflowed.
    for choice in range(top_k):
        gate_sum += scores[ids[choice]]
    for choice in range(top_k):
        gates[choice] = scores[ids[choice]] / (gate_sum if args.renormalize else np.float32(1))


@kernel_helper
def get_matrix(args: GroupByExpertArgs, choice: int) -> int:
    """Return the matrix that a choice needs, or -1. A host callback may have written any id."""
    expert = args.ids[choice] if not_null(args.ids) else 0
    if not 0 <= expert < args.num_experts:
        return -1
    matrix = args.expert_map[expert] if not_null(args.expert_map) else expert
    return matrix if 0 <= matrix < args.num_matrices else -1


@kernel_plan
def plan_group_by_expert(args: GroupByExpertArgs) -> int:
    return 1


@kernel_work
def group_by_expert(args: GroupByExpertArgs, task: int, scratch: Float32Ptr) -> None:
    """Counting-sort the choices by matrix, and cut each matrix's rows into groups of even size."""
    out = args.out
    num_choices = args.num_tokens[0] * args.top_k
    cursors = cast_ptr(scratch, np.int64)
    for matrix in range(args.num_matrices):
        cursors[matrix] = 0
    for choice in range(num_choices):
        matrix = get_matrix(args, choice)
        out.sorted_rows[choice] = matrix  # The last loop replaces this with the row.
        if matrix >= 0:
            cursors[matrix] += 1

    num_groups = first_row = 0
    for matrix in range(args.num_matrices):
        rows_left = cursors[matrix]
        cursors[matrix] = first_row
        for groups_left in range(ceil_div(rows_left, MAX_GROUP_ROWS), 0, -1):
            num_rows = rows_left // groups_left
            group = out.table[NUM_GROUP_FIELDS * num_groups :]
            group[GROUP_MATRIX] = matrix
            group[GROUP_FIRST_ROW] = first_row
            group[GROUP_NUM_ROWS] = num_rows
            num_groups += 1
            first_row += num_rows
            rows_left -= num_rows
    out.num_groups[0] = num_groups

    for choice in range(num_choices):
        matrix = out.sorted_rows[choice]
        if matrix >= 0:
            out.sorted_rows[choice] = cursors[matrix]
            out.input_rows[cursors[matrix]] = choice // args.top_k
            cursors[matrix] += 1


@kernel_plan
def plan_combine(args: CombineArgs) -> int:
    return args.out.num_rows[0]


@kernel_work
def combine(args: CombineArgs, token: int, scratch: Float32Ptr) -> None:
    """Sum a token's gated expert outputs a panel at a time, so that they stream in side by side."""
    out = row_ptr(args.out, token)
    add_to = row_ptr(args.add_to, token)
    gates = row_ptr(args.gates, token)
    sorted_rows = args.sorted_rows[token * args.top_k :]
    for i in range(0, padded_width(args.out), 2 * LANES):
        left = right = splat(0.0)
        if not_null(args.add_to.values):
            left, right = load(add_to, i), load(add_to, i + LANES)
        for choice in range(args.top_k):
            if sorted_rows[choice] >= 0:
                gate = gates[choice] if not_null(args.gates.values) else np.float32(1)
                output = row_ptr(args.expert_outputs, sorted_rows[choice])
                left = multiply_add(load(output, i), gate, left)
                right = multiply_add(load(output, i + LANES), gate, right)
        store(out, i, left)
        store(out, i + LANES, right)
