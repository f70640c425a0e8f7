"""Evaluates the shipped alerts with promtool, on metrics from real proxies.

Each case sends some traffic and treats the resulting /metrics as the increase of one minute.
"""
import re
import subprocess

import pytest
import yaml

from harness import ROOT, allocate_address, assert_echoes, assert_reset, require_program, wait_until
from harness.grpc_service import GrpcClient
from harness.health_backends import GrpcHealthBackend, Nginx, get_name_or_error_code
from harness.proxy import SAMPLE

ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
MINUTES = 30


def scrape_metrics(proxies):
    """Returns the value of each series of both proxies, labelled as Prometheus would."""
    return {
        f'{name}{{instance="{proxy.name}",{labels}}}': float(value)
        for proxy in (proxies.ingress, proxies.egress)
        for name, labels, value in SAMPLE.findall(proxy.query_admin("/metrics")[1])
    }


def format_series_values(series, value, before, constant):
    is_constant = any(name in series for name in constant)
    if re.match(r"\w+_(total|bucket|sum|count)\{", series) and not is_constant:
        return f"0+{value:f}x{MINUTES}"
    return f"{before.get(series, value):f} {value:f}+0x{MINUTES}"


@pytest.fixture
def assert_firing(tmp_path):
    """assert_firing(proxies, {alert: labels}, before): exactly these alerts are firing or pending.

    `before` is an earlier scrape that supplies the first minute of each gauge. The counters named
    in `constant` do not increase.
    """

    def evaluate_alerts(proxies, expected, before=None, constant=()):
        def make_expr_test(expr, *labels):
            samples = [{"labels": text, "value": 1} for text in labels]
            return {"expr": expr, "eval_time": f"{MINUTES}m", "exp_samples": samples}

        def make_firing_test(alert, labels):
            pairs = {"alertname": alert, "alertstate": "firing", **labels}
            selector = ",".join(f'{key}="{value}"' for key, value in pairs.items())
            return make_expr_test(f"count(ALERTS{{{selector}}})", "{}")

        names = [f'{{alertname="{alert}"}}' for alert in expected]
        test = {
            "interval": "1m",
            "input_series": [
                {
                    "series": series,
                    "values": format_series_values(series, value, before or {}, constant),
                }
                for series, value in scrape_metrics(proxies).items()
            ],
            "promql_expr_test": [
                make_expr_test("group by (alertname) (ALERTS)", *names),
                *(make_firing_test(*item) for item in expected.items()),
            ],
        }
        path = tmp_path / "test.yaml"
        path.write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]}))
        result = subprocess.run(
            [require_program("promtool"), "test", "rules", path], text=True, capture_output=True
        )
        assert result.returncode == 0, result.stdout + result.stderr

    return evaluate_alerts


ROUTE = {"instance": "ingress", "route": "app"}


@pytest.mark.parametrize("transport", ["auto", "tcp"], ids=["default", "as_without_rdma"])
def test_no_alert_while_idle_or_healthy(make_pair, close_at_teardown, assert_firing, transport):
    proxies = make_pair(
        close_at_teardown(GrpcHealthBackend()), transport, route={"protocol": "grpc"}
    )
    assert_firing(proxies, {})
    client = close_at_teardown(GrpcClient(proxies.address))
    for _ in range(10):
        assert get_name_or_error_code(client) == "server"
        assert client.refuse.future(iter([b""])).exception()  # an application error
    assert_firing(proxies, {})


def test_no_alert_for_idle_timeouts_or_passing_checks(make_pair, start_server, assert_firing):
    proxies = make_pair(start_server(), service={"idle_timeout": "100ms", "health_check": "tcp"})
    assert_reset(proxies.connect())
    assert_firing(proxies, {})


def test_half_the_calls_are_unavailable(make_pair, close_at_teardown, assert_firing):
    server = close_at_teardown(GrpcHealthBackend())
    proxies = make_pair(server, route={"protocol": "grpc"})
    client = close_at_teardown(GrpcClient(proxies.address))
    for server.failing in [False, True] * 5:
        get_name_or_error_code(client)
    assert_firing(proxies, {"SidelaneCallsFailing": ROUTE})


def test_half_the_calls_time_out(make_pair, close_at_teardown, assert_firing):
    proxies = make_pair(close_at_teardown(GrpcHealthBackend()), route={"protocol": "grpc"})
    client = close_at_teardown(GrpcClient(proxies.address))
    assert get_name_or_error_code(client) == "server"
    assert client.hang.future(b"", timeout=0.5).exception()
    wait_until(lambda: proxies.ingress.get_route()["streams"] == 0, "the call to end")
    assert_firing(proxies, {"SidelaneCallsFailing": ROUTE})


def test_half_the_requests_get_503(make_pair, close_at_teardown, assert_firing, tmp_path):
    server = close_at_teardown(Nginx(tmp_path, "web", "http2"))
    proxies = make_pair(server, route={"protocol": "http2"})
    for is_healthy in (False, True):
        server.set_healthy(is_healthy)
        subprocess.run([require_program("nghttp"), "-n", f"http://{proxies.address}/"], check=True)
    assert_firing(proxies, {"SidelaneCallsFailing": ROUTE})


def test_half_the_connections_find_no_backend(make_pair, start_server, assert_firing):
    proxies = make_pair(allocate_address())
    assert_reset(proxies.connect())
    start_server(address=proxies.backend)
    assert_echoes(proxies.connect(), b"ping")
    assert_firing(proxies, {"SidelaneStreamsFailing": ROUTE})


def test_unhealthy_and_ejected_backends_are_named(make_pair, close_at_teardown, assert_firing):
    bad = close_at_teardown(GrpcHealthBackend())
    good = close_at_teardown(GrpcHealthBackend())
    down = allocate_address()
    proxies = make_pair(
        [bad.address, good.address, down],
        route={"protocol": "grpc"},
        service={"health_check": "tcp"},
    )
    proxies.egress.wait_for_log("fails its health check")
    client, bad.failing = close_at_teardown(GrpcClient(proxies.address)), True
    for _ in range(300):
        get_name_or_error_code(client)
    assert_firing(
        proxies,
        {
            "SidelaneBackendEjected": {"backend": bad.address},
            "SidelaneBackendSick": {"backend": down},
        },
    )


def test_ejected_peer_is_named(make_pair, spawn_proxy, close_at_teardown, assert_firing):
    bad, good = close_at_teardown(GrpcHealthBackend()), close_at_teardown(GrpcHealthBackend())
    other = spawn_proxy(
        "other", {"proxy": {"listen": allocate_address()}, "service app": {"backend": good.address}}
    )
    proxies = make_pair(bad, route={"protocol": "grpc"})
    proxies.ingress.config["route app"]["peer"] = [proxies.egress.listen, other.listen]
    proxies.ingress.reload()
    proxies.ingress.wait_for_links(2, state="up")
    client, bad.failing = close_at_teardown(GrpcClient(proxies.address)), True
    for _ in range(300):
        get_name_or_error_code(client)
    assert_firing(proxies, {"SidelanePeerEjected": {**ROUTE, "peer": "egress"}})


def test_link_that_lost_its_preferred_transport(make_pair, start_server, assert_firing):
    proxies = make_pair(start_server(), "auto")
    proxies.wait_until_up("shm")
    before = scrape_metrics(proxies)
    proxies.egress.stop()
    proxies.egress.config["proxy"]["transport"] = "tcp"
    proxies.egress.write_config()
    proxies.egress.start()
    proxies.wait_until_up("tcp")
    assert_firing(proxies, {"SidelaneLinkOnTcp": {"peer": "egress"}}, before)


def test_stream_that_stays_on_the_fallback(make_pair, start_server, assert_firing):
    server = start_server()
    proxies = make_pair(server, route={"fallback": server.address}, start=False)
    proxies.ingress.start()
    assert_echoes(proxies.connect(), b"direct")
    proxies.egress.start()
    proxies.wait_until_up()
    assert_firing(proxies, {"SidelaneOnFallback": ROUTE}, constant=["fallbacks_total"])


def test_short_streams_on_the_fallback(make_pair, start_server, assert_firing):
    server = start_server()
    proxies = make_pair(server, route={"fallback": server.address}, start=False)
    proxies.ingress.start()
    with proxies.connect() as sock:
        assert_echoes(sock, b"direct")
    wait_until(lambda: proxies.ingress.get_route()["streams"] == 0, "the stream to end")
    proxies.egress.start()
    proxies.wait_until_up()
    assert_firing(proxies, {"SidelaneOnFallback": ROUTE})
