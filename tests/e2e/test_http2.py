"""HTTP/2 at the frame level: transparency, backend failures and nonconforming clients."""
import contextlib
import signal
import ssl
import struct
import subprocess
import time

import pytest

from harness import (
    TIMEOUT,
    allocate_address,
    make_payload,
    read_exactly,
    require_program,
    wait_until,
    wait_until_listening,
)
from harness.h2_peer import PREFACE, H2Peer, encode_h2_frame, make_request_headers

HTTP2 = {"protocol": "http2"}
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = (
    0,
    1,
    3,
    4,
    6,
    7,
    8,
    9,
)
END_STREAM, END_HEADERS = 1, 4
MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE = 3, 4
GET = b"\x82\x86\x84\x01\x01a"  # GET http://a/ in HPACK
OK = [(":status", "200")]


@pytest.fixture
def proxies(make_pair, start_listener):
    return make_pair(start_listener(), route=HTTP2)


@pytest.fixture
def nghttpd(tmp_path):
    address = allocate_address()
    (tmp_path / "large").write_bytes(make_payload(3 << 20))
    (tmp_path / "index.html").write_text("hello")
    with subprocess.Popen(
        [
            require_program("nghttpd"),
            "--no-tls",
            "-d",
            tmp_path,
            "-a",
            "127.0.0.1",
            address.split(":")[1],
        ]
    ) as server:
        wait_until_listening(address)
        yield address
        server.kill()


def open_call(proxies, headers, end=True):
    client = H2Peer(proxies.connect())
    client.open_stream(headers, end)
    server = H2Peer(proxies.backend.accept(), client=False)
    return client, server, server.expect_event("RequestReceived")


def read_frame(sock):
    header = read_exactly(sock, 9)
    frame_type, flags, stream = struct.unpack(">BBI", header[3:])
    return frame_type, flags, stream, read_exactly(sock, int.from_bytes(header[:3], "big"))


def read_frame_of_type(sock, *frame_types):
    while (frame := read_frame(sock))[0] not in frame_types:
        pass
    return frame


def connect_raw_client(proxies):
    sock = proxies.connect()
    sock.sendall(PREFACE + encode_h2_frame(SETTINGS))
    return sock


def test_informational_response_body_and_trailers_both_ways(proxies):
    headers = make_request_headers(
        "/up",
        "POST",
        extra=[
            ("b", "2"),
            ("a", "1"),
            ("b", "3"),
            ("cookie", "x=1"),
            ("cookie", "y=2"),
            ("te", "trailers"),
        ],
    )
    client, server, request_event = open_call(proxies, headers, end=False)
    assert request_event.headers == headers
    server.send_headers(1, [(":status", "100")])
    assert client.expect_event("InformationalResponseReceived").headers == [(":status", "100")]
    client.send_data(1, b"body")
    client.send_headers(1, [("sum", "4")], end_stream=True)
    assert server.expect_event("DataReceived").data == b"body"
    assert server.expect_event("TrailersReceived").headers == [("sum", "4")]

    server.send_headers(1, [(":status", "103"), ("link", "</a>")])
    server.send_headers(1, OK)
    server.send_data(1, b"reply")
    server.send_headers(1, [("sum", "5")], end_stream=True)
    assert client.expect_event("InformationalResponseReceived").headers[1] == ("link", "</a>")
    assert client.expect_event("ResponseReceived").headers == OK
    assert client.expect_event("DataReceived").data == b"reply"
    assert client.expect_event("TrailersReceived").stream_ended


@pytest.mark.parametrize(
    "method, response",
    [("HEAD", OK + [("content-length", "1234")]), ("POST", OK + [("grpc-status", "5")])],
    ids=["head", "trailers-only"],
)
def test_response_without_a_body_stays_one_frame(proxies, method, response):
    client, server, request_event = open_call(proxies, make_request_headers(method=method))
    assert request_event.stream_ended
    server.send_headers(1, response, end_stream=True)
    reply = client.expect_event("ResponseReceived")
    assert reply.headers == response and reply.stream_ended


@pytest.mark.parametrize("code", [2, 8, 11])
def test_reset_codes_reach_the_other_end(proxies, code):
    client, server, _ = open_call(proxies, make_request_headers(method="POST"), end=False)
    client.reset_stream(1, code)
    assert server.expect_event("StreamReset").error_code == code
    client.open_stream(make_request_headers())
    stream = server.expect_event("RequestReceived").stream_id
    server.send_headers(stream, OK)
    server.reset_stream(stream, code)
    client.expect_event("ResponseReceived")
    assert client.expect_event("StreamReset").error_code == code


def test_early_response_completes_before_upload_is_reset(proxies):
    client, server, _ = open_call(proxies, make_request_headers(method="POST"), end=False)
    server.send_headers(1, [(":status", "413")])
    for last in (False, False, True):
        server.send_data(1, bytes(16000), end_stream=last)
    server.reset_stream(1, 0)
    client.expect_event("ResponseReceived")
    received = 0
    while type(event := client.read_event()).__name__ == "DataReceived":
        received += len(event.data)
    assert received == 48000 and event.error_code == 0


@pytest.mark.parametrize("refusal", ["goaway", "refused_stream"])
def test_unprocessed_call_is_retried(proxies, refusal):
    client, first, _ = open_call(proxies, make_request_headers(method="POST"), end=False)
    client.send_data(1, b"early ")
    first.expect_event("DataReceived")
    if refusal == "goaway":
        first.close_connection(last_stream_id=0)
        second = H2Peer(proxies.backend.accept(), client=False)
    else:
        first.reset_stream(1, 7)
        second = first
    stream = second.expect_event("RequestReceived").stream_id
    assert second.expect_event("DataReceived").data == b"early "
    client.send_data(1, b"late", end_stream=True)
    assert second.expect_event("DataReceived").data == b"late"
    second.send_headers(stream, OK, end_stream=True)
    assert client.expect_event("ResponseReceived").headers == OK


def test_goaway_on_a_spare_connection_fails_no_call(proxies):
    client, first, _ = open_call(proxies, make_request_headers())
    first.update_settings({MAX_CONCURRENT_STREAMS: 1})
    first.ping(bytes(8))
    first.expect_event("PingAckReceived")
    waiting = client.open_stream(make_request_headers())
    spare = proxies.backend.accept()
    first.send_headers(1, OK, end_stream=True)
    first.expect_event("RequestReceived")
    spare = H2Peer(spare, client=False)
    spare.ping(bytes(8))
    spare.expect_event("PingAckReceived")

    proxies.egress.signal(signal.SIGSTOP)  # so that it reads both in one loop iteration
    first.close_connection(last_stream_id=1)
    spare.close_connection()
    proxies.egress.signal(signal.SIGCONT)
    third = H2Peer(proxies.backend.accept(), client=False)
    third.send_headers(third.expect_event("RequestReceived").stream_id, OK, end_stream=True)
    client.expect_event("ResponseReceived")
    reply = client.expect_event("ResponseReceived")
    assert (reply.stream_id, reply.headers) == (waiting, OK)


def test_unread_upload_waits_after_response_until_drain_timeout(make_pair, start_listener):
    proxies = make_pair(start_listener(), route=HTTP2, both={"drain_timeout": "500ms"})
    client, server, _ = open_call(proxies, make_request_headers(method="POST"), end=False)
    server.update_settings({INITIAL_WINDOW_SIZE: 0})
    server.ping(bytes(8))
    server.expect_event("PingAckReceived")
    client.send_data(1, bytes(5000), end_stream=True)
    server.send_headers(1, OK, end_stream=True)
    client.expect_event("ResponseReceived")
    wait_until(lambda: proxies.ingress.get_route()["streams"] == 0, "the route's call to end")
    assert proxies.egress.get_service()["streams"] == 1
    proxies.egress.signal(signal.SIGTERM)
    assert proxies.egress.wait() == 0


def test_possibly_processed_call_is_not_retried(proxies):
    client, server, _ = open_call(proxies, make_request_headers(method="POST"))
    server.sock.close()
    assert client.expect_event("ResponseReceived").headers[0] == (":status", "503")
    assert proxies.ingress.get_route()["retries"] == 0


def test_truncated_response_is_reset(proxies):
    client, server, _ = open_call(proxies, make_request_headers())
    server.send_headers(1, OK)
    client.expect_event("ResponseReceived")
    server.sock.close()
    assert client.expect_event("StreamReset").error_code == 2


def test_proxy_errors_map_to_http_status(make_pair, start_server):
    proxies = make_pair(
        start_server(lambda sock: sock.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")),
        route={**HTTP2, "path_prefix": "/api/"},
    )
    client = H2Peer(proxies.connect())
    for headers, status, cause in [
        (make_request_headers("/api/x"), "503", "does not respond in cleartext HTTP/2"),
        (make_request_headers("/other"), "404", "no route"),
        (
            make_request_headers("/api/x", extra=[(f"x-{i}", "a" * 30000) for i in range(5)]),
            "431",
            "max_header",
        ),
    ]:
        client.open_stream(headers)
        reply = dict(client.expect_event("ResponseReceived").headers)
        assert reply[":status"] == status and cause in reply["sidelane-error"]


def test_http1_and_tls_clients_get_a_hint_in_the_log(proxies):
    proxies.connect().sendall(b"GET / HTTP/1.1\r\nHost: app.test\r\n\r\n")
    proxies.ingress.wait_for_log("route app: .* speaks HTTP/1.1.* use protocol = tcp")
    with pytest.raises(OSError):
        ssl.create_default_context().wrap_socket(proxies.connect(), server_hostname="app.test")
    proxies.ingress.wait_for_log("route app: .* speaks TLS.* use protocol = tcp")


def test_drain_sends_goaway_in_two_steps(make_pair, start_listener):
    proxies = make_pair(start_listener(), route=HTTP2, ingress={"drain_timeout": "10m"})
    sock = connect_raw_client(proxies)
    read_frame_of_type(sock, SETTINGS)
    proxies.ingress.signal(signal.SIGTERM)
    assert read_frame_of_type(sock, GOAWAY)[3] == struct.pack(">II", 2**31 - 1, 0)
    ping = read_frame_of_type(sock, PING)[3]
    sock.sendall(
        encode_h2_frame(HEADERS, END_STREAM | END_HEADERS, 1, GET)
        + encode_h2_frame(PING, 1, 0, ping)
    )
    assert read_frame_of_type(sock, GOAWAY)[3] == struct.pack(">II", 1, 0)
    server = H2Peer(proxies.backend.accept(), client=False)
    server.send_headers(server.expect_event("RequestReceived").stream_id, OK, end_stream=True)
    assert read_frame_of_type(sock, HEADERS)[1] & END_STREAM
    sock.close()
    assert proxies.ingress.wait() == 0


@pytest.mark.parametrize(
    "frames, reply, code",
    [
        (encode_h2_frame(DATA, 0, 0, b"x"), GOAWAY, 1),
        (encode_h2_frame(HEADERS, END_HEADERS, 2, GET), GOAWAY, 1),
        (encode_h2_frame(HEADERS, END_HEADERS, 1, b"\xff\xff\xff\xff\x0f"), GOAWAY, 9),
        (encode_h2_frame(RST_STREAM, 0, 1, bytes(4)), GOAWAY, 1),
        (
            encode_h2_frame(HEADERS, END_HEADERS, 5, GET)
            + encode_h2_frame(HEADERS, END_STREAM | END_HEADERS, 3, GET),
            GOAWAY,
            1,
        ),
        (encode_h2_frame(PING, 0, 0, b"short"), GOAWAY, 6),
        (encode_h2_frame(WINDOW_UPDATE, 0, 0, b"\x7f\xff\xff\xff"), GOAWAY, 3),
        (encode_h2_frame(HEADERS, END_HEADERS, 1, b"\x82\x86"), RST_STREAM, 1),
        (encode_h2_frame(HEADERS, END_HEADERS, 1, GET + b"\0\1A\1b"), RST_STREAM, 1),
        (encode_h2_frame(HEADERS, END_HEADERS, 1, GET + b"\0\1a\3b\nc"), RST_STREAM, 1),
        (encode_h2_frame(HEADERS, END_HEADERS, 1, GET + b"\0\x0aconnection\5close"), RST_STREAM, 1),
        (
            encode_h2_frame(HEADERS, END_HEADERS, 1, GET + b"\x0f\x0d\x015")
            + encode_h2_frame(DATA, END_STREAM, 1, b"x"),
            RST_STREAM,
            1,
        ),
    ],
    ids=[
        "data on 0",
        "even stream",
        "hpack",
        "idle reset",
        "lower stream",
        "ping size",
        "window",
        "no path",
        "upper case",
        "newline",
        "connection",
        "length",
    ],
)
def test_rfc_9113_violations_get_their_error_code(proxies, frames, reply, code):
    sock = connect_raw_client(proxies)
    sock.sendall(frames)
    frame_type, _, _, body = read_frame_of_type(sock, GOAWAY, RST_STREAM)
    assert (frame_type, struct.unpack_from(">I", body, 4 * (frame_type == GOAWAY))[0]) == (
        reply,
        code,
    )


def test_grpc_client_may_cancel_a_call_that_it_never_opened(proxies):
    client, server, _ = open_call(
        proxies, make_request_headers(extra=[("content-type", "application/grpc")])
    )
    for byte in encode_h2_frame(RST_STREAM, 0, 3, b"\0\0\0\x08"):
        client.sock.sendall(bytes([byte]))
        time.sleep(0.002)
    client.sock.sendall(encode_h2_frame(HEADERS, END_STREAM | END_HEADERS, 5, b"\x82"))
    assert read_frame_of_type(client.sock, GOAWAY, RST_STREAM)[:3] == (RST_STREAM, 0, 5)
    server.send_headers(1, OK, end_stream=True)
    assert read_frame_of_type(client.sock, GOAWAY, HEADERS)[0] == HEADERS


def test_trailers_may_cross_the_reset_of_their_stream(proxies):
    sock = connect_raw_client(proxies)
    for stream in (1, 3):
        sock.sendall(encode_h2_frame(HEADERS, END_HEADERS, stream, b"\x82"))
        assert read_frame_of_type(sock, GOAWAY, RST_STREAM)[:3] == (RST_STREAM, 0, stream)
    sock.sendall(encode_h2_frame(HEADERS, END_STREAM | END_HEADERS, 1, b"\0\1a\1b"))
    sock.sendall(encode_h2_frame(PING, 0, 0, bytes(8)))
    assert read_frame_of_type(sock, GOAWAY, PING)[0] == PING


def encode_cancelled_calls(count):
    return b"".join(
        encode_h2_frame(HEADERS, END_STREAM | END_HEADERS, stream, GET)
        + encode_h2_frame(RST_STREAM, 0, stream, b"\0\0\0\x08")
        for stream in range(1, 2 * count, 2)
    )


@pytest.mark.parametrize(
    "make_flood",
    [
        lambda: encode_h2_frame(PING, 0, 0, bytes(8)) * 2000000,
        lambda: encode_h2_frame(SETTINGS) * 4000000,
        lambda: encode_h2_frame(HEADERS, 0, 1, GET) + encode_h2_frame(CONTINUATION, 0, 1) * 100000,
        lambda: encode_h2_frame(HEADERS, 0, 1, GET + b"\x40\1a\x7e" + b"b" * 126)
        + encode_h2_frame(CONTINUATION, 0, 1, b"\xbe" * 16000) * 1000,
        lambda: encode_cancelled_calls(300000),
    ],
    ids=["ping", "settings", "continuation", "headers", "reset"],
)
def test_flood_ends_its_own_connection_and_no_other(make_pair, nghttpd, make_flood):
    proxies = make_pair(nghttpd, route=HTTP2)
    unrelated_client = H2Peer(proxies.connect())
    unrelated_client.open_stream(make_request_headers(method="POST"), end=False)
    sock = connect_raw_client(proxies)
    with contextlib.suppress(ConnectionError):
        sock.sendall(make_flood())
        while sock.recv(1 << 20):
            pass
    unrelated_client.end_stream(1)
    assert unrelated_client.expect_event("ResponseReceived").headers[0] == OK[0]
    wait_until(lambda: proxies.ingress.get_route()["streams"] == 0, "the calls to end")


def test_cancellations_do_not_trigger_backend_rapid_reset_limit(make_pair, nghttpd):
    proxies = make_pair(nghttpd, route=HTTP2)
    unrelated_client, canceller = H2Peer(proxies.connect()), H2Peer(proxies.connect())
    unrelated_client.open_stream(make_request_headers(method="POST"), end=False)
    for batch in range(1, 31):
        streams = [
            canceller.open_stream(make_request_headers(method="POST"), end=False)
            for _ in range(100)
        ]
        wait_until(lambda: proxies.egress.get_metric("service_open_seconds_count") > 100 * batch)
        for stream in streams:
            canceller.reset_stream(stream, 8)
    unrelated_client.end_stream(1)
    assert unrelated_client.expect_event("ResponseReceived").headers[0] == OK[0]
    assert proxies.egress.get_service()["resets"] == {"remote_reset": 3000}


def test_nghttp_and_h2load(make_parametrized_pair, nghttpd):
    url = f"http://{make_parametrized_pair(nghttpd, route=HTTP2).address}"

    def run_client(program, *arguments):
        return subprocess.run(
            [require_program(program), *arguments], capture_output=True, timeout=TIMEOUT, check=True
        ).stdout

    assert run_client("nghttp", f"{url}/large") == make_payload(3 << 20)
    assert b"5000 succeeded, 0 failed" in run_client("h2load", "-n5000", "-c8", "-m32", f"{url}/")
