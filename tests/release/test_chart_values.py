"""With a release's values, the current chart renders a superset of that release's objects."""
import re
import shutil
import subprocess

import pytest
import yaml

from harness import ROOT, require_program

# Together these override every default.
OVERRIDES = {
    "defaults": {},
    "privileged": {
        "image": {"repository": "registry.example/sidelane", "pullPolicy": "Always"},
        "proxy": {"max_streams": 2000000, "encrypt": False, "transport": "rdma, tcp"},
        "credentials": {"secretName": "mine", "kind": "certificates"},
        "ports": {"peer": 7000, "admin": 9000},
        "resources": {"limits": {"memory": "1Gi"}},
        "rdma": {"resource": "rdma/hca", "network": "fabric"},
        "service": {"publishNotReadyAddresses": True},
        "workload": {
            "replicas": 3,
            "terminationGracePeriodSeconds": 60,
            "podAnnotations": {"team": "db"},
            "volumes": [{"name": "data", "emptyDir": {}}],
            "containers": [{"name": "app", "image": "app:1"}],
        },
        "injection": {"enabled": True},
        "hostNetwork": True,
        "ipcLock": True,
        "shmDirectory": "/run/pods",
    },
    "capture": {
        "capture": True,
        "config": "[route db]\nlisten = 127.0.0.1:15001\ncapture = 10.96.0.15:6379\npeer = db:7471",
        "service": {"enabled": False},
    },
}

# The application's sleep hook became a request that waits for the drain; see CHANGELOG.md.
REPLACED_PATHS = r"/containers\[\]/lifecycle/preStop/sleep = "


def render_chart(tree, files):
    """Returns the objects by kind and name, with the image tag and the version normalized."""
    command = [
        require_program("helm"),
        "template",
        "db",
        tree / "deploy/chart",
        "--set=image.tag=a",
    ]
    command.append("--kube-version=1.34.0")  # supports injection
    result = subprocess.run(
        command + [f"--values={f}" for f in files], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    version = yaml.safe_load((tree / "deploy/chart/Chart.yaml").read_text())["version"]
    items = filter(None, yaml.safe_load_all(result.stdout.replace(version, "VERSION")))
    return {f"{item['kind']} {item['metadata']['name']}": item for item in items}


def find_missing_paths(released, current, path=""):
    """Returns the paths that `released` has and `current` lacks. Additions are allowed."""
    if isinstance(released, dict) and isinstance(current, dict):
        return [
            missing
            for key in released
            for missing in find_missing_paths(released[key], current.get(key), f"{path}/{key}")
        ]
    if isinstance(released, list) and isinstance(current, list) and current:
        best_matches = (
            min((find_missing_paths(item, other, f"{path}[]") for other in current), key=len)
            for item in released
        )
        return [missing for paths in best_matches for missing in paths]
    return [] if released == current else [f"{path} = {released}"]


@pytest.fixture
def assert_same_objects(release, assert_same_config, tmp_path):
    def compare_objects(values):
        (tmp_path / "values.yaml").write_text(values)
        files = [release.tree / "deploy/chart/values.yaml", tmp_path / "values.yaml"]
        released, current = render_chart(release.tree, files), render_chart(ROOT, files)
        ini = [
            objects["ConfigMap db-sidelane"]["data"].pop("sidelane.ini")
            for objects in (released, current)
        ]
        assert_same_config(*ini)
        # A policy's mutations and their variables are CEL text for the pod that the Deployment
        # already covers.
        for item in released.values():
            for key in ("mutations", "variables"):
                item.get("spec", {}).pop(key, None)
        missing = find_missing_paths(released, current)
        assert [path for path in missing if not re.search(REPLACED_PATHS, path)] == []

    return compare_objects


@pytest.mark.parametrize("name", OVERRIDES)
def test_values(assert_same_objects, name):
    assert_same_objects(yaml.safe_dump(OVERRIDES[name]))


def test_upgrade_with_reuse_values(release, tmp_path):
    """`--reuse-values` applies the defaults of the previous chart instead of the new chart's."""
    chart = shutil.copytree(ROOT / "deploy/chart", tmp_path / "deploy/chart")
    shutil.copy(release.tree / "deploy/chart/values.yaml", chart)
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(OVERRIDES["privileged"]))
    files = [release.tree / "deploy/chart/values.yaml", tmp_path / "own.yaml"]
    reused = render_chart(tmp_path, files)
    assert reused == render_chart(ROOT, files)
    released = render_chart(release.tree, files)["Deployment db"]
    assert reused["Deployment db"]["spec"]["selector"] == released["spec"]["selector"]  # immutable


def test_values_in_the_docs(release, assert_same_objects):
    text = "".join(page.read_text() for page in release.tree.glob("docs/*.md"))
    examples = re.findall(r"^helm [^\n]*<<END\n(.*?)^END$", text, re.MULTILINE | re.DOTALL)
    assert examples
    for example in examples:
        assert_same_objects(example)
