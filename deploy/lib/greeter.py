"""The demo's gRPC service. `greeter.py serve ADDRESS`, or `greeter.py call ADDRESS`."""
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc


def run_server(address: str) -> None:
    server = grpc.server(ThreadPoolExecutor(1))
    greet = grpc.unary_unary_rpc_method_handler(lambda name, _: b"Hello, " + name)
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("demo.Greeter", {"Greet": greet})]
    )
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


def call_greeter(address: str) -> None:
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        print(channel.unary_unary("/demo.Greeter/Greet")(b"Sidelane", timeout=60).decode())


if __name__ == "__main__":
    {"serve": run_server, "call": call_greeter}[sys.argv[1]](sys.argv[2])
