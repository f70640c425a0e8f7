"""Under any HTTP/2 load, no call is reset for memory, which stays within docs/operations.md."""
import contextlib
import selectors
import socket
import struct
import threading

import pytest

from harness import PLAIN_SIDELANE, TIMEOUT, allocate_address, make_payload, wait_until
from harness.grpc_service import GrpcClient, GrpcServer
from harness.h2_peer import PREFACE, H2Peer, encode_h2_frame, make_request_headers

DATA, HEADERS, RST_STREAM, SETTINGS, PING, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 6, 8, 9
END_STREAM, END_HEADERS, ACK = 1, 4, 1
INITIAL_WINDOW_SIZE = 4
POST = b"\x83\x86\x84\x01\x01a"  # POST http://a/ in HPACK
CHUNK = bytes(16384)
MIB = 1 << 20
MAX_STREAMS = 16384


def get_memory_bound(calls):
    """Returns the bound for the default configuration, one worker and one tcp link."""
    return (5 + 64 + 1 + 24 + 4.6) * MIB + min(40 * MIB, calls * 32 * 1024) + calls * 7 * 1024


class Sender:
    """An endpoint that grants no window, and sends all that its peer's windows allow."""

    def __init__(self, sock, preface=b""):
        self.sock, self.ended_streams = sock, set()
        self._input, self._output = bytearray(), bytearray(preface)
        self._initial_window = self._connection_window = 65535
        self._window_offsets = {}  # by stream; its window is this plus _initial_window
        self.queue_frame(SETTINGS, 0, 0, encode_zero_window())

    def queue_frame(self, *frame):
        self._output += encode_h2_frame(*frame)

    def start_body(self, stream, header_block):
        self.queue_frame(HEADERS, END_HEADERS, stream, header_block)
        self._window_offsets[stream] = 0

    def flush(self):
        for stream, offset in self._window_offsets.items():
            while (size := min(offset + self._initial_window, self._connection_window, 16384)) > 0:
                self.queue_frame(DATA, 0, stream, CHUNK[:size])
                self._window_offsets[stream] = offset = offset - size
                self._connection_window -= size
        self.sock.sendall(self._output)
        self._output.clear()

    def handle_input(self):
        """Reads once and responds. Returns False at EOF."""
        self._input += (data := self.sock.recv(MIB))
        while len(self._input) >= 9 + (size := int.from_bytes(self._input[:3], "big")):
            self.handle_frame(
                *struct.unpack_from(">BBI", self._input, 3), self._input[9 : 9 + size]
            )
            del self._input[: 9 + size]
        self.flush()
        return bool(data)

    def handle_frame(self, kind, flags, stream, payload):
        if kind == SETTINGS and flags != ACK:
            settings = dict(struct.iter_unpack(">HI", payload))
            self._initial_window = settings.get(INITIAL_WINDOW_SIZE, self._initial_window)
            self.queue_frame(SETTINGS, ACK)
        elif kind == PING and flags != ACK:
            self.queue_frame(PING, ACK, 0, payload)
        elif kind == WINDOW_UPDATE and stream == 0:
            self._connection_window += int.from_bytes(payload, "big")
        elif kind == WINDOW_UPDATE and stream in self._window_offsets:
            self._window_offsets[stream] += int.from_bytes(payload, "big")
        elif kind == RST_STREAM or (kind in (HEADERS, DATA) and flags & END_STREAM):
            self.ended_streams.add(stream)
            self._window_offsets.pop(stream, None)


class BackendConnection(Sender):
    """Responds to GET with 200, and to any other request with an endless body."""

    def handle_frame(self, kind, flags, stream, payload):
        if kind == HEADERS and payload[0] == 0x82:
            self.queue_frame(HEADERS, END_HEADERS | END_STREAM, stream, b"\x88")
        elif kind == HEADERS:
            self.start_body(stream, b"\x88")
        else:
            super().handle_frame(kind, flags, stream, payload)


class Backend:
    def __init__(self):
        self._stop = threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = "127.0.0.1:%d" % self._listener.getsockname()[1]
        self._thread = threading.Thread(target=self._run_event_loop)
        self._thread.start()

    def close(self):
        self._stop.set()
        self._thread.join()

    def _run_event_loop(self):
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while not self._stop.is_set():
                for key, _ in selector.select(0.1):
                    if key.fileobj is self._listener:
                        sock = self._listener.accept()[0]
                        sock.recv(len(PREFACE), socket.MSG_WAITALL)
                        selector.register(sock, selectors.EVENT_READ, BackendConnection(sock))
                    elif not self._handle_input(key.data):
                        selector.unregister(key.fileobj).fileobj.close()
            for key in list(selector.get_map().values()):
                key.fileobj.close()

    @staticmethod
    def _handle_input(connection):
        with contextlib.suppress(ConnectionError):
            return connection.handle_input()


def encode_zero_window():
    return struct.pack(">HI", INITIAL_WINDOW_SIZE, 0)


def get_stream_ids(count):
    return range(1, 2 * count, 2)


def send_frames(proxies, frames):
    """Sends `frames` on a new connection that grants no window and acknowledges nothing."""
    with contextlib.suppress(ConnectionError):
        sock = proxies.connect()
        sock.sendall(PREFACE + encode_h2_frame(SETTINGS, 0, 0, encode_zero_window()))
        for item in frames:
            sock.sendall(item)


def send_stalled_uploads(proxies):
    def encode_upload(stream):
        return (
            encode_h2_frame(HEADERS, END_HEADERS, stream, POST)
            + encode_h2_frame(DATA, 0, stream, CHUNK) * 3
        )

    send_frames(proxies, map(encode_upload, get_stream_ids(6000)))
    return 6000


def send_bodies_after_all_headers(proxies):
    headers = (
        encode_h2_frame(HEADERS, END_HEADERS, stream, POST) for stream in get_stream_ids(16000)
    )
    bodies = (encode_h2_frame(DATA, 0, stream, CHUNK) for stream in get_stream_ids(16000))
    send_frames(proxies, (frame for frames in (headers, bodies) for frame in frames))
    return 16000


def request_unread_responses(proxies):
    send_frames(
        proxies,
        (
            encode_h2_frame(HEADERS, END_HEADERS | END_STREAM, item, POST)
            for item in get_stream_ids(4000)
        ),
    )
    return 4000


def send_expanding_headers(proxies):
    """Adds a 3,000-byte field to the HPACK table, then references it 40 times in each request."""
    first = encode_h2_frame(HEADERS, END_HEADERS, 1, POST + b"\x40\1a\x7f\xb9\x16" + b"b" * 3000)
    others = (
        encode_h2_frame(HEADERS, END_HEADERS, item + 2, POST + b"\xbe" * 40)
        for item in get_stream_ids(3000)
    )
    send_frames(proxies, [first + b"".join(others)])
    return 3000


def send_unfinished_headers(proxies):
    for _ in range(200):
        send_frames(
            proxies,
            [encode_h2_frame(HEADERS, 0, 1, POST), encode_h2_frame(CONTINUATION, 0, 1, CHUNK) * 60],
        )
    return 0


@pytest.fixture
def proxies(make_pair, close_at_teardown):
    pair = make_pair(close_at_teardown(Backend()), route={"protocol": "http2"}, start=False)
    pair.start(PLAIN_SIDELANE)  # sanitizers would distort the measurement
    return pair


def make_stability_check(proxies):
    """Returns a function that tells whether no counter has changed since its previous call."""
    states = [None]

    def is_stable():
        states.append((proxies.ingress.get_route(), proxies.egress.get_service()))
        return states[-1] == states[-2]

    return is_stable


def assert_request_succeeds(client):
    client.open_stream(make_request_headers())
    assert client.expect_event("ResponseReceived").headers == [(":status", "200")]


def assert_memory_is_bounded_and_returned(proxies, calls):
    both = (proxies.egress, proxies.ingress)
    for proxy in both:
        assert proxy.get_memory_bytes("VmHWM") <= get_memory_bound(calls), proxy.name
    proxies.close()
    for proxy in both:
        wait_until(lambda: proxy.get_status()["buffered_bytes"] == 0, "buffered_bytes to reach 0")


def test_max_streams_calls_stall_in_both_directions_without_a_reset(proxies):
    clients, calls_per_client = [Sender(proxies.connect(), PREFACE) for _ in range(32)], 512
    with selectors.DefaultSelector() as selector:
        for client in clients:
            for stream in get_stream_ids(calls_per_client):
                client.start_body(stream, POST)
            client.flush()
            selector.register(client.sock, selectors.EVENT_READ, client)
        is_stable = make_stability_check(proxies)

        def have_all_stalled():
            while events := selector.select(0.3):
                for key, _ in events:
                    assert key.data.handle_input()
            return is_stable()

        wait_until(have_all_stalled, timeout=60)
    assert proxies.egress.get_service()["streams_total"] == MAX_STREAMS
    assert not any(client.ended_streams for client in clients)
    assert proxies.ingress.get_route()["resets"] == proxies.egress.get_service()["resets"] == {}
    assert get_memory_bound(MAX_STREAMS) < 256 * MIB
    assert_memory_is_bounded_and_returned(proxies, MAX_STREAMS)


@pytest.mark.parametrize(
    "apply_load",
    [
        send_stalled_uploads,
        send_bodies_after_all_headers,
        request_unread_responses,
        send_expanding_headers,
        send_unfinished_headers,
    ],
)
def test_memory_stays_within_bound_and_other_clients_are_served(proxies, apply_load):
    calls = apply_load(proxies)
    wait_until(make_stability_check(proxies), interval=0.2)
    assert_request_succeeds(H2Peer(proxies.connect()))
    assert_memory_is_bounded_and_returned(proxies, calls)


def test_excess_connections_are_refused_and_established_ones_are_served(proxies):
    first_client = H2Peer(proxies.connect())
    connection_count = 5000
    for _ in range(connection_count):
        send_frames(proxies, [])
    wait_until(make_stability_check(proxies), interval=0.2)
    assert 3800 < connection_count - proxies.ingress.get_route()["resets"]["overloaded"] < 4200
    assert_request_succeeds(first_client)
    assert_memory_is_bounded_and_returned(proxies, 0)


def test_grpc_calls_complete_while_windows_shrink(make_pair, close_at_teardown):
    backend = close_at_teardown(GrpcServer(allocate_address()))
    proxies = make_pair(backend, route={"protocol": "grpc"}, both={"max_buffered": "0"})
    client, message = close_at_teardown(GrpcClient(proxies.address)), make_payload(200000)
    calls = [client.echo.future(message, timeout=6 * TIMEOUT) for _ in range(100)]
    calls[0].result()
    for _ in range(1400):
        send_frames(proxies, [])
    wait_until(lambda: "overloaded" in proxies.ingress.get_route()["resets"], "a refusal")
    assert client.echo(message, timeout=TIMEOUT) == message
    assert all(call.result() == message for call in calls)
