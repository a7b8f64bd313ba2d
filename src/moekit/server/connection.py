"""One client's connection, with the deadlines and limits that uvicorn does not have."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_BYTES, HEADER_SECONDS = 64 * 2**10, 10
SEND_SECONDS = 20
"""A client that reads nothing of a waiting reply for this long is cut off."""


class Connection(HttpToolsProtocol):
    _header_timer: asyncio.TimerHandle | None = None
    _send_timer: asyncio.TimerHandle | None = None
    _header_bytes = 0  # since the headers ended or the body grew, so trailers count too

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any unsent byte calls `pause_writing`
        self._expect_headers(HEADER_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._header_timer)
        _cancel(self._send_timer)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > HEADER_BYTES:
            self.send_400_response(f"The headers are over the limit of {HEADER_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_headers(HEADER_SECONDS)

    def on_headers_complete(self) -> None:
        _cancel(self._header_timer)
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        # uvicorn's keep-alive timer stops at the first byte, even if no request follows.
        if not self.pipeline and not self.transport.is_closing():
            self._expect_headers(self.timeout_keep_alive + HEADER_SECONDS)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading()

    def resume_writing(self) -> None:
        _cancel(self._send_timer)
        super().resume_writing()

    def _expect_headers(self, seconds: float) -> None:
        _cancel(self._header_timer)
        self._header_timer = self.loop.call_later(seconds, self.transport.abort)

    def _expect_reading(self, unsent_before: int | None = None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent_before is not None and unsent >= unsent_before:
            self.transport.abort()
        else:
            self._send_timer = self.loop.call_later(SEND_SECONDS, self._expect_reading, unsent)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
