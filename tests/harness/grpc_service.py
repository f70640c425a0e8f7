"""A gRPC server and client whose messages are raw bytes."""
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

UNLIMITED = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_metadata_size", 1 << 20),
    ("grpc.enable_http_proxy", 0),
]


class GrpcServer(grpc.GenericRpcHandler):
    """Serves its methods under any service name. `calls` records the requests of Echo."""

    def __init__(self, address, name="server", options=(), threads=8):
        self.address, self.name = address, name
        self.calls, self.peers, self.deadlines, self.flood_count = [], set(), [], 0
        self.hang_started, self.hang_ended = threading.Semaphore(0), threading.Semaphore(0)
        self.resume_hung_calls = threading.Event()
        self._server = grpc.server(
            ThreadPoolExecutor(threads), [self], options=[*UNLIMITED, *options]
        )
        self._server.add_insecure_port(address)
        self._server.start()

    def close(self, grace=0):
        self.resume_hung_calls.set()
        self._server.stop(grace).wait()

    def service(self, details):
        method = details.method.rpartition("/")[2]
        make_handler = {
            "Join": grpc.stream_unary_rpc_method_handler,
            "Refuse": grpc.stream_unary_rpc_method_handler,
            "Split": grpc.unary_stream_rpc_method_handler,
            "Flood": grpc.unary_stream_rpc_method_handler,
            "Chat": grpc.stream_stream_rpc_method_handler,
        }.get(method, grpc.unary_unary_rpc_method_handler)
        return make_handler(getattr(self, f"_handle_{method.lower()}"))

    def _handle_echo(self, request, context):
        self.calls.append(request)
        self.peers.add(context.peer())
        return request

    def _handle_name(self, request, context):
        return self.name.encode()

    def _handle_join(self, requests, context):
        return b"".join(requests)

    def _handle_split(self, request, context):
        return iter(request.split())

    def _handle_chat(self, requests, context):
        return requests

    def _handle_mirror(self, request, context):
        metadata = [pair for pair in context.invocation_metadata() if pair[0].startswith("x-")]
        context.send_initial_metadata(metadata)
        context.set_trailing_metadata(metadata)
        return request

    def _handle_refuse(self, requests, context):
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, "refused, 100% reproducible")

    def _handle_flood(self, request, context):
        for self.flood_count in itertools.count():
            yield bytes(64 * 1024)

    def _handle_hang(self, request, context):
        self.deadlines.append(context.time_remaining())
        context.add_callback(self.hang_ended.release)
        self.hang_started.release()
        self.resume_hung_calls.wait()
        return request


class GrpcClient:
    """A channel with its own connection. Retries are disabled, since they hide failures."""

    def __init__(self, address, service="test.Service", options=()):
        self.channel = channel = grpc.insecure_channel(
            address,
            [
                *UNLIMITED,
                ("grpc.enable_retries", 0),
                ("grpc.use_local_subchannel_pool", 1),
                *options,
            ],
        )
        for method in ("Echo", "Name", "Mirror", "Hang"):
            setattr(self, method.lower(), channel.unary_unary(f"/{service}/{method}"))
        self.join = channel.stream_unary(f"/{service}/Join")
        self.refuse = channel.stream_unary(f"/{service}/Refuse")
        self.split = channel.unary_stream(f"/{service}/Split")
        self.flood = channel.unary_stream(f"/{service}/Flood")
        self.chat = channel.stream_stream(f"/{service}/Chat")

    def close(self):
        self.channel.close()

    def check_all_call_types(self, timeout):
        assert self.echo(b"one", timeout=timeout) == b"one"
        assert self.join(iter([b"a", b"b", b"c"]), timeout=timeout) == b"abc"
        assert list(self.split(b"a b c", timeout=timeout)) == [b"a", b"b", b"c"]
        assert list(self.chat(iter([b"x", b"", b"z"]), timeout=timeout)) == [b"x", b"", b"z"]

    def stream_until(self, stop):
        """Runs one bidirectional call until `stop()` is true. Returns the round trip count."""
        may_send = threading.Semaphore(1)

        def generate_requests():
            for index in itertools.count():
                may_send.acquire()
                if stop():
                    return
                yield b"%d" % index * 500

        count = 0
        for count, reply in enumerate(self.chat(generate_requests()), 1):
            assert reply == b"%d" % (count - 1) * 500
            may_send.release()
        return count


if __name__ == "__main__":  # in a guest: serve ADDRESS, or call ADDRESS STOP_FILE
    import os

    if sys.argv[1] == "serve":
        server = GrpcServer(sys.argv[2])
        threading.Event().wait()
    client = GrpcClient(sys.argv[2])
    client.check_all_call_types(60)
    print("all call types passed", flush=True)
    print("round trips:", client.stream_until(lambda: os.path.exists(sys.argv[3])))
