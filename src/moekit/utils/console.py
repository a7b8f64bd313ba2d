"""Log messages and progress bars, both of which go to stderr.

Each module logs to a child of the standard `moekit` logger. Progress bars are shown only while
that logger is enabled for INFO.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger("moekit")


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each message, since a progress bar or a notebook replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Show messages by default, unless the program has configured the `moekit` logger itself."""
    if not logger.handlers:
        logger.addHandler(_StderrHandler())
        logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


def silence() -> None:
    """Turn off messages and progress bars, as every rank but the main one does."""
    logger.setLevel(logging.ERROR)


def is_silenced() -> bool:
    """Return whether INFO messages, and with them progress bars, are turned off."""
    return not logger.isEnabledFor(logging.INFO)


def format_bytes(num_bytes: float) -> str:
    """Format a size in decimal units: kB, MB or GB."""
    for unit, scale, digits in (("GB", 1e9, 2), ("MB", 1e6, 0)):
        if num_bytes >= scale:
            return f"{num_bytes / scale:,.{digits}f} {unit}"
    return f"{num_bytes / 1e3:.0f} kB"


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar, and yield the function that advances it.

    If stderr is not a terminal, the description is logged once instead.
    """
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    if is_silenced() or not console.is_terminal:
        logger.info("%s…", description)
        yield lambda _: None
        return
    with Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(description), total=total)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def progress_counter(description: str, unit: str) -> Iterator[Callable[[int], None]]:
    """Show a running count for work of unknown size, and yield the function that advances it."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn

    console = Console(stderr=True)
    columns = SpinnerColumn(), f"{description}: {{task.completed:,}} {unit}"
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=is_silenced() or not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda amount: bar.advance(task, amount)
