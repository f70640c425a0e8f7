"""The chart and the image on a real kubelet, without the library."""
import contextlib
import json
import re

import pytest

from harness import ROOT
from kube import (
    IDLE,
    INJECTING,
    REDIS,
    Namespace,
    format_route,
    get_link_to,
    get_name,
    get_status,
    make_labelled_pod,
    wait_for_rdma,
    wait_until_in_cluster,
)
from lab import get_device_counter

pytestmark = pytest.mark.usefixtures("node")

ROUTE = format_route("redis", "127.0.0.1:6379")

# Once /dev/shm/go exists, sends INCR on one connection. Exits if that connection closes.
COUNTER = """until [ -e /dev/shm/go ]; do busybox sleep 1; done
while busybox sleep 1; do echo INCR n; done | busybox nc 127.0.0.1 6379"""


class TestOneClientAndServer:
    """Sequential steps that share their pods, since pods start slowly on an emulated node."""

    @pytest.fixture(scope="class")
    def namespace(self, node):
        with contextlib.closing(Namespace("sequence", "restricted")) as namespace:
            yield namespace

    @pytest.fixture(scope="class")
    def db(self, namespace):
        # The preStop delay separates the drain at pod deletion from the drain at SIGTERM.
        slow = {**REDIS, "lifecycle": {"preStop": {"sleep": {"seconds": 45}}}}
        namespace.install(
            "db", workload={"containers": [slow], "terminationGracePeriodSeconds": 90}
        )
        return namespace.wait_for_pods("sidelane/inject=db")[0]

    @pytest.fixture(scope="class")
    def web(self, namespace, db):
        namespace.install("web", config=ROUTE, **INJECTING)
        counter = {**REDIS, "command": ["/bin/busybox", "sh", "-c", COUNTER]}
        web = namespace.start_injected(
            make_labelled_pod("web", "web", counter, restartPolicy="Never")
        )
        wait_for_rdma(web, db)
        namespace.exec_in_pod(web, "redis", "busybox", "touch", "/dev/shm/go")
        return web

    def test_redis_client_reaches_redis_by_name_over_rdma(self, node, namespace, web):
        before = get_device_counter(node, "sent_pkts")
        assert (
            namespace.exec_in_pod(web, "redis", "redis-cli", "-r", "500", "ping") == "PONG\n" * 500
        )
        assert get_device_counter(node, "sent_pkts") - before >= 1000
        reported = json.loads(
            namespace.exec_in_pod(web, "sidelane", "sidelane", "status", "--json")
        )
        assert [link["transport"] for link in reported["links"]] == ["rdma"]
        doctor = ["sidelane", "doctor", "/etc/sidelane/sidelane.ini"]
        assert "RDMA works" in namespace.exec_in_pod(web, "sidelane", *doctor)

    def test_check_job_refuses_a_bad_config_before_any_pod_gets_it(self, namespace, web):
        before = namespace.get_object("configmap", "web-sidelane")
        result = namespace.install_unchecked(
            "web", config=ROUTE + "balance = evenly\n", **INJECTING
        )
        assert result.returncode != 0 and "web-ini-check" in result.stderr
        assert namespace.get_object("configmap", "web-sidelane") == before
        assert get_status(web)["reloads"] == {"ok": 0, "failed": 0}
        job = namespace.get_object("job", "web-ini-check")
        lines = job["spec"]["template"]["metadata"]["annotations"]["sidelane/file"].splitlines()
        error_location = f"sidelane.ini:{lines.index('balance = evenly') + 1}:"
        assert error_location in namespace.run_kubectl("logs", "job/web-ini-check")

    def test_good_config_passes_the_check_adds_a_route_and_drops_no_stream(self, namespace, web):
        def count_passed_checks():
            selector = "involvedObject.name=web-ini-check,reason=Completed"
            return len(namespace.get_object("events", "--field-selector", selector)["items"])

        before = count_passed_checks()
        namespace.install("web", config=ROUTE + format_route("more", "127.0.0.1:6380"), **INJECTING)
        wait_until_in_cluster(lambda: count_passed_checks() == before + 1, "the check Job's event")
        # Makes the kubelet sync the pod.
        namespace.run_kubectl("annotate", "pod", "web", "resync=1")
        wait_until_in_cluster(lambda: len(get_status(web)["routes"]) == 2, "the new route")
        assert namespace.exec_in_pod(web, "redis", "redis-cli", "-p", "6380", "ping") == "PONG\n"
        first = get_status(web)["routes"][0]
        assert first["streams"] == 1 and first["resets"] == {}
        assert get_status(web)["reloads"] == {"ok": 1, "failed": 0}
        assert namespace.get_object("pod/web")["status"]["phase"] == "Running"

    def test_deleting_a_pod_drains_it_while_its_streams_continue(self, namespace, db, web):
        namespace.run_kubectl("delete", "pod", get_name(db), "--wait=false")
        wait_until_in_cluster(
            lambda: get_link_to(db, web).get("state") == "draining", "the link to drain"
        )
        before = get_status(web)["routes"][0]["bytes_out"]
        wait_until_in_cluster(
            lambda: get_status(web)["routes"][0]["bytes_out"] > before, "the stream to progress"
        )
        # Once DNS has dropped the pod, the client can be the first to end the link.
        ended = (
            f"link to {get_name(db)} .*: ended: (no route uses it|.* {get_name(db)} is stopping)"
        )
        wait_until_in_cluster(
            lambda: re.search(ended, namespace.read_log(web)), "the link to close"
        )
        assert "link_lost" not in namespace.read_log(web)


def test_capture_and_the_other_options_work_where_they_are_allowed(node, namespace, make_namespace):
    node.run("mkdir -p -m 1777 /run/shared")
    namespace.install("db", workload={"containers": [REDIS]})
    privileged, peer = make_namespace("privileged"), f"db-sidelane.{namespace.name}.svc"
    idle = {"containers": [IDLE]}
    captured = format_route("redis", "127.0.0.1:15471", "capture = 203.0.113.7:6379", peer)
    plain = format_route("redis", "127.0.0.1:6379", peer=peer)
    privileged.install(
        "captured", config=captured, capture=True, shmDirectory="/run/shared", workload=idle
    )
    privileged.install("host", config=plain, hostNetwork=True, ipcLock=True, workload=idle)
    (db,) = namespace.wait_for_pods("sidelane/inject=db")
    for release, host in (("captured", "203.0.113.7"), ("host", "127.0.0.1")):
        (pod,) = privileged.wait_for_pods(f"sidelane/inject={release}")
        wait_for_rdma(pod, db)
        assert privileged.exec_in_pod(pod, "redis", "redis-cli", "-h", host, "ping") == "PONG\n"
    assert get_status(pod)["pinned_limit_bytes"] > 8 << 20


def test_plain_example_runs(namespace):
    text = (ROOT / "deploy/example/two-services.yaml").read_text()
    text = re.sub(r"sidelane:\d+\.\d+\.\d+", "localhost/sidelane:test", text)
    namespace.run_kubectl("apply", "-f", "-", text=text.replace("redis:7", REDIS["image"]))
    (db,) = namespace.wait_for_pods("app=db")
    (web,) = namespace.wait_for_pods("app=web")
    wait_for_rdma(web, db)
    wait_until_in_cluster(
        lambda: get_status(web)["routes"][0]["bytes_out"] > 0, "a reply from Redis"
    )
