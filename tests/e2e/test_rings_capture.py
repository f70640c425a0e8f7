"""The library captures connect() without privileges or nftables.

Each test runs in a network namespace that has only loopback.
"""
import contextlib
import errno
import os
import select
import selectors
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from harness import (
    SIDELANE,
    TIMEOUT,
    Load,
    allocate_port,
    connect,
    read_exactly,
    read_response,
    require_program,
    run_sidelane,
    wait_until,
)
from harness.application import get_setpriv_prefix, run_and_get_output
from harness.grpc_service import GrpcClient, GrpcServer
from harness.ports import parse_address
from harness.rings import EXEC_PREFIX, LIBRARY, attach_rings, wait_for_ring_traffic

pytestmark = [pytest.mark.preloaded, pytest.mark.usefixtures("private_netns")]

# The first two have no route, so only capture can reach them. The last is on loopback.
V4, V6, LOCAL = "198.51.100.7", "[2001:db8:1::7]", "192.0.2.7"
HOSTS = pytest.mark.parametrize("host", [V4, V6, f"[::ffff:{V4}]"], ids=["v4", "v6", "mapped"])
PROXY_UID = 65532


@pytest.fixture
def port():
    """A new port for each test, since the library caches addresses that are not captured."""
    return allocate_port()


@pytest.fixture
def start_capturing_proxy(spawn_proxy, world_readable_path, port):
    """start_capturing_proxy(NAME=(hosts, backend), ...) returns an unprivileged proxy that is its
    own peer."""

    def start_capturing_proxy(proxy=None, route=None, service=None, **routes):
        config = {"proxy": {"listen": "127.0.0.1:7471", **(proxy or {})}}
        for name, (hosts, backend) in routes.items():
            config[f"service {name}"] = {"backend": backend.address, **(service or {})}
            config[f"route {name}"] = {
                "listen": "[::]:15001",
                "peer": "127.0.0.1:7471",
                "capture": [f"{host}:{port}" for host in hosts],
                **(route or {}),
            }
        proxy = spawn_proxy(
            "proxy",
            config,
            prefix=get_setpriv_prefix(PROXY_UID),
            directory=world_readable_path,
            start=False,
        )
        proxy.program = shutil.copy(SIDELANE, world_readable_path)
        return proxy.start()

    return start_capturing_proxy


@pytest.fixture
def start_fixed_server(start_server):
    return lambda text, address=None: start_server(lambda sock: sock.sendall(text), address)


@HOSTS
@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "nonblocking"])
def test_connect_is_captured_and_attaches_rings(
    start_capturing_proxy, start_server, close_at_teardown, port, host, blocking
):
    proxy = start_capturing_proxy(app=([V4, V6], start_server()))
    family, target = parse_address(f"{host}:{port}")
    sock = close_at_teardown(socket.socket(family))
    sock.setblocking(blocking)
    assert sock.connect_ex(target) == (0 if blocking else errno.EINPROGRESS)
    assert os.get_blocking(sock.fileno()) == blocking
    assert select.select([], [sock], [], TIMEOUT)[1]
    assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0
    sock.settimeout(TIMEOUT)
    wait_for_ring_traffic(lambda: attach_rings(sock), proxy.get_route)
    assert sock.getpeername()[:2] == target


def test_longest_prefix_wins_and_other_addresses_connect_directly(
    start_capturing_proxy, start_fixed_server, port, workers
):
    other_port = allocate_port()
    start_fixed_server(b"direct", f"{LOCAL}:{port}")
    start_fixed_server(b"direct", f"192.0.2.130:{other_port}")
    start_capturing_proxy(
        {"workers": workers, "rings": "off"},
        wide=(
            ["198.51.100.0/24", "[2001:db8:1::]/48", "192.0.2.128/25"],
            start_fixed_server(b"wide"),
        ),
        one=([V4, V6], start_fixed_server(b"one")),
        narrow=(["198.51.100.0/28"], start_fixed_server(b"narrow")),
    )
    expected = {
        f"{V4}:{port}": b"one",
        f"{V6}:{port}": b"one",
        f"198.51.100.8:{port}": b"narrow",
        f"198.51.100.99:{port}": b"wide",
        f"[2001:db8:1::8]:{port}": b"wide",
        f"192.0.2.130:{port}": b"wide",
        f"192.0.2.130:{other_port}": b"direct",
        f"{LOCAL}:{port}": b"direct",
    }
    for _ in range(5):
        assert {address: read_response(address) for address in expected} == expected
    with pytest.raises(OSError) as failure:
        socket.create_connection(("203.0.113.1", port))
    assert failure.value.errno == errno.ENETUNREACH


LAST_DESCRIPTOR_SCRIPT = """
import errno, os, resource, socket, sys
def connect_and_print():
    with socket.socket() as sock:
        error = sock.connect_ex((sys.argv[1], int(sys.argv[2])))
        print(errno.errorcode[error] if error else sock.recv(100).decode())
connect_and_print()
limits, lowest_free = resource.getrlimit(resource.RLIMIT_NOFILE), os.dup(1)
os.close(lowest_free)
resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free + 1, limits[1]))
connect_and_print()
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
connect_and_print()
"""


def test_program_that_runs_out_of_descriptors_does_not_go_direct(
    start_capturing_proxy, start_fixed_server, port
):
    start_fixed_server(b"direct", f"{LOCAL}:{port}")
    program = [*EXEC_PREFIX, sys.executable, "-c", LAST_DESCRIPTOR_SCRIPT, LOCAL, port]
    assert run_and_get_output(*program).split() == ["direct"] * 3
    start_capturing_proxy(app=([LOCAL], start_fixed_server(b"routed")))
    assert run_and_get_output(*program).split() == ["routed"] * 3


def test_previously_direct_address_waits_for_slow_proxy(
    start_capturing_proxy, start_fixed_server, port
):
    address = f"{LOCAL}:{port}"
    start_fixed_server(b"direct", address)
    backend = start_fixed_server(b"routed")
    proxy = start_capturing_proxy(app=([V4], backend))
    assert read_response(address) == b"direct"
    proxy.stop()
    proxy = start_capturing_proxy(app=([LOCAL], backend))
    wait_until(lambda: read_response(address) == b"routed", "the library's cache entry to expire")

    proxy.signal(signal.SIGSTOP)
    resume_timer = threading.Timer(0.5, proxy.signal, [signal.SIGCONT])
    resume_timer.start()
    try:
        assert read_response(address) == b"routed"
    finally:
        resume_timer.join()


def test_datagrams_are_not_captured(start_capturing_proxy, start_server, close_at_teardown, port):
    start_capturing_proxy(app=([LOCAL], start_server()))
    receiver, sender = (close_at_teardown(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(2))
    receiver.bind((LOCAL, port))
    receiver.settimeout(TIMEOUT)
    sender.connect((LOCAL, port))
    sender.send(b"direct")
    assert receiver.recv(100) == b"direct"


def test_grpc_calls_are_captured(start_capturing_proxy, close_at_teardown, port):
    backend = close_at_teardown(GrpcServer("127.0.0.1:50051"))
    proxy = start_capturing_proxy(route={"protocol": "grpc"}, app=([V4], backend))
    client = close_at_teardown(GrpcClient(f"{V4}:{port}"))
    wait_for_ring_traffic(
        lambda: client.check_all_call_types(TIMEOUT), proxy.get_route, proxy.get_service
    )


@HOSTS
def test_proxy_header_has_original_destination(
    start_capturing_proxy, start_listener, close_at_teardown, port, host
):
    backend = start_listener()
    start_capturing_proxy(service={"proxy_protocol": "on"}, app=([V4, V6], backend))
    client, server = close_at_teardown(connect(f"{host}:{port}")), backend.accept()
    (length,) = struct.unpack("!14xH", read_exactly(server, 16))
    family, destination = (socket.AF_INET6, V6.strip("[]")) if host == V6 else (socket.AF_INET, V4)
    expected_suffix = socket.inet_pton(family, destination) + struct.pack(
        "!HH", client.getsockname()[1], port
    )
    assert read_exactly(server, length)[length // 2 - 2 :] == expected_suffix


PEER_NAME_SCRIPT = """
import os, socket, sys
sock = socket.create_connection((sys.argv[1], sys.argv[2]))
def print_peer_name(fd):
    print(*socket.socket(fileno=os.dup(fd)).getpeername()[:2], flush=True)
print(*sock.getpeername()[:2], flush=True)
print_peer_name(sock.fileno())
print_peer_name(os.dup2(sock.fileno(), 100))
if os.fork() == 0:
    print_peer_name(sock.fileno())
    print(sock.recv(100).decode())
else:
    os.wait()
"""


def test_getpeername_returns_original_destination_after_dup_and_fork(
    start_capturing_proxy, start_fixed_server, world_readable_path, port
):
    start_capturing_proxy(app=([V4], start_fixed_server(b"routed")))
    shutil.copy(LIBRARY, world_readable_path)
    program = [
        world_readable_path / SIDELANE.name,
        *EXEC_PREFIX[1:],
        sys.executable,
        "-c",
        PEER_NAME_SCRIPT,
        V4,
        port,
    ]
    output = run_and_get_output(*get_setpriv_prefix(4242), *program, cwd="/")
    assert output.splitlines() == [f"{V4} {port}"] * 4 + ["routed"]


UNINTERCEPTED_CONNECT_SCRIPT = """
import ctypes, socket, sys
sock = socket.socket()
address = bytes.fromhex(sys.argv[1])
assert ctypes.CDLL("libc.so.6").connect(sock.fileno(), address, len(address)) == 0
for number in range(500):
    sock.sendall(b"%08d" % number)
    assert sock.recv(8, socket.MSG_WAITALL) == b"%08d" % number
"""


def test_connection_that_nftables_captured_gets_rings(start_capturing_proxy, start_server, port):
    require_program("nft")
    proxy = start_capturing_proxy(app=([LOCAL], start_server()))
    assert run_sidelane("capture", "install", proxy.path, "--uid", PROXY_UID).returncode == 0
    address = struct.pack("H", socket.AF_INET) + struct.pack(
        "!H4s8x", port, socket.inet_aton(LOCAL)
    )
    program = [sys.executable, "-c", UNINTERCEPTED_CONNECT_SCRIPT, address.hex()]
    wait_for_ring_traffic(lambda: run_and_get_output(*EXEC_PREFIX, *program), proxy.get_route)
    with Load(f"{LOCAL}:{port}") as load:  # library capture coexists with nftables
        wait_for_ring_traffic(load.wait_for_progress, proxy.get_route)


def wait_for_connect(sock, method):
    """Returns the outcome of a non-blocking connect(), after waiting for it by `method`."""
    with getattr(selectors, method)() as selector:
        selector.register(sock, selectors.EVENT_WRITE)
        assert selector.select(TIMEOUT)
    return sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)


@pytest.fixture
def start_connect(close_at_teardown, port):
    """start_connect(host) returns a socket whose connect() is in progress."""

    def start_connect(host):
        family, target = parse_address(f"{host}:{port}")
        sock = close_at_teardown(socket.socket(family))
        sock.setblocking(False)
        assert sock.connect_ex(target) == errno.EINPROGRESS
        return sock

    return start_connect


@HOSTS
def test_connect_is_refused_while_the_backend_refuses(
    start_capturing_proxy, start_listener, start_connect, port, host
):
    backend = start_listener()
    backend.close()
    start_capturing_proxy(app=([V4, V6], backend))
    family, target = parse_address(f"{host}:{port}")
    with socket.socket(family) as sock:
        assert sock.connect_ex(target) == errno.ECONNREFUSED
    for method in ("SelectSelector", "PollSelector", "EpollSelector"):
        assert wait_for_connect(start_connect(host), method) == errno.ECONNREFUSED
    for call in (lambda s: s.connect(target), lambda s: s.send(b"."), lambda s: s.recv(1)):
        sock = start_connect(host)
        assert select.select([], [sock], [], TIMEOUT)[1]
        with pytest.raises(ConnectionRefusedError):
            call(sock)


def test_refused_socket_can_connect_directly(start_capturing_proxy, start_listener, port):
    backend, direct = start_listener(), start_listener(f"{LOCAL}:{port}")
    backend.close()
    start_capturing_proxy(app=([V4], backend))
    with socket.socket() as sock:
        assert sock.connect_ex((V4, port)) == errno.ECONNREFUSED
        sock.connect((LOCAL, port))
        assert sock.getpeername() == direct.accept().getsockname() == (LOCAL, port)


def test_connect_stays_in_progress_until_the_backend_accepts(
    start_capturing_proxy, start_listener, start_connect, port
):
    stopped = start_listener()
    stopped.close()
    route = {"wait_for_backend": "on", "connect_timeout": "30s"}
    proxy = start_capturing_proxy(route=route, app=([V4], stopped))
    sock = start_connect(V4)
    wait_until(lambda: proxy.get_route()["retries"] > 0, "the backend to refuse")
    assert select.select([sock], [sock], [], 0) == ([], [], [])
    assert sock.connect_ex((V4, port)) == errno.EALREADY

    backend = start_listener(stopped.address)
    assert wait_for_connect(sock, "EpollSelector") == 0
    server = backend.accept()
    server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    server.close()
    sock.settimeout(TIMEOUT)
    with pytest.raises(ConnectionResetError):  # and not a refusal
        sock.recv(1)


def test_connect_fails_without_a_peer(start_capturing_proxy, start_server, start_connect, port):
    route = {"peer": "127.0.0.1:1", "connect_timeout": "100ms"}
    proxy = start_capturing_proxy(route=route, app=([V4], start_server()))
    with socket.socket() as sock:
        assert sock.connect_ex((V4, port)) == errno.EHOSTUNREACH
    assert wait_for_connect(start_connect(V4), "PollSelector") == errno.EHOSTUNREACH
    assert proxy.get_route()["resets"] == {"no_peer": 2}


@HOSTS
def test_socket_names_survive_exec(start_capturing_proxy, start_server, start_connect, port, host):
    start_capturing_proxy(app=([V4, V6], start_server()))
    sock = start_connect(host)
    assert wait_for_connect(sock, "PollSelector") == 0
    script = (
        "import socket; s = socket.socket(fileno=0); print(s.getsockname(), s.getpeername()[:2])"
    )
    output = run_and_get_output(*EXEC_PREFIX, sys.executable, "-c", script, stdin=sock)
    assert output == f"{sock.getsockname()} {parse_address(f'{host}:{port}')[1]}\n"


LOCAL_HOSTS = [LOCAL, "[2001:db8::7]", f"[::ffff:{LOCAL}]"]


@pytest.mark.parametrize("host", LOCAL_HOSTS, ids=["v4", "v6", "mapped"])
def test_nonblocking_connect_has_the_direct_source_and_does_not_wait_for_a_paused_proxy(
    start_capturing_proxy, start_fixed_server, start_connect, port, host
):
    proxy = start_capturing_proxy(app=(LOCAL_HOSTS[:2], start_fixed_server(b"routed")))
    family, target = parse_address(f"{host}:{port}")
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        expected_source = probe.getsockname()[0]
    sockets = [start_connect(host)]
    assert wait_for_connect(sockets[0], "PollSelector") == 0
    proxy.signal(signal.SIGSTOP)
    try:
        wait_until(lambda: is_stopped(proxy.pid), "every thread of the proxy to stop")
        sockets += [start_connect(host) for _ in range(5)]
        assert select.select(sockets[1:], sockets[1:], [], 0) == ([], [], [])
    finally:
        proxy.signal(signal.SIGCONT)
    for sock in sockets:
        assert wait_for_connect(sock, "PollSelector") == 0
        sock.settimeout(TIMEOUT)
        assert sock.recv(100) == b"routed"
        assert (sock.getsockname()[0], sock.getpeername()[:2]) == (expected_source, target)
    assert proxy.get_route()["streams_total"] == len(sockets)


def is_stopped(pid):
    statuses = Path(f"/proc/{pid}/task").glob("*/status")
    return all("T (stopped)" in status.read_text() for status in statuses)


@pytest.fixture
def start_client(port):
    """start_client(**environment) returns dial(host, method), which connects from one process."""
    with contextlib.ExitStack() as stack:

        def start_client(**environment):
            command = [*EXEC_PREFIX, sys.executable, Path(__file__).parent / "programs/connect.py"]
            options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            client = subprocess.Popen(command, env={**os.environ, **environment}, **options)
            stack.enter_context(client)
            stack.callback(client.stdin.close)

            def dial(host=LOCAL, method="connect"):
                print(method, host, port, file=client.stdin, flush=True)
                assert select.select([client.stdout], [], [], TIMEOUT)[0]
                return client.stdout.readline().strip()

            return dial

        yield start_client


@pytest.fixture
def routed_server(start_server, port):
    """A backend. Every local address answers "direct" on the captured port."""

    def make_handler(text):
        return lambda sock: (sock.recv(1), sock.sendall(text))

    start_server(make_handler(b"direct"), f"0.0.0.0:{port}")
    start_server(make_handler(b"direct"), f"[2001:db8::7]:{port}")
    return start_server(make_handler(b"routed"))


@pytest.mark.parametrize("method", ["sendto", "sendmsg", "deferred", "mptcp"])
def test_fast_open_and_mptcp_are_captured(
    start_capturing_proxy, routed_server, start_client, method
):
    if method == "mptcp":
        switch = Path("/proc/sys/net/mptcp/enabled")
        if not switch.exists():
            pytest.skip("the kernel has no MPTCP")
        switch.write_text("1")
    start_capturing_proxy(app=([LOCAL], routed_server))
    assert start_client()(method=method) == "routed"


@pytest.mark.parametrize("has_fallback", [False, True])
def test_learnt_range_fails_closed(
    start_capturing_proxy, routed_server, start_client, has_fallback
):
    route = {"fallback": "direct"} if has_fallback else {}
    proxy = start_capturing_proxy(route=route, app=(["192.0.2.0/25"], routed_server))
    dial = start_client()
    assert dial(method="foreign") == "ENETUNREACH"
    assert dial() == "routed"
    assert dial(method="foreign") == ("ENETUNREACH" if has_fallback else "ECONNREFUSED")
    proxy.stop()
    assert dial("192.0.2.8", "fork") == ("direct" if has_fallback else "ECONNREFUSED")
    assert dial("192.0.2.200") == "direct"
    assert dial(method="seccomp") == ("direct" if has_fallback else "EACCES")


def test_listed_ranges_fail_closed_without_a_proxy(routed_server, start_client, tmp_path, port):
    path = tmp_path / "ranges"
    many_ranges = "".join(f"10.0.{i // 250}.{i % 250}:{port}\n" for i in range(3000))
    path.write_text(f"{many_ranges}192.0.2.200:{port}")
    items = [f"192.0.2.0/25:{port}", f"?192.0.2.8:{port}", "malformed", f"192.0.2.201:{port + 1}"]
    dial = start_client(SIDELANE_CAPTURE=",".join([*items, f"[2001:db8::]/48:{port}", f"@{path}"]))
    for host in (LOCAL, f"[::ffff:{LOCAL}]", "[2001:db8::7]", "192.0.2.200"):
        assert dial(host) == "ECONNREFUSED"
    assert (dial("192.0.2.8"), dial("192.0.2.201")) == ("direct", "direct")
    path.write_text(f"192.0.2.201:{port}\n")
    wait_until(lambda: dial("192.0.2.201") == "ECONNREFUSED", "the library to reread the file")
    assert dial("192.0.2.200") == "direct"


@pytest.mark.parametrize("is_listed", [False, True], ids=["learnt", "listed"])
@pytest.mark.parametrize("remaining", [None, "192.0.2.0/26"])
def test_removed_range_stops_failing_closed(
    start_capturing_proxy, routed_server, start_client, port, is_listed, remaining
):
    proxy = start_capturing_proxy(app=(["192.0.2.0/24"], routed_server))
    dial = start_client(SIDELANE_CAPTURE=f"192.0.2.0/24:{port}" if is_listed else "")
    assert dial("192.0.2.200") == "routed"
    del proxy.config["route app"]["capture"]
    if remaining:
        proxy.config["route app"]["capture"] = f"{remaining}:{port}"
    proxy.reload()
    assert dial("192.0.2.200") == "direct"
    proxy.stop()
    assert dial("192.0.2.201") == "direct"
    assert dial() == ("ECONNREFUSED" if remaining else "direct")


def test_other_proxy_on_the_port_does_not_release_a_learnt_range(
    start_capturing_proxy, spawn_proxy, routed_server, start_client, port
):
    proxy = start_capturing_proxy(app=([LOCAL], routed_server))
    route = {"listen": "127.0.0.1:15002", "peer": "127.0.0.1:1", "capture": f"{V4}:{port}"}
    spawn_proxy("other", {"route other": route})
    dial = start_client()
    assert dial() == "routed"
    proxy.stop()
    assert dial() == "ECONNREFUSED"


def test_proxy_that_lacks_a_listed_range_does_not_release_it(
    start_capturing_proxy, routed_server, start_client, port
):
    proxy = start_capturing_proxy(app=([V4], routed_server))
    dial = start_client(SIDELANE_CAPTURE=f"{LOCAL}:{port}")
    assert dial() == "ECONNREFUSED"
    proxy.config["route app"]["capture"] = f"{LOCAL}:{port}"
    proxy.reload()
    assert dial() == "routed"


def test_capture_works_with_more_ports_than_control_sockets(
    spawn_proxy, routed_server, start_client, port
):
    config = {"proxy": {"listen": "127.0.0.1:7471"}}
    for index, captured_port in enumerate([*range(100, 170), port]):
        config[f"service s{index}"] = {"backend": routed_server.address}
        config[f"route s{index}"] = {
            "listen": "127.0.0.1:15001",
            "peer": "127.0.0.1:7471",
            "capture": f"{LOCAL}:{captured_port}",
        }
    spawn_proxy("proxy", config, prefix=["prlimit", "--nofile=512"])
    assert start_client()() == "routed"


def test_proxy_warns_about_a_program_that_does_not_trust_it(
    start_capturing_proxy, routed_server, start_client, port
):
    proxy = start_capturing_proxy(app=([LOCAL], routed_server))
    dial = start_client(SIDELANE_UID="1", SIDELANE_CAPTURE=f"{LOCAL}:{port}")
    assert dial() == "ECONNREFUSED"
    proxy.wait_for_log(f"start it with SIDELANE_UID={PROXY_UID}")
