"""A route with a fallback connects directly if, and only if, its peers are unreachable."""
import signal
import socket
import ssl
import struct

import grpc
import pytest

from harness import (
    TIMEOUT,
    allocate_address,
    assert_echoes,
    assert_reset,
    close_with_reset,
    fill_send_buffer,
    make_payload,
    read_all,
    read_exactly,
    run_sidelane,
    send_and_read_all,
    wait_until,
)
from harness.certificates import CertificateAuthority, write_secret
from harness.grpc_service import GrpcClient, GrpcServer


@pytest.fixture
def start_ingress_only(make_pair):
    """start_ingress_only(server, route, ...) returns a Pair whose egress is not started."""

    def start_ingress_only(server, route=(), **options):
        route = {"fallback": getattr(server, "address", server), **dict(route)}
        proxies = make_pair(server, route=route, start=False, **options)
        proxies.ingress.start()
        return proxies

    return start_ingress_only


def test_proxies_can_start_and_stop_in_any_order(start_ingress_only, start_server, workers):
    server = start_server()
    by_name = server.address.replace("127.0.0.1", "localhost")
    proxies = start_ingress_only(
        server, {"fallback": by_name, "connect_timeout": "1h"}, workers=workers
    )
    ingress, egress = proxies.ingress, proxies.egress
    early = proxies.connect()
    assert_echoes(early)
    ingress.wait_for_log(f"route app: falls back to {by_name}, unencrypted")

    for fallbacks, stop_egress in enumerate((egress.stop, egress.kill), 1):
        egress.start()
        proxies.wait_until_up()
        with proxies.connect() as sock:
            assert_echoes(sock)
        assert ingress.get_route()["fallbacks"] == fallbacks
        assert egress.get_service()["streams_total"] == 1
        stop_egress()
        wait_until(lambda: not ingress.get_links(state="up"), "the link to close")
        assert_echoes(proxies.connect())
    assert_echoes(early)
    assert ingress.get_metric("route_fallbacks_total") == 3


def test_open_streams_are_reported_after_the_key_is_removed(start_ingress_only, start_server):
    proxies = start_ingress_only(start_server())
    ingress = proxies.ingress
    with proxies.connect() as plaintext:
        assert_echoes(plaintext)
        proxies.egress.start()
        proxies.wait_until_up()
        ingress.config["route app"]["fallback"] = None
        ingress.reload()
        assert_echoes(proxies.connect())
        assert (ingress.get_route()["streams"], ingress.get_route()["fallback_streams"]) == (2, 1)
        assert ingress.get_metric("route_fallback_streams") == 1
        table = run_sidelane("status", ingress.admin).stdout
        assert "  app, open streams on the fallback, unencrypted: 1\n" in table
    wait_until(lambda: ingress.get_route()["fallback_streams"] == 0, "the stream to end")
    assert "fallback" not in run_sidelane("status", ingress.admin).stdout


def test_stream_that_moves_to_a_peer_leaves_the_gauge(start_ingress_only, start_server):
    route = {"fallback": allocate_address(), "wait_for_backend": "on", "connect_timeout": "1h"}
    proxies = start_ingress_only(start_server(), route)
    sock = proxies.connect()
    wait_until(lambda: proxies.ingress.get_route()["retries"], "the fallback to refuse the stream")
    proxies.egress.start()
    assert_echoes(sock)
    assert proxies.ingress.get_route()["fallback_streams"] == 0


def test_stream_behaves_as_a_direct_connection(start_ingress_only, start_listener, start_server):
    proxies = start_ingress_only(start_listener())
    client, server = proxies.open_stream()
    client.shutdown(socket.SHUT_WR)
    assert read_all(server) == b""
    sent = fill_send_buffer(server, idle_seconds=0.2)
    server.close()
    assert len(read_all(client)) == sent

    for resetter in (0, 1):
        sockets = proxies.open_stream()
        sockets[resetter].sendall(b"last words")
        assert read_exactly(sockets[1 - resetter], 10) == b"last words"
        close_with_reset(sockets[resetter])
        assert_reset(sockets[1 - resetter])

    proxies.backend.close()
    assert_reset(proxies.connect())
    assert proxies.ingress.get_route()["resets"]["backend_down"] == 1
    start_server(address=proxies.backend.address)
    assert send_and_read_all(proxies.connect(), make_payload(8 << 20)) == make_payload(8 << 20)


def test_stream_counts_once_against_max_streams_and_a_drain_waits_for_it(
    start_ingress_only, start_server
):
    proxies = start_ingress_only(start_server(), ingress={"max_streams": 2, "drain_timeout": "1h"})
    clients = [proxies.connect(), proxies.connect()]
    for client in clients:
        assert_echoes(client)
    assert_reset(proxies.connect())
    proxies.ingress.signal(signal.SIGTERM)
    wait_until(lambda: proxies.ingress.query_admin("/readyz")[0] != 200, "the drain")
    for client in clients:
        assert send_and_read_all(client, make_payload(1 << 20)) == make_payload(1 << 20)
    assert proxies.ingress.wait() == 0


def test_calls_on_one_connection_return_to_the_peer(start_ingress_only, close_at_teardown):
    route = {"protocol": "grpc", "balance": "least_streams"}
    proxies = start_ingress_only(close_at_teardown(GrpcServer(allocate_address())), route)
    client = close_at_teardown(GrpcClient(proxies.address))
    client.check_all_call_types(TIMEOUT)
    assert client.echo(make_payload(3 << 20), timeout=TIMEOUT) == make_payload(3 << 20)
    assert len(proxies.backend.peers) == 1
    proxies.egress.start()
    proxies.wait_until_up()
    client.check_all_call_types(TIMEOUT)
    assert proxies.ingress.get_route()["fallbacks"] == 5
    assert proxies.egress.get_service()["streams_total"] == 4
    proxies.ingress.wait_for_log("route app: a peer is reachable again")


@pytest.mark.parametrize("cause", ["secret", "no_secret", "ca_with_same_name", "allow", "service"])
def test_refusing_peer_prevents_fallback_until_it_stops(make_pair, start_server, tmp_path, cause):
    local_secret = {"secret_file": write_secret(tmp_path / "local")}
    trusted = CertificateAuthority(tmp_path, "ca").issue("proxy", "proxy.example")
    (tmp_path / "previous").mkdir()
    outdated = CertificateAuthority(tmp_path / "previous", "ca").issue("proxy", "proxy.example")
    options = {
        "secret": {
            "ingress": local_secret,
            "egress": {"secret_file": write_secret(tmp_path / "remote")},
        },
        "no_secret": {"ingress": local_secret},
        "ca_with_same_name": {
            "ingress": {**outdated, "ca_file": trusted["ca_file"]},
            "egress": trusted,
        },
        "allow": {"both": trusted, "service": {"allow": "other.example"}},
        "service": {},
    }[cause]
    server = start_server()
    route = {"fallback": server.address, "connect_timeout": "100ms"}
    route["peer"] = [absent := allocate_address(), listening := allocate_address()]
    route["service"] = "other" if cause == "service" else None
    options["egress"] = {**options.get("egress", {}), "listen": listening}
    proxies = make_pair(server, route=route, start=False, **options)
    proxies.egress.start()
    proxies.ingress.start()
    for _ in range(3):
        assert_reset(proxies.connect())
    proxies.ingress.wait_for_log(f"peer {absent}: cannot connect")
    assert server.accepted == []
    if cause == "ca_with_same_name":
        proxies.ingress.wait_for_log("its CA of that name has another key")

    proxies.egress.stop()
    proxies.ingress.wait_for_log(f"peer {listening}: cannot connect")
    assert_echoes(proxies.connect())


def test_version_refusal_persists_while_peer_only_closes_connections(
    start_ingress_only, start_server
):
    """The mock peer responds once, like a future release with no common protocol version."""
    server, hellos = start_server(), []

    def respond_once(sock):
        hello = sock.recv(4096)
        hellos.append(hello)
        if len(hellos) == 1:
            versions = hello.index(struct.pack(">HH", 1, 1), 4)
            sock.sendall(hello[:versions] + struct.pack(">HH", 99, 99) + hello[versions + 4 :])

    proxies = start_ingress_only(
        server, {"peer": start_server(respond_once).address, "connect_timeout": "100ms"}
    )
    proxies.ingress.wait_for_log("no protocol version in common")
    wait_until(lambda: len(hellos) > 2, "further connection attempts")
    assert_reset(proxies.connect())
    assert server.accepted == []


@pytest.mark.parametrize("speaks_tls", [True, False])
def test_closing_peer_is_unreachable_only_if_it_sent_nothing(
    start_ingress_only, start_server, tmp_path, speaks_tls
):
    """A peer that sends nothing resembles a load balancer without backends."""
    keys = CertificateAuthority(tmp_path, "ca").issue("proxy", "proxy.example")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(keys["cert_file"], keys["key_file"])
    context.num_tickets = 0

    def read_and_close(sock):
        with context.wrap_socket(
            sock.dup(), server_side=True
        ) if speaks_tls else sock as connection:
            connection.recv(4096)

    route = {"peer": start_server(read_and_close).address, "connect_timeout": "100ms"}
    proxies = start_ingress_only(start_server(), route, ingress=keys)
    proxies.ingress.wait_for_log("TLS failed")
    (assert_reset if speaks_tls else assert_echoes)(proxies.connect())


def test_other_protocol_on_peer_port_counts_as_unreachable(start_ingress_only, start_server):
    web = start_server(lambda sock: sock.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n"))
    assert_echoes(start_ingress_only(start_server(), {"peer": web.address}).connect())


def test_call_fails_immediately_if_fallback_loops(start_ingress_only, close_at_teardown):
    address = allocate_address()
    route = {"listen": address, "protocol": "grpc"}
    proxies = start_ingress_only(address.replace("127.0.0.1", "localhost"), route)
    with pytest.raises(grpc.RpcError, match="leads back to this proxy"):
        close_at_teardown(GrpcClient(address)).echo(b"", timeout=TIMEOUT)
    assert proxies.ingress.get_route()["streams_total"] == 2


@pytest.mark.parametrize(
    "keys, status, message",
    [
        ("peer = localhost:1\nfallback = direct", 2, "needs capture"),
        ("peer = localhost:1\nfallback = 127.0.0.1:9", 2, "own address"),
        ("peer_port = 1", 2, "peer_port needs capture"),
        ("peer_port = 1\npeer = localhost:1\ncapture = 127.0.0.2:1", 2, "either"),
        ("peer_port = 1\ncapture = 10.0.0.0/8:1", 2, "must authenticate"),
        ("peer_port = 1\ncapture = 127.0.0.2:1\nbalance = first", 2, "only one peer"),
        ("peer = weight 2 localhost:1", 2, "follows its address"),
        ("peer = localhost:1 weight", 2, "from 1 to 1000"),
        ("peer = localhost:1 weight 0", 2, "from 1 to 1000"),
        ("peer = localhost:1 weight 2 weight 3", 2, "two weights"),
        ("peer = 127.0.0.1:1, 127.0.0.1:2\ncapture = 10.0.0.0/24:1", 0, "use peer_port"),
        ("peer = localhost:1\ncapture = 10.0.0.0/24:1", 0, "use peer_port"),
        ("peer = 127.0.0.1:1\ncapture = 10.0.0.0/24:1", 0, ""),
        ("peer = 127.0.0.1:1 weight 9, 127.0.0.1:2\ncapture = 10.0.0.7:1", 0, ""),
    ],
)
def test_check_validates_routing_keys(tmp_path, keys, status, message):
    (tmp_path / "a.ini").write_text(f"[route app]\nlisten = 127.0.0.1:9\n{keys}\n")
    result = run_sidelane("check", tmp_path / "a.ini")
    assert result.returncode == status
    assert message in result.stderr if message else result.stderr == ""
    assert status != 0 or keys.split("\n")[0] in result.stdout
