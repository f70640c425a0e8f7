"""A worker is not blocked by a stalled log reader, descriptor exhaustion or a large ini file."""
import contextlib
import fcntl
import os
import re
import select
import socket
from pathlib import Path

import pytest

from harness import (
    Load,
    allocate_address,
    allocate_port,
    assert_echoes,
    assert_reset,
    connect,
    wait_until,
)

MAX_FDS = 256


def redirect_log_to_pipe(proxy, path):
    """Returns the read end of the pipe."""
    os.mkfifo(path)
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, 4096)
    proxy.prefix = ["sh", "-c", f'exec "$@" 2>{path}', "sh"]
    return open(reader, "rb", buffering=0)


def test_unread_log_drops_and_counts_lines_without_blocking(
    spawn_proxy, start_server, close_at_teardown, tmp_path
):
    name = "n" * 250  # for long lines
    listen, address = allocate_address(), allocate_address()
    egress = spawn_proxy(
        "egress", {"proxy": {"listen": listen}, "service app": {"backend": start_server().address}}
    )
    route = {"listen": address, "peer": listen, "service": "app"}
    ingress = spawn_proxy(
        "ingress", {"proxy": {"log_streams": "on"}, f"route {name}": route}, start=False
    )
    pipe = close_at_teardown(redirect_log_to_pipe(ingress, tmp_path / "pipe"))
    ingress.start().wait_for_links(state="up")

    def run_echoes(count):
        for _ in range(count):
            with connect(address) as sock:
                assert_echoes(sock, b"x")

    run_echoes(700)  # nearly the capacity of the log queue
    wait_until(
        lambda: run_echoes(50) or ingress.get_metric("dropped_log_lines_total") > 0, "lines to drop"
    )
    assert ingress.query_admin("/healthz")[0] == 200
    log = bytearray()

    def log_reports_all_drops():
        while select.select([pipe], [], [], 0.05)[0]:
            log.extend(pipe.read(1 << 20))
        run_echoes(1)
        reported = sum(map(int, re.findall(rb"did not take all of the log lines=(\d+)\n", log)))
        return reported == ingress.get_status()["dropped_log_lines"]

    wait_until(log_reports_all_drops, "the log to report the dropped lines")
    assert all(re.match(rb"20\S+Z (info|warning): ", line) for line in log.splitlines())
    run_echoes(50)  # fills the pipe again
    ingress.stop()
    egress.stop()


def assert_each_is_reset_or_accepted(clients, backend):
    """A busy proxy dials the backend in any order, so any of `clients` may be the reset ones."""
    expected_count = len(backend.accepted) + len(clients)

    def find_reset_clients():
        while select.select([backend.socket], [], [], 0)[0]:
            backend.accept()
        reset = select.select(clients, [], [], 0)[0]
        return len(reset) + len(backend.accepted) == expected_count and reset

    for client in wait_until(find_reset_clients, "each client to be reset or accepted"):
        assert_reset(client)


@pytest.mark.parametrize("flooded", ["clients", "backends", "peer port", "admin port"])
def test_link_resumes_at_descriptor_limit(
    make_pair, start_listener, fault_proxy, close_at_teardown, flooded
):
    proxies = make_pair(
        start_listener(),
        via=fault_proxy,
        ingress={"listen": allocate_address(), "handshake_timeout": "30s", "max_handshakes": 1000},
        start=False,
    )
    proxy = proxies.egress if flooded == "backends" else proxies.ingress
    proxy.prefix = ["prlimit", f"--nofile={MAX_FDS}"]
    proxies.start()
    client, server = proxies.open_stream()
    target = {"peer port": proxy.listen, "admin port": proxy.admin}.get(flooded, proxies.address)
    connections = [close_at_teardown(connect(target)) for _ in range(MAX_FDS + 50)]
    wait_until(lambda: proxy.count_descriptors() >= MAX_FDS * 7 // 8, "the descriptor limit")
    if flooded == "backends":
        assert_each_is_reset_or_accepted(connections, proxies.backend)

    proxies.fault_proxy.reset_connections()
    wait_until(lambda: proxies.fault_proxy.connection_count > 1, "a reconnect")
    client.sendall(b"x")
    assert server.recv(1) == b"x"
    assert proxy.count_descriptors() < MAX_FDS
    if flooded != "admin port":
        assert proxy.query_admin("/healthz")[0] == 200


def test_clients_beyond_descriptor_limit_wait_and_are_served(
    make_pair, start_server, close_at_teardown
):
    proxies = make_pair(start_server(), start=False)
    proxies.ingress.prefix = ["prlimit", f"--nofile={MAX_FDS}"]
    proxies.egress.start()
    proxies.ingress.start()
    connections = [close_at_teardown(connect(proxies.address)) for _ in range(MAX_FDS + 50)]
    proxies.ingress.wait_for_log("Too many open files")
    for sock in connections:
        assert_echoes(sock, b"x")
        sock.close()


def test_descriptor_table_is_preallocated(spawn_proxy):
    route = {"listen": allocate_address(), "peer": allocate_address()}
    proxy = spawn_proxy("proxy", {"route app": route}, prefix=["prlimit", "--nofile=4096"])
    assert "FDSize:\t4096\n" in Path(f"/proc/{proxy.pid}/status").read_text()


def get_control_socket_names(proxy):
    """Returns the abstract sockets that `proxy` listens on, except its restart socket."""
    files = set()
    for fd in Path(f"/proc/{proxy.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            files.add(os.readlink(fd))
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:]]
    names = [row[7] for row in rows if len(row) > 7 and f"socket:[{row[6]}]" in files]
    return [name for name in names if not name.startswith("@sidelane/run/")]


def test_control_sockets_and_their_clients_leave_descriptors_in_reserve(
    spawn_proxy, close_at_teardown
):
    services = {f"service s{n}": {"backend": allocate_address()} for n in range(100)}
    proxy = spawn_proxy(
        "proxy",
        {"proxy": {"listen": allocate_address()}, **services},
        prefix=["prlimit", f"--nofile={MAX_FDS}"],
    )
    control_names = get_control_socket_names(proxy)
    assert len(control_names) == MAX_FDS // 8
    for _ in range(MAX_FDS + 50):
        control_client = close_at_teardown(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        control_client.connect("\0" + control_names[0][1:])
    assert proxy.query_admin("/healthz")[0] == 200
    assert proxy.count_descriptors() <= MAX_FDS * 7 // 8 + 2


def test_4000_routes_are_scraped_and_reloaded_under_traffic(make_pair, start_server):
    proxies = make_pair(start_server())
    ingress, port = proxies.ingress, allocate_port()
    with Load(proxies.address):
        for index in range(4000):
            ingress.config[f"route r{index}"] = {
                "listen": f"127.0.0.{index % 40 + 1}:{port}",
                "capture": f"10.0.{index // 250}.{index % 250}:80",
                "peer": proxies.egress.listen,
            }
        ingress.reload()
        ingress.reload()
        assert len(ingress.get_status()["routes"]) == 4001
    assert ingress.get_route()["streams_total"] > 0
    assert len(ingress.get_links()) == 1


def test_link_keeps_its_label_when_duplicate_closes(spawn_proxy, start_server):
    listen = allocate_address()
    egress = spawn_proxy(
        "egress", {"proxy": {"listen": listen}, "service app": {"backend": start_server().address}}
    )

    def get_link_labels():
        return re.findall(r'sidelane_link_up\{.*link="(\d+)"', egress.query_admin("/metrics")[1])

    duplicates = []
    for name in "ab":
        route = {"listen": allocate_address(), "peer": listen}
        duplicates.append(spawn_proxy(name, {"proxy": {"name": "duplicate"}, "route app": route}))
        egress.wait_for_links(len(duplicates), state="up")
    assert get_link_labels() == ["0", "1"]
    duplicates[0].stop()
    wait_until(lambda: len(egress.get_links()) == 1, "the first link to close")
    assert get_link_labels() == ["1"]
