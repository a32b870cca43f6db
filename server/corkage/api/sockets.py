"""Opens the ports that the server listens on."""

import errno
import os
import socket
from collections.abc import Iterable

from corkage.errors import ConfigError

# How long accepted requests get to finish once the ports have closed. Kubernetes kills after 30 s.
GRACE_SECONDS = 25


def bind(hosts: Iterable[str], port: int, flag: str, *, shared: bool) -> list[socket.socket]:
    """A listening socket for each address of each host. The kernel spreads connections over those that are shared."""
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
                    sockets[str(address[0])] = socket.create_server(
                        address, family=family, backlog=2048, reuse_port=shared
                    )
            except OSError as error:
                failures.append(error.errno)
        # A name such as localhost may include an IPv6 address that this machine does not have.
        if errno.EADDRINUSE in failures or len(failures) == len(found):
            cause = errno.EADDRINUSE if errno.EADDRINUSE in failures else failures[0]
            raise ConfigError(f"cannot listen on {host} port {port} ({flag}): {os.strerror(cause or 0)}")
    return list(sockets.values())


def reserve(listener: socket.socket) -> socket.socket:
    """Swaps a listener for a socket that takes no connections, lets shared ones bind, and still fails `bind` above."""
    address, reservation = listener.getsockname(), socket.socket(listener.family)
    listener.close()
    if reservation.family == socket.AF_INET6:
        reservation.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        reservation.setsockopt(socket.SOL_SOCKET, option, 1)
    reservation.bind(address)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return reservation


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
