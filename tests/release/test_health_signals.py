"""Health checks, ejection and idle timeouts between a release and the current program."""
import pytest

from harness import allocate_address, assert_reset, wait_until
from harness.grpc_service import GrpcClient
from harness.health_backends import NOT_SERVING, SERVING, GrpcHealthBackend, get_name_or_error_code


@pytest.fixture
def start_two_peers(release, spawn_proxy, close_at_teardown):
    """Returns the servers, a client and its proxy. `released` is "local" or "remote"."""

    def start_two_peers(released, service):
        def start_proxy(side, name, config):
            proxy = spawn_proxy(name, config, start=False)
            proxy.program = release.program if side == released else proxy.program
            return proxy.start()

        servers, peers = [close_at_teardown(GrpcHealthBackend(name)) for name in "ab"], []
        for server in servers:
            peers.append(allocate_address())
            keys = {"backend": server.address, **service}
            start_proxy(
                "remote", server.name, {"proxy": {"listen": peers[-1]}, "service app": keys}
            )
        route = {"listen": allocate_address(), "peer": peers, "protocol": "grpc"}
        local = start_proxy("local", "local", {"route app": route})
        local.wait_for_links(2, state="up")
        return servers, close_at_teardown(GrpcClient(route["listen"])), local

    return start_two_peers


def test_released_route_avoids_unhealthy_service_and_keeps_its_link(start_two_peers):
    servers, client, local = start_two_peers(
        "local", {"health_check": "grpc", "health_interval": "100ms"}
    )
    servers[0].health[""] = NOT_SERVING

    def call_and_check_status():
        assert get_name_or_error_code(client) in ("a", "b")
        return local.get_links(peer="a", sick_services=1)

    wait_until(call_and_check_status, "the route to learn that backend a is unhealthy")
    assert {get_name_or_error_code(client) for _ in range(6)} == {"b"}
    servers[0].health[""] = SERVING
    wait_until(lambda: get_name_or_error_code(client) == "a", "backend a to be selected again")
    assert "protocol error" not in local.log and local.get_route()["resets"] == {}


def test_released_peer_that_returns_unavailable_is_ejected(start_two_peers):
    servers, client, local = start_two_peers("remote", {})
    servers[0].failing = True
    assert [get_name_or_error_code(client) for _ in range(10)].count("b") == 5
    assert local.get_metric("route_peer_ejected", peer="a") == 1


def test_released_route_counts_remote_idle_timeout(make_mixed_pair, start_server):
    proxies = make_mixed_pair("ingress", start_server(), service={"idle_timeout": "100ms"})
    assert_reset(proxies.connect())
    assert proxies.ingress.get_route()["resets"] == {"idle": 1}
