"""Differential test: a call has the same result directly and through a pair of proxies."""
import os
import random
import string

import pytest

from harness import allocate_address, connect, wait_until, wait_until_listening
from harness.grpc_scripted import (
    GoScriptedEndpoint,
    PythonClient,
    PythonServer,
    build_go_endpoint,
    make_field,
    make_script,
)
from harness.h2_peer import H2Peer, encode_h2_frame, make_request_headers

PRINTABLE = "".join(map(chr, range(0x20, 0x7F)))
BYTES = "".join(map(chr, range(256)))
UNAVAILABLE = 14
SIZES = [0, 1, 100, 16379, 16380, 32763, 65530, 65531, 131067, 300000]

UNUSUAL_FIELDS = {
    "spaces": [
        make_field("x-a", " a"),
        make_field("x-b", "b "),
        make_field("x-c", " "),
        make_field("x-d", ""),
    ],
    "repeats": [
        make_field("x-a", "1"),
        make_field("x-b", "2"),
        make_field("x-a", "3"),
        make_field("x-a", "1"),
    ],
    "printable": [make_field("x.a_0-", PRINTABLE)],
    "binary": [make_field("x-bin", BYTES), make_field("y-bin", ""), make_field("z-bin", "\0")],
    "many": [make_field(f"x-{index}", "v") for index in range(300)],
    "long and plain": [make_field("x-a", "~", 100 << 10)],
    "long and compressed": [make_field("x-a", "a Z&9", 22000)],
    "long and binary": [make_field("x-bin", BYTES, 300)],
    **{
        name: [make_field(name, "7")]
        for name in ("upgrade", "keep-alive", "transfer-encoding", "content-length", "cookie")
    },
}


def make_random_script(rng):
    def make_fields():
        return [
            make_field(
                "x-" + rng.choice(string.ascii_lowercase), make_text(), rng.choice([1, 1, 1, 400])
            )
            for _ in range(rng.randrange(4))
        ]

    def make_text():
        return "".join(rng.choices(PRINTABLE + " " * 20, k=rng.randrange(20)))

    return make_script(
        metadata=make_fields(),
        requests=rng.choices(SIZES, k=rng.randrange(4)),
        headers=make_fields(),
        replies=rng.choices(SIZES, k=rng.randrange(4)),
        trailers=make_fields(),
        code=rng.choice([0, rng.randrange(17)]),
        details=make_text(),
    )


def generate_scripts():
    yield "no message", make_script(requests=[])
    yield "empty messages", make_script(requests=[0, 0], replies=[0, 0])
    yield "only trailers", make_script(code=5, details="no such user: ")
    yield "details", make_script(code=3, details=" 100% \t\r\n é ☃ ", replies=[1])
    yield "early error", make_script(requests=[300000] * 8, early=True, code=9, details="enough")
    yield "early response", make_script(requests=[300000] * 8, early=True, replies=[60000])
    for path in ("t.Script/Do", "/t.Script/Do it", "/t/a/b?c#d"):
        yield f"path {path}", make_script(path=path)
    for authority in ("/run/app.sock", "unix:///run/app.sock", "run%2Fapp.sock", "a b", "[::1]:1"):
        yield f"authority {authority}", make_script(authority=authority)
    for name, fields in UNUSUAL_FIELDS.items():
        yield f"metadata: {name}", make_script(metadata=fields)
        yield f"headers: {name}", make_script(headers=fields, replies=[1])
        yield f"trailers: {name}", make_script(trailers=fields, replies=[1])
    rng = random.Random(1)
    for index in range(30):
        yield f"random {index}", make_random_script(rng)


@pytest.fixture(scope="module")
def go_program(tmp_path_factory):
    return build_go_endpoint(tmp_path_factory.mktemp("go"))


@pytest.mark.parametrize("family", ["tcp", "unix"])
@pytest.mark.parametrize("server", ["go", "python"])
def test_proxied_calls_match_direct_calls(
    make_pair, close_at_teardown, world_readable_path, go_program, server, family
):
    backend, route_address = (
        allocate_address() if family == "tcp" else f"unix:{world_readable_path}/{name}"
        for name in "bf"
    )
    close_at_teardown(
        GoScriptedEndpoint(go_program, "serve", backend)
        if server == "go"
        else PythonServer(backend)
    )
    if family == "unix":
        wait_until(lambda: os.path.exists(world_readable_path / "b"), "the backend's socket")
    wait_until_listening(backend)
    make_pair(backend, route={"protocol": "grpc", "listen": route_address})

    for name, make_client in (
        ("go", lambda address: GoScriptedEndpoint(go_program, "call", address)),
        ("python", PythonClient),
    ):
        direct = close_at_teardown(make_client(backend))
        proxied = close_at_teardown(make_client(route_address))
        for description, script in generate_scripts():
            expected = direct.call(script)
            if not description.startswith("path"):  # servers differ in which paths they accept
                assert expected["code"] == script["response"].get("code", 0), (
                    name,
                    description,
                    expected,
                )
            assert proxied.call(script) == expected, f"{name} client, {description}"


GRPC = [("content-type", "application/grpc"), ("te", "trailers"), ("x-response", "{}")]
MESSAGE = b"\0\0\0\0\1a"


def make_headers(extra=(), fields=GRPC):
    return make_request_headers("/t.Script/Do", "POST", extra=[*fields, *extra])


# Requests that no gRPC library sends, as (headers, body, trailers or None).
NONCONFORMING_CALLS = {
    "trailers": (make_headers(), MESSAGE, [("x-sum", "1")]),
    "trailers with a content type": (make_headers(), MESSAGE, GRPC),
    "trailers with pseudo-headers": (make_headers(), MESSAGE, make_headers()),
    "trailers that are not base64": (make_headers(), MESSAGE, [("x-bin", "!")]),
    "trailers after non-gRPC headers": (make_headers(fields=[]), MESSAGE, GRPC),
    "not base64": (make_headers([("x-bin", "!")]), MESSAGE, None),
    "a bad timeout": (make_headers([("grpc-timeout", "soon")]), MESSAGE, None),
    "an unknown encoding": (make_headers([("grpc-encoding", "none such")]), MESSAGE, None),
    "a connection field": (make_headers([("connection", "close")]), MESSAGE, None),
    "a late pseudo-header": (make_headers([(":status", "200")]), MESSAGE, None),
    "no pseudo-header": (GRPC, MESSAGE, None),
    "very many fields": (make_headers([("a", "")] * 700), MESSAGE, None),
    "a bad flag": (make_headers(), b"\x7f" + MESSAGE[1:], None),
    "half a message": (make_headers(), MESSAGE[:3], None),
    "a huge message": (make_headers(), b"\0\xff\xff\xff\xffa", None),
}


def read_grpc_status(peer, stream):
    """Returns the grpc-status of `stream`, or None if it ends without one."""
    while True:
        event = peer.read_event()
        assert type(event).__name__ != "ConnectionTerminated"
        if getattr(event, "stream_id", None) != stream:
            continue
        if type(event).__name__ == "StreamReset" or event.stream_ended:
            return dict(getattr(event, "headers", ())).get("grpc-status")


@pytest.mark.parametrize("server", ["go", "python"])
def test_nonconforming_call_does_not_affect_other_clients(
    make_pair, close_at_teardown, go_program, server
):
    backend = allocate_address()
    close_at_teardown(
        GoScriptedEndpoint(go_program, "serve", backend)
        if server == "go"
        else PythonServer(backend)
    )
    wait_until_listening(backend)
    proxies = make_pair(backend, route={"protocol": "grpc"})
    unrelated_client, nonconforming_client = (
        H2Peer(close_at_teardown(connect(proxies.address))) for _ in range(2)
    )

    for description, (fields, body, trailers) in NONCONFORMING_CALLS.items():
        stream = nonconforming_client.open_stream(fields, end=False)
        long_call, short_call = (
            unrelated_client.open_stream(make_headers(), end=False) for _ in range(2)
        )
        unrelated_client.send_data(short_call, MESSAGE, end_stream=True)
        assert read_grpc_status(unrelated_client, short_call) == "0", description
        nonconforming_client.send_data(stream, body, end_stream=trailers is None)
        if trailers:
            nonconforming_client.sock.sendall(
                encode_h2_frame(1, 5, stream, nonconforming_client.h2.encoder.encode(trailers))
            )
        status = read_grpc_status(nonconforming_client, stream)
        if trailers and fields == make_headers():
            assert status == "0", description
        unrelated_client.send_data(long_call, MESSAGE, end_stream=True)
        assert read_grpc_status(unrelated_client, long_call) == "0", description


@pytest.mark.parametrize("body", [b"", b"\0\0\0", b"\0\0\0\0\1a", b"\0\0\0\0\1a\0\0\0\0\2b"])
def test_go_client_gets_unavailable_when_backend_closes(
    make_pair, start_listener, close_at_teardown, go_program, body
):
    proxies = make_pair(start_listener(), route={"protocol": "grpc"})
    direct = start_listener()
    for address, backend in ((direct.address, direct), (proxies.address, proxies.backend)):
        client = close_at_teardown(GoScriptedEndpoint(go_program, "call", address))
        client.start(make_script())
        server = H2Peer(backend.accept(), client=False)
        server.expect_event("RequestReceived")
        server.send_headers(1, [(":status", "200"), ("content-type", "application/grpc")])
        server.send_data(1, body)
        server.ping(bytes(8))
        while type(server.read_event()).__name__ != "PingAckReceived":
            pass
        server.sock.close()
        assert client.read_result()["code"] == UNAVAILABLE, address
