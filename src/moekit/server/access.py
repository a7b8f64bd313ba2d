"""Who may call: the API key, and which web pages."""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from moekit.errors import MoekitError
from moekit.server.errors import ApiError

PUBLIC_PATHS = ("/", "/health")


@dataclass(frozen=True)
class Access:
    is_loopback: bool
    api_key: str | None
    origins: list[str]

    @classmethod
    def of(cls, address: str, api_key: str | None, origins: list[str]) -> "Access":
        if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
            raise MoekitError(
                "The API key is empty, or has spaces or non-ASCII characters. Give another."
            )
        origins = [origin.lower().rstrip("/") for origin in origins]
        for origin in origins:
            if not re.fullmatch(r"\*|[\w+.-]+://[^/\s]+", origin):
                raise MoekitError(
                    f"{origin!r} is not an origin. Give one like https://example.com."
                )
        return cls(ip_address(address).is_loopback, api_key, origins)

    def check(self, path: str, headers: Headers) -> None:
        if path in PUBLIC_PATHS:
            return
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        # A hostile page can point its own name at this address, and so seem to be of our origin.
        # It has no key, though, and it cannot make that name a local one.
        is_ours = (
            bool(self.api_key)
            or _is_local(host)
            or any(o == "*" or o.endswith(f"//{host}") for o in self.origins)
        )
        if origin is None or {"*", origin.lower()} & set(self.origins):
            if self.is_loopback and not is_ours:
                raise _forbidden(f"http://{host}")
        elif not is_ours or not origin.lower().endswith(f"//{host}"):
            raise _forbidden(origin)
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self.api_key and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(key.strip().encode(), self.api_key.encode())
        ):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")


class Guard:
    """Middleware that refuses before any of a body is read."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            self._access.check(scope["path"], Headers(scope=scope))
        except ApiError as error:
            app = error.response()
        await app(scope, receive, send)


def _is_local(host: str) -> bool:
    name = re.sub(r":\d+$", "", host).strip("[]")
    with suppress(ValueError):
        return ip_address(name) is not None
    return name in ("", "localhost", "host.docker.internal") or name.endswith(".localhost")


def _forbidden(origin: str) -> ApiError:
    return ApiError(
        403, f"{origin:.100} may not call this server. Start it with --allow-origin for that."
    )
