"""Rolling updates under load, with clients that discover pods through cached cluster DNS."""
import collections
import socket
import threading
import time

import pytest

from harness import read_exactly
from harness.releases import RELEASES
from kube import (
    IDLE,
    IMAGE,
    INJECTING,
    REDIS,
    count_restarts,
    format_route,
    get_name,
    get_status,
    make_labelled_pod,
    wait_for_rdma,
    wait_until_in_cluster,
)

pytestmark = pytest.mark.usefixtures("node")

# The released chart gives the application a fixed delay, and the emulated node can take 11 s to
# start the command that drains a sidecar.
RELEASED_APP_DELAY = 30
RELEASED_VERSION = "0.2.0"

# Redis with the pod's name as its dbfilename, which a client can query.
NAMED_REDIS = {
    **REDIS,
    "command": [*REDIS["command"], "--dbfilename", "$(POD)"],
    "env": [{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
}


class RequestLoop:
    """Opens one connection after another to a pod's route until it is closed.

    `responders` lists the pod that responded to each, in order, and `failures` lists the errors.
    """

    def __init__(self, client, port):
        self.responders, self.failures, self._slowest = [], [], (0, "")
        self._address = (client["status"]["podIP"], port)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._send_requests)
        self._thread.start()

    def _send_request(self, token):
        expected = b"$%d\r\n%s\r\n*2\r\n$10\r\ndbfilename\r\n" % (len(token), token)
        with socket.create_connection(self._address, timeout=30) as connection:
            connection.sendall(b"ECHO %s\r\nCONFIG GET dbfilename\r\nQUIT\r\n" % token)
            assert read_exactly(connection, len(expected)) == expected
            with connection.makefile() as reader:
                _, pod, quit_reply = reader.read().split()
        assert quit_reply == "+OK"
        return pod

    def _send_requests(self):
        while not self._closed.wait(0.1):
            start_time = time.monotonic()
            try:
                self.responders.append(self._send_request(b"call-%d" % len(self.responders)))
            except (AssertionError, OSError, ValueError) as error:
                self.failures.append(f"{time.strftime('%T')} {error!r}")
            self._slowest = max(self._slowest, (time.monotonic() - start_time, time.strftime("%T")))

    def wait_for_responses_from(self, pods):
        """Waits until each of `pods` has responded to a new request."""
        start, names = len(self.responders), set(map(get_name, pods))
        wait_until_in_cluster(
            lambda: self.failures or names <= set(self.responders[start:]), f"{names}"
        )
        assert self.failures == []

    def close(self):
        self._closed.set()
        self._thread.join()
        print(collections.Counter(self.responders), "the slowest: %.2f s, until %s" % self._slowest)


def wait_for_rollout(namespace, release, replicas):
    """Returns the new pods once all previous ones are deleted."""
    namespace.run_kubectl("rollout", "status", "--timeout=800s", f"deployment/{release}")
    return namespace.wait_for_pods(f"sidelane/inject={release}", replicas)


def assert_lossless_rollout(request_loop, counters, previous, current):
    """`counters` is the status of the route that `request_loop`, now closed, has used."""
    previous, current = set(map(get_name, previous)), set(map(get_name, current))
    assert request_loop.failures == [] and counters["resets"] == {}
    assert counters["streams_total"] == len(request_loop.responders)
    assert previous.isdisjoint(current) and set(request_loop.responders) == previous | current
    # A previous pod still responded after a new one did, so no connection waited for DNS.
    first_new = min(map(request_loop.responders.index, current))
    assert previous & set(request_loop.responders[first_new:])


def test_rolling_one_replica_and_three_fails_no_connection(namespace, close_at_teardown):
    sizes = {"one": 1, "three": 3}
    ports = {"one": 6001, "three": 6003}

    def install_release(release, **values):
        workload = {"replicas": sizes[release], "containers": [NAMED_REDIS]}
        namespace.install(release, workload=workload, **values)

    for release in sizes:
        install_release(release)
    routes = [
        format_route(name, f"0.0.0.0:{ports[name]}", peer=f"{name}-sidelane") for name in sizes
    ]
    namespace.install("web", config="".join(routes), **INJECTING)
    web = namespace.start_injected(make_labelled_pod("web", "web", IDLE))
    previous, request_loops = {}, {}
    for release, size in sizes.items():
        previous[release] = wait_for_rollout(namespace, release, size)
        wait_for_rdma(web, *previous[release])
        request_loops[release] = close_at_teardown(RequestLoop(web, ports[release]))
        request_loops[release].wait_for_responses_from(previous[release])

    for release in sizes:
        install_release(release, proxy={"handshake_timeout": "6s"})  # a key that needs a restart
    for index, (release, size) in enumerate(sizes.items()):
        current = wait_for_rollout(namespace, release, size)
        wait_for_rdma(web, *current)
        request_loops[release].wait_for_responses_from(current)
        request_loops[release].close()
        assert_lossless_rollout(
            request_loops[release], get_status(web)["routes"][index], previous[release], current
        )
        assert sum(map(count_restarts, current)) == 0


def test_upgrade_from_the_released_chart_and_program_fails_no_connection(
    namespace, close_at_teardown
):
    released = {
        "chart": RELEASES[-1].build().tree / "deploy/chart",
        "image": {**IMAGE, "repository": "localhost/release"},
    }
    client = {"config": format_route("redis", "0.0.0.0:6379"), **INJECTING}
    namespace.install(
        "db", workload={"containers": [NAMED_REDIS]}, appDelaySeconds=RELEASED_APP_DELAY, **released
    )
    namespace.install("web", **client, **released)
    previous = wait_for_rollout(namespace, "db", 1)
    web = namespace.start_injected(make_labelled_pod("web", "web", IDLE))
    wait_for_rdma(web, *previous)
    assert get_status(web)["version"] == get_status(previous[0])["version"] == RELEASED_VERSION
    request_loop = close_at_teardown(RequestLoop(web, 6379))
    request_loop.wait_for_responses_from(previous)

    file = namespace.get_object("configmap", "web-sidelane")["data"]
    assert "WARNING" not in namespace.install("web", **client)
    assert namespace.get_object("configmap", "web-sidelane")["data"] == file
    namespace.install("db", "--reuse-values")
    current = wait_for_rollout(namespace, "db", 1)
    wait_for_rdma(web, *current)
    request_loop.wait_for_responses_from(current)
    request_loop.close()
    assert_lossless_rollout(request_loop, get_status(web)["routes"][0], previous, current)
    assert count_restarts(namespace.get_object("pod", "web")) == 0

    later = namespace.start_injected(make_labelled_pod("later", "web", IDLE))
    wait_for_rdma(later, *current)
    assert namespace.exec_in_pod(later, "redis", "redis-cli", "ping") == "PONG\n"
    assert get_status(later)["version"] == get_status(current[0])["version"] != RELEASED_VERSION
