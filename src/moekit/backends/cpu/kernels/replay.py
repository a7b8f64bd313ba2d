"""The work-stealing scheduler that runs a graph's nodes in order, on whichever threads are awake.

A node's tasks are divided into one range for each thread. A thread works through its own range and
then steals from the others'. The thread that finishes the last task plans the next node. There is
no barrier, so a thread that is asleep or descheduled between tasks holds nobody up.
"""

from moekit.backends.cpu.kernel_args import Float32Ptr, ReplayState
from moekit.backends.cpu.kernels.intrinsics import (
    atomic_add,
    atomic_load,
    atomic_store,
    call_int,
    call_void,
    cpu_relax,
)
from moekit.backends.cpu.kernels.registry import entry_point, kernel_helper

STOP, CURRENT, OCCUPANCY = 0, 16, 32
"""These index `sync_state`, whose counters are on separate cache lines.

They hold the end of the segment, the running node, and the number of workers inside the segment.
"""
OPEN = 1 << 32
"""This is added to the occupancy for as long as workers may enter."""

NUM_NODE_FIELDS = 3
PLAN, WORK, ARGS = range(NUM_NODE_FIELDS)
"""These index a node's addresses."""

SPINS_BEFORE_YIELD = 2_000
SPINS_BEFORE_SLEEP = 10_000
NODES_BEFORE_YIELD = 16


@kernel_helper
def spin_once(state: ReplayState, spins: int) -> int:
    """Pause, or yield the core after a long wait. Return the new count of spins."""
    if spins < SPINS_BEFORE_YIELD:
        cpu_relax()
    else:
        call_void(state.sched_yield)
    return spins + 1


@kernel_helper
def advance(state: ReplayState, node: int, scratch: Float32Ptr) -> None:
    """Publish the first node from `node` on that has several tasks, and run any before it."""
    while node < state.sync_state[STOP]:
        plan = state.nodes[NUM_NODE_FIELDS * node + PLAN]
        work = state.nodes[NUM_NODE_FIELDS * node + WORK]
        args = state.nodes[NUM_NODE_FIELDS * node + ARGS]
        num_tasks = call_int(plan, args)
        if num_tasks > 1:
            state.num_tasks[node] = num_tasks
            break
        if num_tasks:
            call_void(work, args, 0, scratch)
        node += 1
    atomic_store(state.sync_state[CURRENT:], node)


@kernel_helper
def run_nodes(state: ReplayState, thread: int, max_nodes: int) -> None:
    """Work on up to `max_nodes` nodes, or until the segment's last node is done."""
    scratch = state.scratch[thread * state.scratch_stride :]
    node = atomic_load(state.sync_state[CURRENT:])
    while node < state.sync_state[STOP] and max_nodes:
        work = state.nodes[NUM_NODE_FIELDS * node + WORK]
        args = state.nodes[NUM_NODE_FIELDS * node + ARGS]
        num_tasks = state.num_tasks[node]
        for offset in range(state.num_threads):
            owner = (thread + offset) % state.num_threads
            first = num_tasks * owner // state.num_threads
            stop = num_tasks * (owner + 1) // state.num_threads
            num_claimed = state.num_claimed[owner * state.claimed_stride + node :]
            num_done = 0
            while first + atomic_load(num_claimed) < stop:
                task = first + atomic_add(num_claimed, 1)
                if task < stop:
                    call_void(work, args, task, scratch)
                    num_done += 1
            if num_done and atomic_add(state.num_finished[node:], num_done) + num_done == num_tasks:
                advance(state, node + 1, scratch)
            if atomic_load(state.sync_state[CURRENT:]) != node:
                break
        spins = 0
        while atomic_load(state.sync_state[CURRENT:]) == node:
            spins = spin_once(state, spins)
        node = atomic_load(state.sync_state[CURRENT:])
        max_nodes -= 1


@entry_point("main")
def run_main(state: ReplayState, start: int, stop: int) -> int:
    """Run the segment of nodes from `start` up to `stop`. On return, no worker is inside it."""
    for node in range(start, stop):
        state.num_finished[node] = 0
        for thread in range(state.num_threads):
            state.num_claimed[thread * state.claimed_stride + node] = 0
    atomic_store(state.sync_state[STOP:], stop)
    advance(state, start, state.scratch)
    atomic_add(state.sync_state[OCCUPANCY:], OPEN)
    run_nodes(state, 0, stop - start)
    atomic_add(state.sync_state[OCCUPANCY:], -OPEN)
    spins = 0
    while atomic_load(state.sync_state[OCCUPANCY:]):
        spins = spin_once(state, spins)
    return 0


@entry_point("worker")
def run_worker(state: ReplayState, thread: int) -> int:
    """Join each segment that runs, and return once there has been none for a while."""
    spins = 0
    while spins < SPINS_BEFORE_SLEEP:
        is_done = atomic_load(state.sync_state[CURRENT:]) == atomic_load(state.sync_state[STOP:])
        if is_done or atomic_load(state.sync_state[OCCUPANCY:]) < OPEN:
            spins = spin_once(state, spins)
            continue
        if atomic_add(state.sync_state[OCCUPANCY:], 1) >= OPEN:
            run_nodes(state, thread, NODES_BEFORE_YIELD)
        atomic_add(state.sync_state[OCCUPANCY:], -1)
        # On a busy machine, yield the core here rather than lose it in the middle of a task.
        call_void(state.sched_yield)
        spins = 0
    return 0
