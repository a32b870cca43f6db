"""A grpcio server with nothing of Corkage in it. It echoes, and stops gracefully on SIGTERM."""

import argparse
import asyncio
import signal

import grpc


async def echo(request, _):
    return request


async def serve(port, age):
    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(echo)}
    handlers = [grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)]
    server = grpc.aio.server(handlers=handlers, options=[("grpc.max_connection_age_ms", age)] if age else [])
    server.add_insecure_port(f"127.0.0.1:{port}")
    told_to_stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told_to_stop.set)
    await server.start()
    print("serving", flush=True)
    await told_to_stop.wait()
    await server.stop(25)


parser = argparse.ArgumentParser(description=__doc__)
for flag in ("--port", "--rest_port", "--max_connection_age_ms"):
    parser.add_argument(flag, type=int)
flags = parser.parse_args()
asyncio.run(serve(flags.port, flags.max_connection_age_ms))
