"""The pool of background threads that engine loops run on. Its threads never exit.

A thread that has used MKL takes one of its locks when it exits. If the process forks at that
moment, the child inherits the lock as held, and hangs in its first matmul.

`ThreadPoolExecutor` does not fit: it joins its threads before `atexit` can tell an engine to stop.
"""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

Inbox = SimpleQueue[tuple[Callable[[], None], threading.Event]]

_idle_inboxes: list[Inbox] = []
_unfinished: set[threading.Event] = set()


def start(work: Callable[[], None]) -> threading.Event:
    """Run `work` on an idle thread or a new one, and return an event that marks its end."""
    try:
        inbox = _idle_inboxes.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="moekit-engine", daemon=True).start()
    finished = threading.Event()
    inbox.put((work, finished))
    return finished


def wait_for_all() -> None:
    """Wait until the work that is running has finished."""
    for finished in _unfinished.copy():
        finished.wait()


def _serve(inbox: Inbox) -> None:
    while True:
        work, finished = inbox.get()
        # In `start`, Ctrl-C could interrupt after this and leave an event that nobody will set.
        _unfinished.add(finished)
        try:
            work()
            del work  # An idle thread must not keep a model in memory.
            _idle_inboxes.append(inbox)
        finally:
            finished.set()
            _unfinished.discard(finished)


if hasattr(os, "register_at_fork"):  # The child has none of these threads.
    os.register_at_fork(after_in_child=_idle_inboxes.clear)
    os.register_at_fork(after_in_child=_unfinished.clear)
