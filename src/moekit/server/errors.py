"""Errors that are reported to an HTTP client."""

from collections.abc import Callable
from typing import Any

from starlette.responses import JSONResponse

CLIENT_DISCONNECTED = 499
"""nginx's status for a client that left. It is counted in the metrics, but never sent."""

HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    413: {"Connection": "close"},
    429: {"Retry-After": "1"},
}

ErrorEncoder = Callable[["ApiError"], dict[str, Any]]


class ApiError(Exception):
    """An HTTP status and a message, with the field at fault and an error code if there are any."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @property
    def message(self) -> str:
        """The message as valid Unicode, though it may quote a lone surrogate from the request."""
        return str(self).encode(errors="replace").decode()

    def to_response(self, encode: ErrorEncoder) -> JSONResponse:
        return JSONResponse(encode(self), self.status, HEADERS_BY_STATUS.get(self.status))
