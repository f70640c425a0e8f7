"""Operates the cluster through kubectl and helm, as a user would."""
import json
import subprocess
import urllib.request

import yaml

from harness import ROOT, wait_until

CHART = ROOT / "deploy/chart"
IMAGE = {"repository": "localhost/sidelane", "tag": "test", "pullPolicy": "Never"}
COMMON = {"image": IMAGE, "rdma": {"resource": "rdma/hca"}}
INJECTING = {"workload": {"enabled": False}, "injection": {"enabled": True}}

(REDIS,) = yaml.safe_load((CHART / "values.yaml").read_text())["workload"]["containers"]
REDIS = {**REDIS, "image": "localhost/redis:test"}
IDLE = {**REDIS, "command": ["/bin/busybox", "sleep", "9999"]}

OPENER_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def run_unchecked(*command, text=None):
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=900)


def get_checked_output(result):
    assert result.returncode == 0, result.stderr + result.stdout
    return result.stdout


def run_kubectl(*arguments, text=None):
    return get_checked_output(run_unchecked("kubectl", *arguments, text=text))


def wait_until_in_cluster(condition, description):
    """Polls `condition` every 2 s; a shorter interval starves the emulated node of CPU."""
    return wait_until(condition, description, interval=2)


def format_route(name, listen, extra_keys="", peer="db-sidelane"):
    return f"[route {name}]\nlisten = {listen}\nservice = redis\npeer = {peer}:7471\n{extra_keys}\n"


def make_labelled_pod(name, release, *containers, annotations=None, **spec):
    labels = {"sidelane/inject": release}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels, "annotations": annotations or {}},
        "spec": {"containers": list(containers), **spec},
    }


def get_name(item):
    return item["metadata"]["name"]


def is_ready(pod):
    conditions = {item["type"]: item["status"] for item in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


def count_restarts(pod):
    status = pod["status"]
    containers = status["initContainerStatuses"] + status["containerStatuses"]
    return sum(container["restartCount"] for container in containers)


def get_status(pod):
    with OPENER_WITHOUT_PROXY.open(
        f"http://{pod['status']['podIP']}:9471/status", timeout=60
    ) as reply:
        return json.load(reply)


def get_link_to(server, client):
    """Returns the link from the pod `client` to the pod `server`, or an empty dict."""
    address = f"{server['status']['podIP']}:7471"
    return next((link for link in get_status(client)["links"] if link["address"] == address), {})


def wait_for_rdma(client, *servers):
    wait_until_in_cluster(
        lambda: all(get_link_to(server, client).get("transport") == "rdma" for server in servers),
        "links over rdma",
    )


class Namespace:
    """Has the Secret that the chart needs. close() prints the logs and deletes the pods."""

    def __init__(self, name, level):
        self.name = name
        run_kubectl("create", "namespace", name)
        run_kubectl("label", "namespace", name, f"pod-security.kubernetes.io/enforce={level}")
        self.run_kubectl(
            "create", "secret", "generic", "sidelane", "--from-literal=secret=" + "s" * 32
        )
        wait_until_in_cluster(
            lambda: self.get_object("serviceaccounts")["items"], "a service account"
        )

    def close(self):
        print(self.run_kubectl("get", "pods,events", "-o", "wide"))
        for pod in self.get_object("pods")["items"]:
            logs = self.run_kubectl_unchecked(
                "logs", get_name(pod), "--all-containers", "--prefix", "--tail=30"
            )
            print(logs.stdout)
        self.run_kubectl("delete", "deployments,jobs", "--all")
        self.run_kubectl("delete", "pods", "--all", "--now", "--wait=false")

    def run_kubectl_unchecked(self, *arguments, text=None):
        return run_unchecked("kubectl", "-n", self.name, *arguments, text=text)

    def run_kubectl(self, *arguments, text=None):
        return get_checked_output(self.run_kubectl_unchecked(*arguments, text=text))

    def get_object(self, *arguments):
        return json.loads(self.run_kubectl("get", "-o", "json", *arguments))

    def install_unchecked(self, release, *options, chart=CHART, **values):
        command = ["helm", "upgrade", "--install", "-n", self.name, release, chart, "-f", "-"]
        return run_unchecked(*command, *options, text=json.dumps({**COMMON, **values}))

    def install(self, release, *options, **values):
        """Installs or upgrades `release` and returns Helm's output."""
        return get_checked_output(self.install_unchecked(release, *options, **values))

    def dry_run_unchecked(self, pod):
        options = ["--dry-run=server", "-o", "json", "-f", "-"]
        return self.run_kubectl_unchecked("create", *options, text=json.dumps(pod))

    def dry_run(self, pod):
        """Returns `pod` after admission by the API server."""
        return json.loads(get_checked_output(self.dry_run_unchecked(pod)))

    def wait_for_injection(self, pod):
        """Repeats dry_run() until the sidecar is injected, since policies apply asynchronously."""
        wait_until_in_cluster(
            lambda: "sidelane-config" in self.dry_run_unchecked(pod).stdout, "the policy"
        )
        return self.dry_run(pod)

    def start_injected(self, pod):
        """Returns the pod once it is ready."""
        self.wait_for_injection(pod)
        self.run_kubectl("create", "-f", "-", text=json.dumps(pod))
        wait_until_in_cluster(
            lambda: is_ready(self.get_object("pod", get_name(pod))), f"the pod {get_name(pod)}"
        )
        return self.get_object("pod", get_name(pod))

    def list_pods(self, label):
        return self.get_object("pods", "-l", label)["items"]

    def wait_for_pods(self, label, count=1):
        """Waits until exactly `count` pods have `label` and all are ready, and returns them."""

        def get_ready_pods():
            pods = self.list_pods(label)
            return len(pods) == count and all(map(is_ready, pods)) and pods

        return wait_until_in_cluster(get_ready_pods, f"{count} ready with {label}")

    def exec_in_pod(self, pod, container, *command):
        return self.run_kubectl("exec", get_name(pod), "-c", container, "--", *command)

    def read_log(self, pod):
        return self.run_kubectl("logs", get_name(pod), "-c", "sidelane")
