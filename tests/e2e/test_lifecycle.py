"""Reload and drain."""
import signal

import pytest

from harness import (
    Load,
    allocate_address,
    assert_echoes,
    assert_reset,
    connect,
    read_all,
    render_ini,
    run_sidelane,
    wait_until,
)


def test_reload_changes_routes_and_services_but_no_open_stream(
    make_parametrized_pair, start_server
):
    proxies = make_parametrized_pair(start_server())
    ingress, egress = proxies.ingress, proxies.egress
    old = proxies.connect()
    assert_echoes(old)
    added = allocate_address()
    egress.config["service new"] = {
        "backend": start_server(lambda sock: sock.sendall(b"new")).address
    }
    ingress.config["route new"] = {"listen": added, "peer": egress.listen}
    with Load(proxies.address, reconnect=True):
        egress.reload()
        ingress.reload()
    with connect(added) as sock:
        assert read_all(sock) == b"new"
    assert ingress.get_route()["streams_total"] > 1

    del ingress.config["route app"], ingress.config["route new"], egress.config["service app"]
    ingress.reload()
    egress.reload()
    with pytest.raises(ConnectionRefusedError):
        connect(proxies.address)
    assert_echoes(old)
    old.close()
    wait_until(
        lambda: not ingress.get_links() and not egress.get_links(), "the unused links to end"
    )


def test_configmap_symlink_swap_triggers_reload(
    make_pair, start_server, tmp_path, close_at_teardown
):
    proxies = make_pair(start_server(), start=False)
    ingress, added = proxies.ingress, allocate_address()

    def publish_version(version):
        (tmp_path / version).mkdir()
        (tmp_path / version / "file").write_text(render_ini(ingress.config))
        (tmp_path / "..new").symlink_to(version)
        (tmp_path / "..new").replace(tmp_path / "..data")

    publish_version("v1")
    ingress.path.unlink()
    ingress.path.symlink_to("..data/file")
    proxies.egress.start()
    ingress.start()
    ingress.config["route more"] = {
        "listen": added,
        "peer": proxies.egress.listen,
        "service": "app",
    }
    publish_version("v2")
    ingress.wait_for_log("reloaded")
    assert_echoes(close_at_teardown(connect(added)))
    assert ingress.get_status()["reloads"] == {"ok": 1, "failed": 0}


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda text, _: text + "protocl = tcp\n", r"ingress.ini:\d+: unknown key 'protocl'"),
        (lambda text, _: "", "the file is empty"),
        (lambda text, _: text.replace("listen = 127.0.0.1", "listen = localhost"), "a restart"),
        (
            lambda text, _: text.replace("workers = 1", "workers = 2"),
            "'workers' .* needs a restart",
        ),
        (
            lambda text, used_address: text.replace("route app", "route other")
            + f"[route b]\nlisten = {used_address}\npeer = {used_address}\n",
            "Address already in use",
        ),
    ],
    ids=["typo", "empty", "respelled", "restart", "port"],
)
def test_failed_reload_changes_nothing_and_logs_cause(make_pair, start_server, change, cause):
    proxies = make_pair(start_server())
    ingress = proxies.ingress
    ingress.write_config(change(ingress.path.read_text(), proxies.backend.address))
    ingress.signal(signal.SIGHUP)
    ingress.wait_for_log(f"nothing has changed: .*{cause}")
    assert_echoes(proxies.connect())
    assert [route["name"] for route in ingress.get_status()["routes"]] == ["app"]
    assert ingress.get_metric("reloads_total", result="failed") == 1


def test_drain_stops_peers_but_not_open_streams_or_local_routes(
    make_parametrized_pair, start_server, spawn_proxy, close_at_teardown
):
    proxies = make_parametrized_pair(start_server(), route={"connect_timeout": "200ms"})
    remote = spawn_proxy(
        "remote",
        {
            "proxy": {"listen": allocate_address()},
            "service app": {"backend": proxies.backend.address},
        },
    )
    local = allocate_address()
    proxies.egress.config["route app"] = {"listen": local, "peer": remote.listen}
    proxies.egress.reload()
    old = proxies.connect()
    assert_echoes(old)

    assert run_sidelane("drain", proxies.egress.admin).returncode == 0
    assert proxies.egress.query_admin("/readyz")[0] == 503
    assert proxies.egress.query_admin("/healthz")[0] == 200
    proxies.ingress.wait_for_links(proxies.workers, state="draining")
    assert_reset(proxies.connect())
    assert_echoes(old)
    assert_echoes(close_at_teardown(connect(local)))


@pytest.mark.parametrize("side", ["ingress", "egress"])
def test_sigterm_lets_streams_finish_and_exits_when_idle(
    make_parametrized_pair, start_listener, side
):
    proxies = make_parametrized_pair(start_listener(), both={"drain_timeout": "10m"})
    proxy = getattr(proxies, side)
    client, server = proxies.open_stream()
    proxy.signal(signal.SIGTERM)
    wait_until(lambda: proxy.query_admin("/readyz")[0] == 503, "readiness to fail")
    client.sendall(b"question")
    client.shutdown(1)
    assert read_all(server) == b"question"
    server.sendall(b"result" * 20000)
    server.close()
    assert read_all(client) == b"result" * 20000
    assert proxy.wait() == 0


def test_sigterm_resets_open_streams_after_drain_timeout(make_parametrized_pair, start_listener):
    proxies = make_parametrized_pair(start_listener(), both={"drain_timeout": "300ms"})
    client, server = proxies.open_stream()
    proxies.egress.stop()
    assert assert_reset(client) == assert_reset(server) == b""
    assert "resetting 1 streams" in proxies.egress.log
