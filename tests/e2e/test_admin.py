"""The admin port, metrics, `sidelane status` and the log."""
import contextlib
import ctypes
import json
import os
import re
import select
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from harness import (
    ROOT,
    SIDELANE,
    allocate_address,
    assert_echoes,
    close_with_reset,
    connect,
    read_all,
    require_program,
    run_sidelane,
    wait_until,
)

SPECIAL_NAME = 'we"b\\n{é}'
MONITORING = ROOT / "deploy/monitoring"


@pytest.fixture
def used_proxy(spawn_proxy, start_server, workers):
    """A proxy that is its own peer, has special characters in its names, and has served one
    stream."""
    peer, address = allocate_address(), allocate_address()
    proxy = spawn_proxy(
        "busy",
        {
            "proxy": {
                "name": SPECIAL_NAME,
                "listen": peer,
                "workers": workers,
                "log_format": "json",
                "log_streams": "on",
            },
            f"route {SPECIAL_NAME}": {"listen": address, "peer": peer},
            f"service {SPECIAL_NAME}": {"backend": start_server().address},
        },
    )
    proxy.wait_for_links(2 * workers, state="up")
    client = connect(address)
    assert_echoes(client, b"12345")
    close_with_reset(client)
    wait_until(lambda: proxy.get_service(SPECIAL_NAME)["resets"], "the stream to end")
    return proxy


def test_metrics_pass_promtool_and_count_the_stream(used_proxy, workers):
    page = used_proxy.query_admin("/metrics")[1]
    result = subprocess.run(
        [require_program("promtool"), "check", "metrics"],
        input=page,
        text=True,
        capture_output=True,
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    series = [line.rpartition(" ")[0] for line in page.splitlines() if not line.startswith("#")]
    assert len(series) == len(set(series))
    assert used_proxy.get_metric("route_bytes_total", direction="in") == 5
    assert used_proxy.get_metric("service_resets_total", reason="remote_reset") == 1
    assert used_proxy.get_metric("route_open_seconds_bucket", le="+Inf") == 1
    assert used_proxy.get_metric("link_transport", transport="shm") == 2 * workers
    wait_until(lambda: used_proxy.get_metric("link_rtt_seconds") > 0, "a round trip")


def test_dashboard_alerts_and_docs_use_only_metrics_that_exist(used_proxy):
    families = set(
        re.findall(r"^# TYPE (\w+)", used_proxy.query_admin("/metrics")[1], re.MULTILINE)
    )
    for path in (
        MONITORING / "dashboard.json",
        MONITORING / "alerts.yaml",
        ROOT / "docs/observability.md",
    ):
        used = {
            name.removesuffix("_bucket") for name in re.findall(r"sidelane_\w+", path.read_text())
        }
        assert len(used) > 5 and used <= families, path
    service_counterparts = {
        name.replace("_route_", "_service_") for name in families if "_route_" in name
    }
    assert families - service_counterparts == used


def test_every_query_is_valid_promql(tmp_path):
    queries = [
        target["expr"].replace("$__rate_interval", "5m")
        for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]
        for target in panel["targets"]
    ]
    (tmp_path / "rules.yaml").write_text(
        yaml.safe_dump(
            {
                "groups": [
                    {
                        "name": "dashboard",
                        "rules": [
                            {"record": f"query{index}", "expr": query}
                            for index, query in enumerate(queries)
                        ],
                    }
                ]
            }
        )
    )
    subprocess.run(
        [
            require_program("promtool"),
            "check",
            "rules",
            tmp_path / "rules.yaml",
            MONITORING / "alerts.yaml",
        ],
        check=True,
    )


def test_json_log_has_a_line_for_each_stream(used_proxy):
    used_proxy.wait_for_log('"end":"remote_reset"')
    lines = [json.loads(line) for line in used_proxy.log.splitlines()]
    (line,) = [line for line in lines if "route" in line]
    assert (line["route"], line["end"], line["bytes_in"]) == (SPECIAL_NAME, "local_reset", 5)


def test_status_shows_captures_peers_and_the_configured_protocol(spawn_proxy):
    peers = f"{allocate_address()} weight 2, {allocate_address()}"
    pods = {"capture": "127.1.0.0/16:80", "peer_port": 1, "fallback": "direct"}
    proxy = spawn_proxy(
        "proxy",
        {
            "route app": {"listen": allocate_address(), "peer": peers, "protocol": "gRPC"},
            "route pods": {"listen": allocate_address(), **pods},
        },
    )
    fields = ("protocol", "configured_protocol", "capture", "peer", "peer_port", "fallback")
    assert [[proxy.get_route(name)[field] for field in fields] for name in ("app", "pods")] == [
        ["http2", "grpc", None, peers, None, None],
        ["tcp", "tcp", "127.1.0.0/16:80", None, 1, "direct"],
    ]
    table = run_sidelane("status", proxy.admin).stdout
    assert re.search(r"^app +\S+ +app +grpc ", table, re.MULTILINE)
    assert f"  app: peer {peers}\n" in table
    assert "  pods: capture 127.1.0.0/16:80; peer_port 1; fallback direct\n" in table


def test_status_command(used_proxy):
    table = run_sidelane("status", used_proxy.admin).stdout
    assert re.search(
        rf"^{re.escape(SPECIAL_NAME)} +out +{used_proxy.listen} +\d +up +shm ", table, re.MULTILINE
    )
    assert re.search(r"^SERVICE +BACKEND", table, re.MULTILINE)
    assert (
        json.loads(run_sidelane("status", "--json", used_proxy.admin).stdout)["name"]
        == SPECIAL_NAME
    )
    with subprocess.Popen(
        [SIDELANE, "status", "--watch", "--json", used_proxy.admin], stdout=subprocess.PIPE
    ) as watch:
        assert [json.loads(watch.stdout.readline())["name"] for _ in range(2)] == [
            SPECIAL_NAME,
            SPECIAL_NAME,
        ]
        watch.stdout.close()


def test_commands_report_unreachable_proxy():
    for command in ("status", "drain"):
        result = run_sidelane(command, allocate_address())
        assert result.returncode == 1 and "Connection refused" in result.stderr


def test_admin_on_a_unix_socket(spawn_proxy, tmp_path):
    admin = f"unix:{tmp_path}/admin"
    proxy = spawn_proxy("proxy", {"proxy": {"admin": admin}}, start=False).start(wait=False)
    proxy.wait_for_log("ready")
    assert run_sidelane("drain", admin).returncode == 0
    assert "draining" in run_sidelane("status", admin).stdout


def test_admin_port_has_size_and_time_limits(spawn_proxy, close_at_teardown):
    proxy = spawn_proxy("plain", {})
    assert [proxy.query_admin(path)[0] for path in ("/nothing", "/drain", "/readyz")] == [
        404,
        405,
        200,
    ]
    silent, slow_sender, large = (close_at_teardown(connect(proxy.admin)) for _ in range(3))
    with contextlib.suppress(ConnectionError):
        large.sendall(b"GET /healthz HTTP/1.1\r\nX: " + b"x" * 20000 + b"\r\n\r\n")
        assert b" 200 " not in read_all(large)
    with pytest.raises(ConnectionError):
        for _ in range(150):
            slow_sender.sendall(b"G")
            time.sleep(0.2)
    assert read_all(silent) == b""
    assert proxy.query_admin("/healthz") == (200, "ok\n")


def test_admin_timeout_does_not_affect_next_client_with_same_fd(spawn_proxy, close_at_teardown):
    proxy = spawn_proxy("plain", {})
    stalled = close_at_teardown(connect(proxy.admin))
    stalled.sendall(b"GET /hea")
    assert b" 200 " not in read_all(stalled)
    later_clients = [close_at_teardown(connect(proxy.admin)) for _ in range(3)]
    for part in (b"GET /healthz", b" HTTP/1.0\r\n", b"\r\n"):
        for sock in later_clients:
            sock.sendall(part)
        assert proxy.query_admin("/healthz")[0] == 200  # the proxy has now read `part`
    assert all(read_all(sock).endswith(b"ok\n") for sock in later_clients)


@contextlib.contextmanager
def suspend_worker(proxy):
    """Stops one worker thread with ptrace, since SIGSTOP would stop every thread."""
    ptrace_detach, ptrace_seize, ptrace_interrupt, wait_all = 17, 0x4206, 0x4207, 0x40000000
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    thread = next(
        int(task.name)
        for task in Path(f"/proc/{proxy.pid}/task").iterdir()
        if (task / "comm").read_text() == "sidelane-worker\n"
    )
    assert ptrace(ptrace_seize, thread, None, None) == 0, os.strerror(ctypes.get_errno())
    try:
        assert ptrace(ptrace_interrupt, thread, None, None) == 0
        os.waitpid(thread, wait_all)
        yield
    finally:
        ptrace(ptrace_detach, thread, None, None)


def test_stalled_worker_does_not_block_the_main_thread(make_pair, start_server, close_at_teardown):
    queued_max = 256
    proxy = make_pair(start_server()).egress
    with suspend_worker(proxy):
        clients = [close_at_teardown(connect(proxy.admin)) for _ in range(queued_max + 1)]
        poller = select.poll()
        for index, client in enumerate(clients):
            client.sendall(b"GET /%s HTTP/1.0\r\n\r\n" % (b"status", b"streams")[index % 2])
            poller.register(client, select.POLLIN)
        ((rejected_fd, _),) = wait_until(lambda: poller.poll(0), "a request beyond the limit")
        (rejected,) = [client for client in clients if client.fileno() == rejected_fd]
        assert b" 503 " in read_all(rejected)
        clients.remove(rejected)
        close_with_reset(clients.pop())  # its request is still pending
        assert proxy.query_admin("/healthz") == (200, "ok\n")
        assert proxy.query_admin("/drain", "POST") == (200, "draining\n")
    assert all(b" 200 " in read_all(client) for client in clients)
    assert proxy.get_status()["draining"]
