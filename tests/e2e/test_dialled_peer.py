"""A captured connection reaches the server that was dialled."""
import shutil
import sys

import pytest

from harness import SIDELANE, allocate_address, require_program, run_sidelane, wait_until
from harness.application import get_setpriv_prefix, run_and_get_output
from harness.grpc_service import GrpcClient, GrpcServer
from harness.hot_restart import Replacer
from harness.rings import EXEC_PREFIX

PROXY_UID, PORT = 65532, 9092
HOSTS = ["192.0.2.11", "192.0.2.12"]
VIRTUAL_IP = "192.0.2.100"
LISTEN = "127.0.0.1:15471"
PROXY = {"transport": "tcp", "allow_unauthenticated": "on"}
ROUTE = {
    "listen": LISTEN,
    "capture": [f"192.0.2.0/24:{PORT}"],
    "peer": [f"{host}:7471" for host in HOSTS],
}

READ_SCRIPT = """
import socket, sys
for _ in range(4):
    try:
        with socket.create_connection((sys.argv[1], sys.argv[2]), timeout=30) as sock:
            print(sock.recv(100).decode())
    except ConnectionError:
        print("reset")
"""


def get_responders(host, port=PORT, prefix=()):
    """Returns the distinct responses to four connections."""
    return set(run_and_get_output(*prefix, sys.executable, "-c", READ_SCRIPT, host, port).split())


@pytest.fixture
def start_peers(private_netns, spawn_proxy, start_server):
    """start_peers() starts a proxy on each of HOSTS. Its default backend sends that address."""

    def start_named_server(host):
        return start_server(lambda sock: sock.sendall(host.encode())).address

    def start_peers(start_backend=start_named_server):
        return [
            spawn_proxy(
                host,
                {
                    "proxy": {**PROXY, "listen": f"{host}:7471"},
                    "service app": {"backend": start_backend(host)},
                },
            )
            for host in HOSTS
        ]

    return start_peers


@pytest.fixture
def start_client(private_netns, spawn_proxy, world_readable_path):
    """start_client(**route) starts the capturing proxy, and returns it once its links are up."""

    def start_client(uses_nftables=True, link_count=len(HOSTS), prefix=(), **route):
        proxy = spawn_proxy(
            "client",
            {"proxy": PROXY, "route app": {**ROUTE, **route}},
            prefix=[*prefix, *get_setpriv_prefix(PROXY_UID)],
            directory=world_readable_path,
            start=False,
        )
        proxy.program = shutil.copy(SIDELANE, world_readable_path)
        proxy.start().wait_for_links(link_count, state="up")
        if uses_nftables:
            require_program("nft")
            assert (
                run_sidelane("capture", "install", proxy.path, "--uid", PROXY_UID).returncode == 0
            )
        return proxy

    return start_client


@pytest.mark.parametrize("prefix", [(), EXEC_PREFIX], ids=["nftables", "library"])
def test_peer_address_is_not_balanced_but_other_addresses_are(start_peers, start_client, prefix):
    start_peers()
    client = start_client(uses_nftables=not prefix)
    for host in HOSTS:
        assert get_responders(host, prefix=prefix) == {host}
    client.reload()
    assert get_responders(HOSTS[1], prefix=prefix) == {HOSTS[1]}
    assert get_responders(VIRTUAL_IP, prefix=prefix) == set(HOSTS)
    assert len(client.get_links()) == len(HOSTS)


def test_calls_reach_the_dialled_peer(start_peers, start_client, close_at_teardown):
    start_peers(lambda host: close_at_teardown(GrpcServer(allocate_address(), host)).address)
    start_client(protocol="grpc")
    for host in HOSTS:
        channel = close_at_teardown(GrpcClient(f"{host}:{PORT}"))
        assert {channel.name(b"", timeout=30) for _ in range(4)} == {host.encode()}


def test_refused_stream_is_not_retried_on_another_peer(start_peers, start_client):
    peers = start_peers()
    peers[0].config["service app"]["backend"] = allocate_address()
    peers[0].reload()
    start_client()
    assert get_responders(HOSTS[0]) == {"reset"}
    assert peers[1].get_service()["streams_total"] == 0


@pytest.mark.parametrize(
    "fallback, expected",
    [
        (None, "reset"),
        ("direct", "direct"),
        (f"{VIRTUAL_IP}:{PORT}", "direct"),
        (f"{VIRTUAL_IP}:80", "reset"),
    ],
)
def test_stream_for_a_stopped_peer_reaches_no_other_server(
    start_peers, start_client, start_server, fallback, expected
):
    peers = start_peers()
    start_server(lambda sock: sock.sendall(b"direct"), f"{HOSTS[0]}:{PORT}")
    for port in (PORT, 80):
        start_server(lambda sock: sock.sendall(b"other"), f"{VIRTUAL_IP}:{port}")
    capture = [f"{HOSTS[0]}:{PORT}", f"{VIRTUAL_IP}:{PORT}"]
    timeout = "100ms" if expected == "reset" else "30s"
    client = start_client(capture=capture, fallback=fallback, connect_timeout=timeout)
    peers[0].stop()
    wait_until(lambda: len(client.get_links(state="up")) == 1, "the link to close")
    assert get_responders(HOSTS[0]) == {expected}
    assert get_responders(VIRTUAL_IP) == {HOSTS[1]}


def test_names_are_matched_and_an_unknown_name_is_not_replaced(start_peers, start_client, hosts):
    path, options = hosts
    start_peers()
    path.write_text(f"{HOSTS[1]} b.test\n")
    client = start_client(
        link_count=1,
        prefix=options["prefix"],
        capture=[f"{host}:{PORT}" for host in HOSTS],
        peer="a.test:7471, b.test:7471",
        connect_timeout="200ms",
    )
    assert get_responders(HOSTS[0]) == {"reset"}
    client.wait_for_log("a.test may be the dialled server")

    path.write_text(f"{HOSTS[0]} a.test\n{HOSTS[1]} b.test\n")
    client.config["route app"]["connect_timeout"] = "30s"
    client.reload()
    assert [get_responders(host) for host in HOSTS] == [{host} for host in HOSTS]


def test_address_that_dns_has_dropped_stays_bound_through_hot_restarts(
    close_at_teardown, start_peers, start_client, hosts
):
    path, options = hosts
    start_peers()
    path.write_text("".join(f"{host} db.test\n" for host in HOSTS))
    client = start_client(prefix=options["prefix"], peer="db.test:7471")
    replace_proxy = close_at_teardown(Replacer())
    path.write_text(f"{HOSTS[1]} db.test\n")
    for _ in range(2):
        replace_proxy(client)
        wait_until(lambda: get_responders(VIRTUAL_IP) == {HOSTS[1]}, "the new DNS answer")
    assert get_responders(HOSTS[0]) == {HOSTS[0]}


def test_listener_on_the_host_of_a_peer_is_still_balanced(start_peers, start_client):
    start_peers()
    listen = f"{HOSTS[0]}:15471"
    start_client(uses_nftables=False, listen=listen, capture=[*ROUTE["capture"], listen])
    assert get_responders(HOSTS[0], 15471) == set(HOSTS)
