"""With `peer_port`, a connection reaches the pod at its original destination address."""
import shutil
import subprocess

import pytest

from harness import (
    SIDELANE,
    TIMEOUT,
    assert_echoes,
    assert_reset,
    connect,
    read_response,
    require_program,
    run_sidelane,
    wait_until,
)
from harness.application import Daemon, get_setpriv_prefix, run_and_get_output
from harness.certificates import CertificateAuthority, write_secret
from harness.grpc_service import GrpcClient, GrpcServer
from harness.network import drop_packets
from harness.pods import POD_SUBNET, Pod, create_bridge
from harness.rings import EXEC_PREFIX

PROXY_UID, PORT = 65532, 6379
ROUTE = {"listen": "127.0.0.1:15471", "capture": f"{POD_SUBNET}:{PORT}", "peer_port": 7471}


@pytest.fixture
def pods(private_netns, close_at_teardown):
    create_bridge()
    return [close_at_teardown(Pod(index)) for index in (11, 12)]


@pytest.fixture
def start_sidecar(spawn_proxy, world_readable_path):
    """start_sidecar(pod, route, **proxy) starts a proxy. If `pod` is not None, the proxy runs in it
    and has a service for the pod's server."""
    program = shutil.copy(SIDELANE, world_readable_path)
    secret = {"secret_file": write_secret(world_readable_path / "secret")}

    def start_sidecar(pod, route=(), **proxy):
        config = {
            "proxy": {"transport": "tcp", **({} if "cert_file" in proxy else secret), **proxy},
            "route app": {**ROUTE, **dict(route)},
        }
        if pod:
            config["proxy"].update(listen=f"{pod.ip}:7471", admin=f"{pod.ip}:9471")
            config["service app"] = {"backend": f"127.0.0.1:{PORT}"}
        name = pod.ip if pod else "client"
        sidecar_proxy = spawn_proxy(
            name,
            config,
            prefix=get_setpriv_prefix(PROXY_UID),
            directory=world_readable_path,
            start=False,
        )
        sidecar_proxy.program = program
        if not pod:
            return sidecar_proxy.start()
        with pod:
            return sidecar_proxy.start()

    return start_sidecar


def install_capture(proxy, uid=PROXY_UID):
    require_program("nft")
    assert run_sidelane("capture", "install", proxy.path, "--uid", uid).returncode == 0


def get_responding_ip(pod):
    return read_response(f"{pod.ip}:{PORT}").decode()


@pytest.fixture
def serving_pods(pods, start_server):
    """The pods, each with a server that sends the pod's IP address."""
    for pod in pods:
        with pod:
            start_server(lambda sock, ip=pod.ip: sock.sendall(ip.encode()), f"0.0.0.0:{PORT}")
    return pods


def test_links_open_on_demand_survive_reload_and_close_when_idle(pods, start_server, start_sidecar):
    for pod in pods:
        with pod:
            start_server(address=f"0.0.0.0:{PORT}")
        start_sidecar(pod)
    client = start_sidecar(None, {"peer_idle_timeout": "200ms"}, failover_timeout="1s")
    install_capture(client)
    assert client.get_links() == []
    with connect(f"{pods[0].ip}:{PORT}") as long_lived:
        assert_echoes(long_lived)
        client.reload()
        with connect(f"{pods[1].ip}:{PORT}") as short_lived:
            assert_echoes(short_lived)
            assert len(client.get_links(state="up")) == 2
        wait_until(lambda: len(client.get_links()) == 1, "the idle link to end")
        assert client.get_links(state="up", peer=pods[0].ip)
        assert_echoes(long_lived)
    wait_until(lambda: client.get_links() == [], "the other link to end")


def test_idle_link_is_evicted_at_max_links(serving_pods, start_sidecar):
    servers = [start_sidecar(pod) for pod in serving_pods]
    client = start_sidecar(None, {"fallback": "direct"}, max_links=1, failover_timeout="1s")
    install_capture(client)
    for pod in (*serving_pods, serving_pods[0]):
        assert get_responding_ip(pod) == pod.ip
        wait_until(lambda: client.get_route()["streams"] == 0, "the stream to end")
    assert [server.get_service()["streams_total"] for server in servers] == [2, 1]


def test_pod_without_proxy_uses_fallback_but_wrong_identity_does_not(
    serving_pods, start_sidecar, world_readable_path
):
    authority = CertificateAuthority(world_readable_path, "ca")
    route = {"fallback": "direct", "peer_identity": "spiffe://shop/db", "connect_timeout": "1s"}
    client = start_sidecar(None, route, **authority.issue("client", "spiffe://shop/client"))
    install_capture(client)
    assert [get_responding_ip(pod) for pod in serving_pods] == [pod.ip for pod in serving_pods]
    assert client.get_route()["fallbacks"] == 2

    good = start_sidecar(serving_pods[0], **authority.issue("good", "spiffe://shop/db"))
    start_sidecar(serving_pods[1], **authority.issue("bad", "spiffe://shop/other"))
    client.wait_for_links(state="up")
    client.wait_for_log("has the wrong name")
    assert get_responding_ip(serving_pods[0]) == serving_pods[0].ip
    assert good.get_service()["streams_total"] == 1
    with connect(f"{serving_pods[1].ip}:{PORT}") as refused:
        assert assert_reset(refused) == b""
    assert client.get_route()["fallbacks"] == 2


def test_calls_reach_destination_pod_with_or_without_its_proxy(
    pods, start_sidecar, close_at_teardown
):
    for pod in pods:
        with pod:
            close_at_teardown(GrpcServer(f"0.0.0.0:{PORT}", pod.ip))
    server = start_sidecar(pods[0])
    client = start_sidecar(None, {"protocol": "grpc", "fallback": "direct"})
    install_capture(client)
    for pod in pods:
        assert (
            close_at_teardown(GrpcClient(f"{pod.ip}:{PORT}")).name(b"", timeout=30)
            == pod.ip.encode()
        )
    assert (server.get_service()["streams_total"], client.get_route()["fallbacks"]) == (1, 1)


def test_black_holed_peer_port_delays_only_the_first_connection(serving_pods, start_sidecar):
    with serving_pods[0]:
        drop_packets("tcp dport 7471")
    client = start_sidecar(None, {"fallback": "direct"}, handshake_timeout="10m")
    install_capture(client)
    assert get_responding_ip(serving_pods[0]) == serving_pods[0].ip
    assert get_responding_ip(serving_pods[0]) == serving_pods[0].ip
    assert client.get_metric("route_open_seconds_bucket", le="1") == 1


def test_fallback_that_is_captured_again_does_not_loop(serving_pods, start_sidecar):
    client = start_sidecar(None, {"fallback": "direct"})
    install_capture(client, uid=PROXY_UID - 1)
    with connect(f"{serving_pods[0].ip}:{PORT}") as sock:
        assert_reset(sock)
    client.wait_for_log("leads back to this proxy")
    assert client.get_route()["streams_total"] == 2


@pytest.fixture(params=["nftables", "library"])
def start_redis(request, pods, start_sidecar, close_at_teardown, tmp_path):
    """start_redis(*options) starts Redis and a proxy in each pod. Direct access is blocked."""

    class RedisDeployment:
        prefix = EXEC_PREFIX if request.param == "library" else []

        def __init__(self, *options):
            self.sidecars = [start_sidecar(pod) for pod in pods]
            self.client = start_sidecar(None)
            if not self.prefix:
                install_capture(self.client)
            for pod, proxy in zip(pods, self.sidecars):
                (tmp_path / pod.ip).mkdir()
                pod_options = [
                    "--dir",
                    tmp_path / pod.ip,
                    "--replica-announce-ip",
                    pod.ip,
                    *options,
                ]
                with pod:
                    drop_packets(f"iifname eth0 tcp dport {PORT}")
                    if not self.prefix:
                        install_capture(proxy)
                    self.start_redis_server(
                        PORT, "--save", "", "--protected-mode", "no", *pod_options
                    )

        def start_redis_server(self, port, *options):
            command = [*self.prefix, require_program("redis-server"), *options]
            close_at_teardown(Daemon(f"127.0.0.1:{port}", *command))

        def run_cli(self, host, *arguments):
            return run_and_get_output(
                *self.prefix, require_program("redis-cli"), "-h", host, *arguments
            ).strip()

    return RedisDeployment


def test_redis_cluster_with_its_redirections(pods, start_redis):
    deployment = start_redis("--cluster-enabled", "yes")
    low, high = (pod.ip for pod in pods)
    assert deployment.run_cli(low, "cluster", "addslotsrange", 0, 8191) == "OK"
    assert deployment.run_cli(high, "cluster", "addslotsrange", 8192, 16383) == "OK"
    assert deployment.run_cli(low, "cluster", "meet", high, PORT) == "OK"
    for host in (low, high):
        wait_until(
            lambda: "cluster_state:ok" in deployment.run_cli(host, "cluster", "info"), "the cluster"
        )
    assert deployment.run_cli(low, "set", "foo", 1) == f"MOVED 12182 {high}:{PORT}"
    assert deployment.run_cli(low, "-c", "set", "foo", 2) == "OK"
    assert deployment.run_cli(high, "get", "foo") == "2"
    assert deployment.run_cli(high, "-c", "set", "bar", 3) == "OK"
    assert deployment.run_cli(low, "get", "bar") == "3"


def test_redis_primary_replica_and_sentinel(pods, start_redis, tmp_path):
    deployment = start_redis("--repl-diskless-sync-delay", "0")
    primary, replica = (pod.ip for pod in pods)
    assert deployment.run_cli(replica, "replicaof", primary, PORT) == "OK"
    assert deployment.run_cli(primary, "set", "key", "value") == "OK"
    wait_until(lambda: deployment.run_cli(replica, "get", "key") == "value", "replication")
    assert deployment.run_cli(replica, "set", "key", "other").startswith("READONLY")
    assert deployment.sidecars[1].get_route()["streams"] == 1

    (tmp_path / "sentinel.conf").write_text(f"sentinel monitor db {primary} {PORT} 1\n")
    deployment.start_redis_server(26379, tmp_path / "sentinel.conf", "--sentinel")
    sentinel = ["127.0.0.1", "-p", 26379, "sentinel"]
    wait_until(
        lambda: deployment.run_cli(*sentinel, "failover", "db") == "OK", "a replica to be known"
    )

    def is_promoted():
        """The failover runs CLIENT KILL, which can close this connection or reset it."""
        command = [*deployment.prefix, "redis-cli", "-h", replica, "set", "key", "other"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
        killed = ("Error: Connection reset by peer\n", "Error: Server closed the connection\n")
        assert result.returncode == 0 or result.stderr in killed, result
        return result.stdout.strip() == "OK"

    wait_until(is_promoted, "its promotion")
