"""The chart against a real API server. There is no node, so the check Job cannot run."""
import json

import pytest
import yaml

from harness import ROOT
from kube import (
    CHART,
    COMMON,
    IDLE,
    INJECTING,
    format_route,
    get_checked_output,
    make_labelled_pod,
    run_kubectl,
    run_unchecked,
    wait_until_in_cluster,
)

NETWORKS = "k8s.v1.cni.cncf.io/networks"
GUARANTEED = {"limits": {"cpu": "1", "memory": "1Gi"}}
GUARANTEED_IN_OTHER_UNITS = {**GUARANTEED, "requests": {"cpu": "1000m", "memory": str(1 << 30)}}
SMALL = {"requests": {"cpu": "300m", "memory": "100Mi"}}
HOOK = {"exec": {"command": ["true"]}}
KEY = {"name": "a", "key": "b", "optional": True}
ROUTE = format_route("db", "127.0.0.1:6379")
WEB = make_labelled_pod("web", "web", IDLE)


def make_container(name="app", **fields):
    return {**IDLE, "name": name, **fields}


def make_preloading_container(name, *others, **source):
    return make_container(name, env=[*others, {"name": "LD_PRELOAD", **source}])


# (annotations, spec) of each pod.
PODS = [
    ({}, {"containers": [make_container()]}),
    (
        {
            NETWORKS: "other/one@eth1, two",
            "sidelane/preload-skip": "skipped, absent",
            "sidelane/preload-by-file": "by-file",
        },
        {
            "initContainers": [make_container("first")],
            "containers": [
                make_container("skipped", lifecycle={"postStart": HOOK}),
                make_container("by-file", lifecycle={"preStop": HOOK}),
                make_preloading_container(
                    "by-value", {"name": "OTHER", "value": "1"}, value="/own.so"
                ),
                make_container(
                    "by-key",
                    env=[
                        {"name": "LD_PRELOAD", "valueFrom": {"configMapKeyRef": KEY}},
                        {"name": "CHILD_PRELOAD", "value": "$(LD_PRELOAD)"},
                    ],
                ),
                make_container("by-env-from", envFrom=[{"configMapRef": {"name": "a"}}]),
                make_preloading_container("empty", {"name": "SIDELANE_UID", "value": "5"}),
                make_container("own-ranges", env=[{"name": "SIDELANE_CAPTURE", "value": ""}]),
            ],
        },
    ),
    (
        {NETWORKS: '[{"name": "one"}]', "sidelane/config": "[service a]\nbackend = 127.0.0.1:1\n"},
        {"containers": [make_container(resources=GUARANTEED)], "terminationGracePeriodSeconds": 12},
    ),
    ({}, {"containers": [make_container(resources=GUARANTEED_IN_OTHER_UNITS)]}),
    ({}, {"containers": [make_container()], "resources": {"requests": {"cpu": "50m"}}}),
    ({}, {"containers": [make_container()], "resources": GUARANTEED}),
    ({}, {"containers": [make_container(resources=SMALL)], "resources": GUARANTEED}),
    (
        {NETWORKS: "fabric", "sidelane/preload-skip": "*", "sidelane/config": ROUTE},
        {"containers": [make_container(resources={**GUARANTEED, "requests": {"cpu": "100m"}})]},
    ),
]
VALUES = {
    "defaults": {},
    "library-in-image": {"preload": {"inImage": True}},
    "client": {
        "preload": {"enabled": True},
        "config": "[rdma]\ndscp = 3\n"
        + format_route("db", "127.0.0.1:6379", peer="${SIDELANE_DB:-db}"),
        "runAsUser": 4000,
        "drainDelaySeconds": 40,
        "appDelaySeconds": 15,
        "istio": True,
        "rdma": {"network": "fabric", "resource": "rdma/hca"},
        "imagePullSecrets": [{"name": "registry"}],
        "networkPolicy": {"enabled": True},
        "dashboard": {"enabled": True},
    },
    "server": {
        "preload": {"enabled": True},
        "rdma": {"network": '[{"name":"fast","ips":["192.0.2.9"]}]', "claimTemplate": "nic"},
        "ipv6": True,
    },
}


def render_pods(values):
    """Returns the pod of each workload that the chart renders, by kind."""
    command = ["helm", "template", "web", CHART, "-f", "-"]
    text = get_checked_output(run_unchecked(*command, text=json.dumps({**COMMON, **values})))
    templates = {
        item["kind"]: item["spec"]["template"]
        for item in yaml.safe_load_all(text)
        if item and "template" in item.get("spec", {})
    }
    return {
        kind: {**WEB, "metadata": {**pod["metadata"], "name": "web"}, "spec": pod["spec"]}
        for kind, pod in templates.items()
    }


def normalize_pod(pod):
    """Removes the randomly named token volume and normalizes the networks annotation."""
    annotations, spec = pod["metadata"]["annotations"], pod["spec"]
    networks = annotations.pop(NETWORKS, "").replace(" ", "")
    for part in (spec, *spec["initContainers"], *spec["containers"]):
        key = "volumes" if part is spec else "volumeMounts"
        part[key] = [item for item in part.get(key, []) if "kube-api" not in item["name"]]
    return annotations, json.loads(networks) if networks.startswith("[") else networks, spec


def get_init_container_names(pod):
    return [container["name"] for container in pod["spec"].get("initContainers", [])]


def test_only_a_labelled_pod_gets_the_sidecar_and_only_once(namespace, make_namespace):
    namespace.install("web", "--no-hooks", config=ROUTE, **INJECTING)
    injected = namespace.wait_for_injection(WEB)
    assert get_init_container_names(injected) == ["sidelane"]
    assert get_init_container_names(namespace.dry_run({**WEB, "spec": injected["spec"]})) == [
        "sidelane"
    ]
    with_own = make_labelled_pod("web", "web", IDLE, initContainers=[make_container("own")])
    assert get_init_container_names(namespace.dry_run(with_own)) == ["sidelane", "own"]
    assert (
        get_init_container_names(namespace.dry_run(make_labelled_pod("web", "other", IDLE))) == []
    )
    assert get_init_container_names(make_namespace().dry_run(WEB)) == []
    options = ["-n", "kube-system", "--dry-run=server", "-o", "json", "-f", "-"]
    assert (
        get_init_container_names(json.loads(run_kubectl("create", *options, text=json.dumps(WEB))))
        == []
    )


@pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)
def test_injection_and_the_template_make_the_same_restricted_pod(namespace, make_namespace, values):
    other = make_namespace()
    namespace.install("web", "--no-hooks", **values, **INJECTING, namespaces=[other.name])
    for annotations, spec in PODS:
        pod = make_labelled_pod("web", "web", annotations=annotations, **spec)
        injected = other.wait_for_injection(pod)
        rendered = render_pods({**values, "workload": {"podAnnotations": annotations, **spec}})
        assert normalize_pod(injected) == normalize_pod(other.dry_run(rendered["Deployment"]))
        resources = spec["containers"][0].get("resources", spec.get("resources"))
        guaranteed = resources in (GUARANTEED, GUARANTEED_IN_OTHER_UNITS)
        assert (injected["status"]["qosClass"] == "Guaranteed") == guaranteed
        assert get_init_container_names(other.dry_run(rendered["Job"])) == []


def test_capture_refuses_a_pod_on_the_hosts_network(make_namespace):
    namespace = make_namespace("privileged")
    namespace.install("web", "--no-hooks", capture=True, **INJECTING)
    assert get_init_container_names(namespace.wait_for_injection(WEB)) == [
        "sidelane",
        "sidelane-capture",
    ]
    pod = make_labelled_pod("web", "web", IDLE, hostNetwork=True)
    wait_until_in_cluster(
        lambda: "the whole node" in namespace.dry_run_unchecked(pod).stderr, "a refusal"
    )


def test_capture_key_is_refused_if_nothing_captures(namespace):
    namespace.install("web", "--no-hooks", **INJECTING)
    namespace.wait_for_injection(WEB)
    annotations = {"sidelane/config": f"{ROUTE}\ncapture = 192.0.2.7:80\n"}
    pod = make_labelled_pod("web", "web", IDLE, annotations=annotations)
    wait_until_in_cluster(
        lambda: "nothing would capture" in namespace.dry_run_unchecked(pod).stderr, "a refusal"
    )


def test_release_name_may_start_with_a_digit_and_have_a_dot(namespace):
    namespace.install("3scale.db", "--no-hooks", workload={"replicas": 0})
    assert namespace.get_object("service", "sidelane-3scale-db")["spec"]["clusterIP"] == "None"


def test_labelled_pod_is_refused_while_injection_is_inactive(namespace):
    namespace.install("web", "--no-hooks", **INJECTING)
    namespace.wait_for_injection(WEB)
    run_kubectl("delete", "mutatingadmissionpolicybinding", f"sidelane.{namespace.name}.web")
    wait_until_in_cluster(
        lambda: "was not injected" in namespace.dry_run_unchecked(WEB).stderr, "a refusal"
    )


def test_helm_warns_of_change_that_injected_pods_cannot_reload(namespace):
    def upgrade_release(**values):
        output = namespace.install("web", "--no-hooks", **INJECTING, **values)
        file = namespace.get_object("configmap", "web-sidelane")["data"]["sidelane.ini"]
        return {"warns": "WARNING" in output, "listens": "0.0.0.0:7471" in file}

    assert upgrade_release() == {"warns": False, "listens": True}
    assert upgrade_release(config=ROUTE, proxy={"log_level": "debug"}) == {
        "warns": False,
        "listens": True,
    }
    assert upgrade_release(config=ROUTE, ports={"peer": 0}) == {"warns": True, "listens": False}


def test_examples_cause_no_warning_under_restricted_pod_security(namespace):
    run_kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/warn=restricted")
    for option, name in (("-k", "kustomize"), ("-f", "two-services.yaml")):
        result = namespace.run_kubectl_unchecked(
            "create", "--dry-run=server", option, ROOT / "deploy/example" / name
        )
        assert (result.returncode, result.stderr) == (0, "")
