"""Balancing, fallback and peer_port work with peers that run a release."""
import json

import pytest

from harness import (
    allocate_address,
    assert_echoes,
    assert_reset,
    connect,
    render_ini,
    require_program,
    run_sidelane,
)
from harness.certificates import write_secret


@pytest.fixture
def start_released_peer(release, spawn_proxy):
    def start_released_peer(name, backend, **proxy):
        config = {
            "proxy": {"listen": allocate_address(), **proxy},
            "service app": {"backend": backend},
        }
        peer = spawn_proxy(name, config, start=False)
        peer.program = release.program
        return peer.start()

    return start_released_peer


@pytest.mark.parametrize("balance", ["least_streams", "first", "sticky"])
def test_policies_and_fallback(
    start_released_peer, spawn_proxy, start_server, close_at_teardown, balance
):
    server = start_server()
    peers = [start_released_peer(name, server.address) for name in "ab"]
    route = {"listen": allocate_address(), "peer": [peer.listen for peer in peers]}
    route.update(balance=balance, prefer_local="on", fallback=server.address)
    proxy = spawn_proxy("proxy", {"route app": route})
    proxy.wait_for_links(2, state="up")
    for _ in range(4):
        assert_echoes(close_at_teardown(connect(route["listen"])))
    stream_counts = sorted(peer.get_service()["streams"] for peer in peers)
    assert stream_counts == ([2, 2] if balance == "least_streams" else [0, 4])
    for peer in peers:
        assert run_sidelane("drain", peer.admin).returncode == 0
    assert_echoes(close_at_teardown(connect(route["listen"])))
    assert proxy.get_route()["fallbacks"] == 1


def test_doctor_queries_services(start_released_peer, start_server, tmp_path):
    server = start_server()
    peer = start_released_peer("peer", server.address, transport="tcp")
    routes = {
        f"route {name}": {"listen": allocate_address(), "peer": peer.listen}
        for name in ("app", "typo")
    }
    path = tmp_path / "doctor.ini"
    path.write_text(render_ini({**routes, "rdma": {"device": "absent0"}}))
    report = json.loads(run_sidelane("doctor", "--json", path).stdout)
    assert [service["result"] for service in report["services"]] == ["offered", "missing"]
    assert server.accepted == []


def test_authentication_failure_does_not_use_fallback(
    start_released_peer, spawn_proxy, start_server, close_at_teardown, tmp_path
):
    server = start_server()
    peer = start_released_peer(
        "peer", server.address, secret_file=write_secret(tmp_path / "secret")
    )
    route = {"listen": allocate_address(), "peer": peer.listen, "fallback": server.address}
    spawn_proxy("proxy", {"route app": {**route, "connect_timeout": "200ms"}})
    assert_reset(close_at_teardown(connect(route["listen"])))
    assert server.accepted == []


def test_peer_port(
    private_netns, start_released_peer, spawn_proxy, start_server, close_at_teardown
):
    require_program("nft")
    peer = start_released_peer("peer", start_server().address, listen="127.0.0.2:7471")
    route = {"listen": allocate_address(), "capture": "127.0.0.0/24:80", "peer_port": 7471}
    proxy = spawn_proxy("proxy", {"route app": route})
    assert run_sidelane("capture", "install", proxy.path).returncode == 0
    assert_echoes(close_at_teardown(connect("127.0.0.2:80")))
    assert peer.get_service()["streams"] == 1
