"""The threads that engines run on. An idle one is reused, and none ever ends.

A thread that has used MKL takes one of its locks when it ends. If the process forks at that moment,
the child inherits the lock as held, and hangs in its first matmul.

`ThreadPoolExecutor` does not fit: it joins its threads before `atexit` can tell an engine to stop.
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
    inbox.put((work, finished))
    return finished


def wait_for_all() -> None:
    for finished in _unfinished.copy():
        finished.wait()


def _serve(inbox: Inbox) -> None:
    while True:
        work, finished = inbox.get()
        _unfinished.add(finished)  # Here, Ctrl-C cannot leave an event that nobody will set.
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
