"""A stream behaves like a TCP connection. These tests run on every transport."""
import hashlib
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import (
    allocate_address,
    allocate_port,
    assert_echoes,
    assert_reset,
    close_with_reset,
    connect,
    fill_send_buffer,
    make_payload,
    read_all,
    read_exactly,
    send_and_read_all,
    serve_digest,
    wait_until,
)

EMULATED = bool(os.environ.get("SIDELANE_TEST_EMULATED"))
LARGE_SIZE = (2 if EMULATED else 24) << 20
STREAM_COUNT = 300 if EMULATED else 3000


def assert_all_closed(pair):
    wait_until(lambda: pair.count_streams() == (0, 0), "all streams to end")
    assert (
        pair.ingress.get_status()["buffered_bytes"]
        == pair.egress.get_status()["buffered_bytes"]
        == 0
    )


def test_bytes_flow_in_both_directions_concurrently(make_parametrized_pair, start_server):
    proxies = make_parametrized_pair(start_server())
    assert {link["transport"] for link in proxies.ingress.get_links()} == {proxies.transport}
    sizes = [0, 1, 32 * 1024, 32 * 1024 + 1, LARGE_SIZE]
    for size in sizes:
        data = make_payload(size, seed=size)
        assert send_and_read_all(proxies.connect(), data) == data
    assert_all_closed(proxies)
    route = proxies.ingress.get_route()
    assert (route["bytes_in"], route["bytes_out"], route["resets"]) == (sum(sizes), sum(sizes), {})


def test_server_can_send_first_and_either_side_can_half_close(
    make_parametrized_pair, start_listener
):
    proxies = make_parametrized_pair(start_listener())
    for server_first in (True, False):
        client, server = proxies.open_stream()
        first, second = (server, client) if server_first else (client, server)
        first.sendall(b"220 ready")
        first.shutdown(socket.SHUT_WR)
        assert read_all(second) == b"220 ready"
        time.sleep(0.15)  # a half-closed connection may stay so
        second.sendall(b"late response")
        second.shutdown(socket.SHUT_WR)
        assert read_all(first) == b"late response"
    assert_all_closed(proxies)


def test_reset_arrives_as_a_reset_after_the_data(make_parametrized_pair, start_listener):
    proxies = make_parametrized_pair(start_listener())
    for by_server in (True, False):
        client, server = proxies.open_stream()
        client.sendall(b"?")
        assert read_exactly(server, 1) == b"?"
        resetting, receiving = (server, client) if by_server else (client, server)
        resetting.sendall(b"last words")
        close_with_reset(resetting)
        assert assert_reset(receiving) == b"last words"
    assert_all_closed(proxies)
    assert proxies.ingress.get_route()["resets"] == {"local_reset": 1, "remote_reset": 1}


def test_reset_after_a_half_close_still_arrives(make_parametrized_pair, start_listener):
    proxies = make_parametrized_pair(start_listener())
    client, server = proxies.open_stream()
    client.shutdown(socket.SHUT_WR)
    assert read_all(server) == b""
    close_with_reset(client)
    assert_all_closed(proxies)
    with pytest.raises(ConnectionError):
        server.sendall(b"anyone there?")


@pytest.mark.parametrize("stalled", [False, True], ids=["reading", "stalled"])
def test_writer_fails_when_reader_has_closed(make_parametrized_pair, start_listener, stalled):
    proxies = make_parametrized_pair(start_listener())
    client, server = proxies.open_stream()
    if stalled:
        fill_send_buffer(client)
        fill_send_buffer(server)
    server.close()
    with pytest.raises(ConnectionError):
        for _ in range(4096):
            client.sendall(bytes(64 * 1024))
    assert_all_closed(proxies)


def test_early_response_reaches_client_that_is_still_uploading(
    make_parametrized_pair, start_listener
):
    proxies = make_parametrized_pair(start_listener())
    client, server = proxies.open_stream()
    fill_send_buffer(client)
    server.sendall(b"413 too large")
    server.close()
    assert assert_reset(client) == b"413 too large"


def test_stalled_reader_blocks_no_other_stream_and_loses_nothing(
    make_parametrized_pair, start_listener
):
    proxies = make_parametrized_pair(start_listener())
    client, server = proxies.open_stream()
    sent = fill_send_buffer(client)
    for _ in range(4):
        other_client, other_server = proxies.open_stream()
        other_client.sendall(b"ping")
        assert read_exactly(other_server, 4) == b"ping"
    client.close()
    assert read_all(server) == bytes(sent)


def test_many_streams_share_one_link(make_parametrized_pair, start_server):
    proxies = make_parametrized_pair(start_server())
    clients = [proxies.connect() for _ in range(STREAM_COUNT)]
    for index, client in enumerate(clients):
        client.sendall(b"%08d" % index)
    for index, client in enumerate(clients):
        assert read_exactly(client, 8) == b"%08d" % index
    links = proxies.ingress.get_links()
    assert len(links) == proxies.workers
    assert sum(link["streams"] for link in links) == STREAM_COUNT
    proxies.close()
    assert_all_closed(proxies)


def test_parallel_transfers_keep_their_own_bytes(make_parametrized_pair, start_server):
    proxies = make_parametrized_pair(start_server(serve_digest))
    blocks = [make_payload(LARGE_SIZE // 16, seed) for seed in range(16)]
    with ThreadPoolExecutor(16) as pool:
        digests = list(pool.map(lambda block: send_and_read_all(proxies.connect(), block), blocks))
    assert digests == [hashlib.sha256(block).digest() for block in blocks]


def test_refusal_resets_client_and_logs_reason(make_parametrized_pair):
    proxies = make_parametrized_pair(allocate_address())
    assert assert_reset(proxies.connect()) == b""
    proxies.ingress.wait_for_log(r"route app: .*backend_down.*Connection refused")
    proxies.egress.wait_for_log(r"service app: .*backend_down")

    proxies.ingress.config["route app"]["service"] = "nonesuch"
    proxies.ingress.reload()
    assert assert_reset(proxies.connect()) == b""
    proxies.ingress.wait_for_log("unknown service 'nonesuch'")


@pytest.mark.parametrize("killed_side", ["ingress", "egress"])
def test_killed_proxy_resets_both_ends_and_the_pair_recovers(
    make_parametrized_pair, start_listener, killed_side
):
    proxies = make_parametrized_pair(start_listener(), both={"resume_timeout": "10m"})
    client, server = proxies.open_stream()
    server.sendall(b"half a download")
    assert read_exactly(client, 15) == b"half a download"
    getattr(proxies, killed_side).kill()
    assert assert_reset(client) == assert_reset(server) == b""
    (proxies.egress if killed_side == "ingress" else proxies.ingress).wait_for_log("link_lost")

    getattr(proxies, killed_side).start()
    client, server = proxies.open_stream()
    client.sendall(b"again")
    assert read_exactly(server, 5) == b"again"


def test_client_waits_for_link_to_come_up(make_parametrized_pair, start_server):
    proxies = make_parametrized_pair(start_server(), route={"connect_timeout": "60s"}, start=False)
    proxies.ingress.start()
    client = proxies.connect()
    client.sendall(b"early")
    client.shutdown(socket.SHUT_WR)
    proxies.ingress.wait_for_log("Connection refused")
    assert proxies.ingress.get_links()[0]["state"] == "connecting"
    assert proxies.ingress.get_links()[0]["transport"] is None
    proxies.egress.start()
    assert read_all(client) == b"early"


def test_client_is_reset_after_connect_timeout(make_pair, start_server):
    proxies = make_pair(start_server(), route={"connect_timeout": "300ms"}, start=False)
    proxies.ingress.start()
    start_time = time.monotonic()
    assert assert_reset(proxies.connect()) == b""
    assert time.monotonic() - start_time >= 0.3
    proxies.ingress.wait_for_log("no peer within 300 ms: .*Connection refused")


@pytest.mark.parametrize("kind", ["ipv6", "name", "unix"])
def test_ipv6_hostname_and_unix_addresses(
    spawn_proxy, start_server, tmp_path, close_at_teardown, workers, kind
):
    def make_address(name):
        return {
            "ipv6": allocate_address("[::1]"),
            "name": f"localhost:{allocate_port()}",
            "unix": f"unix:{tmp_path}/{name}",
        }[kind]

    peer = allocate_address() if kind == "unix" else make_address("peer")
    backend, local = start_server(address=make_address("backend")), make_address("route")
    spawn_proxy("egress", {"proxy": {"listen": peer}, "service app": {"backend": backend.address}})
    ingress = spawn_proxy(
        "ingress", {"proxy": {"workers": workers}, "route app": {"listen": local, "peer": peer}}
    )
    assert_echoes(close_at_teardown(connect(local)))
    ingress.stop()
    assert not (tmp_path / "route").exists()


def test_proxy_can_have_both_routes_and_services(spawn_proxy, start_server, close_at_teardown):
    peers = {"a": allocate_address(), "b": allocate_address()}
    routes = {}
    for name, other in ("ab", "ba"):
        backend = start_server(lambda sock, name=name: sock.sendall(name.encode()))
        routes[other] = allocate_address()
        spawn_proxy(
            name,
            {
                "proxy": {"listen": peers[name]},
                f"service {name}": {"backend": backend.address},
                f"route {other}": {"listen": routes[other], "peer": peers[other]},
            },
        )
    for name, address in routes.items():
        assert read_all(close_at_teardown(connect(address))) == name.encode()
