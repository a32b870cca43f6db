"""A grpcio server with nothing of Corkage in it. It echoes, and stops gracefully on SIGTERM.

Usage: bare_grpcio.py ADDRESS [MAX_CONNECTION_AGE_MS]
"""

import asyncio
import signal
import sys

import grpc


async def echo(request, _):
    return request


async def serve(address, age=None):
    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(echo)}
    handlers = [grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)]
    server = grpc.aio.server(handlers=handlers, options=[("grpc.max_connection_age_ms", int(age))] if age else [])
    server.add_insecure_port(address)
    told_to_stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told_to_stop.set)
    await server.start()
    print("serving", flush=True)
    await told_to_stop.wait()
    await server.stop(25)


asyncio.run(serve(*sys.argv[1:]))
