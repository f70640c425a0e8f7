"""Capture with nftables, and access control of /drain, in a private network namespace."""
import shutil
import subprocess
import time

import pytest

from harness import (
    SIDELANE,
    assert_reset,
    connect,
    read_response,
    require_program,
    run_sidelane,
    wait_until,
)
from harness.application import get_setpriv_prefix

pytestmark = pytest.mark.usefixtures("private_netns")


def test_original_destination_picks_the_route_with_no_loop(
    spawn_proxy, start_server, world_readable_path
):
    require_program("nft")
    config = {"proxy": {"listen": "127.0.0.1:7471"}}
    captures = {"range": "192.0.2.0/24:80", "one": "192.0.2.7:80, [2001:db8::7]:80"}
    backends = {"range": "192.0.2.9:80", "one": "127.0.0.1:81"}  # the first is itself captured
    for name in captures:
        start_server(lambda sock, name=name: sock.sendall(name.encode()), backends[name])
        config[f"service {name}"] = {"backend": backends[name]}
        config[f"route {name}"] = {
            "listen": "[::]:15001",
            "peer": "127.0.0.1:7471",
            "capture": captures[name],
        }
    start_server(lambda sock: sock.sendall(b"untouched"), "192.0.2.7:82")
    proxy = spawn_proxy(
        "proxy",
        config,
        prefix=get_setpriv_prefix(65532),
        directory=world_readable_path,
        start=False,
    )
    proxy.program = shutil.copy(SIDELANE, world_readable_path)
    proxy.start()

    assert "--uid" in run_sidelane("capture", "install", proxy.path).stderr
    for _ in range(2):
        assert run_sidelane("capture", "install", proxy.path, "--uid", 65532).returncode == 0
    assert read_response("192.0.2.7:80") == read_response("[2001:db8::7]:80") == b"one"
    assert read_response("192.0.2.8:80") == b"range"
    assert read_response("192.0.2.7:82") == b"untouched"
    with connect("127.0.0.1:15001") as direct:
        assert_reset(direct)
    assert proxy.get_route("range")["streams_total"] == 1

    for _ in range(2):
        assert run_sidelane("capture", "remove", proxy.path).returncode == 0
    assert subprocess.check_output([require_program("nft"), "list", "ruleset"]) == b""
    with pytest.raises(ConnectionRefusedError):
        connect("192.0.2.7:80")


def test_application_with_proxy_uid_is_distinguished_by_gid(start_server, tmp_path):
    start_server(lambda sock: sock.sendall(b"direct"), "192.0.2.7:80")
    start_server(lambda sock: sock.sendall(b"captured"), "127.0.0.1:15471")
    path = tmp_path / "a.ini"
    path.write_text(
        "[route a]\nlisten = 127.0.0.1:15471\ncapture = 192.0.2.7:80\npeer = localhost:1"
    )
    assert "group" in run_sidelane("capture", "install", path, "--gid", "staff").stderr
    assert run_sidelane("capture", "install", path, "--uid", 65532, "--gid", 65471).returncode == 0

    def read_response_as(user, group):
        client = [require_program("socat"), "-u", "TCP:192.0.2.7:80", "-"]
        return subprocess.check_output(client, user=user, group=group, text=True)

    assert read_response_as(65532, 65471) == "direct"
    assert read_response_as(65532, 65532) == read_response_as(1000, 65471) == "captured"


def test_proxy_warns_only_while_its_nftables_rules_differ_from_its_file(
    spawn_proxy, world_readable_path
):
    require_program("nft")
    route = {"listen": "127.0.0.1:15471", "peer": "127.0.0.1:7471", "capture": "192.0.2.7:80"}
    options = {"prefix": get_setpriv_prefix(65532), "directory": world_readable_path}
    proxy = spawn_proxy("proxy", {"route app": route}, start=False, **options)
    proxy.program = shutil.copy(SIDELANE, world_readable_path)
    proxy.start()

    def reload_and_get_log(**keys):
        offset = len(proxy.log)
        proxy.config["route app"].update(keys)
        proxy.reload()
        wait_until(lambda: "reloaded" in proxy.log[offset:], "the reload's last log line")
        return proxy.log[offset:]

    def install_rules(path):
        assert run_sidelane("capture", "install", path).returncode == 0

    assert "nftables" not in reload_and_get_log(capture="192.0.2.8:80")
    other = world_readable_path / "other.ini"
    other.write_text("[route a]\nlisten = 127.0.0.1:1\ncapture = 192.0.2.1:80\npeer = localhost:2")
    install_rules(other)
    assert "nftables" not in reload_and_get_log(capture="192.0.2.8:80, 192.0.2.9:80")

    install_rules(proxy.path)
    assert "nftables" not in reload_and_get_log(capture="192.0.2.9:80, 192.0.2.8:80")
    assert "ranges that no route captures" in reload_and_get_log(capture="192.0.2.8:80")
    missing = "do not redirect 192.0.3.0/24 port 80 to route app"
    assert missing in reload_and_get_log(capture="192.0.2.8:80, 192.0.3.0/24:80")
    proxy.stop()
    proxy.start()
    wait_until(lambda: missing in proxy.log.rpartition("reloaded")[2], "a warning at startup")

    install_rules(proxy.path)
    assert "nftables" not in reload_and_get_log(connect_timeout="9s")
    assert "sidelane capture install" in reload_and_get_log(listen="127.0.0.1:15472")


def test_drain_can_be_delayed(spawn_proxy):
    proxy = spawn_proxy("proxy", {"proxy": {"admin": "127.0.0.1:9471"}})
    for bad in ("", "-1", "1s", "3601"):
        assert run_sidelane("drain", "--after", bad).returncode == 2
    start_time = time.monotonic()
    with subprocess.Popen([SIDELANE, "drain", proxy.admin, "--after", "1"]) as drain:
        wait_until(lambda: proxy.query_admin("/readyz")[0] == 503, "the drain")
        assert time.monotonic() - start_time >= 1
    assert drain.returncode == 0


def test_drain_is_accepted_from_loopback_only(spawn_proxy):
    proxy = spawn_proxy("proxy", {"proxy": {"admin": "192.0.2.1:9471"}})
    result = run_sidelane("drain", proxy.admin)
    assert result.returncode == 1 and "loopback only" in result.stderr
    assert proxy.query_admin("/readyz")[0] == 200
