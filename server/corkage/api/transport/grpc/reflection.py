"""gRPC server reflection, so that tools such as grpcurl need no .proto files."""

from collections.abc import Iterable

from google.protobuf.descriptor import FileDescriptor

from corkage.api.transport.grpc import reflection_messages as wire
from corkage.api.transport.grpc.methods import GrpcExchange, Method, Methods, parse
from corkage.api.transport.grpc.statuses import StatusCode

SERVICE_NAMES = ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")


def reflection_methods(described: Iterable[FileDescriptor]) -> Methods:
    files = [*described, wire.DESCRIPTOR]
    services = [wire.ServiceResponse(name=each.full_name) for file in files for each in file.services_by_name.values()]

    def answer(request: wire.ServerReflectionRequest) -> wire.ServerReflectionResponse:
        response = wire.ServerReflectionResponse(valid_host=request.host, original_request=request)
        if request.HasField("list_services"):
            response.list_services_response.service.extend(services)
        elif request.HasField("all_extension_numbers_of_type"):
            response.all_extension_numbers_response.base_type_name = request.all_extension_numbers_of_type
        elif file := next((file for file in files if _is_asked_for(file, request)), None):
            response.file_descriptor_response.file_descriptor_proto.append(file.serialized_pb)
        else:
            response.error_response.error_code = StatusCode.NOT_FOUND
            response.error_response.error_message = "not found"
        return response

    async def reflect(exchange: GrpcExchange) -> None:
        while True:
            with exchange.memory.part() as memory:
                if (data := await exchange.read(memory)) is None:
                    return
                memory.take(len(reply := answer(parse(wire.ServerReflectionRequest, data)).SerializeToString()))
                await exchange.write([reply])

    return {"ServerReflectionInfo": Method(reflect, is_streaming=True)}


def _is_asked_for(file: FileDescriptor, request: wire.ServerReflectionRequest) -> bool:
    """A file is asked for by its name, or by a symbol that it defines or that lies within one, such as a method."""
    symbols = [*file.message_types_by_name, *file.enum_types_by_name, *file.services_by_name]
    wanted = f"{request.file_containing_symbol}."
    return file.name == request.file_by_filename or any(wanted.startswith(f"{file.package}.{s}.") for s in symbols)
