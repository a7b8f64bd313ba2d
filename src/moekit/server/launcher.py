"""Runs the application under uvicorn, with connection timeouts and a graceful shutdown."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from types import FrameType

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from moekit.errors import MoekitError
from moekit.server.auth import AccessPolicy

logger = logging.getLogger(__name__)

GIL_SWITCH_INTERVAL_SECONDS = 0.0005
"""The engine takes the GIL many times in a step, and waits this long if another thread has it."""

SEND_BUFFER_BYTES = 64 * 2**10
"""By default a socket's buffer grows to megabytes, which would hide a client that never reads."""

SEND_TIMEOUT_SECONDS = 20
"""A client that reads nothing of a pending response for this long is disconnected."""

HEADER_TIMEOUT_SECONDS = 10
MAX_HEADER_BYTES = 64 * 2**10
MAX_OPEN_FILES = 2**14


def bind_socket(host: str, port: int) -> socket.socket:
    """Start listening before the model loads, so a busy port fails at once. Early clients wait."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise MoekitError(
            f"Cannot listen on {host} port {port}: {cause}. Use another --port or --host."
        ) from error
    # Connections inherit TCP_NODELAY. Without it, a token can wait 40 ms for the last one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    return listener


class TimeoutHttpProtocol(HttpToolsProtocol):
    """An HTTP connection with limits that uvicorn lacks, on slow or long headers and slow reads."""

    _header_timer: asyncio.TimerHandle | None = None
    _send_timer: asyncio.TimerHandle | None = None
    _header_bytes = (
        0  # bytes since the headers ended or the body last grew, which includes trailers
    )

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Any unsent byte then calls `pause_writing`.
        self._restart_header_timer(HEADER_TIMEOUT_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel_timer(self._header_timer)
        _cancel_timer(self._send_timer)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self.send_400_response(f"The headers are over the limit of {MAX_HEADER_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._restart_header_timer(HEADER_TIMEOUT_SECONDS)

    def on_headers_complete(self) -> None:
        _cancel_timer(self._header_timer)
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        # uvicorn's keep-alive timer stops at the first byte, even if no request follows.
        if not self.pipeline and not self.transport.is_closing():
            self._restart_header_timer(self.timeout_keep_alive + HEADER_TIMEOUT_SECONDS)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_send_progress()

    def resume_writing(self) -> None:
        _cancel_timer(self._send_timer)
        super().resume_writing()

    def _restart_header_timer(self, seconds: float) -> None:
        _cancel_timer(self._header_timer)
        self._header_timer = self.loop.call_later(seconds, self.transport.abort)

    def _check_send_progress(self, unsent_before: int | None = None) -> None:
        """Abort if the client has read nothing since the last check, or else check again later."""
        unsent = self.transport.get_write_buffer_size()
        if unsent_before is not None and unsent >= unsent_before:
            self.transport.abort()
        else:
            self._send_timer = self.loop.call_later(
                SEND_TIMEOUT_SECONDS, self._check_send_progress, unsent
            )


class GracefulServer(uvicorn.Server):
    """Lets running requests finish after a signal, until a deadline or a second Ctrl-C."""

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
            logger.info(f"Stopping. Running requests get {self._deadline.interval:g} s to finish.")
        await super().shutdown(sockets)


def run_server(
    app: ASGIApp, listener: socket.socket, access: AccessPolicy, shutdown_seconds: float
) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    _raise_open_file_limit()
    config = uvicorn.Config(
        app,
        http=TimeoutHttpProtocol,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=75,
    )
    server = GracefulServer(config, shutdown_seconds)
    # uvicorn's own signal handlers are in place only while its event loop runs.
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, server.handle_exit)
    host, port = listener.getsockname()[:2]
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if access.has_generated_key:
        logger.warning(
            "Other machines can reach this address, so requests need a key. Set your own with "
            f"--api-key, or run open with --no-api-key.\nAPI key: {access.api_keys[0]}"
        )
    logger.info(f"Chat at {address}, API at {address}/v1")
    server.run([listener])


def _raise_open_file_limit() -> None:
    """Raise the usual soft limit of 1,024 open files, which one client's sockets could use up."""
    with suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(MAX_OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))


def _cancel_timer(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
