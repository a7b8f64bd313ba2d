"""Failures in OpenAI's shape."""

import logging
import traceback
from typing import Any

from starlette.responses import JSONResponse

from moekit.errors import MoekitError, SchemaError

logger = logging.getLogger(__name__)

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    413: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self._param, self._code = status, param, code

    def to_dict(self) -> dict[str, Any]:
        kind = TYPES.get(
            self.status, "server_error" if self.status >= 500 else "invalid_request_error"
        )
        message = str(self).encode(errors="replace").decode()
        return {
            "error": {"message": message, "type": kind, "param": self._param, "code": self._code}
        }

    def to_response(self) -> JSONResponse:
        return JSONResponse(self.to_dict(), self.status, HEADERS.get(self.status))


def to_api_error(error: BaseException) -> ApiError:
    """What to tell the client. A failure that nobody foresaw is also logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, MoekitError):
        return ApiError(400 if isinstance(error, SchemaError) else 500, str(error))
    # Where it failed, but not its message, which could quote a prompt.
    logger.info("".join(traceback.format_tb(error.__traceback__)) + type(error).__name__)
    return ApiError(500, f"The server failed with {type(error).__name__}. See its log.")
