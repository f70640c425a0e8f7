"""Rings between an application and the proxy. The test process is the preloaded application."""
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import (
    TIMEOUT,
    Load,
    allocate_address,
    assert_echoes,
    connect,
    fill_send_buffer,
    make_payload,
    read_all,
    read_exactly,
    run_sidelane,
    send_and_read_all,
    wait_until,
)
from harness.grpc_service import GrpcClient, GrpcServer
from harness.rings import (
    LARGEST_RING_MESSAGE_SIZE,
    ROUND_TRIPS_TO_ATTACH,
    attach_rings,
    check_round_trip,
    get_socket_bytes_received,
    get_status_getters,
    wait_for_ring_traffic,
)

pytestmark = pytest.mark.preloaded

MIN_RING_PAIR_BYTES = 8 * 1024


def send_until(clients, condition, description):
    """Sends round trips on `clients` to an echo backend until `condition()` is true."""

    def send_and_check():
        for _ in range(ROUND_TRIPS_TO_ATTACH):
            for index, client in enumerate(clients):
                client.sendall(b"%08d" % index)
            for index, client in enumerate(clients):
                assert read_exactly(client, 8) == b"%08d" % index
        return condition()

    return wait_until(send_and_check, description)


def count_ring_streams(proxies):
    return [get_status()["ring_streams"] for get_status in get_status_getters(proxies)]


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_bulk_transfer_in_both_directions(make_parametrized_pair, start_server, host):
    proxies = make_parametrized_pair(
        start_server(address=allocate_address(host)), route={"listen": allocate_address(host)}
    )
    data = make_payload(8 << 20)

    def transfer_data():
        client = attach_rings(proxies.connect(), size=LARGEST_RING_MESSAGE_SIZE)
        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(client.sendall, data)
            assert read_exactly(client, len(data)) == data
            sending.result()
        assert send_and_read_all(client, b"end") == b"end"

    wait_for_ring_traffic(transfer_data, *get_status_getters(proxies), min_fraction=0.8)


def test_ipv4_client_of_a_listener_for_both_families(make_pair, start_server, close_at_teardown):
    proxies = make_pair(start_server(), route={"listen": allocate_address("[::]")})
    for host in ("127.0.0.1", "[::ffff:127.0.0.1]", "[::1]"):
        client = attach_rings(close_at_teardown(connect(proxies.address.replace("[::]", host))))
        wait_for_ring_traffic(
            lambda: assert_echoes(attach_rings(client)), proxies.ingress.get_route
        )


def test_many_connections_on_every_worker(make_pair, start_server, workers):
    proxies = make_pair(start_server(), "shm", workers)
    clients = [proxies.connect() for _ in range(100)]
    send_until(clients, lambda: min(count_ring_streams(proxies)) >= 90, "nearly all to be on rings")
    assert [link["streams"] > 0 for link in proxies.ingress.get_links()] == [True] * workers


def test_grpc(make_parametrized_pair, close_at_teardown):
    proxies = make_parametrized_pair(
        close_at_teardown(GrpcServer(allocate_address())), route={"protocol": "grpc"}
    )
    client = close_at_teardown(GrpcClient(proxies.address))

    def make_calls():
        for size in [*range(0, 60000, 3000), 1 << 20]:
            client.check_all_call_types(TIMEOUT)
            assert client.echo(make_payload(size), timeout=TIMEOUT) == make_payload(size)

    wait_for_ring_traffic(make_calls, *get_status_getters(proxies))


def test_two_proxies_may_have_the_same_backend(make_pair, start_server, spawn_proxy):
    first = make_pair(start_server())
    second = spawn_proxy(
        "second",
        {
            "proxy": {"listen": allocate_address()},
            "service app": {"backend": first.backend.address},
        },
    )
    other = allocate_address()
    first.ingress.config["route other"] = {"listen": other, "peer": second.listen, "service": "app"}
    first.ingress.reload()
    with Load(other) as load:
        with Load(first.address):
            wait_for_ring_traffic(
                load.wait_for_progress, first.egress.get_service, second.get_service
            )
        first.egress.stop()
        with Load(other) as later:
            wait_until(
                lambda: later.wait_for_progress() or second.get_service()["ring_streams"] > 4
            )


def test_reload_turns_rings_off_and_on_under_traffic(make_pair, start_server, workers):
    proxies = make_pair(start_server(), "shm", workers)

    def set_rings(value):
        for proxy in (proxies.ingress, proxies.egress):
            proxy.config["proxy"]["rings"] = value
            proxy.reload()

    def get_ring_bytes():
        return [get_status()["ring_bytes"] for get_status in get_status_getters(proxies)]

    with Load(proxies.address) as load:
        for _ in range(2):
            set_rings("off")
            wait_until(lambda: count_ring_streams(proxies) == [0, 0], "the rings to close")
            before = get_ring_bytes()
            load.wait_for_progress(2 * ROUND_TRIPS_TO_ATTACH)
            assert get_ring_bytes() == before
            for get_status in get_status_getters(proxies):
                wait_until(
                    lambda: get_status()["socket_streams"].get("off"),
                    "socket_streams to count the reason off",
                )
            set_rings("on")
            wait_for_ring_traffic(load.wait_for_progress, *get_status_getters(proxies))
    assert proxies.ingress.get_route()["resets"] == {}


@pytest.mark.parametrize("section", ["route", "service"])
@pytest.mark.parametrize("upload", [True, False], ids=["up", "down"])
def test_rate_limit_holds(make_pair, start_listener, section, upload):
    proxies = make_pair(start_listener(), "shm")
    proxy = proxies.ingress if section == "route" else proxies.egress
    rate, burst, data = 4 << 20, 1 << 20, make_payload(3 << 20)
    proxy.config[f"{section} app"].update(rate_limit=rate, rate_burst=burst)
    proxy.reload()

    def transfer_data():
        sockets = proxies.open_stream()
        attach_rings(*sockets, size=LARGEST_RING_MESSAGE_SIZE)
        writer, reader = sockets if upload else sockets[::-1]
        start_time = time.monotonic()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(writer.sendall, data)
            assert read_exactly(reader, len(data)) == data
        assert time.monotonic() - start_time >= 0.95 * (len(data) - burst) / rate

    wait_for_ring_traffic(transfer_data, getattr(proxy, f"get_{section}"), min_fraction=0.7)


def test_proxy_reads_at_most_one_window_from_ring(make_pair, start_listener):
    window = 64 << 10
    long_timeouts = {"failover_timeout": "10m", "resume_timeout": "10m"}
    proxies = make_pair(start_listener(), "shm", both={"stream_window": window, **long_timeouts})

    def is_limited_on_rings():
        client, server = proxies.open_stream()
        attach_rings(client, server, LARGEST_RING_MESSAGE_SIZE)
        before = proxies.ingress.get_route()
        proxies.egress.signal(signal.SIGSTOP)
        sent = fill_send_buffer(client)
        after = proxies.ingress.get_route()
        proxies.egress.signal(signal.SIGCONT)
        consumed = after["bytes_in"] - before["bytes_in"]
        assert consumed <= window < sent
        client.close()
        assert read_all(server) == bytes(sent)
        return (
            before["ring_streams"] == 1
            and after["ring_bytes"] - before["ring_bytes"] >= consumed > 0
        )

    wait_until(is_limited_on_rings)


def test_rings_respect_budget_and_are_freed_when_idle(make_pair, start_server):
    budget = 512 << 10
    proxies = make_pair(start_server(), both={"max_buffered": budget})
    sides = {"routes": proxies.ingress, "services": proxies.egress}
    clients = [proxies.connect() for _ in range(60)]

    def is_at_budget(kind):
        status = sides[kind].get_status()
        (section,) = status[kind]
        assert section["ring_streams"] * MIN_RING_PAIR_BYTES <= budget * 3 // 4
        assert status["buffered_bytes"] <= budget
        charged = 0 < section["ring_streams"] * MIN_RING_PAIR_BYTES <= status["buffered_bytes"]
        return charged and section["socket_streams"].get("no_memory")

    send_until(clients, lambda: all(map(is_at_budget, sides)), "rings to fill their budget")
    wait_until(lambda: count_ring_streams(proxies) == [0, 0], "idle rings to close")
    for proxy, get_status in zip(sides.values(), get_status_getters(proxies)):
        wait_until(lambda: proxy.get_status()["buffered_bytes"] == 0, "buffered_bytes to reach 0")
        assert get_status()["ring_exits"]["idle"] > 0 and get_status()["streams"] == len(clients)
    send_until(
        clients, lambda: min(count_ring_streams(proxies)) > 0, "busy connections to get rings again"
    )


def test_compact_rings_serve_many_connections_beside_large_rings(make_pair, start_server):
    """The default max_buffered and 4,000 connections, both divided by 16."""
    proxies = make_pair(start_server(), both={"max_buffered": "4M"})
    clients = [proxies.connect() for _ in range(250)]
    bulk_client = proxies.connect()

    def has_rings_for_all():
        attach_rings(bulk_client, size=LARGEST_RING_MESSAGE_SIZE)
        return proxies.ingress.get_route()["ring_streams"] == len(clients) + 1

    send_until(clients, has_rings_for_all, "every connection to get rings")
    attach_rings(clients[-1], size=10000)  # outgrows its compact rings


@pytest.mark.parametrize("side", ["ingress", "egress"])
def test_sigterm_loses_no_bytes_in_rings(make_pair, start_listener, workers, side):
    proxies = make_pair(start_listener(), "shm", workers, both={"drain_timeout": "10m"})
    proxy, data = getattr(proxies, side), make_payload(LARGEST_RING_MESSAGE_SIZE, 1)
    client, server = proxies.open_stream()
    attach_rings(client, server, len(data))
    client.sendall(data)
    server.sendall(data)
    proxy.signal(signal.SIGTERM)
    wait_until(lambda: proxy.query_admin("/readyz")[0] == 503, "readiness to fail")
    client.sendall(b"question")
    client.shutdown(socket.SHUT_WR)
    assert read_all(server) == data + b"question"
    server.sendall(b"result")
    server.close()
    assert read_all(client) == data + b"result"
    assert proxy.wait() == 0


def test_drain_leaves_open_streams_on_their_rings(make_pair, start_server):
    proxies = make_pair(start_server())
    with Load(proxies.address) as load:
        for proxy in (proxies.egress, proxies.ingress):
            assert run_sidelane("drain", proxy.admin).returncode == 0
        proxies.ingress.wait_for_links(state="draining")
        wait_for_ring_traffic(load.wait_for_progress, *get_status_getters(proxies))


def test_stalled_reader_falls_back_to_socket_without_loss(make_pair, start_listener):
    proxies = make_pair(start_listener())
    client, server = proxies.open_stream()
    before, data = get_socket_bytes_received(server), make_payload(10000)
    client.sendall(data)
    wait_until(
        lambda: get_socket_bytes_received(server) == before + len(data),
        "the bytes to arrive on the socket",
    )
    assert read_exactly(server, len(data)) == data
    assert proxies.egress.get_service()["ring_exits"]["stalled"] > 0
    attach_rings(client, server)


def test_status_and_metrics_report_ring_counters_and_reasons(
    make_pair, start_listener, close_at_teardown, tmp_path
):
    proxies = make_pair(start_listener())
    unix = f"unix:{tmp_path}/route"
    proxies.ingress.config["route unix"] = {
        "listen": unix,
        "peer": proxies.egress.listen,
        "service": "app",
    }
    proxies.ingress.reload()
    ring_stream = proxies.open_stream()
    attach_rings(*ring_stream, size=20000)
    for address in (proxies.address, unix):
        check_round_trip(close_at_teardown(connect(address)), proxies.backend.accept(), b"hello")
    assert proxies.ingress.get_route("unix")["socket_streams"] == {"unix_socket": 1}
    assert proxies.ingress.get_route("unix")["socket_streams_text"] == {
        "unix_socket": "rings serve only TCP connections"
    }

    def reports_expected_values(proxy, kind, socket_count):
        attach_rings(*ring_stream)
        section, name = getattr(proxy, f"get_{kind}")(), {kind: "app"}
        assert section["ring_bytes"] >= 40000 and section["ring_exits"]["outgrown"] >= 1
        assert section["ring_streams"] + sum(section["socket_streams"].values()) == 1 + socket_count
        comparisons = [
            (section["ring_streams"], 1),
            (section["socket_streams"], {"not_asked": socket_count}),
            (proxy.get_metric(f"{kind}_ring_streams", **name), 1),
            (proxy.get_metric(f"{kind}_ring_bytes_total", **name), section["ring_bytes"]),
            (proxy.get_metric(f"{kind}_socket_streams", reason="not_asked", **name), socket_count),
            (
                proxy.get_metric(f"{kind}_ring_exits_total", reason="outgrown", **name),
                section["ring_exits"]["outgrown"],
            ),
        ]
        text = run_sidelane("status", proxy.admin).stdout
        print(comparisons, text)
        return all(actual == expected for actual, expected in comparisons) and re.search(
            r"not on rings:\n +\d not_asked: the program runs without the library", text
        )

    wait_until(lambda: reports_expected_values(proxies.ingress, "route", 1), "the route's counters")
    wait_until(
        lambda: reports_expected_values(proxies.egress, "service", 2), "the service's counters"
    )
