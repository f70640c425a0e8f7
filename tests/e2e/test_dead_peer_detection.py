"""Streams whose client or backend has silently disappeared are reset; live streams are not."""
import signal
import socket
import subprocess
import time

import pytest

from harness import (
    allocate_address,
    assert_echoes,
    assert_reset,
    fill_send_buffer,
    make_payload,
    read_all,
    read_exactly,
    require_program,
    wait_until,
)
from harness.h2_peer import H2Peer, make_request_headers
from harness.network import drop_packets, set_ipv4_sysctls

SHORT_KEEPALIVE = {"tcp_keepalive": "1s"}
KEEPALIVE_TIMEOUT = 4  # seconds until a dead peer is detected with SHORT_KEEPALIVE


def drop_connections(*socks):
    """Matches both ports, since a connection to another destination can have the same local
    port."""
    ports = [(sock.getsockname()[1], sock.getpeername()[1]) for sock in socks]
    ports += [pair[::-1] for pair in ports]
    drop_packets(*(f"tcp sport {source} tcp dport {target}" for source, target in ports))


def test_only_streams_with_dead_endpoints_are_reset(private_netns, make_pair, start_listener):
    """Runs all cases concurrently, since each takes seconds."""
    set_ipv4_sysctls(tcp_fin_timeout=1)
    proxies = make_pair(start_listener(), both=SHORT_KEEPALIVE)
    idle_client, written_client, idle_backend, written_backend, full_backend = dead = [
        proxies.open_stream() for _ in range(5)
    ]
    closed_client, closed_backend, idle, half_closed, unread, responded = (
        proxies.open_stream() for _ in range(6)
    )
    response = make_payload(50_000)
    unread_bytes = fill_send_buffer(unread[0], 0.2)
    fill_send_buffer(full_backend[0], 0.2)
    responded[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    responded[1].sendall(response)
    for sock in (closed_client[0], closed_backend[1], responded[1]):
        sock.close()
    half_closed[0].shutdown(socket.SHUT_WR)
    start_time = time.monotonic()

    drop_connections(*(client for client, _ in dead[:2]), *(server for _, server in dead[2:]))
    written_client[1].sendall(b"anyone?")
    written_backend[0].sendall(b"anyone?")
    for sock in (idle_client[1], written_client[1], idle_backend[0], written_backend[0]):
        assert assert_reset(sock) == b""
    assert_reset(full_backend[0])
    assert time.monotonic() - start_time > KEEPALIVE_TIMEOUT / 2
    assert read_all(responded[0]) == response
    wait_until(lambda: proxies.count_streams() == (3, 3), "only the live streams to remain")

    assert read_exactly(unread[1], unread_bytes) == bytes(unread_bytes)
    for client, server in (idle, half_closed, unread):
        server.sendall(b"alive")
        assert read_exactly(client, 5) == b"alive"


def test_calls_end_when_an_http2_connection_is_black_holed(
    private_netns, make_pair, start_listener
):
    def open_call():
        proxies = make_pair(start_listener(), route={"protocol": "http2"}, both=SHORT_KEEPALIVE)
        client = H2Peer(proxies.connect())
        client.open_stream(make_request_headers(), end=False)
        backend = H2Peer(proxies.backend.accept(), client=False)
        backend.expect_event("RequestReceived")
        return client, backend

    (client, lost_backend), (lost_client, backend) = open_call(), open_call()
    drop_connections(lost_backend.sock, lost_client.sock)
    client.send_data(1, b"anyone?")
    assert dict(client.expect_event("ResponseReceived").headers)[":status"] in ("502", "503")
    backend.expect_event("StreamReset")


def test_keepalive_can_be_turned_off_by_a_reload(private_netns, make_pair, start_server):
    def count_keepalive_timers():
        command = [require_program("ss"), "-tnoH", "dst", proxies.backend.address]
        return subprocess.check_output(command, text=True).count("keepalive")

    proxies = make_pair(start_server(), both={"tcp_keepalive": "0"})
    assert_echoes(proxies.connect())
    proxies.egress.config["proxy"]["tcp_keepalive"] = None
    proxies.egress.reload()
    assert_echoes(proxies.connect())
    assert wait_until(count_keepalive_timers, "the keepalive timer of the second connection") == 1


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "unix"])
@pytest.mark.parametrize("side", ["ingress", "egress"])
def test_shutdown_waits_for_half_closed_connection(make_pair, start_listener, tmp_path, side, host):
    def make_address(name):
        return f"unix:{tmp_path}/{name}" if host == "unix" else allocate_address(host)

    proxies = make_pair(
        start_listener(make_address("backend")),
        route={"listen": make_address("route")},
        both={"drain_timeout": "10m"},
    )
    proxy, sockets = getattr(proxies, side), proxies.open_stream()
    local, remote = sockets if side == "ingress" else reversed(sockets)
    local.sendall(b"last words")
    local.shutdown(socket.SHUT_WR)
    assert read_all(remote) == b"last words"
    proxy.signal(signal.SIGTERM)
    with pytest.raises(subprocess.TimeoutExpired):
        proxy.wait(0.2)
    remote.sendall(b"result")
    assert read_exactly(local, 6) == b"result"
    local.close()
    assert proxy.wait() == 0
