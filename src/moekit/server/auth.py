"""Access control: API keys, allowed origins, and protection against DNS rebinding."""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from moekit.errors import MoekitError
from moekit.server.errors import ApiError, ErrorEncoder

PUBLIC_PATHS = ("/", "/health")
API_KEY_ENV_VAR = "MOEKIT_API_KEY"


@dataclass(frozen=True)
class AccessPolicy:
    """Decides which clients and which web pages may call the server."""

    is_loopback: bool
    api_keys: list[str]
    allowed_origins: list[str]
    has_generated_key: bool = False

    @classmethod
    def from_options(
        cls, address: str, api_keys: list[str], no_api_key: bool, origins: list[str]
    ) -> "AccessPolicy":
        """Validate the options. Off loopback, generate a key unless one is given or declined."""
        if not all(re.fullmatch(r"[!-~]+", key) for key in api_keys):
            raise MoekitError(
                "An API key is empty, or has spaces or non-ASCII characters. "
                f"Give another to --api-key or in {API_KEY_ENV_VAR}."
            )
        if api_keys and no_api_key:
            raise MoekitError(
                f"--no-api-key contradicts --api-key and {API_KEY_ENV_VAR}. Leave one of them out."
            )
        origins = [origin.lower().rstrip("/") for origin in origins]
        for origin in origins:
            if not re.fullmatch(r"\*|[\w+.-]+://[^/\s]+", origin):
                raise MoekitError(
                    f"{origin!r} is not an origin. Give one like https://example.com."
                )
        is_loopback = ip_address(address).is_loopback
        if is_loopback or api_keys or no_api_key:
            return cls(is_loopback, api_keys, origins)
        generated_key = f"sk-{secrets.token_urlsafe(24)}"
        return cls(is_loopback, [generated_key], origins, has_generated_key=True)

    def authenticate(self, headers: Headers) -> int:
        """Return the index of the request's API key, or 0 without keys. Raise a 401 or a 403."""
        self._check_origin(headers)
        if not self.api_keys:
            return 0
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given_key = token.strip().encode()
        matches = [secrets.compare_digest(given_key, key.encode()) for key in self.api_keys]
        if scheme.lower() != "bearer" or not any(matches):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")
        return matches.index(True)

    def _check_origin(self, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        origin = headers.get("origin")
        # With DNS rebinding, a hostile page points its own host name at this address, and so
        # seems to be same-origin. It has no key, though, and it cannot use a local host name.
        is_trusted_host = (
            bool(self.api_keys)
            or _is_local_host(host)
            or any(each == "*" or each.endswith(f"//{host}") for each in self.allowed_origins)
        )
        if origin is None or "*" in self.allowed_origins or origin.lower() in self.allowed_origins:
            if self.is_loopback and not is_trusted_host:
                raise _forbidden(f"http://{host}")
        elif not is_trusted_host or not origin.lower().endswith(f"//{host}"):
            raise _forbidden(origin)


class AuthMiddleware:
    """Applies an `AccessPolicy` before any of the body is read, and records who the client is."""

    def __init__(self, app: ASGIApp, access: AccessPolicy, encode_error: ErrorEncoder) -> None:
        self._app = app
        self._access = access
        self._encode_error = encode_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            if scope["path"] not in PUBLIC_PATHS:
                scope["state"]["client"] = self._access.authenticate(Headers(scope=scope))
        except ApiError as error:
            app = error.to_response(self._encode_error)
        await app(scope, receive, send)


def _is_local_host(host: str) -> bool:
    """Return whether a Host header is an IP address or a local name, which cannot be rebound."""
    name = re.sub(r":\d+$", "", host).strip("[]")
    with suppress(ValueError):
        ip_address(name)
        return True
    return name in ("", "localhost", "host.docker.internal") or name.endswith(".localhost")


def _forbidden(origin: str) -> ApiError:
    message = f"{origin:.100} may not call this server. Start it with --allow-origin for that."
    return ApiError(403, message)
