"""Socket semantics: file modes, abstract names, urgent data, Nagle's algorithm and
self-connects."""
import os
import socket
import subprocess
import sys

import pytest

from harness import (
    PLAIN_SIDELANE,
    TIMEOUT,
    allocate_address,
    allocate_port,
    assert_echoes,
    assert_reset,
    connect,
    read_all,
    read_exactly,
    run_sidelane,
    skip_or_fail,
    wait_until,
)
from harness.network import drop_packets, set_ipv4_sysctls

# The first urgent byte bypasses the library, so rings attach after it. The second detaches them.
URGENT_CLIENT = """
import ctypes, mmap, socket, sys
sock = socket.create_connection(("127.0.0.1", int(sys.argv[1])))

# A sendto system call for x86-64, generated at run time so that the library cannot intercept it.
code = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
code.write(bytes.fromhex("4989ca 4531c0 4531c9 b82c000000 0f05 c3"))
send = ctypes.CFUNCTYPE(*[ctypes.c_long] * 2, ctypes.c_char_p, *[ctypes.c_long] * 2)(
    ctypes.addressof(ctypes.c_char.from_buffer(code))
)
assert send(sock.fileno(), b"!", 1, socket.MSG_OOB) == 1
assert sock.recv(1) == b"!"

def check_echoes():
    for number in range(200):
        sock.send(b"%03d" % number)
        assert sock.recv(3, socket.MSG_WAITALL) == b"%03d" % number

for line in sys.stdin:
    check_echoes()
    print(flush=True)
sock.send(b"before")
sock.send(b"!", socket.MSG_OOB)
assert sock.recv(7, socket.MSG_WAITALL) == b"before!"
check_echoes()
"""


def get_file_mode(path):
    return path.stat().st_mode & 0o777


def test_socket_mode_applies_at_the_start_and_at_each_reload(
    make_pair, start_server, tmp_path, workers
):
    path = tmp_path / "route.sock"
    proxies = make_pair(
        start_server(), workers=workers, route={"listen": f"unix:{path}", "socket_mode": "0666"}
    )
    assert get_file_mode(path) == 0o666
    with socket.socket(socket.AF_UNIX) as plain:
        plain.bind(str(tmp_path / "plain.sock"))
    for mode, expected in (("620", 0o620), (None, get_file_mode(tmp_path / "plain.sock"))):
        proxies.ingress.config["route app"]["socket_mode"] = mode
        proxies.ingress.reload()
        assert get_file_mode(path) == expected
    assert_echoes(proxies.connect())


@pytest.mark.parametrize(
    "listen, mode, extra_text, cause",
    [
        ("unix:a", "0680", "", "not a mode in octal"),
        ("unix:a", "66", "", "not a mode in octal"),
        ("unix:a", "rw-rw----", "", "not a mode in octal"),
        ("unix:a", "4755", "", "from 0001 to 0777"),
        ("unix:@a", "0666", "", "needs unix:PATH"),
        ("127.0.0.1:1", "0666", "", "needs unix:PATH"),
        ("unix:@", "0666", "", "the name after 'unix:@' is missing"),
        (
            "unix:a",
            "0666",
            "[route b]\nlisten = unix:a\npeer = 127.0.0.1:2\nprotocol = grpc\nauthority = b",
            "another socket_mode",
        ),
    ],
)
def test_socket_mode_that_cannot_apply_is_refused(tmp_path, listen, mode, extra_text, cause):
    (tmp_path / "a.ini").write_text(
        f"[route a]\nlisten = {listen}\nsocket_mode = {mode}\npeer = 127.0.0.1:2\n"
        f"protocol = grpc\n{extra_text}\n"
    )
    result = run_sidelane("check", tmp_path / "a.ini")
    assert result.returncode == 2 and cause in result.stderr


def test_abstract_sockets_touch_no_file(
    make_pair, start_server, spawn_proxy, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    route, backend, admin = (f"@sidelane-test-{allocate_port()}" for _ in range(3))
    same_name_files = [tmp_path / route, tmp_path / admin]
    for path in same_name_files:
        path.touch()
    proxies = make_pair(start_server(address=f"unix:{backend}"), route={"listen": f"unix:{route}"})
    assert_echoes(proxies.connect())
    other = spawn_proxy("other", {"proxy": {"admin": f"unix:{admin}"}}, start=False).start(
        wait=False
    )
    wait_until(lambda: run_sidelane("status", f"unix:{admin}").returncode == 0, "the admin port")
    proxies.ingress.stop()
    other.stop()
    assert all(path.is_file() for path in same_name_files)


@pytest.mark.parametrize("family", ["tcp", "unix"])
def test_urgent_byte_arrives_in_order(make_pair, start_listener, tmp_path, family):
    def make_address(name):
        return allocate_address() if family == "tcp" else f"unix:{tmp_path}/{name}"

    proxies = make_pair(
        start_listener(make_address("backend")), route={"listen": make_address("route")}
    )
    client, server = proxies.open_stream()
    for sock in (client, server):
        sock.sendall(b"before")
        sock.send(b"!", socket.MSG_OOB)
        sock.send(b"?", socket.MSG_OOB)
        sock.sendall(b"after")
        sock.shutdown(socket.SHUT_WR)
    assert read_all(server) == read_all(client) == b"before!?after"


def test_rings_keep_byte_order_after_urgent_byte(make_pair, start_server):
    if os.uname().machine != "x86_64":
        skip_or_fail("the client contains machine code for x86-64")
    proxies = make_pair(start_server())
    port = proxies.address.rpartition(":")[2]
    command = [PLAIN_SIDELANE, "exec", "--", sys.executable, "-c", URGENT_CLIENT, port]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:

        def rings_carry_traffic():
            os.write(client.stdin.fileno(), b"\n")
            assert client.stdout.readline() == b"\n"
            return proxies.ingress.get_route()["ring_bytes"] > 0

        wait_until(rings_carry_traffic, "the connection to attach rings")
        client.stdin.close()
        assert client.wait(TIMEOUT) == 0


@pytest.mark.parametrize("header", ["off", "on"])
def test_later_writes_to_a_backend_wait_for_no_ack(
    private_netns, make_pair, start_listener, header
):
    slow_retransmits = "route replace local 127.0.0.1 dev lo table local rto_min 60s"
    subprocess.run(["ip", *slow_retransmits.split()], check=True)
    set_ipv4_sysctls(tcp_early_retrans=0)
    proxies = make_pair(start_listener(), service={"proxy_protocol": header})
    client, server = proxies.open_stream()
    if header == "on":
        read_exactly(server, 28)
    drop_packets(f"tcp sport {server.getsockname()[1]}")
    for byte in (b"a", b"b", b"c"):
        client.sendall(byte)
        assert server.recv(1) == byte


def restrict_source_port(port):
    set_ipv4_sysctls(ip_local_port_range=f"{port} {port}")


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "0.0.0.0"])
def test_self_connect_to_backend_port_is_refused(
    private_netns, make_pair, start_server, tmp_path, host
):
    backend = f"{host}:50052"
    proxies = make_pair(backend, route={"listen": f"unix:{tmp_path}/route"})
    restrict_source_port(50052)
    assert read_all(proxies.connect()) == b""
    proxies.ingress.wait_for_log("backend_down.*Connection refused")
    set_ipv4_sysctls(ip_local_port_range="40000 41000")
    start_server(address=backend)
    assert_echoes(proxies.connect())


def test_self_connect_to_peer_port_is_refused(
    private_netns, spawn_proxy, start_listener, close_at_teardown
):
    restrict_source_port(50052)
    route = {"listen": allocate_address(), "peer": "127.0.0.1:50052", "connect_timeout": "50ms"}
    proxy = spawn_proxy("local", {"proxy": {"admin": None}, "route app": route})
    assert "Connection refused" in proxy.wait_for_log("peer 127.0.0.1:50052: .*")[0]
    set_ipv4_sysctls(ip_local_port_range="40000 41000")
    assert_reset(close_at_teardown(connect(route["listen"])))
    assert start_listener(route["peer"]).accept()
