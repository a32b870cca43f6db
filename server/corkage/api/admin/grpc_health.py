"""grpc.health.v1.Health, which reports the server's readiness."""

from collections.abc import AsyncGenerator, AsyncIterator

from corkage.api.admin.health_messages import HealthCheckRequest, HealthCheckResponse
from corkage.api.transport.grpc.methods import Metadata, Methods, Pieces, Received, parse
from corkage.core.service import Service
from corkage.errors import NotFound, short_repr

_KNOWN_SERVICES = ("", "inference.GRPCInferenceService")


def health_methods(service: Service) -> Methods:
    def status(request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in _KNOWN_SERVICES:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        return HealthCheckResponse(
            status=HealthCheckResponse.SERVING if service.ready else HealthCheckResponse.NOT_SERVING
        )

    async def check(request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in _KNOWN_SERVICES:
            raise NotFound(f"Unknown service {short_repr(request.service)} - leave the name empty for the whole server")
        return status(request)

    async def watch(requests: AsyncIterator[Received], _: Metadata) -> AsyncGenerator[Pieces, None]:
        request = parse(HealthCheckRequest, await anext(requests, b""))
        yield [(last := status(request)).SerializeToString()]
        # A client calls again as soon as it ends, so it lasts until the ports close, which would otherwise wait for it.
        for change in (service.started, service.stopping, service.closing):
            await change.wait()
            if status(request) != last:
                yield [(last := status(request)).SerializeToString()]

    methods = Methods(streaming={"Watch": watch})
    methods.add("Check", HealthCheckRequest, check)
    return methods
