"""Multiple backends, health checks, ejection and service limits. Unit tests cover the timing."""
import collections
import signal
import subprocess

import pytest

from harness import (
    allocate_address,
    assert_echoes,
    assert_reset,
    connect,
    read_all,
    require_program,
    run_sidelane,
    wait_until,
)
from harness.grpc_service import GrpcClient
from harness.health_backends import (
    NOT_SERVING,
    SERVING,
    FullBacklogListener,
    GrpcHealthBackend,
    Nginx,
    get_name_or_error_code,
)

FREQUENT_CHECKS = {"health_interval": "100ms", "health_timeout": "20s"}


@pytest.fixture
def start_nginx(close_at_teardown, tmp_path):
    return lambda name, options="": close_at_teardown(Nginx(tmp_path, name, options))


@pytest.fixture
def start_peer_group(spawn_proxy):
    """start_peer_group(services, route) starts one peer per service and a proxy that routes to all
    of them. Returns (that proxy, its route's address, the peers)."""

    def start_peer_group(services, route=None, workers=1):
        peers = [
            spawn_proxy(
                f"peer{index}",
                {
                    "proxy": {"listen": allocate_address(), "workers": workers},
                    "service app": service,
                },
            )
            for index, service in enumerate(services)
        ]
        keys = {
            "listen": allocate_address(),
            "peer": [peer.listen for peer in peers],
            **(route or {}),
        }
        local = spawn_proxy("local", {"proxy": {"workers": workers}, "route app": keys})
        local.wait_for_links(len(peers) * workers, state="up")
        return local, keys["listen"], peers

    return start_peer_group


def count_results(get_result, count):
    return collections.Counter(get_result() for _ in range(count))


def fetch_http1(address):
    with connect(address) as sock:
        sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return read_all(sock).decode().rpartition("\r\n")[2]


def fetch_http2(address):
    command = ["-s", "--noproxy", "*", "--http2-prior-knowledge", "-w", " %{http_code}", address]
    return subprocess.check_output([require_program("curl"), *command], text=True)


def wait_for_health(proxy, *expected):
    def get_health():
        return tuple(check["healthy"] for check in proxy.get_service()["checks"])

    wait_until(lambda: get_health() == expected, f"the health checks to report {expected}")


@pytest.mark.parametrize("header", ["off", "on"])
def test_http_check_removes_and_restores_nginx(make_pair, start_nginx, header):
    a, b = (start_nginx(name, "proxy_protocol" if header == "on" else "") for name in "ab")
    proxies = make_pair(
        [a.address, b.address],
        service={"health_check": "http:/healthz", "proxy_protocol": header, **FREQUENT_CHECKS},
    )
    assert count_results(lambda: fetch_http1(proxies.address), 6) == {"a": 3, "b": 3}
    a.set_healthy(False)
    wait_for_health(proxies.egress, False, True)
    assert count_results(lambda: fetch_http1(proxies.address), 6) == {"b": 6}
    assert proxies.egress.get_service()["checks"][0] == {
        "backend": a.address,
        "healthy": False,
        "reason": "the response has HTTP status 503",
    }
    assert proxies.egress.get_metric("service_backend_healthy", backend=b.address) == 1
    assert proxies.egress.get_metric("service_backend_healthy") == 1
    assert f"{a.address} fails its" in run_sidelane("status", proxies.egress.admin).stdout
    a.set_healthy(True)
    wait_for_health(proxies.egress, True, True)
    assert count_results(lambda: fetch_http1(proxies.address), 6) == {"a": 3, "b": 3}


@pytest.mark.two_workers
def test_grpc_health_status_reaches_all_workers_before_any_call(
    start_peer_group, close_at_teardown
):
    servers = [close_at_teardown(GrpcHealthBackend(name)) for name in "ab"]
    servers[0].health["shop.Cart"], servers[1].health["shop.Cart"] = NOT_SERVING, SERVING
    check = {"health_check": "grpc:shop.Cart", **FREQUENT_CHECKS}
    local, address, peers = start_peer_group(
        [{"backend": server.address, **check} for server in servers], {"protocol": "grpc"}, 2
    )
    local.wait_for_links(2, peer="peer0", sick_services=1)
    clients = [close_at_teardown(GrpcClient(address)) for _ in range(4)]

    def collect_names():
        return {get_name_or_error_code(client) for client in clients * 2}

    assert collect_names() == {"b"}
    assert peers[0].get_service()["streams_total"] == local.get_route()["retries"] == 0

    servers[1].health["shop.Cart"] = NOT_SERVING
    local.wait_for_links(4, sick_services=1)
    assert collect_names() == {"UNAVAILABLE"}
    assert peers[1].get_service()["checks"][0]["reason"] == "the response is NOT_SERVING"
    local.wait_for_log("fails its health check")

    servers[0].health["shop.Cart"] = SERVING
    local.wait_for_links(2, peer="peer0", sick_services=0)
    assert collect_names() == {"a"}


@pytest.mark.two_workers
def test_reload_keeps_health_status_until_check_is_removed(make_pair, start_server):
    backend = allocate_address()
    proxies = make_pair(backend, workers=2, service={"health_check": "tcp", **FREQUENT_CHECKS})
    keys = proxies.egress.config["service app"]
    proxies.ingress.wait_for_links(2, sick_services=1)
    keys["health_interval"] = "1h"
    proxies.egress.reload()
    wait_until(lambda: "refused" in proxies.egress.get_service()["checks"][0]["reason"], "a probe")
    start_server(address=backend)
    assert_reset(proxies.connect())

    del keys["health_check"], keys["health_interval"], keys["health_timeout"]
    proxies.egress.reload()
    proxies.ingress.wait_for_links(2, sick_services=0)
    assert_echoes(proxies.connect(), b"back")
    assert proxies.egress.get_service()["checks"] == []


@pytest.mark.parametrize("check", ["http:/", "grpc"])
def test_check_detects_backend_that_accepts_and_hangs(make_pair, start_listener, check):
    proxies = make_pair(start_listener(), service={"health_check": check, "health_timeout": "50ms"})
    proxies.egress.wait_for_log("fails its health check: no response within health_timeout")
    proxies.ingress.wait_for_links(sick_services=1)


def test_peer_that_returns_unavailable_is_ejected_reported_and_restored(
    start_peer_group, close_at_teardown
):
    bad = close_at_teardown(GrpcHealthBackend("bad"))
    good = close_at_teardown(GrpcHealthBackend("good"))
    local, address, peers = start_peer_group(
        [{"backend": server.address} for server in (bad, good)], {"protocol": "grpc"}
    )
    client, bad.failing = close_at_teardown(GrpcClient(address)), True
    assert count_results(lambda: get_name_or_error_code(client), 10) == {
        "UNAVAILABLE": 5,
        "good": 5,
    }
    local.reload()
    # The rest are half-open requests.
    assert count_results(lambda: get_name_or_error_code(client), 40)["good"] >= 36
    [outlier] = local.get_route()["suspects"]
    assert (outlier["peer"], outlier["address"]) == ("peer0", peers[0].listen)
    assert local.get_metric("route_peer_ejected", peer="peer0") == 1
    assert local.get_metric("route_peer_faults_total", peer="peer0", kind="unavailable") >= 5
    assert "peer0" in run_sidelane("status", local.admin).stdout.partition("ROUTE")[2]
    assert peers[0].get_metric("service_backend_faults_total", backend=bad.address) >= 5
    # The last backend is never ejected.
    assert peers[0].get_metric("service_backend_ejections_total") == 0

    bad.failing = False
    wait_until(lambda: get_name_or_error_code(client) == "bad", "a half-open request")
    assert count_results(lambda: get_name_or_error_code(client), 6) == {"bad": 3, "good": 3}
    assert local.get_metric("route_peer_ejected") == 0


def test_backend_that_returns_503_is_ejected_unless_it_is_the_last(make_pair, start_nginx):
    a, b = (start_nginx(name, "http2") for name in "ab")
    proxies = make_pair([a.address, b.address], route={"protocol": "http2"})
    a.set_healthy(False)
    assert count_results(lambda: fetch_http2(proxies.address), 10) == {"a 503": 5, "b 200": 5}
    assert proxies.egress.get_metric("service_backend_ejected", backend=a.address) == 1
    b.set_healthy(False)
    assert count_results(lambda: fetch_http2(proxies.address), 10)["b 503"] >= 6
    assert proxies.egress.get_metric("service_backend_ejections_total", backend=b.address) == 0


def test_peer_with_stopped_backend_is_ejected(start_peer_group, start_nginx, close_at_teardown):
    stopped, good = start_nginx("stopped", "http2"), close_at_teardown(GrpcHealthBackend("good"))
    local, address, _ = start_peer_group(
        [{"backend": server.address} for server in (stopped, good)], {"protocol": "grpc"}
    )
    client = close_at_teardown(GrpcClient(address))
    assert "good" in count_results(lambda: get_name_or_error_code(client), 2)
    stopped.process.send_signal(signal.SIGSTOP)

    def is_ejected():
        get_name_or_error_code(client, timeout=0.2)
        return local.get_metric("route_peer_ejected", peer="peer0")

    wait_until(is_ejected, interval=0.001)
    assert local.get_metric("route_peer_faults_total", peer="peer0", kind="deadline") >= 5


def test_peer_whose_backend_never_connects_is_ejected_and_no_client_fails(
    start_peer_group, start_server, close_at_teardown
):
    unresponsive = {
        "backend": close_at_teardown(FullBacklogListener()).address,
        "connect_timeout": "200ms",
    }
    local, address, _ = start_peer_group([unresponsive, {"backend": start_server().address}])
    for _ in range(20):
        assert_echoes(close_at_teardown(connect(address)), b"ping")
    faults = local.get_metric("route_peer_faults_total", peer="peer0", kind="timeout")
    assert 1 <= faults == local.get_metric("route_peer_ejections_total") <= 4


@pytest.mark.parametrize("protocol", ["tcp", "http2"])
def test_stream_skips_backends_that_refuse_or_time_out(
    make_pair, start_nginx, close_at_teardown, protocol
):
    unresponsive = close_at_teardown(FullBacklogListener())
    server = start_nginx("c", "http2" if protocol == "http2" else "")
    proxies = make_pair(
        [allocate_address(), unresponsive.address, server.address],
        route={"protocol": protocol},
        service={"connect_timeout": "1500ms"},
    )
    assert (fetch_http1 if protocol == "tcp" else fetch_http2)(proxies.address)[0] == "c"
    assert proxies.egress.get_metric("service_backend_ejected", backend=unresponsive.address) == 1


@pytest.mark.two_workers
def test_service_limit_applies_across_workers_and_reloads(make_pair, start_server):
    proxies = make_pair(start_server(), workers=2, service={"max_streams": 6})
    clients = [proxies.connect() for _ in range(6)]
    for client in clients:
        assert_echoes(client, b"in")
    assert_reset(proxies.connect())
    proxies.egress.config["service app"]["max_streams"] = 7
    proxies.egress.reload()
    assert_echoes(proxies.connect(), b"in")
    assert_reset(proxies.connect())
    assert proxies.ingress.get_route()["resets"] == {"overloaded": 2}
    clients[0].close()
    wait_until(lambda: proxies.egress.get_service()["streams"] == 6, "the closed stream to end")
    assert_echoes(proxies.connect(), b"in")


@pytest.mark.parametrize("section", ["route", "service"])
def test_idle_connection_is_reset_at_both_ends(make_pair, start_listener, section):
    proxies = make_pair(start_listener(), **{section: {"idle_timeout": "500ms"}})
    for sock in proxies.open_stream():
        assert_reset(sock)
    proxies.assert_resets({"idle": 1})


@pytest.mark.parametrize(
    "keys, message",
    [
        ("backend = a:1\nhealth_check = ping", "expected tcp, http:/PATH or grpc[:SERVICE]"),
        ("backend = a:1\nhealth_check = http:healthz", "expected tcp, http:/PATH"),
        ("backend = a:1\nhealth_check = http://a:1/healthz", "a URL is not accepted"),
        ("backend = a:1\nhealth_check = grpc://a:1", "a URL is not accepted"),
        ("backend = a:1\nhealth_check = http:/a b", "write %20"),
        ("backend = a:1, b", "'b'"),
    ],
)
def test_invalid_service_keys_are_reported(tmp_path, keys, message):
    (tmp_path / "a.ini").write_text(f"[proxy]\nlisten = 127.0.0.1:1\n[service a]\n{keys}\n")
    result = run_sidelane("check", tmp_path / "a.ini")
    assert result.returncode != 0 and message in result.stderr
