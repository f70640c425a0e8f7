"""`sidelane streams` and /streams identify a blocked stream and can terminate it."""
import http.client
import json
import os
import re
import socket
import subprocess

import grpc
import pytest

from harness import (
    TIMEOUT,
    allocate_address,
    allocate_port,
    assert_echoes,
    assert_reset,
    connect,
    fill_send_buffer,
    read_exactly,
    require_program,
    run_sidelane,
    wait_until,
    wait_until_listening,
)
from harness.certificates import CertificateAuthority
from harness.grpc_service import GrpcClient, GrpcServer
from harness.h2_peer import H2Peer, make_request_headers
from harness.rings import ROUND_TRIPS_TO_ATTACH, check_round_trip

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACEPARENT = ("traceparent", f"00-{TRACE}-00f067aa0ba902b7-01")
CANCEL = 8
JSON_STREAM_LOG = {"log_streams": "on", "log_format": "json"}


def get_local_address(sock):
    return "%s:%d" % sock.getsockname()


def wait_for_end_log_line(proxy, stream_id):
    """Returns the parsed log line that records the end of the stream `stream_id`."""
    return json.loads(proxy.wait_for_log(rf'\{{.*"stream ended".*"id":"{stream_id}".*\}}')[0])


def wait_for_stream_on_both(proxies, **filters):
    """Returns the only stream that matches `filters`, as the ingress and the egress list it."""
    return proxies.ingress.wait_for_stream(**filters), proxies.egress.wait_for_stream(**filters)


def test_blocked_redis_client_is_found_from_its_server_and_ended(
    make_pair, close_at_teardown, tmp_path
):
    port = allocate_port()
    command = [require_program("redis-server"), "--port", str(port), "--bind", "127.0.0.1"]
    with subprocess.Popen([*command, "--save", ""], stdout=subprocess.DEVNULL) as redis:
        try:
            wait_until_listening(f"127.0.0.1:{port}")
            authority = CertificateAuthority(tmp_path, "ca")
            proxies = make_pair(
                f"127.0.0.1:{port}",
                both=JSON_STREAM_LOG,
                ingress=authority.issue("web", "web.example"),
                egress=authority.issue("db", "db.example"),
            )
            find_and_end_blocked_client(proxies)
        finally:
            redis.kill()


def find_and_end_blocked_client(proxies):
    healthy, blocked = proxies.connect(), proxies.connect()
    blocked.sendall(b"BLPOP nothing 0\r\n")

    def find_blocked_port():
        healthy.sendall(b"CLIENT LIST\r\n")
        return re.search(rb" addr=[\d.]+(:\d+) .* cmd=blpop", healthy.recv(65536))

    port = wait_until(find_blocked_port)[1].decode()
    remote = proxies.egress.wait_for_stream(backend=port)
    local = proxies.ingress.wait_for_stream(waits_for="backend")
    shared = {"id": remote["id"], "client": get_local_address(blocked), "protocol": "tcp"}
    ingress_fields = {"route": "app", "dialled": proxies.address, "peer": "egress"}
    ingress_fields |= {"peer_address": proxies.egress.listen, "identity": "db.example"}
    egress_fields = {"service": "app", "backend": proxies.backend, "source_port": int(port[1:])}
    egress_fields |= {"peer": "ingress", "identity": "web.example"}
    state = {"waits_for": "backend_send", "carrier": "socket"}
    assert local.items() >= {**shared, **ingress_fields, **state, "bytes_in": 17}.items()
    assert remote.items() >= {**shared, **egress_fields, **state, "bytes_out": 17}.items()

    table = run_sidelane("streams", "--waits-for", "backend", proxies.ingress.admin).stdout
    assert re.search(rf"{local['id']} +route app +{local['client']} +egress .* to respond", table)
    assert get_local_address(healthy) not in table

    assert run_sidelane("streams", "--end", local["id"], proxies.ingress.admin).returncode == 0
    assert_reset(blocked)
    for proxy, names in ((proxies.ingress, ingress_fields), (proxies.egress, egress_fields)):
        assert (
            wait_for_end_log_line(proxy, local["id"]).items()
            >= {**shared, **names, "end": "operator"}.items()
        )
        assert f"stream {local['id']} was ended by user {os.getuid()} from 127.0.0.1:" in proxy.log
    wait_until(lambda: not find_blocked_port(), "Redis to close the connection")
    repeated = run_sidelane("streams", "--end", local["id"], proxies.ingress.admin)
    assert repeated.returncode == 1 and "no open stream" in repeated.stderr


def test_both_ends_of_a_stalled_stream_see_a_reset(make_pair, start_listener):
    proxies = make_pair(start_listener())
    client, server = proxies.open_stream()
    fill_send_buffer(client, idle_seconds=0.2)
    local, remote = wait_for_stream_on_both(proxies, waits_for="backend_read")
    assert proxies.egress.query_admin(f"/streams/end?id={remote['id']}", "POST") == (200, "ended\n")
    assert_reset(client)
    assert_reset(server)
    proxies.assert_resets({"operator": 1})


def test_id_is_stable_across_wait_retry_and_resume(make_pair, start_server, fault_proxy):
    backend = allocate_address()
    route = {"wait_for_backend": "on", "protocol": "grpc", "connect_timeout": "1m"}
    proxies = make_pair(
        backend, route=route, via=fault_proxy, both={"failover_timeout": "1s"}, start=False
    )
    proxies.ingress.start()
    client = H2Peer(proxies.connect())
    client.open_stream(make_request_headers("/slow?token=secret", extra=[TRACEPARENT]))
    first = proxies.ingress.wait_for_stream(waits_for="link_up")
    assert (first["method"], first["trace_id"], first["peer"]) == ("GET /slow", TRACE, None)

    proxies.egress.start()
    proxies.ingress.wait_for_stream(waits_for="retry", id=first["id"])

    def accept_without_responding(sock):
        server = H2Peer(sock, client=False)
        while data := sock.recv(65536):
            server.receive_data(data)

    start_server(accept_without_responding, backend)
    wait_for_stream_on_both(proxies, waits_for="backend_send", id=first["id"])
    proxies.fault_proxy.pause_forwarding()
    wait_for_stream_on_both(proxies, waits_for="link_resume", id=first["id"])
    proxies.fault_proxy.resume_forwarding()
    wait_for_stream_on_both(proxies, waits_for="backend_send", id=first["id"])


def test_call_shows_method_status_and_trace_and_is_ended_individually(make_pair, close_at_teardown):
    server = close_at_teardown(GrpcServer(allocate_address()))
    proxies = make_pair(server, route={"protocol": "grpc"}, both=JSON_STREAM_LOG)
    client = close_at_teardown(GrpcClient(proxies.address))
    blocked = client.hang.future(b"", metadata=[TRACEPARENT], timeout=TIMEOUT)
    unrelated = client.hang.future(b"spared", timeout=TIMEOUT)
    assert all(server.hang_started.acquire(timeout=TIMEOUT) for _ in range(2))
    local, remote = wait_for_stream_on_both(
        proxies, trace_id=TRACE, method="Hang", waits_for="backend_send"
    )
    assert (local["id"], local["client"]) == (remote["id"], remote["client"])
    assert (remote["backend"], remote["protocol"]) == (server.address, "grpc")

    assert run_sidelane("streams", "--end", remote["id"], proxies.egress.admin).returncode == 0
    assert blocked.code() == grpc.StatusCode.CANCELLED
    assert server.hang_ended.acquire(timeout=TIMEOUT)
    server.resume_hung_calls.set()
    assert unrelated.result() == b"spared"
    with pytest.raises(grpc.RpcError):
        client.refuse(iter([]), metadata=[TRACEPARENT], timeout=TIMEOUT)
    assert client.echo(b"", timeout=TIMEOUT) == b""
    assert server.peers == {f"ipv4:127.0.0.1:{remote['source_port']}"}

    for proxy in (proxies.ingress, proxies.egress):
        end_fields = {"method": "/test.Service/Hang", "trace_id": TRACE, "end": "operator"}
        assert wait_for_end_log_line(proxy, remote["id"]).items() >= end_fields.items()
        proxy.wait_for_log(
            rf'"peer":.*"method":"/test.Service/Refuse","status":9,"trace_id":"{TRACE}"'
        )
        proxy.wait_for_log(r'"method":"/test.Service/Hang","status":0\}')


@pytest.mark.parametrize("protocol", ["tcp", "http2"])
def test_stream_to_a_fallback_shows_once_and_can_be_ended(
    spawn_proxy, start_listener, close_at_teardown, protocol
):
    backend, address = start_listener(), allocate_address()
    route = {"listen": address, "peer": allocate_address(), "fallback": backend.address}
    proxy = spawn_proxy(
        "alone", {"proxy": JSON_STREAM_LOG, "route app": {**route, "protocol": protocol}}
    )
    client = close_at_teardown(connect(address))
    names = {"route": "app", "client": get_local_address(client), "fallback": backend.address}
    if protocol == "tcp":
        client.sendall(b"a")
        server = backend.accept()
    else:
        client = H2Peer(client)
        client.open_stream(make_request_headers())
        server = H2Peer(backend.accept(), client=False)
        server.expect_event("RequestReceived")
    stream = proxy.wait_for_stream(
        waits_for="backend_send", peer="fallback", backend=backend.address
    )
    assert stream.items() >= {**names, "peer": None}.items()
    table = run_sidelane("streams", proxy.admin).stdout
    assert table.startswith("1 stream,") and f"(fallback)  {backend.address}" in table

    assert run_sidelane("streams", "--end", stream["id"], proxy.admin).returncode == 0
    for endpoint in (client, server):
        if protocol == "tcp":
            assert_reset(endpoint)
        else:
            assert endpoint.expect_event("StreamReset").error_code == CANCEL
    assert (
        wait_for_end_log_line(proxy, stream["id"]).items() >= {**names, "end": "operator"}.items()
    )


def test_client_supplied_text_is_escaped(make_pair, start_listener):
    proxies = make_pair(start_listener(), route={"protocol": "grpc"}, both={"log_streams": "on"})
    client = H2Peer(proxies.connect())
    path = b'/a" end="clean\t\x1b[2J\\\xff%s'
    stream = client.open_stream(
        make_request_headers(path, "POST", extra=[("content-type", "application/grpc")])
    )
    for item in wait_for_stream_on_both(proxies, method="%s"):
        assert item["method"] == path.decode(errors="replace")
    table = run_sidelane("streams", "--method", '" end=', proxies.egress.admin).stdout
    assert r'/a" end="clean\x09\x1b[2J\\xff%s' in table
    client.reset_stream(stream)
    for proxy in (proxies.ingress, proxies.egress):
        assert json.loads(proxy.wait_for_log(r"method=(.*)")[1]) == path.decode(errors="replace")
    assert proxies.ingress.query_admin("/streams?id=%1b")[1].endswith("not '\\x1b'\n")


def test_pages_of_two_workers_miss_and_repeat_nothing(make_pair, start_server):
    proxies = make_pair(start_server(), workers=2)
    long_lived, short_lived = [], []
    for _ in range(20):
        for clients in (long_lived, short_lived):
            clients.append(proxies.connect())
            assert_echoes(clients[-1])
    listed, after = [], []
    while True:
        result = run_sidelane("streams", "--json", "--limit", "7", *after, proxies.ingress.admin)
        page = json.loads(result.stdout)
        listed += page["streams"]
        if page["next"] is None:
            break
        after = ["--after", page["next"]]
        short_lived.pop(0).close()
        short_lived.pop().close()
        short_lived.append(proxies.connect())
    expected = list(map(get_local_address, long_lived))
    assert [item["client"] for item in listed if item["client"] in expected] == expected
    assert len({item["id"] for item in listed}) == len(listed)
    assert {item["worker"] for item in listed} == {0, 1}
    table = run_sidelane("streams", "--limit", "1", proxies.egress.admin).stdout
    assert re.search(r"^\d+ streams, waiting for: .*\n\nMore follow with --after", table, re.S)


def test_throttled_stream_names_the_limit(make_pair, start_server):
    proxies = make_pair(start_server(), route={"rate_limit": "1K"})
    proxies.connect().sendall(bytes(100000))
    assert "rate_limit" in proxies.ingress.wait_for_stream(waits_for="rate_limit")["waits_for_text"]


@pytest.mark.preloaded
def test_stream_on_rings_reports_its_carrier(make_pair, start_listener):
    proxies = make_pair(start_listener())
    client, server = proxies.open_stream()

    def reports_rings():
        for _ in range(ROUND_TRIPS_TO_ATTACH):
            check_round_trip(client, server, b".")
        return [item["carrier"] for item in wait_for_stream_on_both(proxies)] == ["ring", "ring"]

    wait_until(reports_rings)
    proxies.ingress.config["proxy"]["rings"] = "off"
    proxies.ingress.reload()
    expected = "the configuration has rings = off"

    def reports_reason():
        for _ in range(ROUND_TRIPS_TO_ATTACH):
            check_round_trip(client, server, b".")
        return proxies.ingress.wait_for_stream(route="app")["carrier_text"] == expected

    wait_until(reports_reason)
    assert f"is on its socket: {expected}" in run_sidelane("streams", proxies.ingress.admin).stdout


def test_only_a_post_from_localhost_ends_a_stream(make_pair, start_server):
    proxies = make_pair(start_server())
    client = proxies.connect()
    assert_echoes(client)
    path = f"/streams/end?id={proxies.ingress.wait_for_stream()['id']}"
    assert proxies.ingress.query_admin(path)[0] == 405
    assert proxies.ingress.query_admin("/streams/end?route=app", "POST")[0] == 400
    connection = http.client.HTTPConnection(proxies.ingress.admin, source_address=("127.0.0.6", 0))
    connection.request("POST", path)
    assert connection.getresponse().status == 403
    assert_echoes(client)


def test_unix_sockets_show_paths_and_log_terminating_user(
    spawn_proxy, start_listener, close_at_teardown, tmp_path
):
    admin, route_address, backend_address = (f"unix:{tmp_path}/{name}" for name in "afb")
    peer, backend = allocate_address(), start_listener(backend_address)
    config = {
        "proxy": {"admin": admin, "listen": peer},
        "route app": {"listen": route_address, "peer": peer},
        "service app": {"backend": backend_address},
    }
    proxy = spawn_proxy("own", config, start=False).start(wait=False)
    proxy.wait_for_log("is ready")
    client, server = close_at_teardown(connect(route_address)), backend.accept()
    client.sendall(b"a")
    assert read_exactly(server, 1) == b"a" and client.family == socket.AF_UNIX
    local, remote = json.loads(run_sidelane("streams", "--json", admin).stdout)["streams"]
    assert (local["client"], local["dialled"], remote["backend"]) == (
        None,
        route_address,
        backend_address,
    )
    assert run_sidelane("streams", "--end", local["id"], admin).returncode == 0
    proxy.wait_for_log(
        rf"admin port: stream {remote['id']} was ended by user {os.getuid()}, process \d+"
    )
    assert run_sidelane("streams", admin).stdout == "0 streams\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["--end", "7"],
        ["--colour", "red"],
        ["--route"],
        ["--min-age", "soon"],
        ["--end", "1" * 16, "--end", "2" * 16],
    ],
)
def test_bad_usage_fails_before_connecting(arguments):
    result = run_sidelane("streams", allocate_address(), *arguments)
    assert result.returncode == 2 and "streams --help" in result.stderr
