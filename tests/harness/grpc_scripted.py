"""A scripted gRPC server and client, in grpcio and in Go (grpc_scripted.go).

A script has the client's `authority`, `path`, `metadata`, the sizes of its `requests`, a `timeout`,
and the `response` that the server must send: `headers`, the sizes of `replies`, `trailers`, `code`,
`details`, and `early` to respond without reading the requests. The server reports what it received
in the trailer x-received. A result is everything that the client received.
"""
import hashlib
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from .grpc_service import UNLIMITED
from .releases import CACHE
from .wait import TIMEOUT, require_program, skip_or_fail

DEBIAN_GOPATH = Path("/usr/share/gocode")
CODES = {code.value[0]: code for code in grpc.StatusCode}


def make_field(name, text, repeat_count=1):
    """Returns a metadata field. Each character of `text` encodes one byte."""
    return {"name": name, "text": text, "count": repeat_count}


def make_script(authority="app.test", path="/t.Script/Do", metadata=(), requests=(1,), **response):
    return {
        "authority": authority,
        "path": path,
        "metadata": list(metadata),
        "requests": list(requests),
        "timeout": TIMEOUT,
        "response": response,
    }


def _expand_fields(fields):
    values = ((item["name"], item["text"] * item["count"]) for item in fields)
    return [(name, value.encode("latin-1")) for name, value in values]


def _format_digest(data):
    data = data if isinstance(data, bytes) else data.encode()
    return f"{len(data)}:{hashlib.sha256(data).hexdigest()[:8]}"


def _format_metadata(metadata):
    """Sorts by name, since Go's metadata map orders only the values of one name."""
    by_name = sorted(metadata or (), key=lambda pair: pair[0])
    return [f"{name}={_format_digest(value)}" for name, value in by_name]


def _make_message(size):
    return (b"abcdefg" * (size // 7 + 1))[:size]


class PythonServer(grpc.GenericRpcHandler):
    def __init__(self, address):
        self._server = grpc.server(ThreadPoolExecutor(4), [self], options=UNLIMITED)
        self._server.add_insecure_port(address)
        self._server.start()

    def close(self):
        self._server.stop(0).wait()

    def service(self, details):
        def handle_call(requests, context):
            response = json.loads(dict(details.invocation_metadata)["x-response"])
            received = [*_format_metadata(details.invocation_metadata), details.method]
            received += [] if response.get("early") else map(_format_digest, requests)
            context.set_trailing_metadata(
                _expand_fields(response.get("trailers", ()))
                + [("x-received", item) for item in received]
            )
            context.set_code(CODES[response.get("code", 0)])
            context.set_details(response.get("details", ""))
            if response.get("headers"):
                context.send_initial_metadata(_expand_fields(response["headers"]))
            yield from map(_make_message, response.get("replies", ()))

        return grpc.stream_stream_rpc_method_handler(handle_call)


class PythonClient:
    def __init__(self, address):
        self._address, self._channels = address, {}

    def close(self):
        for channel in self._channels.values():
            channel.close()

    def call(self, script):
        authority = script["authority"]
        if authority not in self._channels:
            options = [("grpc.default_authority", authority), ("grpc.enable_retries", 0)]
            self._channels[authority] = grpc.insecure_channel(self._address, UNLIMITED + options)
        call = self._channels[authority].stream_stream(script["path"])(
            map(_make_message, script["requests"]),
            timeout=script["timeout"],
            metadata=[
                *_expand_fields(script["metadata"]),
                ("x-response", json.dumps(script["response"])),
            ],
        )
        replies = []
        try:
            replies.extend(map(_format_digest, call))
        except grpc.RpcError:
            pass
        return {
            "replies": replies,
            "headers": _format_metadata(call.initial_metadata()),
            "trailers": _format_metadata(call.trailing_metadata()),
            "code": call.code().value[0],
            "details": call.details(),
        }


def build_go_endpoint(directory):
    """Builds grpc_scripted.go in `directory` and returns the program's path."""
    if not (DEBIAN_GOPATH / "src/google.golang.org/grpc").is_dir():
        skip_or_fail("golang-google-grpc-dev is not installed")
    program = Path(directory) / "grpc_scripted"
    env = {
        "GOPATH": str(DEBIAN_GOPATH),
        "GO111MODULE": "off",
        "CGO_ENABLED": "0",
        "GOCACHE": str(CACHE.parent / "go"),
    }
    subprocess.run(
        [require_program("go"), "build", "-o", program, Path(__file__).with_suffix(".go")],
        env={**os.environ, **env},
        check=True,
    )
    return program


class GoScriptedEndpoint:
    """Runs grpc_scripted.go. `role` is "serve" or "call"."""

    def __init__(self, program, role, address):
        self._process = subprocess.Popen(
            [program, role, address], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def close(self):
        self._process.kill()
        self._process.communicate()

    def start(self, script):
        print(json.dumps(script), file=self._process.stdin, flush=True)

    def read_result(self):
        return json.loads(self._process.stdout.readline())

    def call(self, script):
        self.start(script)
        return self.read_result()
