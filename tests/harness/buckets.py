"""MinIO and Azurite on loopback, and a relay in front of any server that a test can cut."""

import hashlib
import os
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

import httpx
import pytest

from harness.server import free_ports, wait_until
from harness.stand_ins import AnyKeysBucket


@contextmanager
def running(program, arguments, environment, health_path):
    """`arguments` makes the command line from a port. Yields the port."""
    if not shutil.which(program):
        pytest.skip(f"needs {program} on the PATH")
    (port,) = free_ports(1)
    process = subprocess.Popen(
        [program, *map(str, arguments(port))], env=os.environ | environment, stdout=subprocess.DEVNULL
    )

    def answers():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}{health_path}", trust_env=False).status_code < 500

    try:
        wait_until(answers, program)
        yield port
    finally:
        process.kill()
        process.wait()


class HashingBucket(AnyKeysBucket):
    """Its ETags are MD5s, as S3's are, or only look like them if a key from KMS encrypts it."""

    def __init__(self, objects, *, uses_kms=False):
        super().__init__(objects)
        self.downloads, self._uses_kms = [], uses_kms
        # A download of one of these keys gives this content instead.
        self.damaged = {}

    def __call__(self, request):
        status, headers, body = super().__call__(request)
        if "etag" in headers and request.command == "GET":
            self.downloads.append(key := request.path.split("/", 2)[2])
            body = self.damaged.get(key, body)
        return status, headers | ({"x-amz-server-side-encryption": "aws:kms"} if self._uses_kms else {}), body

    def _tag(self, key):
        return hashlib.md5(self.objects[key] + b"encrypted" * self._uses_kms).hexdigest()


class Relay:
    """Passes connections on to a port and keeps what went each way, or drops them while `is_cut`."""

    def __init__(self, port):
        self._listener, self._port = socket.create_server(("127.0.0.1", 0)), port
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_cut, self.dropped, self.sent, self.received = False, 0, bytearray(), bytearray()
        # It cuts itself as these bytes come, and so never at a frame that happens to go before them.
        self.cut_at = None
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, upstream = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                for pipe in ((client, upstream, self.sent), (upstream, client, self.received)):
                    threading.Thread(target=self._pump, args=pipe, daemon=True).start()

    def _pump(self, source, target, record):
        with suppress(OSError), source:
            while data := source.recv(2**16):
                if (mark := self.cut_at) and mark in record[-len(mark) :] + data:
                    self.is_cut, self.cut_at = True, None
                if self.is_cut:
                    self.dropped += 1
                    break
                record += data
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
