"""Hot restart with `sidelane run --replace` loses and refuses no connection."""
import contextlib
import ctypes
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from harness import (
    SIDELANE,
    TIMEOUT,
    Load,
    allocate_address,
    allocate_port,
    assert_echoes,
    assert_reset,
    connect,
    require_program,
    require_root,
    run_sidelane,
    wait_until,
)
from harness.application import get_setpriv_prefix, run_and_get_output
from harness.certificates import CertificateAuthority, write_secret
from harness.grpc_load import GrpcLoad
from harness.grpc_service import GrpcServer
from harness.h2_peer import H2Peer, make_request_headers
from harness.hot_restart import Replacer, assert_serves, start_replacement
from harness.postgres import Postgres
from harness.rings import attach_rings, check_round_trip, get_status_getters

TAKEOVER_REQUEST, OFFERED, READY, GO = 1, 7, 8, 10  # as in docs/protocol.md
PR_SET_CHILD_SUBREAPER = 36


@pytest.fixture
def replace_proxy(close_at_teardown, spawn_proxy):
    return close_at_teardown(Replacer())


def check_echo(sock):
    check_round_trip(sock, None, b"still here")
    return sock


def wait_until_link_moved(server, address, links=1):
    """Waits until the route at `address` opens new streams to the newest process of `server`."""
    server.wait_for_links(links, state="up")

    def reaches_newest_process():
        before = server.get_service()["bytes_in"]
        assert_serves(address)
        return server.get_service()["bytes_in"] > before

    wait_until(reaches_newest_process)


def get_restart_socket_name(proxy):
    open_files = {os.readlink(fd) for fd in Path(f"/proc/{proxy.pid}/fd").iterdir()}
    rows = re.findall(r"(\d+) @(sidelane/run/\S+)", Path("/proc/net/unix").read_text())
    return next("\0" + name for inode, name in rows if f"socket:[{inode}]" in open_files)


def test_pgbench_and_streaming_call_survive_replacing_both_proxies(
    make_pair, replace_proxy, close_at_teardown, world_readable_path
):
    postgres = close_at_teardown(Postgres(world_readable_path))
    pair = make_pair(postgres, "shm", both={"shm_dir": world_readable_path}, start=False)
    calls = {"listen": allocate_address(), "peer": pair.egress.listen, "protocol": "grpc"}
    pair.ingress.config["route calls"] = calls
    pair.egress.config["service calls"] = {
        "backend": close_at_teardown(GrpcServer(allocate_address())).address
    }
    for proxy in (pair.egress, pair.ingress):
        proxy.write_config()
        proxy.start()
    database = postgres.wait_until_ready(pair.address)

    def run_sql(text):
        return run_and_get_output(postgres.bin_directory / "psql", "-XAtq", database, input=text)

    # Each client increments n until go is 0, and then exits with a division by zero.
    run_sql("create table counter as select 0 as n, 1 as go;")
    script = world_readable_path / "script"
    script.write_text("update counter set n = n + 1 returning go \\gset\n\\set x 1 / :go\n")
    command = [
        postgres.bin_directory / "pgbench",
        "-n",
        "-c2",
        "-R200",
        "-T300",
        "-f",
        script,
        database,
    ]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    runs = [subprocess.Popen([*command, *options], **output) for options in ([], ["--connect"])]
    try:
        with GrpcLoad(calls["listen"], streams=2, max_block_size=2000) as load:
            previous = []
            for proxy in (pair.egress, pair.ingress):
                wait_until(lambda: pair.ingress.get_route()["streams"] >= 2, "pgbench to connect")
                previous.append(replace_proxy(proxy))
                load.wait_for_progress()
                target_count = int(run_sql("select n from counter")) + 50
                wait_until(
                    lambda: int(run_sql("select n from counter")) > target_count, "transactions"
                )
            wait_until(
                lambda: pair.ingress.get_route("calls")["bytes_in"], "GOAWAY to move the calls"
            )
            assert [process.poll() for process in previous + runs] == [None] * 4
        run_sql("update counter set go = 0")
        for run in runs:
            errors = re.findall(r"error: (.*)", run.communicate(timeout=TIMEOUT)[0])
            assert sum("division by zero" in error for error in errors) == 2
            assert not [e for e in errors if not re.search("by zero|meta-command|Run was", e)]
    finally:
        for run in runs:
            run.kill()
    assert [process.wait(TIMEOUT) for process in previous] == [0, 0]


def test_connection_burst_on_every_listener_type(make_pair, start_server, replace_proxy, tmp_path):
    pair = make_pair(start_server(), start=False)
    file, dropped = tmp_path / "a.sock", tmp_path / "b.sock"
    addresses = [pair.address, f"unix:{file}", f"unix:@{allocate_port()}-{os.getpid()}"]
    for index, address in enumerate([*addresses[1:], f"unix:{dropped}"]):
        route = {"listen": address, "peer": pair.egress.listen, "service": "app"}
        pair.ingress.config[f"route {index}"] = route
    pair.ingress.write_config()
    pair.egress.start()
    pair.ingress.start()
    del pair.ingress.config["route 2"]
    pair.ingress.config["route 0"]["socket_mode"] = "0604"

    tcp, unix, abstract = (
        Load(target, streams=3, max_block_size=64, reconnect=True) for target in addresses
    )
    with tcp, unix, abstract:
        previous = []
        for workers in (3, 2, 1):
            for proxy in (pair.egress, pair.ingress):
                proxy.config["proxy"]["workers"] = workers
                previous.append(replace_proxy(proxy))
                tcp.wait_for_progress(10)
        assert [process.wait(TIMEOUT) for process in previous] == [0] * 6
    assert len(pair.ingress.get_links()) == 1 and pair.ingress.get_route()["resets"] == {}
    assert file.stat().st_mode & 0o777 == 0o604 and not dropped.exists()
    pair.ingress.stop()
    assert not file.exists()


def test_reset_links_resume_through_chain_of_replaced_processes(
    make_pair, start_server, fault_proxy, replace_proxy, tmp_path
):
    certificate = CertificateAuthority(tmp_path, "ca").issue("proxy", "proxy.example")
    pair = make_pair(
        start_server(), both=certificate, egress={"workers": 2}, via=fault_proxy, start=False
    )
    pair.egress.start()
    pair.ingress.start()
    streams, previous = [], []
    for _ in range(3):
        streams.append(check_echo(pair.connect()))
        previous.append(replace_proxy(pair.egress))
        wait_until_link_moved(pair.egress, pair.address, pair.workers)
    previous.append(replace_proxy(pair.ingress))
    for _ in range(2):
        pair.fault_proxy.reset_connections()
        list(map(check_echo, streams))

    streams.pop(1).close()
    assert previous.pop(1).wait(TIMEOUT) == 0
    pair.fault_proxy.reset_connections()
    for stream in streams:
        check_echo(stream).close()
    assert [process.wait(TIMEOUT) for process in previous] == [0] * 3


def test_restart_only_keys_apply_and_replace_timeout_resets_streams(
    make_pair, start_server, replace_proxy
):
    pair = make_pair(start_server())
    stream = check_echo(pair.connect())
    pair.ingress.config["proxy"].update(name="renamed", replace_timeout="200ms")
    pair.ingress.write_config()
    pair.ingress.signal(signal.SIGHUP)
    pair.ingress.wait_for_log("'name' .* needs a restart; `sidelane run --replace`")
    previous = replace_proxy(pair.ingress)
    assert pair.ingress.get_status()["name"] == "renamed"
    assert previous.wait(TIMEOUT) == 0
    assert_reset(stream)
    assert "replace_timeout has passed: resetting 1 streams" in pair.ingress.log


@pytest.mark.usefixtures("private_netns")
def test_listener_moves_to_another_address_of_its_port(make_pair, start_server, replace_proxy):
    pair = make_pair(start_server())
    port = pair.address.rpartition(":")[2]
    pair.ingress.config["route app"]["listen"] = f"0.0.0.0:{port}"
    replace_proxy(pair.ingress)
    assert_serves(pair.address)
    assert_serves(f"192.0.2.1:{port}")


def test_previous_process_continues_if_replacement_fails(
    make_pair, start_server, start_listener, replace_proxy, close_at_teardown, tmp_path
):
    file = tmp_path / "a.sock"
    pair = make_pair(start_server(), route={"listen": f"unix:{file}"})
    proxy = pair.ingress

    def start_takeover(*steps):
        connection = close_at_teardown(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        connection.settimeout(TIMEOUT)
        connection.connect(get_restart_socket_name(proxy))
        for message, expected_reply in steps:
            connection.send(message)
            while connection.recv(8192)[0] != expected_reply:
                pass
        return connection

    with Load(pair.address, streams=2, max_block_size=64, reconnect=True) as load:
        proxy.config["route busy"] = {
            "listen": start_listener().address,
            "peer": pair.egress.listen,
        }
        for text, status in (("[proxy]\nworkers = many\n", 2), (None, 1)):
            proxy.write_config(text)
            assert start_replacement(proxy).wait(TIMEOUT) == status
        del proxy.config["route busy"]
        proxy.wait_for_log("has not taken over")
        proxy.write_config()

        stat = proxy.path.stat()
        takeover = struct.pack(">BQQ", TAKEOVER_REQUEST, stat.st_dev, stat.st_ino), OFFERED
        for failure_count, steps in enumerate(
            ([takeover], [takeover, (struct.pack(">BQ", READY, 0), GO)]), 2
        ):
            connection = start_takeover(*steps)
            load.wait_for_progress()
            competitor = run_sidelane("run", "--replace", proxy.path)
            assert competitor.returncode == 1 and "is taking over already" in competitor.stderr
            connection.close()
            wait_until(lambda: proxy.log.count("has not taken over") == failure_count)
        proxy.reload()
        assert replace_proxy(proxy).wait(TIMEOUT) == 0


ROGUE_LISTENER_SCRIPT = """
import socket, sys
name = "\\0" + sys.argv[1]
listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
listener.bind(name[:-16] + 16 * "0")
listener.listen()
sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
sock.connect(name)
try:
    sock.send(bytes.fromhex(sys.argv[2]))
    print(sock.recv(8192), flush=True)
except ConnectionError:
    print(b"", flush=True)
sys.stdin.read()
"""


def test_another_user_can_neither_replace_nor_block_replacement(
    spawn_proxy, start_server, replace_proxy, world_readable_path
):
    require_root("run as another user")
    proxy = spawn_proxy(
        "proxy", make_loopback_config(start_server()), directory=world_readable_path, start=False
    )
    proxy.program = shutil.copy(SIDELANE, world_readable_path)
    proxy.start()
    assert start_replacement(proxy, get_setpriv_prefix(65534)).wait(TIMEOUT) == 1
    assert "user 0 seems to run this file, and only the same user may replace" in proxy.log

    stat = proxy.path.stat()
    takeover = struct.pack(">BQQ", TAKEOVER_REQUEST, stat.st_dev, stat.st_ino).hex()
    command = [
        *get_setpriv_prefix(65534),
        sys.executable,
        "-c",
        ROGUE_LISTENER_SCRIPT,
        get_restart_socket_name(proxy)[1:],
        takeover,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rogue_listener:
        assert rogue_listener.stdout.readline() == b"b''\n"
        replace_proxy(proxy)
        assert_serves(proxy.config["route app"]["listen"])
        proxy.stop()
        # With no process to replace, it starts normally.
        proxy.process = start_replacement(proxy)
        wait_until(lambda: proxy.log.count("is ready") == 3)


def make_loopback_config(backend, **route):
    """Returns the configuration of a proxy that is its own peer."""
    listen = allocate_address()
    return {
        "proxy": {"listen": listen},
        "route app": {"listen": allocate_address(), "peer": listen, **route},
        "service app": {"backend": backend.address},
    }


def test_streams_of_replaced_processes_are_listed_counted_and_ended(
    spawn_proxy, start_server, start_listener, replace_proxy, close_at_teardown, tmp_path
):
    config = make_loopback_config(start_server())
    backend = start_listener(f"unix:{tmp_path}/backend")
    calls = {"listen": allocate_address(), "peer": config["proxy"]["listen"], "protocol": "http2"}
    config |= {"route calls": calls, "service calls": {"backend": backend.address}}
    proxy, route_address = spawn_proxy("proxy", config), config["route app"]["listen"]

    def connect_new_client():
        wait_until_link_moved(proxy, route_address)
        wait_until(lambda: proxy.get_route()["streams"] + proxy.get_service()["streams"] == 0)
        return check_echo(close_at_teardown(connect(route_address)))

    def list_streams(*options):
        return json.loads(run_sidelane("streams", "--json", *options, proxy.admin).stdout)

    def normalize_streams(streams, **changes):
        return [{**item, "age_ms": 0, "quiet_s": 0, **changes} for item in streams]

    def get_replaced_counts():
        return proxy.get_status()["replaced_processes"], proxy.get_metric("replaced_streams")

    clients = [connect_new_client()]
    H2Peer(close_at_teardown(connect(calls["listen"]))).open_stream(make_request_headers("/slow"))
    H2Peer(close_at_teardown(backend.accept()), client=False).expect_event("RequestReceived")
    before = list_streams()
    previous = [replace_proxy(proxy)]
    after = list_streams()
    assert normalize_streams(after["streams"]) == normalize_streams(
        before["streams"], replaced_process=previous[0].pid
    )
    assert (after["total"], after["waits_for"]) == (4, before["waits_for"])
    clients.append(connect_new_client())
    previous.append(replace_proxy(proxy))
    clients.append(connect_new_client())
    wait_until(lambda: get_replaced_counts() == (2, 6), "the replaced_* counters")
    assert "still run: 2; their streams: 6" in run_sidelane("status", proxy.admin).stdout
    assert f"app (in process {previous[1].pid})" in run_sidelane("streams", proxy.admin).stdout

    pages = [list_streams("--route", "app", "--limit", "1")]
    while pages[-1]["next"]:
        pages.append(list_streams("--route", "app", "--limit", "1", "--after", pages[-1]["next"]))
    streams = [stream for item in pages for stream in item["streams"]]
    assert [item["replaced_process"] for item in streams] == [
        previous[0].pid,
        previous[1].pid,
        None,
    ]
    assert {(item["total"], item["incomplete"]) for item in pages} == {(3, False)}

    assert run_sidelane("streams", "--end", streams[1]["id"], proxy.admin).returncode == 0
    assert_reset(clients.pop(1))
    assert previous[1].wait(TIMEOUT) == 0
    previous[0].send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, previous[0].pid, os.WSTOPPED)
        assert list_streams().items() >= {"total": 2, "incomplete": True}.items()
        assert proxy.get_metric("replaced_streams") == 4
    finally:
        previous[0].send_signal(signal.SIGCONT)
    list(map(check_echo, clients))


def test_of_several_proxies_on_one_file_the_right_one_is_replaced(
    spawn_proxy, start_server, replace_proxy
):
    config = make_loopback_config(start_server())
    config["proxy"].update(admin=None, listen="${PEER}")
    config["route app"].update(listen="${FRONT}", peer="${PEER}")
    route_addresses = [allocate_address() for _ in range(3)]
    *prefixes, unmatched_prefix = (
        ["env", f"FRONT={address}", f"PEER={allocate_address()}"] for address in route_addresses
    )
    first = spawn_proxy("proxy", config, prefix=prefixes[0])
    second = spawn_proxy("proxy", config, prefix=prefixes[1])
    for proxy in (first, second, first):
        replace_proxy(proxy)
    assert start_replacement(first, unmatched_prefix).wait(TIMEOUT) == 1
    assert "run this file (2), none listens where" in first.log
    list(map(assert_serves, route_addresses[:2]))

    second.stop()
    assert start_replacement(first, prefixes[1]).wait(TIMEOUT) == 1  # as after a crash
    assert_serves(route_addresses[0])


def test_client_that_waits_for_a_descriptor_is_not_lost(
    make_pair, start_server, replace_proxy, close_at_teardown
):
    pair = make_pair(start_server(), start=False)
    pair.ingress.prefix = ["prlimit", "--nofile=128"]
    pair.egress.start()
    pair.ingress.start()
    connections = [close_at_teardown(connect(pair.address)) for _ in range(128)]
    pair.ingress.wait_for_log("Too many open files")
    replace_proxy(pair.ingress)
    for sock in connections:
        assert_echoes(sock, b"x")
        sock.close()


def test_container_init_process_is_not_replaced(spawn_proxy, start_server):
    require_root("create a PID namespace")
    unshare_pid = [require_program("unshare"), "--pid", "--fork", "--kill-child", "--mount-proc"]
    proxy = spawn_proxy("proxy", make_loopback_config(start_server()), prefix=unshare_pid)
    first = int(Path(f"/proc/{proxy.pid}/task/{proxy.pid}/children").read_text())
    try:
        assert start_replacement(proxy, []).wait(TIMEOUT) == 1
        assert f"cannot replace process {first}: it is PID 1 of its container" in proxy.log
        os.kill(first, signal.SIGUSR2)
        proxy.wait_for_log("SIGUSR2 has not replaced this process: it is PID 1")
        assert_serves(proxy.config["route app"]["listen"])
    finally:
        os.kill(first, signal.SIGTERM)
    assert proxy.wait() == 0


def test_service_manager_is_notified_of_new_main_pid(
    spawn_proxy, start_server, close_at_teardown, tmp_path
):
    """This process acts as systemd: it owns the notify socket and is a subreaper."""
    notify = close_at_teardown(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    notify.bind(str(tmp_path / "notify"))
    notify.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    notify.settimeout(TIMEOUT)

    def receive_notification():
        text, ((_, _, sender),), *_ = notify.recvmsg(100, 100)
        return struct.unpack_from("i", sender)[0], text.decode()

    proxy = spawn_proxy(
        "proxy", make_loopback_config(start_server()), env={"NOTIFY_SOCKET": notify.getsockname()}
    )
    assert receive_notification() == (proxy.pid, "READY=1")
    stream = check_echo(close_at_teardown(connect(proxy.config["route app"]["listen"])))
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    try:
        proxy.signal(signal.SIGUSR2)
        sender, text = receive_notification()
    finally:
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0)
    new_pid = int(text.removeprefix("MAINPID="))
    try:
        assert sender == proxy.pid and receive_notification() == (new_pid, "READY=1")
        assert f"PPid:\t{os.getpid()}\n" in Path(f"/proc/{new_pid}/status").read_text()
        os.kill(new_pid, signal.SIGHUP)
        wait_until(lambda: proxy.get_status()["reloads"]["ok"] == 1)
        check_echo(stream).close()
        assert proxy.wait() == 0
    finally:
        os.kill(new_pid, signal.SIGTERM)
        assert os.waitpid(new_pid, 0)[1] == 0


def test_detach_returns_startup_status(spawn_proxy, start_server, start_listener):
    proxy = spawn_proxy("proxy", make_loopback_config(start_server()), start=False)
    address = proxy.config["route app"]["listen"]

    def run_detached():
        with proxy.log_path.open("ab") as log:
            command = [SIDELANE, "run", "--detach", proxy.path]
            return subprocess.Popen(command, stderr=log, start_new_session=True)

    proxy.write_config("[proxy]\nno_such_key = 1\n")
    assert run_detached().wait(TIMEOUT) == 2 and "no_such_key" in proxy.log
    proxy.write_config()
    competitor = start_listener(address)
    assert run_detached().wait(TIMEOUT) == 1 and "in use" in proxy.log
    competitor.close()
    parent = run_detached()
    try:
        assert parent.wait(TIMEOUT) == 0
        assert_serves(address)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)


def test_from_a_secret_to_certificates_under_load(
    make_pair, start_server, fault_proxy, replace_proxy, tmp_path
):
    secret = {"secret_file": write_secret(tmp_path / "secret")}
    pair = make_pair(start_server(), both=secret, via=fault_proxy)
    authority = CertificateAuthority(tmp_path, "ca")
    with Load(pair.address, streams=2, max_block_size=64, reconnect=True):
        by_secret = check_echo(pair.connect())
        previous = []
        for proxy in (pair.ingress, pair.egress):
            proxy.config["proxy"].update(authority.issue(proxy.name, f"{proxy.name}.example"))
            previous.append(replace_proxy(proxy))
        pair.egress.wait_for_links(identity="ingress.example")
        pair.fault_proxy.reset_connections()
        check_echo(by_secret).close()
        assert [process.wait(TIMEOUT) for process in previous] == [0, 0]
        for proxy in (pair.egress, pair.ingress):
            assert proxy.get_metric("handshake_failures_total") == 0
            del proxy.config["proxy"]["secret_file"]
            replace_proxy(proxy)


def test_replacement_does_not_trigger_fallback(make_pair, start_server, replace_proxy, tmp_path):
    """This holds even if the new process rejects the link while the previous one is draining."""
    direct, secret = start_server(), tmp_path / "secret"
    pair = make_pair(
        start_server(),
        both={"secret_file": write_secret(secret), "handshake_timeout": "1s"},
        route={"fallback": direct.address, "connect_timeout": "5s"},
    )
    with Load(pair.address, streams=2, max_block_size=64, reconnect=True):
        replace_proxy(pair.egress)
        wait_until_link_moved(pair.egress, pair.address, pair.workers)
    stream = check_echo(pair.connect())
    pair.ingress.config["route app"]["connect_timeout"] = "100ms"
    pair.ingress.reload()
    pair.egress.config["proxy"]["secret_file"] = write_secret(tmp_path / "another")
    replace_proxy(pair.egress)
    pair.ingress.wait_for_log("(?s)different secret.*the peer is draining")
    assert_reset(pair.connect())
    assert check_echo(stream) and direct.accepted == []


@pytest.mark.preloaded
def test_connections_keep_rings_and_new_connections_attach(make_pair, start_server, replace_proxy):
    pair = make_pair(start_server(), "shm")
    streams = []
    for _ in range(5):  # more than the instance indexes of a control socket
        streams.append(attach_rings(pair.connect()))
        assert get_status_getters(pair)[0]()["ring_streams"] == 1
        replace_proxy(pair.ingress)
        list(map(check_echo, streams))
    replace_proxy(pair.egress)
    attach_rings(streams[-1], size=80 * 1024)  # the previous process grants the larger rings
    list(map(check_echo, streams))
    attach_rings(pair.connect())


@pytest.mark.preloaded
@pytest.mark.usefixtures("private_netns")
def test_captured_connections_keep_their_destination(
    spawn_proxy, start_server, replace_proxy, close_at_teardown
):
    """The address has no route, so a connection that is not captured fails."""
    captured = f"198.51.100.7:{allocate_port()}"
    proxy = spawn_proxy("proxy", make_loopback_config(start_server(), capture=captured))
    with Load(captured, streams=4, max_block_size=64, reconnect=True) as load:
        for workers in (2, 1, 2):
            proxy.config["proxy"]["workers"] = workers
            replace_proxy(proxy)
            load.wait_for_progress(10)
