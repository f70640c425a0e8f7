"""Routes with multiple peers, given as a list or as a DNS name."""
import collections
import signal

import pytest

from harness import (
    TIMEOUT,
    Load,
    allocate_address,
    allocate_port,
    assert_echoes,
    assert_reset,
    connect,
    read_response,
    wait_until,
)
from harness.grpc_service import GrpcClient, GrpcServer


@pytest.fixture
def start_peer(spawn_proxy, start_server):
    """start_peer(name) returns a proxy whose backend sends `name`."""

    def start_peer(name, listen=None, backend=None):
        backend = backend or start_server(lambda sock: sock.sendall(name.encode())).address
        return spawn_proxy(
            name,
            {
                "proxy": {
                    "listen": listen or allocate_address(),
                    "drain_timeout": "20s",
                    "allow_unauthenticated": "on",
                },
                "service app": {"backend": backend},
            },
        )

    return start_peer


def start_router(spawn_proxy, peers, refresh="100ms", **options):
    router = spawn_proxy(
        "router",
        {
            "proxy": {"dns_refresh": refresh, "allow_unauthenticated": "on"},
            "route app": {"listen": allocate_address(), "peer": peers},
        },
        **options,
    )
    return router, router.config["route app"]["listen"]


def count_responses(address, count):
    return collections.Counter(read_response(address).decode() for _ in range(count))


def test_streams_spread_over_the_peers_that_are_up(spawn_proxy, start_peer):
    peers = [start_peer(name) for name in "abc"]
    router, address = start_router(
        spawn_proxy, [allocate_address()] + [peer.listen for peer in peers]
    )
    router.wait_for_links(3, state="up")
    assert count_responses(address, 30) == {"a": 10, "b": 10, "c": 10}

    peers[0].kill()
    wait_until(lambda: len(router.get_links(state="up")) == 2, "the link to close")
    assert count_responses(address, 10) == {"b": 5, "c": 5}


def test_refused_stream_goes_to_another_peer_with_its_early_data(
    spawn_proxy, start_server, start_peer
):
    backend = start_server()
    peers = [
        start_peer("bad", backend=allocate_address()),
        start_peer("good", backend=backend.address),
    ]
    router, address = start_router(spawn_proxy, [peer.listen for peer in peers])
    router.wait_for_links(2, state="up")
    for index in range(20):
        with connect(address) as sock:
            assert_echoes(sock, bytes([index]) * 50000)
    assert len(backend.accepted) == 20
    assert router.get_route()["retries"] >= 1
    assert router.get_route()["resets"] == {}


def test_stream_that_a_backend_has_seen_is_never_retried(
    spawn_proxy, start_listener, start_peer, close_at_teardown
):
    backend = start_listener()
    peers = [start_peer(name, backend=backend.address) for name in "ab"]
    router, address = start_router(spawn_proxy, [peer.listen for peer in peers])
    router.wait_for_links(2, state="up")
    client = close_at_teardown(connect(address))
    backend.accept()
    next(peer for peer in peers if peer.get_service()["streams"]).kill()
    assert_reset(client)
    assert router.get_route()["retries"] == 0


def test_links_track_dns_changes_and_removal(spawn_proxy, start_peer, hosts):
    path, options = hosts
    port = allocate_port()
    start_peer("a", f"127.0.0.2:{port}")
    start_peer("b", f"127.0.0.3:{port}")
    router, address = start_router(spawn_proxy, f"pods.test:{port}", **options)
    router.wait_for_log("cannot resolve pods.test")

    path.write_text("127.0.0.2 pods.test\n")
    assert count_responses(address, 2) == {"a": 2}
    path.write_text("127.0.0.2 pods.test\n127.0.0.3 pods.test\n")
    router.wait_for_links(2, state="up")
    assert count_responses(address, 4) == {"a": 2, "b": 2}
    path.write_text("127.0.0.3 pods.test\n")
    wait_until(
        lambda: [link["peer"] for link in router.get_links()] == ["b"], "the link to a to end"
    )

    path.write_text("")
    wait_until(lambda: router.get_links() == [], "the link to b to end")
    path.write_text("127.0.0.3 pods.test\n")
    assert count_responses(address, 2) == {"b": 2}


def test_calls_reach_a_backend_whose_socket_reports_another_address(
    make_pair, close_at_teardown, hosts
):
    """The kernel maps 0.0.0.0 to 127.0.0.1, like a socket-level load balancer."""
    path, options = hosts
    path.write_text("0.0.0.0 app.test\n")
    port = allocate_port()
    close_at_teardown(GrpcServer(f"127.0.0.1:{port}"))
    proxies = make_pair(f"app.test:{port}", route={"protocol": "grpc"}, start=False)
    proxies.egress.prefix = options["prefix"]
    proxies.egress.start()
    proxies.ingress.start()
    assert close_at_teardown(GrpcClient(proxies.address)).echo(b"a", timeout=TIMEOUT) == b"a"


def test_peer_drain_triggers_dns_lookup(spawn_proxy, start_peer, hosts):
    path, options = hosts
    port = allocate_port()
    old = start_peer("old", f"127.0.0.2:{port}")
    start_peer("new", f"127.0.0.3:{port}")
    path.write_text("127.0.0.2 pods.test\n")
    router, address = start_router(spawn_proxy, f"pods.test:{port}", refresh="24h", **options)
    router.wait_for_links(peer="old", state="up")
    path.write_text("127.0.0.3 pods.test\n")
    assert old.query_admin("/drain", "POST")[0] == 200
    router.wait_for_links(peer="new", state="up")
    assert count_responses(address, 2) == {"new": 2}


def test_dual_stack_name_hides_link_of_unused_family(spawn_proxy, start_peer, hosts):
    path, options = hosts
    port = allocate_port()
    path.write_text("::1 localhost\n127.0.0.1 localhost\n")
    router, address = start_router(spawn_proxy, f"localhost:{port}", **options)
    router.wait_for_links(2, state="connecting")
    start_peer("a", f"127.0.0.1:{port}")
    router.wait_for_links(state="up")
    assert [link["address"] for link in router.get_links()] == [f"127.0.0.1:{port}"]
    assert count_responses(address, 2) == {"a": 2}


def test_headless_service_of_200_pods(spawn_proxy, start_peer, hosts):
    path, options = hosts
    port = allocate_port()
    path.write_text("".join(f"127.0.1.{host} pods.test\n" for host in range(1, 201)))
    start_peer("pod", f"0.0.0.0:{port}")
    router, address = start_router(spawn_proxy, f"pods.test:{port}", **options)
    router.wait_for_links(200, state="up")
    assert count_responses(address, 200) == {"pod": 200}
    assert all(link["bytes_received"] > 0 for link in router.get_links())


def test_backend_keeps_the_address_that_worked_when_its_name_is_reordered(
    spawn_proxy, start_server, hosts
):
    path, options = hosts
    port, peer, address = allocate_port(), allocate_address(), allocate_address()
    for host in (5, 6):
        start_server(
            lambda sock: sock.sendall(sock.getsockname()[0].encode()), f"127.0.0.{host}:{port}"
        )
    path.write_text("".join(f"127.0.0.{host} db.test\n" for host in (4, 5, 6)))
    config = {
        "proxy": {"listen": peer, "dns_refresh": "100ms", "allow_unauthenticated": "on"},
        "service app": {"backend": f"db.test:{port}"},
        "route app": {"listen": address, "peer": peer},
        "route observer": {"listen": allocate_address(), "peer": f"db.test:{port}"},
    }
    proxy = spawn_proxy("both", config, **options)
    assert count_responses(address, 2) == {"127.0.0.5": 2}
    with path.open("r+") as file:
        file.write("".join(f"127.0.0.{host} db.test\n" for host in (7, 6, 4, 5)))
    wait_until(
        lambda: any("127.0.0.7:" in link["address"] for link in proxy.get_links()), "a DNS refresh"
    )
    assert count_responses(address, 2) == {"127.0.0.5": 2}


def test_health_check_ignores_only_address_family_that_never_worked(
    spawn_proxy, start_server, hosts
):
    path, options = hosts
    port, peer, address = allocate_port(), allocate_address(), allocate_address()
    server = start_server(lambda sock: sock.sendall(b"four"), f"127.0.0.5:{port}")
    path.write_text("::1 db.test\n127.0.0.5 db.test\n")
    service = {"backend": f"db.test:{port}", "health_check": "tcp", "health_interval": "20ms"}
    config = {
        "proxy": {"listen": peer},
        "service app": service,
        "route app": {"listen": address, "peer": peer},
    }
    proxy = spawn_proxy("both", config, **options)

    def get_health_by_backend():
        return {check["backend"]: check["healthy"] for check in proxy.get_service()["checks"]}

    wait_until(
        lambda: get_health_by_backend() == {server.address: True}, "the IPv6 address to be ignored"
    )
    assert count_responses(address, 2) == {"four": 2}
    server.close()
    proxy.wait_for_links(sick_services=1)
    assert get_health_by_backend() == {server.address: False}
    start_server(lambda sock: sock.sendall(b"six"), f"[::1]:{port}")
    proxy.wait_for_links(direction="out", sick_services=0)
    assert count_responses(address, 2) == {"six": 2}
    assert get_health_by_backend() == {server.address: False, f"[::1]:{port}": True}


def test_rolling_restart_under_load_fails_no_connection(spawn_proxy, start_server, start_peer):
    backend = start_server()
    peers = [start_peer(name, backend=backend.address) for name in "abc"]
    router, address = start_router(spawn_proxy, [peer.listen for peer in peers])
    router.wait_for_links(3, state="up")
    with Load(address, streams=6, max_block_size=2000, reconnect=True) as load:
        for peer in peers:
            peer.signal(signal.SIGTERM)
            assert peer.wait() == 0
            peer.start()
            router.wait_for_links(3, state="up")
            load.wait_for_progress()
    assert router.get_route()["resets"] == {}


def test_restart_of_the_only_peer_fails_no_connection(spawn_proxy, start_server, start_peer):
    peer = start_peer("only", backend=start_server().address)
    _, address = start_router(spawn_proxy, peer.listen)
    with Load(address, max_block_size=2000, reconnect=True):
        peer.stop()
        peer.start()


def test_pooled_connections_track_backend_dns_name(spawn_proxy, hosts, close_at_teardown):
    path, options = hosts
    port, peer, address = allocate_port(), allocate_address(), allocate_address()
    old = close_at_teardown(GrpcServer(f"127.0.0.2:{port}", name="old"))
    close_at_teardown(GrpcServer(f"127.0.0.3:{port}", name="new"))
    path.write_text("127.0.0.2 app.test\n")
    spawn_proxy(
        "egress",
        {
            "proxy": {"listen": peer, "dns_refresh": "100ms"},
            "service app": {"backend": f"app.test:{port}"},
        },
        **options,
    )
    spawn_proxy("ingress", {"route app": {"listen": address, "peer": peer, "protocol": "grpc"}})
    client = close_at_teardown(GrpcClient(address))
    open_call = client.hang.future(b"kept")
    assert old.hang_started.acquire(timeout=TIMEOUT)
    with path.open("r+") as file:  # a single write, so that the name always resolves
        file.write("127.0.0.3")
    wait_until(lambda: client.name(b"", timeout=TIMEOUT) == b"new", "a call to the new address")
    old.resume_hung_calls.set()
    assert open_call.result(TIMEOUT) == b"kept"
