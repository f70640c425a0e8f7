"""Unmodified Redis on the preloaded library, in pods under Pod Security "restricted"."""
import contextlib
import json
import os

import pytest

from harness import ROOT
from kube import (
    IDLE,
    INJECTING,
    REDIS,
    Namespace,
    format_route,
    get_status,
    make_labelled_pod,
    wait_for_rdma,
    wait_until_in_cluster,
)
from lab import get_device_counter

SIDELANE_LIBRARY, OTHER_LIBRARY = "libsidelane-preload.so", "libinih.so"
OWN_PRELOAD = {"env": [{"name": "LD_PRELOAD", "value": f"{OTHER_LIBRARY}.1"}]}
PRELOAD = {"enabled": True}


@pytest.fixture(scope="module")
def namespace(node):
    with contextlib.closing(Namespace("library", "restricted")) as namespace:
        yield namespace


@pytest.fixture(scope="module")
def db(namespace):
    """The chart's workload."""
    workload = {
        "containers": [{**REDIS, **OWN_PRELOAD}, {**IDLE, "name": "skipped"}],
        "podAnnotations": {"sidelane/preload-skip": "skipped"},
    }
    namespace.install("db", preload=PRELOAD, workload=workload)
    return namespace.wait_for_pods("sidelane/inject=db")[0]


@pytest.fixture(scope="module")
def web(namespace, db):
    """An injected pod, which captures the ordinary Service `redis`."""
    namespace.run_kubectl("expose", "deployment", "db", "--name=redis", "--port=6379")
    address = namespace.get_object("service", "redis")["spec"]["clusterIP"]
    config = format_route("redis", "127.0.0.1:15471", f"capture = {address}:6379")
    namespace.install("web", config=config, preload=PRELOAD, **INJECTING)
    containers = [{**IDLE, **OWN_PRELOAD}, {**IDLE, "name": "skipped"}, {**IDLE, "name": "by-file"}]
    annotations = {"sidelane/preload-skip": "skipped", "sidelane/preload-by-file": "by-file"}
    web = namespace.start_injected(
        make_labelled_pod("web", "web", *containers, annotations=annotations)
    )
    wait_for_rdma(web, db)
    return web


def test_redis_uses_rings_and_rdma_through_service_name(node, namespace, db, web):
    def read_counters():
        client, server = get_status(web), get_status(db)
        return {
            "route": client["routes"][0]["ring_bytes"],
            "service": server["services"][0]["ring_bytes"],
            "link": client["links"][0]["bytes_sent"] + client["links"][0]["bytes_received"],
            "packets": get_device_counter(node, "sent_pkts"),
        }

    message, count = os.urandom(256).hex(), 500
    before = read_counters()
    output = namespace.exec_in_pod(
        web, "redis", "redis-cli", "-h", "redis", "-r", str(count), "echo", message
    )
    assert output == f"{message}\n" * count
    deltas = {name: value - before[name] for name, value in read_counters().items()}
    print(deltas)
    both_ways = 2 * count * len(message)
    # A connection uses its socket until it attaches rings.
    assert min(deltas["route"], deltas["service"]) > both_ways / 2
    assert deltas["link"] > both_ways and deltas["packets"] >= 2 * count
    for pod in (web, db):
        (link,) = get_status(pod)["links"]
        assert (link["transport"], link["device"], link["failovers"]) == ("rdma", "rxe0", 0)


def test_each_container_loads_its_configured_libraries(namespace, db, web):
    def get_loaded_libraries(pod, container, process="self"):
        maps = namespace.exec_in_pod(pod, container, "cat", f"/proc/{process}/maps")
        return {name for name in (SIDELANE_LIBRARY, OTHER_LIBRARY) if name in maps}

    assert (
        get_loaded_libraries(db, "redis", process=1)
        == get_loaded_libraries(web, "redis")
        == {SIDELANE_LIBRARY, OTHER_LIBRARY}
    )
    assert get_loaded_libraries(db, "skipped") == get_loaded_libraries(web, "skipped") == set()
    assert get_loaded_libraries(web, "by-file") == {SIDELANE_LIBRARY}


def test_only_a_container_with_the_library_is_captured(namespace, web):
    ping = ["redis-cli", "-h", "redis", "ping"]
    assert namespace.exec_in_pod(web, "by-file", *ping) == "PONG\n"
    # This cluster has no kube-proxy, so a ClusterIP works only through capture.
    assert (
        "unreachable"
        in namespace.run_kubectl_unchecked("exec", "web", "-c", "skipped", "--", *ping).stderr
    )


def test_kustomize_example_gets_rings_over_rdma(namespace, db, tmp_path):
    sidecar = {"name": "sidelane", "resources": {"limits": {"rdma/hca": 1}}}
    device = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web"},
        "spec": {"template": {"spec": {"initContainers": [sidecar]}}},
    }
    overlay = {
        "resources": [os.path.relpath(ROOT / "deploy/example/kustomize", tmp_path)],
        "patches": [{"patch": json.dumps(device)}],
        "images": [
            {
                "name": "registry.example/sidelane",
                "newName": "localhost/sidelane",
                "newTag": "test",
            },
            {"name": "redis", "newName": "localhost/redis", "newTag": "test"},
        ],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    namespace.run_kubectl("apply", "-k", tmp_path)
    (web,) = namespace.wait_for_pods("app=web")
    wait_for_rdma(web, db)
    wait_until_in_cluster(lambda: get_status(web)["routes"][0]["ring_bytes"] > 0, "bytes on rings")
