import errno
import socket
from contextlib import ExitStack

import pytest

from corkage.api.transport.sockets import address_of, bind
from corkage.errors import ConfigError


@pytest.mark.parametrize("shared", [False, True])
def test_a_kernel_without_ipv6_listens_on_the_other_addresses(monkeypatch, shared):
    class WithoutIpv6(socket.socket):
        def __init__(self, family=-1, *arguments):
            if family == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")
            super().__init__(family, *arguments)

    monkeypatch.setattr(socket, "socket", WithoutIpv6)
    with ExitStack() as stack:
        (listener,) = bind(["127.0.0.1", "::1"], 0, "--port", stack, shared)
        assert address_of(listener).startswith("127.0.0.1:")
        with pytest.raises(ConfigError, match="cannot listen on ::1"):
            bind(["::1"], 0, "--port", stack, shared)
