"""A hot restart keeps health, ejections, the sticky peer and DNS answers. Unit tests cover the
timing and the encoding."""
import collections
import os
import threading

import pytest

from harness import TIMEOUT, allocate_address, allocate_port, read_response, wait_until
from harness.health_backends import FullBacklogListener
from harness.hot_restart import Replacer

HTTP_CHECK = {"health_check": "http:/", "health_interval": "1h", "health_timeout": "30s"}


@pytest.fixture
def replace_proxy(close_at_teardown, spawn_proxy):
    return close_at_teardown(Replacer())


@pytest.fixture
def start_peer(spawn_proxy, start_server):
    """start_peer(name) returns a proxy whose backend sends `name`."""

    def start_peer(name, listen=None, **service):
        backend = start_server(lambda sock: sock.sendall(name.encode())).address
        proxy = {"listen": listen or allocate_address(), "allow_unauthenticated": "on"}
        return spawn_proxy(name, {"proxy": proxy, "service app": {"backend": backend, **service}})

    return start_peer


@pytest.fixture
def start_router(spawn_proxy):
    def start_router(peers, options=None, **route):
        route = {"listen": allocate_address(), "peer": peers, **route}
        proxy = {"dns_refresh": "24h", "allow_unauthenticated": "on", "workers": 1}
        router = spawn_proxy("router", {"proxy": proxy, "route app": route}, **(options or {}))
        router.address = route["listen"]
        return router

    return start_router


@pytest.fixture
def start_backend(start_server):
    """start_backend(status, response_count) returns the address of a server that sends an HTTP
    `status` on each connection, except that it lets all checks after `response_count` hang."""
    test_ended = threading.Event()

    def start_backend(status, response_count=1):
        responses = iter(range(response_count))

        def handle_connection(sock):
            if sock.recv(4096).startswith(b"GET") and next(responses, None) is None:
                test_ended.wait(TIMEOUT)
            else:
                sock.sendall(b"HTTP/1.1 %d\r\n\r\n" % status)

        return start_server(handle_connection).address

    yield start_backend
    test_ended.set()


def count_responses(address, count):
    return collections.Counter(read_response(address).decode() for _ in range(count))


def fetch_statuses(pair):
    statuses = set()
    for _ in range(6):
        with pair.connect() as sock:
            sock.sendall(b"request")
            statuses.add(int(sock.recv(4096).split()[1]))
    return statuses


def get_health(proxy, service="app"):
    return [check["healthy"] for check in proxy.get_service(service)["checks"]]


@pytest.mark.two_workers
def test_health_survives_a_changed_file_and_worker_count(make_pair, start_backend, replace_proxy):
    backends = [start_backend(503), start_backend(200)]
    pair = make_pair(backends, service=HTTP_CHECK, start=False)
    pair.egress.config["service down"] = {"backend": start_backend(503), **HTTP_CHECK}
    pair.egress.config["service removed"] = {"backend": start_backend(503), **HTTP_CHECK}
    pair.egress.write_config()
    pair.start()
    pair.ingress.wait_for_links(sick_services=2)
    wait_until(lambda: get_health(pair.egress) == [False, True])
    assert fetch_statuses(pair) == {200}

    del pair.egress.config["service removed"]
    pair.egress.config["proxy"]["workers"] = 2
    pair.egress.config["service app"]["backend"] = backends[::-1]
    assert replace_proxy(pair.egress).wait(TIMEOUT) == 0
    pair.ingress.wait_for_links(sick_services=1, state="up")
    assert fetch_statuses(pair) == {200}
    assert get_health(pair.egress, "down") == [False]
    assert pair.egress.get_service("down")["checks"][0]["reason"].endswith("status 503")


def test_cold_start_prefers_the_backend_that_has_passed(make_pair, start_backend):
    pair = make_pair([start_backend(503, 0), start_backend(200)], service=HTTP_CHECK)
    wait_until(lambda: fetch_statuses(pair) == {200})
    assert get_health(pair.egress) == [True, True]  # the first check has not ended


def test_ejections_of_peers_and_backends_survive(
    start_peer, start_router, start_server, replace_proxy, close_at_teardown
):
    unresponsive = close_at_teardown(FullBacklogListener()).address
    working = start_server(lambda sock: sock.sendall(b"good")).address
    bad = start_peer("bad", backend=unresponsive, connect_timeout="200ms")
    good = start_peer("good", backend=[unresponsive, working], connect_timeout="1s")
    router = start_router([bad.listen, good.listen])
    router.wait_for_links(2, state="up")
    assert count_responses(router.address, 2) == {"good": 2}
    replace_proxy(router)
    replace_proxy(good)
    assert router.get_metric("route_peer_ejected", peer="bad") == 1
    assert good.get_metric("service_backend_ejected", backend=unresponsive) == 1

    router.config["route app"]["service"] = "other"
    replace_proxy(router)
    assert router.get_route()["suspects"] == []


@pytest.mark.two_workers
def test_sticky_peer_survives(start_peer, start_router, replace_proxy):
    peers = {name: start_peer(name) for name in "ab"}
    router = start_router([peer.listen for peer in peers.values()], balance="sticky")
    (first,) = count_responses(router.address, 1)
    peers[first].stop()
    (second,) = count_responses(router.address, 1)
    peers[first].start()
    router.config["proxy"]["workers"] = 2
    for _ in range(2):
        replace_proxy(router)
        router.wait_for_links(4, state="up")
    assert count_responses(router.address, 10) == {second: 10}


def test_dns_answer_survives_and_is_refreshed(start_peer, start_router, replace_proxy, hosts):
    path, options = hosts
    port = allocate_port()
    start_peer("a", f"127.0.0.2:{port}")
    start_peer("b", f"127.0.0.3:{port}")
    path.write_text("127.0.0.2 pods.test\n")
    router = start_router(f"pods.test:{port}", options)
    assert count_responses(router.address, 1) == {"a": 1}

    path.unlink()
    os.mkfifo(path)  # every lookup of the next process blocks
    replace_proxy(router)
    assert count_responses(router.address, 1) == {"a": 1}

    path.unlink()
    path.write_text("127.0.0.3 pods.test\n")
    replace_proxy(router)
    wait_until(lambda: count_responses(router.address, 1) == {"b": 1})
