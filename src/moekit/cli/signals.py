import signal


def install_sigterm_handler() -> None:
    """As at Ctrl-C, which a shell's background job would otherwise ignore."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
