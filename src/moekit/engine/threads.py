"""The threads that engines run on. An idle one is reused, and none ever ends.

MKL holds a lock while a thread that used it ends, and so do that thread's OpenMP workers. A process
that was forked at that moment would wait for the lock for ever, in its first matmul.
"""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

Inbox = SimpleQueue[tuple[Callable[[], None], threading.Event]]

_idle: list[Inbox] = []
_unfinished: set[threading.Event] = set()


def start(work: Callable[[], None]) -> threading.Event:
    """Run the work in the background. The event is set when it has finished."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="moekit-engine", daemon=True).start()
    finished = threading.Event()
    _unfinished.add(finished)
    inbox.put((work, finished))
    return finished


def wait_for_all() -> None:
    for finished in _unfinished.copy():
        finished.wait()


def _serve(inbox: Inbox) -> None:
    while True:
        work, finished = inbox.get()
        try:
            work()
            del work  # An idle thread must not keep a model in memory.
            _idle.append(inbox)
        finally:
            finished.set()
            _unfinished.discard(finished)


if hasattr(os, "register_at_fork"):  # The child has none of these threads.
    os.register_at_fork(after_in_child=_idle.clear)
    os.register_at_fork(after_in_child=_unfinished.clear)
