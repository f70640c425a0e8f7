"""Who may drain a proxy, end a stream or list streams, and the access warnings of `check`."""
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from harness import (
    ROOT,
    SIDELANE,
    TIMEOUT,
    allocate_address,
    allocate_port,
    read_all,
    require_root,
    run_sidelane,
    wait_until,
)
from harness.application import get_setpriv_prefix, run_and_get_output
from harness.certificates import CertificateAuthority, write_secret
from harness.hot_restart import Replacer
from harness.ports import parse_address

PROXY_UID, OTHER_UID = 65532, 1000
DRAIN, LIST, END = "POST /drain", "GET /streams", "POST /streams/end?id=0000000000000001"

# Executes its arguments under a seccomp filter that fails socket(AF_NETLINK), as in a sandbox.
DENY_NETLINK_SCRIPT = """
import ctypes, os, struct, sys
LOAD, JUMP_IF_EQUAL, RETURN, EAFNOSUPPORT, ALLOW = 0x20, 0x15, 0x06, 0x50061, 0x7FFF0000
SYS_SOCKET, AF_NETLINK = {"x86_64": 41, "aarch64": 198}[os.uname().machine], 16
rules = [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 3, SYS_SOCKET), (LOAD, 0, 0, 16),
         (JUMP_IF_EQUAL, 0, 1, AF_NETLINK), (RETURN, 0, 0, EAFNOSUPPORT), (RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 22, 2
program = struct.pack("HP", len(rules), ctypes.addressof(code))
assert ctypes.CDLL(None).prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), program) == 0
os.execvp(sys.argv[1], sys.argv[1:])
"""


def send_request(address, request, uid=None, source=None):
    """Returns a socket of the user `uid` on which `request` has been sent."""
    family, target = parse_address(address)
    own_uid = os.geteuid()
    os.seteuid(own_uid if uid is None else uid)
    try:
        client = socket.socket(family)
        client.settimeout(TIMEOUT)
        if source:
            client.bind((source, 0))
        client.connect(target)
    finally:
        os.seteuid(own_uid)
    client.sendall(f"{request} HTTP/1.0\r\nContent-Length: 0\r\n\r\n".encode())
    return client


def get_status_code(address, request, **options):
    with send_request(address, request, **options) as client:
        return int(read_all(client).split()[1])


@pytest.fixture(params=["sock_diag", "proc"])
def spawn_unprivileged_proxy(request, spawn_proxy, world_readable_path):
    """The parameter is the only source from which the proxy can learn a TCP client's user."""
    require_root("change the user")
    prefix = [sys.executable, "-c", DENY_NETLINK_SCRIPT] if request.param == "proc" else []
    prefix += get_setpriv_prefix(PROXY_UID)

    def spawn_unprivileged_proxy(admin):
        config = {"proxy": {"admin": admin}}
        proxy = spawn_proxy("proxy", config, False, world_readable_path, prefix=prefix)
        proxy.program = shutil.copy(SIDELANE, world_readable_path)
        proxy.start(wait=False).wait_for_log("is ready")
        return proxy

    return spawn_unprivileged_proxy


@pytest.mark.parametrize(
    "listen, target",
    [
        ("0.0.0.0:{}", "127.0.0.1:{}"),
        ("0.0.0.0:{}", "[::ffff:127.0.0.1]:{}"),
        ("[::]:{}", "127.0.0.1:{}"),
        ("[::]:{}", "[::1]:{}"),
        ("unix:@admin-{}", "unix:@admin-{}"),
    ],
)
def test_only_root_and_the_proxys_user_may_mutate(spawn_unprivileged_proxy, listen, target):
    port = allocate_port()
    proxy, admin = spawn_unprivileged_proxy(listen.format(port)), target.format(port)
    codes = [get_status_code(admin, request, uid=OTHER_UID) for request in (DRAIN, END, LIST)]
    assert codes == [403, 403, 200] and get_status_code(admin, "GET /readyz") == 200
    assert [get_status_code(admin, END, uid=uid) for uid in (0, PROXY_UID)] == [404, 404]
    run_and_get_output(*get_setpriv_prefix(PROXY_UID), proxy.program, "drain", admin)
    assert get_status_code(admin, "GET /readyz") == 503


def test_closed_socket_does_not_count_as_root(spawn_unprivileged_proxy):
    proxy = spawn_unprivileged_proxy(allocate_address())
    proxy.signal(signal.SIGSTOP)
    send_request(proxy.admin, DRAIN, uid=OTHER_UID).close()
    with send_request(proxy.admin, END) as half_closed:
        half_closed.shutdown(socket.SHUT_WR)
        proxy.signal(signal.SIGCONT)
        assert b" 404 " in read_all(half_closed)
    assert not proxy.get_status()["draining"]


def test_remote_streams_opens_only_the_list(spawn_proxy):
    proxy = spawn_proxy("proxy", {})

    def get_remote_codes():
        requests = (LIST, END, DRAIN, "GET /status", "GET /metrics")
        return [get_status_code(proxy.admin, request, source="127.0.0.6") for request in requests]

    assert get_remote_codes() == [403, 403, 403, 200, 200]
    proxy.config["proxy"]["remote_streams"] = "on"
    proxy.reload()
    assert get_remote_codes() == [200, 403, 403, 200, 200]


@pytest.fixture(params=["tcp", "unix"])
def admin(request, tmp_path):
    return allocate_address() if request.param == "tcp" else f"unix:{tmp_path}/admin"


def test_forwarded_request_is_not_local(spawn_proxy, admin):
    peer, to_service, to_fallback = (allocate_address() for _ in range(3))
    config = {
        "proxy": {"admin": admin, "listen": peer},
        "route app": {"listen": to_service, "peer": peer},
        "route direct": {"listen": to_fallback, "peer": allocate_address(), "fallback": admin},
        "service app": {"backend": admin},
    }
    spawn_proxy("proxy", config, start=False).start(wait=False).wait_for_log("is ready")
    for route in (to_service, to_fallback):
        codes = [get_status_code(route, request) for request in (DRAIN, END, LIST, "GET /readyz")]
        assert codes == [403, 403, 403, 200]


def test_request_forwarded_by_a_replaced_process_is_not_local(
    spawn_proxy, start_listener, close_at_teardown, admin
):
    route, silent_peer = allocate_address(), start_listener()
    config = {
        "proxy": {"admin": admin, "handshake_timeout": "30s"},
        "route app": {
            "listen": route,
            "peer": silent_peer.address,
            "fallback": admin,
            "connect_timeout": "30s",
        },
    }
    proxy = spawn_proxy("proxy", config, start=False).start(wait=False)
    proxy.wait_for_log("is ready")
    client = close_at_teardown(send_request(route, DRAIN))
    wait_until(lambda: "app" in run_sidelane("streams", admin).stdout, "the stream")
    close_at_teardown(Replacer())(proxy)
    proxy.wait_for_log("replaced by process")
    silent_peer.close()  # the replaced process now falls back
    assert b"the proxy itself has forwarded this request" in read_all(client)
    assert get_status_code(admin, "GET /readyz") == 200


def get_check_warnings(directory, text):
    (directory / "a.ini").write_text(text)
    result = run_sidelane("check", "a.ini", cwd=directory)
    assert result.returncode == 0, result.stderr
    return result.stderr.splitlines()


@pytest.mark.parametrize(
    "host, is_open",
    [("0.0.0.0", True), ("[::]", True), ("192.0.2.1", True), ("web.example", True)]
    + [("127.0.0.2", False), ("[::1]", False), ("localhost", False), ("unix:/run/a", False)],
)
def test_check_warns_of_a_route_open_to_the_network(tmp_path, host, is_open):
    warnings = get_check_warnings(
        tmp_path, f"[route app]\nlisten = {host}:80\npeer = localhost:1\n"
    )
    assert len(warnings) == is_open
    assert all(f"warning: route app listens on {host}:80" in warning for warning in warnings)


@pytest.mark.parametrize("key", ["secret_file", "old_secret_file", "key_file"])
def test_check_warns_of_a_world_readable_secret(tmp_path, key):
    files = CertificateAuthority(tmp_path, "ca").issue("web", "web.example")
    files |= {name: write_secret(tmp_path / name) for name in ("secret_file", "old_secret_file")}
    text = "[proxy]\n" + "".join(f"{name} = {path}\n" for name, path in files.items())
    for name, path in files.items():
        os.chmod(path, 0o644 if name in ("cert_file", "ca_file") else 0o640)
    assert get_check_warnings(tmp_path, text) == []
    os.chmod(files[key], 0o644)
    (warning,) = get_check_warnings(tmp_path, text)
    assert f"warning: {key} {files[key]} has mode 0644" in warning


def test_check_warns_of_a_missing_secret(tmp_path):
    (warning,) = get_check_warnings(tmp_path, "[proxy]\nsecret_file = absent\n")
    assert warning.startswith("a.ini: warning: secret_file: cannot read absent")


@pytest.mark.parametrize("page", ["README.md", "docs/security.md"])
def test_documented_command_creates_a_secret_without_warnings(tmp_path, page):
    (command,) = re.findall(r"^.*openssl rand.*$", (ROOT / page).read_text(), re.MULTILINE)
    command = command.replace("/etc/sidelane/", "")
    subprocess.run(["sh", "-c", command], cwd=tmp_path, umask=0o022, check=True)
    assert get_check_warnings(tmp_path, "[proxy]\nsecret_file = secret\n") == []
