"""Keeps web pages from using a visitor's browser to reach a server that asks for no key."""

import logging
import socket
from collections.abc import Sequence
from functools import cache
from ipaddress import ip_address

from corkage.config.server_settings import ServerSettings
from corkage.errors import NotAllowed, short_repr

log = logging.getLogger(__name__)


class OwnNames:
    """The names that the server answers to. Whoever owns another can point it here, and have a page read answers."""

    def __init__(self, names: Sequence[str], *, is_on_loopback: bool) -> None:
        self._names, self._is_on_loopback = {"localhost", *map(_name_in, names)}, is_on_loopback

    @classmethod
    def of(cls, settings: ServerSettings, sockets: Sequence[socket.socket]) -> "OwnNames | None":
        """Gives None if every name will do. The names of a server on a network are known only to its owner."""
        is_on_loopback = all(ip_address(each.getsockname()[0]).is_loopback for each in sockets)
        if "*" in settings.allowed_hosts or not (settings.allowed_hosts or (is_on_loopback and settings.is_open)):
            return None
        return cls([*settings.rest_bind_address, *settings.allowed_hosts], is_on_loopback=is_on_loopback)

    def __contains__(self, host: str) -> bool:
        # No browser leaves the name empty.
        if (name := _name_in(host)) in self._names or not name:
            return True
        try:
            address = ip_address(name)
        except ValueError:
            return False
        return address.is_loopback or address.is_unspecified or not self._is_on_loopback


class Origins:
    """The pages that may call. A browser keeps the answer from any other, but sends its request all the same."""

    def __init__(self, settings: ServerSettings) -> None:
        self._allowed = {origin.rstrip("/") for origin in settings.allowed_origins}
        # It is logged once, so that pages cannot fill the log.
        self.warn_of_refusal = cache(_warn_of_refusal)

    def check(self, origin: str) -> None:
        if self._allowed.isdisjoint([origin, "*"]):
            self.warn_of_refusal()
            raise NotAllowed(f"A web page of another origin may not call - {short_repr(origin)}; see --allowed_origins")


def _warn_of_refusal() -> None:
    log.warning("A web page of another origin was refused; to let it call the models, see --allowed_origins")


def _name_in(host: str) -> str:
    """The name or the address, without a port."""
    if host.startswith("["):
        return host[1:].partition("]")[0].lower()
    return (host if host.count(":") > 1 else host.partition(":")[0]).lower().removesuffix(".")
