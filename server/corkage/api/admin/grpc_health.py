"""grpc.health.v1.Health, which reports the server's readiness."""

from corkage.api.admin.health_messages import HealthCheckRequest, HealthCheckResponse
from corkage.api.transport.grpc.methods import GrpcExchange, Method, Methods, parse, unary
from corkage.core.service import Service
from corkage.errors import NotKnown, short_repr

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
            raise NotKnown(f"Unknown service {short_repr(request.service)} - leave the name empty for the whole server")
        return status(request)

    async def watch(exchange: GrpcExchange) -> None:
        request = parse(HealthCheckRequest, await exchange.read(exchange.memory) or b"")
        # Only a short name is kept, so a keyless client holds nothing however many calls it leaves open.
        request = HealthCheckRequest(service=request.service[:100])
        exchange.memory.close()
        await exchange.write([(last := status(request)).SerializeToString()])
        # A client calls again as soon as this ends, so it lasts until the ports close, which would wait for it.
        for change in (service.started, service.stopping, service.closing):
            await change.wait()
            if status(request) != last:
                await exchange.write([(last := status(request)).SerializeToString()])

    # Probes carry no key.
    return {
        "Check": unary(HealthCheckRequest, check, needs_key=False),
        "Watch": Method(watch, is_streaming=True, needs_key=False),
    }
