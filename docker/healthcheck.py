"""The image's health check. It finds the server's ports on its command line, and exits with 0 if it is ready.

Where asking would need a certificate and there is no --probe_port, it only checks that the port is open.
"""

import argparse
import http.client
import os
import socket
import ssl
import sys
from contextlib import suppress
from pathlib import Path

TIMEOUT_SECONDS = 5
LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def server_arguments():
    """The server is not process 1 under `--init` or a wrapper script."""
    for pid in sorted(int(entry.name) for entry in Path("/proc").glob("[0-9]*")):
        with suppress(OSError):
            program, *words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").rstrip("\0").split("\0")
            if Path(program).name.startswith("python"):
                words = words[1:] if words[:1] == ["-m"] else words
                if words and Path(words[0]).name in ("corkage", "ovms"):
                    return words[1:]
    sys.exit("no server is running")


def read_flags(arguments):
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("port", "rest_port", "probe_port"):
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", type=int)
    for name in ("grpc_bind_address", "rest_bind_address", "tls_cert", "tls_client_ca"):
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}")
    flags = parser.parse_known_args(arguments)[0]
    if flags.port is None and flags.rest_port is None:
        flags.port, flags.rest_port = 9000, 8000
    return flags


def host_of(bind_addresses):
    first = (bind_addresses or os.environ.get("CORKAGE_BIND_ADDRESS") or "127.0.0.1").split(",")[0].strip().strip("[]")
    return LOOPBACK.get(first, first)


def ready_over_http(host, port, *, tls=False):
    if tls:
        # The certificate names the server as its clients know it, not as loopback.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, port, timeout=TIMEOUT_SECONDS, context=context)
    else:
        connection = http.client.HTTPConnection(host, port, timeout=TIMEOUT_SECONDS)
    connection.request("GET", "/v2/health/ready")
    return connection.getresponse().status == 200


def ready_over_grpc(host, port):
    import grpc

    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            reply = channel.unary_unary("/inference.GRPCInferenceService/ServerReady")(b"", timeout=TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            raise ConnectionError(error.details()) from None
    # ServerReadyResponse with `ready` set.
    return reply == b"\x08\x01"


def is_healthy(flags):
    rest_host, grpc_host = host_of(flags.rest_bind_address), host_of(flags.grpc_bind_address)
    if flags.probe_port:
        return ready_over_http(rest_host, flags.probe_port)
    if flags.rest_port and not flags.tls_client_ca:
        return ready_over_http(rest_host, flags.rest_port, tls=bool(flags.tls_cert))
    if not flags.tls_cert:
        return ready_over_grpc(grpc_host, flags.port)
    address = (rest_host, flags.rest_port) if flags.rest_port else (grpc_host, flags.port)
    socket.create_connection(address, TIMEOUT_SECONDS).close()
    return True


def main(arguments):
    try:
        return 0 if is_healthy(read_flags(arguments)) else "the server is not ready"
    except (OSError, http.client.HTTPException) as error:
        return f"the server does not answer: {error}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or server_arguments()))
