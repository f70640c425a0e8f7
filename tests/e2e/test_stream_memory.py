"""Resident memory under TCP streams, with and without HTTP/2, against docs/operations.md."""
import resource
import select
import socket

import pytest

from harness import (
    PLAIN_SIDELANE,
    TIMEOUT,
    close_with_reset,
    connect,
    read_exactly,
    skip_or_fail,
    wait_until,
)
from harness.h2_peer import PREFACE
from harness.network import enable_quickack, set_ipv4_sysctls
from harness.ports import allocate_address, parse_address
from test_http2_memory import POST, Backend, Sender, get_stream_ids

KIB, MIB = 1 << 10, 1 << 20
STREAMS = 9000  # their initial windows total 281 MiB
BATCH = 500
MAX_STREAMS, MAX_BUFFERED, LINK_BUFFER = 16384, 64 * MIB, 4 * MIB
RESERVE, MIN_WINDOW = 40 * MIB, 2 * KIB


def get_memory_bound(streams, stalled):
    """Returns the bound for the default configuration, one worker and one tcp link."""
    fixed = 5 * MIB + 1 * MIB + LINK_BUFFER + 1.6 * MIB
    windows = streams * 2.5 * KIB + RESERVE + MAX_BUFFERED
    return fixed + streams * 1.5 * KIB + (windows if stalled else 0)


@pytest.fixture
def make_plain_pair(private_netns, make_pair):
    """Like make_pair, without sanitizers, whose memory use would distort the measurements."""
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2 * STREAMS + 500:
        skip_or_fail(f"{2 * STREAMS + 500} open files are needed")

    def make_plain_pair(backend, http2_backend=None, **options):
        proxies = make_pair(backend, start=False, **options)
        if http2_backend:
            route = {
                "listen": allocate_address(),
                "peer": proxies.egress.listen,
                "protocol": "http2",
            }
            proxies.ingress.config["route calls"] = route
            proxies.egress.config["service calls"] = {"backend": http2_backend.address}
        for proxy in (proxies.egress, proxies.ingress):
            proxy.write_config()
        proxies.start(PLAIN_SIDELANE)
        return proxies

    return make_plain_pair


def connect_with_small_buffer(address):
    sock = socket.socket()
    sock.settimeout(TIMEOUT)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    sock.connect(parse_address(address)[1])
    return sock


def make_upload(index, size):
    return index.to_bytes(4) * (size // 4)


def write_uploads(sockets, size=48 * KIB):
    """What the proxy does not read must fit the socket's own buffer."""
    for index, sock in enumerate(sockets):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 * KIB)
        sock.sendall(make_upload(index, size))


def wait_until_stalled(get_sender_status, stream_count):
    """Waits until every stream has used a window, and the sending proxy reads no more."""
    samples = [0]

    def is_stalled():
        samples.append(get_sender_status()["bytes_in"])
        return samples[-1] >= stream_count * MIN_WINDOW and len(set(samples[-5:])) == 1

    wait_until(is_stalled, "the streams to stall")


def assert_peak_is_bounded(proxy):
    assert proxy.get_memory_bytes("VmHWM") <= get_memory_bound(STREAMS, stalled=True)
    assert get_memory_bound(MAX_STREAMS, stalled=True) < 256 * MIB


@pytest.mark.parametrize("writers", ["clients", "servers"])
def test_stalled_streams_are_bounded_and_lose_nothing(
    make_plain_pair, start_listener, close_at_teardown, writers
):
    # The small buffers also apply to the link, which would wait 40 ms for each delayed ACK.
    enable_quickack()
    proxies = make_plain_pair(start_listener())
    both = (proxies.ingress, proxies.egress)
    # Small socket buffers between each proxy and its readers keep the data in the proxy.
    set_ipv4_sysctls(tcp_wmem="4096 4096 4096")
    proxies.backend.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    sockets = {"clients": [], "servers": []}
    for _ in range(STREAMS // BATCH):
        sockets["clients"] += [
            close_at_teardown(connect_with_small_buffer(proxies.address)) for _ in range(BATCH)
        ]
        sockets["servers"] += [proxies.backend.accept() for _ in range(BATCH)]
    for proxy in both:
        assert proxy.get_memory_bytes("VmRSS") <= get_memory_bound(STREAMS, stalled=False)

    client, server = proxies.open_stream()
    upload_bytes = 12 * KIB  # more than the socket buffers and the smallest window hold
    write_uploads(sockets[writers], upload_bytes)
    wait_until_stalled(
        proxies.ingress.get_route if writers == "clients" else proxies.egress.get_service, STREAMS
    )
    client.sendall(b"still here")
    assert read_exactly(server, 10) == b"still here"
    reader_proxy = proxies.egress if writers == "clients" else proxies.ingress
    assert (
        reader_proxy.get_memory_bytes("VmHWM") > STREAMS * MIN_WINDOW
    ), "the streams have not stalled"
    for proxy in both:
        assert_peak_is_bounded(proxy)

    indexes = []
    for sock in sockets["servers" if writers == "clients" else "clients"]:
        upload = read_exactly(sock, upload_bytes)
        indexes.append(int.from_bytes(upload[:4]))
        assert upload == make_upload(indexes[-1], upload_bytes)
    assert sorted(indexes) == list(range(STREAMS))
    proxies.assert_resets({})

    for sock in sockets["clients"] + sockets["servers"]:
        close_with_reset(sock)
    for proxy in both:
        wait_until(lambda: proxy.get_memory_bytes("VmRSS") < 24 * MIB, f"{proxy.name} to shrink")


def test_streams_that_no_backend_accepts_are_bounded(make_plain_pair, start_listener):
    backend = start_listener()
    backend.socket.listen(0)
    proxies = make_plain_pair(backend, service={"connect_timeout": "1m"})
    write_uploads(proxies.connect() for _ in range(STREAMS))
    wait_until(lambda: proxies.egress.get_service()["streams_total"] == STREAMS, "all to arrive")
    wait_until_stalled(proxies.ingress.get_route, STREAMS)
    assert proxies.count_streams() == (STREAMS, STREAMS)
    proxies.assert_resets({})
    assert_peak_is_bounded(proxies.ingress)
    assert_peak_is_bounded(proxies.egress)


def test_stalled_streams_and_calls_together_stay_within_256_mib(
    make_plain_pair, start_listener, close_at_teardown
):
    backend = start_listener()
    backend.socket.listen(0)
    proxies = make_plain_pair(
        backend, http2_backend=close_at_teardown(Backend()), service={"connect_timeout": "1m"}
    )
    streams, calls = 7000, 9000
    write_uploads(proxies.connect() for _ in range(streams))
    wait_until(lambda: proxies.egress.get_service()["streams_total"] == streams, "all to arrive")
    wait_until_stalled(proxies.ingress.get_route, streams)

    address = proxies.ingress.config["route calls"]["listen"]
    client = Sender(close_at_teardown(connect(address)), PREFACE)
    for stream in get_stream_ids(calls):
        client.start_body(stream, POST)
    client.flush()
    poller = select.poll()
    poller.register(client.sock, select.POLLIN)

    def get_call_status():
        while poller.poll(0):
            assert client.handle_input()
        return proxies.egress.get_service("calls")

    wait_until_stalled(get_call_status, calls)
    assert get_call_status()["streams"] == calls and not client.ended_streams
    assert proxies.count_streams() == (streams, streams)
    proxies.assert_resets({})

    def get_bound_with_http2(streams, calls):
        return get_memory_bound(streams, stalled=True) + 24 * MIB + calls * 7 * KIB

    for proxy in (proxies.ingress, proxies.egress):
        assert proxy.get_memory_bytes("VmHWM") <= get_bound_with_http2(streams, calls), proxy.name
    assert get_bound_with_http2(0, MAX_STREAMS) + LINK_BUFFER < 256 * MIB
