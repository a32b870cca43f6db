"""Runs the gRPC methods on h2corn, which spends a fraction of grpcio's time on each call."""

import asyncio
import socket

from corkage.api.transport.admission import Admission
from corkage.api.transport.grpc.asgi_app import GrpcApp
from corkage.api.transport.grpc.methods import Method
from corkage.api.transport.sockets import BACKLOG, GRACE_SECONDS
from corkage.errors import ConfigError


class H2Server:
    """The default gRPC transport."""

    def __init__(self, methods: dict[str, Method], sockets: list[socket.socket], admission: Admission) -> None:
        try:
            import h2corn._lib
        except ImportError:
            raise ConfigError("--grpc_transport h2 needs h2corn: pip install h2corn") from None
        # It has no setting to leave out its banner, which would be two stray lines in the log.
        h2corn._lib.emit_banner = lambda config, tls: None
        settings = admission.settings
        config = h2corn.Config(
            bind=tuple(f"fd://{listener.fileno()}" for listener in sockets),
            certfile=settings.tls_cert,
            keyfile=settings.tls_key,
            ca_certs=settings.tls_client_ca,
            cert_reqs="required" if settings.tls_client_ca else "none",
            grpc=True,
            http1=False,
            lifespan="off",
            access_log=False,
            log_format="json" if settings.log_format == "json" else "text",
            # Its thread only moves bytes, and a second thread takes more from the engines than it gives.
            runtime_threads=1,
            # Past this, a channel's calls wait in the client. Some of h2corn's work on each call grows with it.
            max_concurrent_streams=10_000,
            # Channels stay open, as on grpcio.
            timeout_keep_alive=0,
            h2_timeout_response_stall=settings.client_timeout_seconds,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        self._server, self._sockets = h2corn.Server(GrpcApp(methods, admission), config), sockets

    async def start(self) -> None:
        for listener in self._sockets:
            listener.listen(BACKLOG)
        self._serving = asyncio.create_task(self._server.serve())
        await self._server.wait_started()
        # h2corn listens on copies, and the originals would go on taking connections after it has stopped.
        for listener in self._sockets:
            listener.close()

    def drain(self) -> None:
        """Stopping sends GOAWAY, on which clients move without losing a call."""

    async def stop(self) -> None:
        self._server.shutdown()
        await self._serving
