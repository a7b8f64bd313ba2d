"""Who may call: the API keys, and which web pages."""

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
API_KEY_ENV_VAR = "MOEKIT_API_KEY"


@dataclass(frozen=True)
class AccessPolicy:
    is_loopback: bool
    api_keys: list[str]
    allowed_origins: list[str]
    has_generated_key: bool = False

    @classmethod
    def from_options(
        cls, address: str, api_keys: list[str], runs_open: bool, origins: list[str]
    ) -> "AccessPolicy":
        """A server that other machines can reach makes a key if it has none, unless `runs_open`."""
        if not all(re.fullmatch(r"[!-~]+", key) for key in api_keys):
            raise MoekitError(
                "An API key is empty, or has spaces or non-ASCII characters. "
                f"Give another to --api-key or in {API_KEY_ENV_VAR}."
            )
        if api_keys and runs_open:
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
        if is_loopback or api_keys or runs_open:
            return cls(is_loopback, api_keys, origins)
        return cls(
            is_loopback, [f"sk-{secrets.token_urlsafe(24)}"], origins, has_generated_key=True
        )

    def authenticate(self, headers: Headers) -> int:
        """The index of a request's API key, or 0 on a server without keys. Refuses anyone else."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        # A hostile page can point its own name at this address, and so seem to be of our origin.
        # It has no key, though, and it cannot make that name a local one.
        is_ours = (
            bool(self.api_keys)
            or _is_local(host)
            or any(o == "*" or o.endswith(f"//{host}") for o in self.allowed_origins)
        )
        if origin is None or {"*", origin.lower()} & set(self.allowed_origins):
            if self.is_loopback and not is_ours:
                raise _forbidden(f"http://{host}")
        elif not is_ours or not origin.lower().endswith(f"//{host}"):
            raise _forbidden(origin)
        if not self.api_keys:
            return 0
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = [
            secrets.compare_digest(given.strip().encode(), k.encode()) for k in self.api_keys
        ]
        if scheme.lower() != "bearer" or not any(matches):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")
        return matches.index(True)


class AuthMiddleware:
    """Middleware that refuses before any of a body is read."""

    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            if scope["path"] not in PUBLIC_PATHS:
                scope["state"]["client"] = self._access.authenticate(Headers(scope=scope))
        except ApiError as error:
            app = error.to_response()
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
