"""Load balancing across a route's peers. tests/unit/test_balancer.c tests the algorithms."""
import collections
import signal
import subprocess

import pytest

from harness import (
    TIMEOUT,
    allocate_address,
    connect,
    read_all,
    require_program,
    require_root,
    wait_until,
)
from harness.application import run_and_get_output
from harness.postgres import Postgres


@pytest.fixture
def start_peer(spawn_proxy, start_server):
    """start_peer(name) returns a proxy whose backend sends `name` and then waits for EOF."""

    def start_peer(name, backend=None, **options):
        def send_name(sock):
            sock.sendall(name.encode())
            read_all(sock)

        service = {"backend": backend or start_server(send_name).address}
        return spawn_proxy(
            name, {"proxy": {"listen": allocate_address()}, "service app": service}, **options
        )

    return start_peer


@pytest.fixture
def start_client_proxy(spawn_proxy):
    """start_client_proxy(peers, workers=1, **route) returns a proxy whose links are up."""

    def start_client_proxy(peers, workers=1, **route):
        route = {"listen": allocate_address(), "peer": [item.listen for item in peers], **route}
        proxy = spawn_proxy("client", {"proxy": {"workers": workers}, "route app": route})
        proxy.address = route["listen"]
        proxy.wait_for_links(workers * len(peers), state="up")
        return proxy

    return start_client_proxy


def count_responses(proxy, count):
    names = collections.Counter()
    for _ in range(count):
        with connect(proxy.address) as sock:
            names[sock.recv(1).decode()] += 1
    return names


def test_weights_apply_and_reload_changes_policy(start_peer, start_client_proxy, close_at_teardown):
    a, b = start_peer("a"), start_peer("b")
    proxy = start_client_proxy([a, b], peer=f"{a.listen}, {b.listen} weight 4")
    assert count_responses(proxy, 20) == {"a": 4, "b": 16}

    route = proxy.config["route app"]
    route.update(balance="first", peer=[b.listen, a.listen])
    proxy.reload()
    assert [close_at_teardown(connect(proxy.address)).recv(1) for _ in range(6)] == [b"b"] * 6
    wait_until(lambda: proxy.get_route()["streams"] == 6, "the earlier streams to end")
    route.update(balance="least_streams")
    proxy.reload()
    assert [close_at_teardown(connect(proxy.address)).recv(1) for _ in range(6)] == [b"a"] * 6


def test_policy_first_returns_to_first_peer(start_peer, start_client_proxy):
    a, b = start_peer("a"), start_peer("b")
    proxy = start_client_proxy([a, b], balance="first")
    a.stop()
    assert count_responses(proxy, 3) == {"b": 3}
    a.start()
    proxy.wait_for_links(2, state="up")
    assert count_responses(proxy, 3) == {"a": 3}


@pytest.mark.two_workers
def test_sticky_policy_uses_one_peer_on_all_workers(start_peer, start_client_proxy):
    peers = {name: start_peer(name) for name in "abc"}
    proxy = start_client_proxy(peers.values(), workers=2, balance="sticky")
    (first,) = count_responses(proxy, 20)
    peers[first].stop()
    (second,) = count_responses(proxy, 20)
    peers[first].start()
    proxy.wait_for_links(6, state="up")
    proxy.reload()
    assert count_responses(proxy, 20) == {second: 20}


def test_peer_on_this_node_is_preferred(start_peer, start_client_proxy, tmp_path):
    require_root("give a proxy another node's boot id")
    (tmp_path / "boot_id").write_text("00000000-0000-4000-8000-000000000001\n")
    script = f'mount --bind {tmp_path}/boot_id /proc/sys/kernel/random/boot_id && exec "$@"'
    remote = start_peer("f", prefix=[require_program("unshare"), "-m", "sh", "-c", script, "sh"])
    local = start_peer("n")
    proxy = start_client_proxy([remote, local], prefer_local="on")
    assert count_responses(proxy, 4) == {"n": 4}
    local.stop()
    assert count_responses(proxy, 4) == {"f": 4}


def test_ctrl_c_in_psql_cancels_its_query_with_two_peers(
    start_peer, start_client_proxy, close_at_teardown, world_readable_path
):
    peers = []
    for name in "ab":
        (world_readable_path / name).mkdir()
        server = close_at_teardown(Postgres(world_readable_path / name))
        server.wait_until_ready(server.address)
        peers.append(start_peer(name, server.address))
    proxy = start_client_proxy(peers, workers=2, balance="sticky")

    psql = [server.bin_directory / "psql", "-XAt", server.wait_until_ready(proxy.address), "-c"]
    count_sleeping_query = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'"
    for _ in range(3):
        query = subprocess.Popen([*psql, "select pg_sleep(60)"], stderr=subprocess.PIPE, text=True)
        wait_until(
            lambda: run_and_get_output(*psql, count_sleeping_query) == "1\n", "the query to run"
        )
        query.send_signal(signal.SIGINT)
        assert "canceling statement" in query.communicate(timeout=TIMEOUT)[1]
