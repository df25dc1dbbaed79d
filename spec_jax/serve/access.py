"""Who may use the server.

With no API key, anyone who can reach the port may. But a browser lets every web page reach it too:
openly, with the page's `Origin`, or under the page's own host name once that has been pointed at
this machine (DNS rebinding). So a foreign `Origin` or `Host` is refused.
"""

import ipaddress
import secrets
import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

from spec_jax.serve.errors import ApiError
from spec_jax.serve.options import ServeOptions

ANY = "*"


def check_key(headers: Mapping[str, str], api_key: str | None) -> None:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if api_key is not None and not (
        scheme.lower() == "bearer"
        and secrets.compare_digest(key.encode("latin-1"), api_key.encode())
    ):
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


def check_source(headers: Mapping[str, str], options: ServeOptions, has_key: bool) -> None:
    """A key keeps web pages out by itself, so with one only the lists that were given apply."""
    host, origin = headers.get("host"), headers.get("origin")
    if host is not None and (options.hosts or not has_key) and not _is_own_host(host, options):
        raise ApiError(403, f"the host {host:.100} is not served; allow it with --allowed_hosts")
    if origin is not None and (options.origins or not has_key):
        allowed = {*options.origins, f"http://{host}".lower()}
        if ANY not in allowed and origin.lower() not in allowed:
            raise ApiError(403, f"{origin:.100} is not served; allow it with --allowed_origins")


def _name_of(host: str) -> str:
    """Without the port or an IPv6 address's brackets. Empty if it is malformed."""
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_own_host(host: str, options: ServeOptions) -> bool:
    name, allowed = _name_of(host), set(map(_name_of, options.hosts))
    if ANY in allowed or name in {"localhost", options.host.lower(), *allowed}:
        return True
    if _is_loopback(options.host):
        return _is_loopback(name)
    # Other machines use whichever address leads here, and no web page can rebind an address.
    return _address(name) is not None or name == socket.gethostname().lower()


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return name == "localhost" or (address is not None and address.is_loopback)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
