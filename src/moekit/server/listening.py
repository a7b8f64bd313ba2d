"""The socket, and uvicorn on it."""

import signal
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from moekit import console
from moekit.errors import MoekitError
from moekit.server.access import Access

SWITCH_SECONDS = 0.0005
"""The engine needs the GIL many times a step, and waits this long if another thread has it."""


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
    return listener


def run(app: ASGIApp, listener: socket.socket, access: Access) -> None:
    """Until SIGTERM or Ctrl-C, after which running requests finish."""
    sys.setswitchinterval(SWITCH_SECONDS)
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, lifespan="off", ws="none", timeout_keep_alive=75
    )
    server = uvicorn.Server(config)
    for stop in (signal.SIGTERM, signal.SIGINT):
        # uvicorn raises the signal again once it has finished, and a clean stop is no failure.
        signal.signal(stop, server.handle_exit)
    host, port = listener.getsockname()[:2]
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if not access.is_loopback and not access.api_key:
        console.note(
            "Anyone who can reach this machine may use the model. --api-key prevents that."
        )
    console.note(f"Chat at {address}, API at {address}/v1")
    server.run([listener])
