"""Opens the ports that the server listens on."""

import errno
import os
import socket
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from corkage.errors import ConfigError

# Accepted requests get this long to finish once the ports have closed. Kubernetes kills after 30 s.
GRACE_SECONDS = 25
BACKLOG = 2048


def bind(hosts: Iterable[str], port: int, flag: str, stack: ExitStack, shared: bool) -> list[socket.socket]:
    """A socket for each address of each host.

    The kernel spreads connections over the shared ones that listen, and resets those of one that closes. So a shared
    one is left to listen by the server that will accept on it.
    """
    sockets: dict[str, socket.socket] = {}
    for host in hosts:
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot listen on {host!r}: {error}") from None
        failures = []
        for family, *_, address in found:
            try:
                if address[0] not in sockets:
                    bound = (_shared if shared else _exclusive)(family, (address[0], port, *address[2:]))
                    # A port that was picked for the first address is used for the others too.
                    sockets[str(address[0])], port = stack.enter_context(bound), bound.getsockname()[1]
            except OSError as error:
                failures.append(error.errno)
        # A name such as localhost may include an IPv6 address that this machine does not have. So may `0.0.0.0,::`,
        # and so may the default for loopback.
        is_optional = bool(sockets) and (
            failures == [errno.EAFNOSUPPORT] or (host == "::1" and failures == [errno.EADDRNOTAVAIL])
        )
        if errno.EADDRINUSE in failures or (len(failures) == len(found) and not is_optional):
            cause = errno.EADDRINUSE if errno.EADDRINUSE in failures else failures[0]
            raise ConfigError(f"cannot listen on {host} port {port} ({flag}): {os.strerror(cause or 0)}")
    return list(sockets.values())


def reserve(listener: socket.socket) -> socket.socket:
    """Swaps a listener for a socket that takes no connections, lets shared ones bind, and still fails `bind` above."""
    address = listener.getsockname()
    listener.close()
    reservation = _shared(listener.family, address)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return reservation


def _exclusive(family: socket.AddressFamily, address: tuple[Any, ...]) -> socket.socket:
    return socket.create_server(address, family=family, backlog=BACKLOG)


def _shared(family: socket.AddressFamily, address: tuple[Any, ...]) -> socket.socket:
    bound = socket.socket(family)
    if family == socket.AF_INET6:
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        bound.setsockopt(socket.SOL_SOCKET, option, 1)
    bound.bind(address)
    return bound


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reachable(url: str) -> str:
    """A wildcard address can be listened on, but not called."""
    return url.replace("//0.0.0.0:", "//localhost:").replace("//[::]:", "//localhost:")
