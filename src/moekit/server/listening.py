"""The socket, and uvicorn on it."""

import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from moekit import console
from moekit.errors import MoekitError
from moekit.server.access import Access
from moekit.server.connection import Connection

SWITCH_SECONDS = 0.0005
"""The engine needs the GIL many times a step, and waits this long if another thread has it."""

OPEN_FILES = 2**14
SEND_BUFFER_BYTES = 64 * 2**10
"""The system's own buffer grows to megabytes, which would hide that a stream is not being read."""


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a busy port is found at once. Early clients wait."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise MoekitError(
            f"Cannot listen on {host} port {port}: {cause}. Use another --port or --host."
        ) from error
    # Connections inherit this. Without it, a token can wait 40 ms for the last one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    return listener


class Server(uvicorn.Server):
    """After a signal, running requests may finish until a deadline, or until a second Ctrl-C."""

    def __init__(self, config: uvicorn.Config, shutdown_seconds: float) -> None:
        super().__init__(config)
        # A thread ends the process even if the event loop or the engine is stuck.
        self._deadline = threading.Timer(shutdown_seconds, os._exit, [0])
        self._deadline.daemon = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self.should_exit:
            self.should_exit = True
            self._deadline.start()
        elif sig == signal.SIGINT:
            os._exit(0)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            console.note(f"Stopping. Running requests get {self._deadline.interval:g} s to finish.")
        await super().shutdown(sockets)


def run(app: ASGIApp, listener: socket.socket, access: Access, shutdown_seconds: float) -> None:
    """Until SIGTERM or Ctrl-C."""
    sys.setswitchinterval(SWITCH_SECONDS)
    _allow_more_connections()
    config = uvicorn.Config(
        app,
        http=Connection,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=75,
    )
    server = Server(config, shutdown_seconds)
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, server.handle_exit)  # uvicorn's own handlers cover only its loop
    host, port = listener.getsockname()[:2]
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if access.made_key:
        console.note(
            "Other machines can reach this address, so requests need a key. Set your own with "
            f"--api-key, or run open with --no-api-key.\nAPI key: {access.api_keys[0]}"
        )
    console.note(f"Chat at {address}, API at {address}/v1")
    server.run([listener])


def _allow_more_connections() -> None:
    """With the usual soft limit of 1,024 open files, one client's idle sockets would take all."""
    with suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
