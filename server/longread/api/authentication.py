"""Authenticate requests by API key. A server with no keys instead rejects cross-site requests from browsers."""

import hashlib
import ipaddress
import re
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPBearer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from longread.api.errors import ForbiddenError, UnauthorizedError
from longread.common.settings import ServerSettings

# These need no API key. A download is authorized by the signed token in its URL.
_PUBLIC_PATH = re.compile(r"/(|web/[^/]+|health|ready|docs|openapi\.json|v1/files/[^/]+/download)")


class AuthenticationMiddleware:
    """Rejects an unauthorized request before its body is read, and sets `request.state.owner` on the others.

    The owner is the SHA-256 digest of the API key. It is "" on a public path, and on a server with no keys.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._allows_any_ip_address = settings.no_auth
        self._api_key_digests = {_hash_api_key(key.get_secret_value()) for key in settings.api_key}
        self._allowed_hosts = {_normalize_host(host) for host in ("localhost", settings.host, *settings.allow_host)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        owner = ""
        if not self._api_key_digests:
            self._check_host_and_origin(headers)
        elif not _PUBLIC_PATH.fullmatch(scope["path"]):
            owner = self._authenticate_bearer_token(headers)
        scope.setdefault("state", {})["owner"] = owner
        await self._app(scope, receive, send)

    def _authenticate_bearer_token(self, headers: Headers) -> str:
        """Return the digest of the API key in `headers`, or raise `UnauthorizedError` if it is missing or unknown.

        Only digests are compared, so the timing of the comparison reveals nothing about a key.
        """
        scheme, _, api_key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthorizedError("This server requires an API key, in the header Authorization: Bearer KEY.")
        digest = _hash_api_key(api_key.strip())
        if digest not in self._api_key_digests:
            raise UnauthorizedError("The API key is wrong.")
        return digest

    def _check_host_and_origin(self, headers: Headers) -> None:
        """Raise `ForbiddenError` for a foreign `Host` (DNS rebinding) or `Origin` (cross-site request forgery)."""
        host = headers.get("host", "localhost").lower()
        if not self._is_allowed_host(_normalize_host(host)):
            raise ForbiddenError("The Host is not a name of this server; give it an API key, or --allow-host NAME.")
        if "origin" in headers and headers["origin"].lower().partition("://")[2] != host:
            raise ForbiddenError("A server with no API key accepts no requests from another Origin.")

    def _is_allowed_host(self, host: str) -> bool:
        """Return whether `host` is a configured name, a loopback address, or, with `no_auth`, any IP address."""
        try:
            return host in self._allowed_hosts or ipaddress.ip_address(host).is_loopback or self._allows_any_ip_address
        except ValueError:
            return False


def _hash_api_key(api_key: str) -> str:
    return hashlib.sha256(api_key.encode()).hexdigest()


def _normalize_host(host: str) -> str:
    """Return `host` in lowercase, without a scheme, a port, IPv6 brackets or a trailing dot."""
    return re.sub(r"^\w+://|(:\d*)?/?$", "", host.lower()).strip("[]").removesuffix(".")


async def _get_owner(request: Request, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]) -> str:
    """Return the owner that the middleware set. The `HTTPBearer` dependency only declares the scheme to OpenAPI."""
    owner: str = request.state.owner
    return owner


AuthenticatedOwner = Annotated[str, Depends(_get_owner)]
