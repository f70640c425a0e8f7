"""GET /drained waits until peers have acknowledged a drain."""
import select
import signal
import socket
import time

import pytest

from harness import TIMEOUT, close_with_reset, read_all, wait_until


@pytest.fixture
def request_drained(close_at_teardown):
    """Sends the request, and returns its socket once the proxy has read it."""

    def request_drained(proxy, query="", source_ip="127.0.0.1"):
        target = proxy.admin.rsplit(":", 1)
        client = close_at_teardown(socket.create_connection(target, TIMEOUT, (source_ip, 0)))
        client.sendall(f"GET /drained?{query} HTTP/1.1\r\nHost: pod\r\n\r\n".encode())
        assert proxy.query_admin("/healthz")[0] == 200
        return client

    return request_drained


def has_response(client, timeout=0):
    return bool(select.select([client], [], [], timeout)[0])


def read_status_code(client):
    return int(read_all(client).split()[1])


def test_waits_for_every_peer_and_then_for_the_delay(make_pair, start_server, request_drained):
    proxies = make_pair(start_server(), "tcp", 2)
    proxies.egress.wait_for_links(2, state="up")
    immediate, delayed = (request_drained(proxies.egress, query) for query in ("", "delay=1"))
    assert proxies.egress.query_admin("/readyz")[0] == 200
    proxies.ingress.signal(signal.SIGSTOP)
    drain_time = time.monotonic()
    assert proxies.egress.query_admin("/drain", "POST")[0] == 200
    assert not has_response(immediate, 0.5)
    resume_time = time.monotonic()
    proxies.ingress.signal(signal.SIGCONT)
    assert read_status_code(immediate) == 200 and time.monotonic() - drain_time < 4.9
    assert len(proxies.ingress.get_links(state="draining")) == 2
    assert read_status_code(delayed) == 200 and time.monotonic() - resume_time > 0.98
    assert proxies.egress.query_admin("/drained?timeout=0") == (200, "drained\n")


def test_silent_peer_delays_the_response_by_5_seconds(make_pair, start_server, request_drained):
    """The wait also exceeds `timeout` and the admin port's request timeout."""
    proxies = make_pair(start_server(), "tcp")
    proxies.egress.wait_for_links(state="up")
    proxies.ingress.signal(signal.SIGSTOP)
    client = request_drained(proxies.egress, "timeout=3&delay=1")
    drain_time = time.monotonic()
    assert proxies.egress.query_admin("/drain", "POST")[0] == 200
    assert read_status_code(client) == 200 and 5.9 < time.monotonic() - drain_time < 12


def test_times_out_without_a_drain(spawn_proxy):
    proxy = spawn_proxy("proxy", {})
    start_time = time.monotonic()
    assert proxy.query_admin("/drained?timeout=1&delay=3600")[0] == 504
    assert time.monotonic() - start_time > 0.98
    for query in ("delay=-1", "delay=", "timeout=21601", "timeout=1&timeout=2", "dealy=1"):
        assert proxy.query_admin(f"/drained?{query}")[0] == 400, query
    assert proxy.query_admin("/drained", "POST")[0] == 405
    assert not proxy.get_status()["draining"]


@pytest.mark.parametrize("fd_limit, waiter_limit", [(512, 8), (8192, 64)])
def test_waiters_are_bounded_and_freed(spawn_proxy, request_drained, fd_limit, waiter_limit):
    proxy = spawn_proxy("proxy", {}, prefix=["prlimit", f"--nofile={fd_limit}"])
    idle_count = proxy.count_descriptors()
    oldest, *clients = (request_drained(proxy, "timeout=6h") for _ in range(waiter_limit + 1))
    assert read_status_code(oldest) == 503 and not any(map(has_response, clients))
    close_with_reset(clients.pop())
    clients.pop().sendall(b"unexpected")
    for client in clients:
        client.close()
    wait_until(lambda: proxy.count_descriptors() <= idle_count, "the waiters to be freed")


def test_client_cannot_evict_the_waiter_of_another_address(spawn_proxy, request_drained):
    proxy = spawn_proxy("proxy", {}, prefix=["prlimit", "--nofile=512"])  # for 8 waiters
    earlier = request_drained(proxy, "timeout=6h", "127.0.0.2")
    flood = [request_drained(proxy, "timeout=6h") for _ in range(16)]
    later = request_drained(proxy, "timeout=6h", "127.0.0.3")
    assert proxy.query_admin("/drain", "POST")[0] == 200
    assert [read_status_code(client) for client in (earlier, later)] == [200, 200]
    assert [read_status_code(client) for client in flood] == [503] * 10 + [200] * 6


def test_waiter_does_not_delay_exit(spawn_proxy, request_drained):
    proxy = spawn_proxy("proxy", {})
    client = request_drained(proxy, "delay=3600")
    proxy.stop()
    assert read_all(client) == b""
