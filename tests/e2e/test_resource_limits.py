"""Limits cause explicit refusals, and resource exhaustion causes no crash or busy loop."""
import contextlib
import re
import resource
import select
import subprocess
import time

import pytest

from harness import (
    PLAIN_SIDELANE,
    Load,
    allocate_address,
    assert_echoes,
    assert_reset,
    connect,
    make_payload,
    read_exactly,
    wait_until,
)

INITIAL_WINDOW = 32 << 10


@pytest.fixture
def make_plain_pair(make_pair):
    """Like make_pair, without sanitizers, whose memory use would distort the measurements."""

    def start_pair(*arguments):
        proxies = make_pair(*arguments, start=False)
        proxies.start(PLAIN_SIDELANE)
        return proxies

    return start_pair


def fill_send_buffers(socks):
    """Writes to all `socks` until none is writable for a second."""
    poller = select.poll()
    by_descriptor = {sock.fileno(): sock for sock in socks}
    for sock in socks:
        poller.register(sock, select.POLLOUT)
    while ready := poller.poll(1000):
        for descriptor, _ in ready:
            by_descriptor[descriptor].send(bytes(256 * 1024))


def get_buffered_bytes(reader, writer):
    """Returns the payload bytes that `reader` has read and `writer` has not written. Once all
    streams have stalled, this is what the windows admitted, independent of the budget's accounting.
    """
    return reader["bytes_in"] - writer["bytes_out"]


@pytest.mark.parametrize("side", ["ingress", "egress"])
def test_max_streams(make_pair, start_server, side):
    proxies = make_pair(start_server(), **{side: {"max_streams": 3}})
    clients = [proxies.connect() for _ in range(3)]
    for client in clients:
        assert_echoes(client)
    assert_reset(proxies.connect())
    proxies.ingress.wait_for_log(r"overloaded.*max_streams")
    clients[0].close()
    wait_until(lambda: proxies.count_streams() == (2, 2))
    assert_echoes(proxies.connect())


def test_max_links(make_pair, start_server, spawn_proxy):
    proxies = make_pair(start_server(), egress={"max_links": 1})
    second = spawn_proxy(
        "second", {"route app": {"listen": allocate_address(), "peer": proxies.egress.listen}}
    )
    second.wait_for_log("refuses the link: .*max_links")
    assert "max_links" in second.get_links()[0]["reason"]
    proxies.ingress.stop()
    second.wait_for_links(state="up")


def test_garbage_and_idle_connections_on_peer_port_affect_no_link(
    make_pair, start_server, close_at_teardown
):
    proxies = make_pair(start_server(), egress={"max_handshakes": 8, "handshake_timeout": "2s"})
    address = proxies.egress.listen
    with Load(proxies.address):
        for seed, prefix in enumerate([b"", b"SDLN", b"SDLN\0\x40", b"\x16\3\1", b"GET /"] * 4):
            with connect(address) as sock, contextlib.suppress(ConnectionError):
                sock.sendall(prefix + make_payload(3000, seed))
        silent = [close_at_teardown(connect(address)) for _ in range(30)]
    proxies.ingress.stop()
    proxies.ingress.start().wait_for_links(state="up")
    assert all(sock.recv(1) == b"" for sock in silent)
    assert proxies.egress.get_status()["handshake_failures"] >= 50


def test_200_streams_stalled_both_ways_stay_within_128_mib(
    make_plain_pair, start_listener, transport
):
    proxies = make_plain_pair(start_listener(), transport)
    fill_send_buffers([sock for _ in range(200) for sock in proxies.open_stream()])
    client, server = proxies.open_stream()
    client.sendall(b"fresh")
    assert read_exactly(server, 5) == b"fresh"
    for proxy in (proxies.ingress, proxies.egress):
        assert proxy.get_memory_bytes("VmHWM") < 128 << 20
    route, service = proxies.ingress.get_route(), proxies.egress.get_service()
    for buffered in (get_buffered_bytes(route, service), get_buffered_bytes(service, route)):
        assert buffered <= 200 * INITIAL_WINDOW + (64 << 20)


def test_max_buffered_bounds_window_growth(make_pair, start_listener):
    def measure_growth(max_buffered):
        proxies = make_pair(start_listener(), both={"max_buffered": max_buffered})
        fill_send_buffers([client for client, _ in [proxies.open_stream() for _ in range(8)]])
        growth = (
            get_buffered_bytes(proxies.ingress.get_route(), proxies.egress.get_service())
            - 8 * INITIAL_WINDOW
        )
        charged = proxies.egress.get_status()["buffered_bytes"]
        proxies.ingress.stop()
        proxies.egress.stop()
        return growth, charged

    growth, charged = measure_growth("256K")
    assert growth <= charged and 0 < charged <= 256 << 10
    growth, charged = measure_growth("1G")
    assert 1 << 20 < growth <= charged, "the windows must grow well beyond 256K"


@pytest.mark.parametrize("side", ["ingress", "egress"])
def test_descriptor_exhaustion_causes_no_crash_or_busy_loop(
    make_plain_pair, start_server, close_at_teardown, side
):
    proxies = make_plain_pair(start_server())
    proxy, first = getattr(proxies, side), proxies.connect()
    assert_echoes(first)
    resource.prlimit(proxy.pid, resource.RLIMIT_NOFILE, (40, 40))
    connections = [close_at_teardown(connect(proxies.address)) for _ in range(60)]
    proxy.wait_for_log("Too many open files")
    connections += [
        close_at_teardown(connect(proxy.admin)),
        close_at_teardown(connect(proxies.egress.listen)),
    ]

    before = proxy.get_cpu_seconds()
    time.sleep(1)
    assert proxy.get_cpu_seconds() - before < 0.3
    assert_echoes(first)
    for sock in connections:
        sock.close()
    wait_until(lambda: proxies.ingress.get_route()["streams"] == 1, "the closed connections to end")
    assert_echoes(proxies.connect())


def test_memory_exhaustion_resets_streams_without_crash(make_plain_pair, start_listener):
    proxies = make_plain_pair(start_listener())
    streams = [proxies.open_stream() for _ in range(60)]
    limit = proxies.egress.get_memory_bytes("VmData") + 256 * 1024
    resource.prlimit(proxies.egress.pid, resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
    with pytest.raises(ConnectionError):
        fill_send_buffers([client for client, _ in streams])
    proxies.ingress.wait_for_log("out of memory")
    for client, server in streams:
        client.close()
        server.close()
    wait_until(lambda: proxies.ingress.get_route()["streams"] == 0, "the streams to end")
    client, server = proxies.open_stream()
    client.sendall(b"again")
    assert read_exactly(server, 5) == b"again"


def test_release_build_is_hardened():
    def run_readelf(flag):
        return subprocess.run(
            ["readelf", "-W", flag, PLAIN_SIDELANE], capture_output=True, text=True, check=True
        ).stdout

    assert "BIND_NOW" in run_readelf("-d") and "PIE" in run_readelf("-d")
    assert "GNU_RELRO" in run_readelf("-l") and re.search(r"GNU_STACK.* RW ", run_readelf("-l"))
    assert "__stack_chk_fail" in run_readelf("--dyn-syms")
    assert "printf_chk" in run_readelf("--dyn-syms")
