"""Unary gRPC calls with grpcio: `grpc_echo.py serve ADDRESS`, or `call ADDRESS SECONDS`."""
import asyncio
import json
import sys
import time

import grpc

CONCURRENT_CALLS = 32
MESSAGE_BYTES = 100


async def run_server(address: str) -> None:
    async def handle_echo(request: bytes, _: object) -> bytes:
        return request

    methods = {"Echo": grpc.unary_unary_rpc_method_handler(handle_echo)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bench", methods)])
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


async def run_client(address: str, seconds: float) -> None:
    calls = 0

    async def call_until(deadline: float) -> None:
        nonlocal calls
        while time.monotonic() < deadline:
            calls += 1
            message = calls.to_bytes(MESSAGE_BYTES, "big")
            if await echo(message) != message:
                sys.exit("wrong bytes in a reply")

    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        echo = channel.unary_unary("/bench/Echo")
        await echo(b"", timeout=30)
        start = time.monotonic()
        await asyncio.gather(*(call_until(start + seconds) for _ in range(CONCURRENT_CALLS)))
        print(json.dumps({"calls": calls, "seconds": time.monotonic() - start}))


if __name__ == "__main__":
    action, address, *arguments = sys.argv[1:]
    asyncio.run(
        run_server(address) if action == "serve" else run_client(address, float(arguments[0]))
    )
