"""Who may use the server: holders of its key, or else programs and pages of its own origin."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from fastapi import Request

from hotplate.serve.config import Config
from hotplate.serve.errors import ApiError, quoted


def check_access(request: Request, config: Config) -> None:
    """Raise an `ApiError` unless this request may use the server."""
    if config.api_key is None:
        _check_keyless(request, config)
        return
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    is_right = hmac.compare_digest(key.strip().encode(), config.api_key.encode())
    if scheme.lower() != "bearer" or not is_right:
        message = "the API key is missing or wrong; send the header `Authorization: Bearer KEY`"
        raise ApiError(401, message, code="invalid_api_key")


def _check_keyless(request: Request, config: Config) -> None:
    # Under Ray the address is the proxy's setting, so only a connection can tell what it is.
    reached_at, _ = request.scope.get("server") or ("", 0)
    if not config.no_auth and not is_loopback(reached_at):
        raise ApiError(403, "without a key this server answers only on loopback; set api_key")
    host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
    # Any page can post a form here, and its browser then names it.
    if origin is not None and origin.lower().partition("://")[2] != host:
        raise ApiError(403, "a page on another origin cannot use a server that has no API key")
    # A page can also point its own name at this address, and so pass for the same origin.
    if (origin is not None or not config.no_auth) and not _is_own_name(host, config):
        message = f"{quoted(host)} is not a name of this server; add it to allowed_hosts"
        raise ApiError(403, f"{message}, or set api_key")


def _is_own_name(host: str, config: Config) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        if name not in {own.lower() for own in ("localhost", config.host, *config.allowed_hosts)}:
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False
