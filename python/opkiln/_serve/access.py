"""Where the server may listen, and whom it answers."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Mapping
from typing import Any

from opkiln._serve.errors import ApiError

_AUTHORITY = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?P<port>:\d+)?")


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


class Access:
    """The rules for a server at ``host``. Making one opens no socket."""

    def __init__(self, host: str, port: int, api_key: str | None) -> None:
        if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
            raise ValueError("the API key must be printable ASCII, with no space, and not empty")
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise ValueError(f"--host {host!r} is no address: {error}") from None
        # Of the two addresses of localhost, more clients try IPv4's.
        self._place: Any = min(found, key=lambda it: it[0] != socket.AF_INET)
        self._is_local = _is_loopback(str(self._place[4][0]))
        if not self._is_local and api_key is None:
            raise ValueError(
                f"--host {host} can be reached from other machines, so it needs an API key; "
                "set OPKILN_API_KEY"
            )
        self._names = {"localhost", host.lower()}
        self._key = api_key

    def listen(self) -> socket.socket:
        family, kind, protocol, _, address = self._place
        listener = socket.socket(family, kind, protocol)  # With none, asyncio leaves Nagle's delay.
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen()
        except OSError as error:
            listener.close()
            raise OSError(f"can't listen on {address[0]} port {address[1]}: {error}") from None
        return listener

    def check(self, headers: Mapping[str, str], path: str) -> None:
        if self._is_local:
            self._check_is_from_here(headers)
        if self._key is None or path == "/health":
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode(), self._key.encode()):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def _check_is_from_here(self, headers: Mapping[str, str]) -> None:
        """A web page can make a browser call loopback, or point its own name there."""
        port = self._port_of(headers.get("host", ""))
        if port is None:
            raise ApiError(403, "the Host header must name this machine's loopback address")
        origin = headers.get("origin")
        if origin is not None and self._port_of(origin.removeprefix("http://")) != port:
            raise ApiError(403, "the Origin header must be this server's own")

    def _port_of(self, authority: str) -> str | None:
        """None unless it names loopback."""
        if (parts := _AUTHORITY.fullmatch(authority.lower())) is None:
            return None
        name = parts["address"] or parts["name"]
        return (parts["port"] or ":80") if name in self._names or _is_loopback(name) else None
