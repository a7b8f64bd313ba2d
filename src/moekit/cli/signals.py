"""Signal handling for commands that must clean up or save their work when they are stopped."""

import signal


def install_sigterm_handler() -> None:
    """Make SIGTERM raise `KeyboardInterrupt`, as Ctrl-C does."""
    # A shell starts its background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
