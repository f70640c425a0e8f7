"""A backend sees a caller as localhost only if the caller is on the backend's own loopback."""
import socket

import pytest

from harness import (
    TIMEOUT,
    allocate_address,
    allocate_port,
    assert_reset,
    connect,
    read_all,
    read_exactly,
    require_program,
    run_sidelane,
)
from harness.application import Daemon, run_and_get_output
from harness.h2_peer import H2Peer, encode_h2_frame, make_request_headers
from harness.network import set_ipv4_sysctls
from harness.pods import Pod, create_bridge
from harness.rings import attach_rings

pytestmark = pytest.mark.usefixtures("private_netns")

HOST_IPV4, HOST_IPV6 = "192.0.2.1", "2001:db8::7"  # those of private_netns
UNAUTHENTICATED = {"allow_unauthenticated": "on"}
H2_PING = 6


def run_ip(arguments):
    run_and_get_output(require_program("ip"), *arguments.split())


def get_ips(server):
    """Returns the source and destination of an accepted socket."""
    return server.getpeername()[0], server.getsockname()[0]


def connect_from(source_ip, port):
    return socket.create_connection(("127.0.0.1", port), TIMEOUT, (source_ip, 0))


@pytest.fixture
def make_remote_pair(make_pair):
    """make_remote_pair(backend, link_host, ...) returns a Pair whose link is not on loopback."""

    def make_remote_pair(backend, link_host=HOST_IPV4, **options):
        egress = {"listen": allocate_address(link_host)}
        return make_pair(backend, both=UNAUTHENTICATED, egress=egress, **options)

    return make_remote_pair


@pytest.mark.parametrize(
    "link_host, backend_host, listen_host, expected",
    [
        (HOST_IPV4, "127.0.0.1", "127.0.0.1", (HOST_IPV4, "127.0.0.1")),
        (HOST_IPV4, "127.0.0.9", "127.0.0.9", (HOST_IPV4, "127.0.0.9")),
        (HOST_IPV4, "0.0.0.0", "127.0.0.1", (HOST_IPV4, "127.0.0.1")),
        (HOST_IPV4, "localhost", "127.0.0.1", (HOST_IPV4, "127.0.0.1")),
        (HOST_IPV4, "[::ffff:127.0.0.1]", "127.0.0.1", (HOST_IPV4, "127.0.0.1")),
        (HOST_IPV4, "[::]", "[::1]", (HOST_IPV6, "::1")),
        (f"[{HOST_IPV6}]", "[::1]", "[::1]", (HOST_IPV6, "::1")),
        (f"[{HOST_IPV6}]", "127.0.0.1", "127.0.0.1", (HOST_IPV4, "127.0.0.1")),
        # RabbitMQ tests the destination, which can be non-loopback only for a wildcard listener.
        (HOST_IPV4, "127.0.0.1", "0.0.0.0", (HOST_IPV4, HOST_IPV4)),
        (HOST_IPV4, "[::1]", "[::]", (HOST_IPV6, HOST_IPV6)),
    ],
)
def test_remote_caller_has_non_loopback_address(
    make_remote_pair, start_listener, link_host, backend_host, listen_host, expected
):
    port = allocate_port()
    listener = start_listener(f"{listen_host}:{port}")
    proxies = make_remote_pair(f"{backend_host}:{port}", link_host)
    proxies.connect().sendall(b"x")
    server = listener.accept()
    assert (read_exactly(server, 1), get_ips(server)) == (b"x", expected)
    assert proxies.egress.wait_for_stream()["source_port"] == server.getpeername()[1]


def test_source_is_the_address_that_the_link_reached(make_remote_pair, start_listener):
    run_ip("addr add 198.51.100.1/24 dev lo")
    _, server = make_remote_pair(start_listener(), "198.51.100.1").open_stream()
    assert get_ips(server) == ("198.51.100.1", "127.0.0.1")


def test_other_server_on_same_port_gets_no_connection(make_remote_pair, close_at_teardown):
    port = allocate_port()
    wildcard, _ = (
        close_at_teardown(socket.create_server((host, port), reuse_port=True))
        for host in ("0.0.0.0", HOST_IPV4)
    )
    wildcard.settimeout(TIMEOUT)
    make_remote_pair(f"127.0.0.1:{port}").connect()
    assert get_ips(close_at_teardown(wildcard.accept()[0])) == (HOST_IPV4, "127.0.0.1")


def test_source_address_loopback_applies_until_a_reload(make_remote_pair, start_listener):
    proxies = make_remote_pair(start_listener(), service={"source_address": "loopback"})
    assert get_ips(proxies.open_stream()[1]) == ("127.0.0.1", "127.0.0.1")
    del proxies.egress.config["service app"]["source_address"]
    proxies.egress.reload()
    assert get_ips(proxies.open_stream()[1]) == (HOST_IPV4, "127.0.0.1")


@pytest.mark.parametrize("protocol", ["tcp", "http2"])
@pytest.mark.parametrize("uses_fallback", [False, True], ids=["link", "fallback"])
def test_local_and_remote_clients_of_one_route_are_distinguished(
    make_pair, start_listener, close_at_teardown, protocol, uses_fallback
):
    listener, port = start_listener(), allocate_port()
    route = {"listen": f"0.0.0.0:{port}", "protocol": protocol, "fallback": listener.address}
    proxies = make_pair(listener, route=route, start=not uses_fallback)
    if uses_fallback:
        proxies.ingress.start()
    for client_ip, expected in (("127.0.0.1", "127.0.0.1"), (HOST_IPV4, HOST_IPV4)):
        client = close_at_teardown(connect_from(client_ip, port))
        if protocol == "http2":
            H2Peer(client).open_stream(make_request_headers())
        server = listener.accept()
        if protocol == "http2":
            H2Peer(server, client=False).expect_event("RequestReceived")
        assert server.getpeername()[0] == expected


def test_peer_that_tunnels_from_another_pod_of_this_node_is_remote(
    make_pair, start_listener, fault_proxy, close_at_teardown, tmp_path
):
    create_bridge()
    pod, tunnel = close_at_teardown(Pod(11)), f"unix:{tmp_path}/tunnel"
    proxies = make_pair(start_listener(), start=False)
    proxies.egress.start()
    fault_proxy(proxies.egress.listen, tunnel)
    with pod:
        fault_proxy(tunnel, proxies.egress.listen)
        proxies.ingress.start()
        proxies.connect()
    assert get_ips(proxies.backend.accept()) == (HOST_IPV4, "127.0.0.1")


def test_remote_caller_is_refused_if_host_has_only_loopback(make_remote_pair, start_listener):
    run_ip(f"addr del {HOST_IPV6}/64 dev lo")
    proxies = make_remote_pair(start_listener(allocate_address("[::1]")))
    assert_reset(proxies.connect())
    for proxy in (proxies.ingress, proxies.egress):
        proxy.wait_for_log("the caller is remote, .* set source_address = loopback")


def test_source_ports_are_neither_exhausted_nor_reserved(
    make_remote_pair, start_listener, tmp_path
):
    """1,024 connections a minute use ephemeral ports, and the test may span two minutes."""
    port = allocate_port()
    listener = start_listener(f"0.0.0.0:{port}")
    proxies = make_remote_pair(f"127.0.0.1:{port}", route={"listen": f"unix:{tmp_path}/app"})
    set_ipv4_sysctls(
        ip_local_port_range="50000 52099", ip_local_reserved_ports="80,60990-61010,61020,65535"
    )
    source_ports = set()
    for _ in range(2300):
        with connect(proxies.address) as client:
            client.shutdown(socket.SHUT_WR)
            with listener.accept() as server:
                assert (read_all(server), server.getpeername()[0]) == (b"", HOST_IPV4)
                source_ports.add(server.getpeername()[1])
    assert source_ports & set(range(61000, 61022)) == {*range(61011, 61020), 61021}


@pytest.mark.preloaded
@pytest.mark.parametrize("listen_host", ["127.0.0.1", "0.0.0.0"])
def test_rings_attach_for_remote_caller(make_remote_pair, start_listener, listen_host):
    port = allocate_port()
    listener = start_listener(f"{listen_host}:{port}")
    proxies = make_remote_pair(f"127.0.0.1:{port}")
    client, server = proxies.connect(), listener.accept()
    attach_rings(client, server)
    assert proxies.egress.get_service()["ring_bytes"] > 0
    assert server.getpeername() == (HOST_IPV4, proxies.egress.wait_for_stream()["source_port"])


def test_redis_protected_mode_refuses_another_pod(make_pair, close_at_teardown, tmp_path):
    create_bridge()
    pod, port = close_at_teardown(Pod(11)), allocate_port()
    backend = f"127.0.0.1:{port}"
    options = ["--port", port, "--bind", "127.0.0.1", "--save", "", "--dir", tmp_path]
    close_at_teardown(Daemon(backend, require_program("redis-server"), *options))
    egress = {"listen": allocate_address("10.2.0.1")}
    proxies = make_pair(backend, both=UNAUTHENTICATED, egress=egress, start=False)
    proxies.egress.start()
    with pod:
        proxies.ingress.start()
        assert read_exactly(proxies.connect(), 7) == b"-DENIED"
    run_and_get_output(require_program("redis-cli"), "-p", port, "config", "set", "requirepass", 1)
    with pod:
        client = proxies.connect()
    client.sendall(b"AUTH 1\r\nPING\r\n")
    assert read_exactly(client, 12) == b"+OK\r\n+PONG\r\n"


@pytest.mark.parametrize("check", ["tcp", "http:/", "grpc"])
def test_health_check_is_on_loopback_and_ends_without_reset(
    make_remote_pair, start_listener, check
):
    listener = start_listener()
    service = {"health_check": check, "health_interval": "1h", "health_timeout": "30s"}
    proxies = make_remote_pair(listener, service=service)
    server = listener.accept()
    assert server.getpeername()[0] == "127.0.0.1"
    if check == "grpc":
        peer = H2Peer(server, client=False)
        stream = peer.expect_event("RequestReceived").stream_id
        peer.send_headers(stream, [(":status", "200"), ("grpc-status", "12")], end_stream=True)
    elif check == "http:/":
        server.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
    if check != "http:/":
        read_all(server)
    for _ in range(2):  # a closed socket would respond to the first write with a reset
        server.sendall(encode_h2_frame(H2_PING, body=bytes(8)))
        proxies.egress.get_service()
    server.shutdown(socket.SHUT_WR)
    read_all(server)
    assert server.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0


@pytest.mark.parametrize(
    "section, has_warning",
    [
        ("[service db]\nbackend = 127.0.0.1:1, unix:/run/db", True),
        ("[service db]\nbackend = unix:/run/db\nsource_address = loopback", False),
        ("[service db]\nbackend = 127.0.0.1:1", False),
        ("[route db]\nlisten = 0.0.0.0:1\npeer = 127.0.0.1:2\nfallback = unix:/run/db", True),
        ("[route db]\nlisten = 127.0.0.1:1\npeer = 127.0.0.1:2\nfallback = unix:/run/db", False),
    ],
)
def test_check_warns_that_unix_socket_admits_remote_callers(tmp_path, section, has_warning):
    (tmp_path / "a.ini").write_text(f"[proxy]\nlisten = 127.0.0.1:7471\n{section}\n")
    result = run_sidelane("check", tmp_path / "a.ini")
    assert result.returncode == 0
    assert ("unix:/run/db sees every caller as local" in result.stderr) == has_warning
