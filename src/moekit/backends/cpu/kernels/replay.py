"""Running a recording's entries in order, on however many threads turn up.

An entry's tasks are dealt into one run for each thread. A thread works through its own run and
then takes from the others'. Whoever finishes the last task plans the next entry. Nobody waits
for a thread that holds no task, so one that is asleep or preempted between tasks costs nothing.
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

STOP, CURRENT, DOOR = 0, 16, 32
"""On the board: the segment's end, the running entry, and `OPEN` plus the helpers inside."""
OPEN = 1 << 32

SPINS_BEFORE_YIELD = 2_000
SPINS_BEFORE_SLEEP = 10_000
ENTRIES_PER_VISIT = 16


@kernel_helper
def wait(r: ReplayState, spins: int) -> int:
    if spins < SPINS_BEFORE_YIELD:
        cpu_relax()
    else:
        call_void(r.give_way)
    return spins + 1


@kernel_helper
def advance(r: ReplayState, entry: int, scratch: Float32Ptr) -> None:
    """Open the first entry from `entry` on that has work to share, and do any before it."""
    while entry < r.board[STOP]:
        plan, work, arguments = (
            r.entries[3 * entry],
            r.entries[3 * entry + 1],
            r.entries[3 * entry + 2],
        )
        tasks = call_int(plan, arguments)
        if tasks > 1:
            r.tasks[entry] = tasks
            break
        if tasks:
            call_void(work, arguments, 0, scratch)
        entry += 1
    atomic_store(r.board[CURRENT:], entry)


@kernel_helper
def take_part(r: ReplayState, thread: int, entries: int) -> None:
    """Work on up to `entries` entries, or until the last one is done."""
    scratch = r.scratch[thread * r.scratch_stride :]
    entry = atomic_load(r.board[CURRENT:])
    while entry < r.board[STOP] and entries:
        work, arguments, tasks = r.entries[3 * entry + 1], r.entries[3 * entry + 2], r.tasks[entry]
        for turn in range(r.threads):
            owner = (thread + turn) % r.threads
            first, stop = tasks * owner // r.threads, tasks * (owner + 1) // r.threads
            claimed, done = r.claimed[owner * r.stride + entry :], 0
            while first + atomic_load(claimed) < stop:
                task = first + atomic_add(claimed, 1)
                if task < stop:
                    call_void(work, arguments, task, scratch)
                    done += 1
            if done and atomic_add(r.finished[entry:], done) + done == tasks:
                advance(r, entry + 1, scratch)
            if atomic_load(r.board[CURRENT:]) != entry:
                break
        spins = 0
        while atomic_load(r.board[CURRENT:]) == entry:
            spins = wait(r, spins)
        entry, entries = atomic_load(r.board[CURRENT:]), entries - 1


@entry_point("lead")
def run_main(r: ReplayState, start: int, stop: int) -> int:
    """Run a segment of the entries once. On return no helper is inside it."""
    for entry in range(start, stop):
        r.finished[entry] = 0
        for thread in range(r.threads):
            r.claimed[thread * r.stride + entry] = 0
    atomic_store(r.board[STOP:], stop)
    advance(r, start, r.scratch)
    atomic_add(r.board[DOOR:], OPEN)
    take_part(r, 0, stop - start)
    atomic_add(r.board[DOOR:], -OPEN)
    spins = 0
    while atomic_load(r.board[DOOR:]):
        spins = wait(r, spins)
    return 0


@entry_point("help")
def run_worker(r: ReplayState, thread: int) -> int:
    """Join each segment that runs, and return once there has been none for a while."""
    spins = 0
    while spins < SPINS_BEFORE_SLEEP:
        over = atomic_load(r.board[CURRENT:]) == atomic_load(r.board[STOP:])
        if over or atomic_load(r.board[DOOR:]) < OPEN:
            spins = wait(r, spins)
            continue
        if atomic_add(r.board[DOOR:], 1) >= OPEN:
            take_part(r, thread, ENTRIES_PER_VISIT)
        atomic_add(r.board[DOOR:], -1)
        # On a busy machine, hand the core over now, rather than lose it in the middle of a task.
        call_void(r.give_way)
        spins = 0
    return 0
