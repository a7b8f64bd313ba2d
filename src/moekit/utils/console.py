"""Log messages and progress bars, both of which go to stderr."""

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
    return not logger.isEnabledFor(logging.INFO)


def format_bytes(count: float) -> str:
    """Bytes, in decimal units."""
    for unit, scale, digits in (("GB", 1e9, 2), ("MB", 1e6, 0)):
        if count >= scale:
            return f"{count / scale:,.{digits}f} {unit}"
    return f"{count / 1e3:.0f} kB"


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and one line in a log. Yields the function that advances it."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if is_silenced() or not console.is_terminal:
        logger.info("%s…", description)
        yield lambda _: None
        return
    with Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def progress_counter(description: str, unit: str) -> Iterator[Callable[[int], None]]:
    """For work whose size is not known in advance."""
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
