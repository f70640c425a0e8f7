"""The chart, the Kustomize components and the examples, without a cluster."""
import json
import re
import shutil
import subprocess

import pytest
import yaml

from harness import ROOT, require_program, run_sidelane

CHART = ROOT / "deploy/chart"
LIBRARY = "/sidelane-preload/$PLATFORM/libsidelane-preload.so"
CAPTURE = {"name": "SIDELANE_CAPTURE", "value": "@/sidelane-capture/ranges"}
ROUTE = "[route db]\nlisten = 127.0.0.1:6379\npeer = db:7471\n"
CAPTURING_ROUTE = ROUTE + "capture = 10.96.0.15:6379\n"
NETWORKS = "k8s.v1.cni.cncf.io/networks"
POLICY = "admissionregistration.k8s.io/{}/MutatingAdmissionPolicy"


def run_helm(*arguments, values=None, chart=CHART):
    return subprocess.run(
        [require_program("helm"), *arguments, chart, "-f", "-"],
        text=True,
        input=json.dumps(values or {}),
        capture_output=True,
    )


def parse_objects(result):
    assert result.returncode == 0, result.stderr
    return list(filter(None, yaml.load_all(result.stdout, yaml.CSafeLoader)))


def render_chart(*options, **values):
    return {
        item["kind"]: item
        for item in parse_objects(run_helm("template", "db", *options, values=values))
    }


def get_pod_template(rendered):
    return rendered["Deployment"]["spec"]["template"]


def index_by_name(items):
    return {item["name"]: item for item in items}


def make_container(name="app", **fields):
    return {"name": name, "image": "app:1", **fields}


def check_annotation_file(pod, tmp_path, volume="sidelane-config"):
    """Runs `check` on the ini file that `pod` mounts from its annotations."""
    (item,) = index_by_name(pod["spec"]["volumes"])[volume]["downwardAPI"]["items"]
    annotation = item["fieldRef"]["fieldPath"].split("'")[1]
    (tmp_path / item["path"]).write_text(pod["metadata"]["annotations"][annotation])
    return run_sidelane("check", tmp_path / "sidelane.ini")


def get_canonical_config(config_map, tmp_path):
    (tmp_path / "a.ini").write_text(config_map["data"]["sidelane.ini"])
    result = run_sidelane("check", tmp_path / "a.ini")
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_restricted_native_sidecar(pod):
    sidecar = pod["initContainers"][0]
    assert (sidecar["name"], sidecar["restartPolicy"]) == ("sidelane", "Always")
    assert {"startupProbe", "readinessProbe", "livenessProbe"} <= set(sidecar)
    assert sidecar["lifecycle"]["preStop"]["exec"]["command"][1] == "drain"
    assert "hostNetwork" not in pod
    assert all({"configMap", "secret"} & set(volume) for volume in pod["volumes"])
    for container in pod["initContainers"] + pod["containers"]:
        context = {**pod.get("securityContext", {}), **container["securityContext"]}
        assert context["runAsNonRoot"] and context["allowPrivilegeEscalation"] is False
        assert context["capabilities"] == {"drop": ["ALL"]}
        assert context["seccompProfile"] == {"type": "RuntimeDefault"}


def test_chart_lints_and_has_the_programs_version():
    result = run_helm("lint", "--strict", values={"injection": {"enabled": True}})
    assert result.returncode == 0, result.stdout
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert run_sidelane("--version").stdout.split()[1] == version


def test_defaults_are_a_restricted_native_sidecar(tmp_path):
    rendered = render_chart()
    assert_restricted_native_sidecar(rendered["Deployment"]["spec"]["template"]["spec"])
    assert rendered["Service"]["spec"]["clusterIP"] == "None"
    assert "secret_file" in get_canonical_config(rendered["ConfigMap"], tmp_path)


def test_options_reach_the_pod_the_policy_and_the_file(tmp_path):
    rendered = render_chart(
        rdma={"resource": "rdma/hca", "network": "fabric"},
        hostNetwork=True,
        ipcLock=True,
        shmDirectory="/run/pods",
        injection={"enabled": True},
        credentials={"kind": "certificates"},
        proxy={"max_streams": 2000000, "encrypt": False, "transport": "rdma, tcp"},
    )
    for text in (
        json.dumps(rendered["Deployment"]),
        json.dumps(rendered["MutatingAdmissionPolicy"]),
    ):
        for word in ("rdma/hca", "fabric", "hostNetwork", "IPC_LOCK", "/run/pods"):
            assert word in text
    ini = get_canonical_config(rendered["ConfigMap"], tmp_path)
    for line in (
        "max_streams = 2000000",
        "encrypt = off",
        "transport = rdma, tcp",
        "cert_file",
        "shm_dir",
    ):
        assert line in ini


@pytest.mark.parametrize(
    "namespace, values, cause",
    [
        ("shop", {"hostNetwrok": True}, "hostNetwrok"),
        ("shop", {"ports": {"peer": 70000}}, "peer"),
        ("shop", {"capture": True, "hostNetwork": True}, "whole node"),
        ("kube-system", {"injection": {"enabled": True}}, "system namespace"),
        ("shop", {"injection": {"enabled": True}, "namespaces": ["kube-system"]}, "system"),
        ("shop", {"ports": {"admin": None}}, "admin"),
        ("shop", {"appDelaySeconds": None}, "appDelaySeconds"),
        (
            "shop",
            {"workload": {"podAnnotations": {"sidelane/config": "garbage"}}},
            "sidelane/config, line 1",
        ),
        ("shop", {"config": CAPTURING_ROUTE}, "[route db] has a capture key, but nothing would"),
        (
            "shop",
            {"workload": {"podAnnotations": {"sidelane/config": CAPTURING_ROUTE}}},
            "sidelane/config: [route db] has a capture key",
        ),
        ("shop", {"image": {"digest": "latest"}}, "digest"),
        ("shop", {"rdma": {"claim": "a", "claimTemplate": "b"}}, "not both"),
        ("shop", {"config": "; a\n[servise a]\nbackend = a:1"}, "config, line 2"),
        ("shop", {"config": "[route a]\nlisten = 127.0.0.1:1"}, "[route a] needs listen, and peer"),
    ],
)
def test_bad_values_are_refused(namespace, values, cause):
    result = run_helm("template", "-n", namespace, "db", values=values)
    assert result.returncode != 0 and cause in result.stderr


def test_plain_example(tmp_path):
    items = list(yaml.safe_load_all((ROOT / "deploy/example/two-services.yaml").read_text()))
    assert [item["kind"] for item in items].count("Deployment") == 2
    for item in items:
        if item["kind"] == "Deployment":
            assert_restricted_native_sidecar(item["spec"]["template"]["spec"])
        elif item["kind"] == "ConfigMap":
            assert "redis" in get_canonical_config(item, tmp_path)


@pytest.mark.parametrize(
    "version, apis, outcome",
    [
        ("1.28.0", [], "kubeVersion"),
        ("1.30.0", [], "sidelane.podTemplate"),
        ("1.34.3-eks-1", [], "v1beta1"),
        ("1.34.3", ["apps/v1/Deployment"], "switched off"),
        ("1.35.0", ["apps/v1/Deployment", POLICY.format("v1beta1")], "v1beta1"),
        ("1.36.0", [], "v1"),
    ],
)
def test_injection_api_version_matches_cluster(version, apis, outcome):
    options = [f"--kube-version={version}", *(f"--api-versions={api}" for api in apis)]
    result = run_helm("template", "db", *options, values={"injection": {"enabled": True}})
    if outcome.startswith("v1"):
        rendered = {
            item["apiVersion"] for item in parse_objects(result) if "Mutating" in item["kind"]
        }
        assert rendered == {f"admissionregistration.k8s.io/{outcome}"}
    else:
        assert result.returncode != 0 and outcome in result.stderr


@pytest.mark.parametrize("version", ["1.29.0", "1.30.0", "1.34.0", "1.36.0"])
def test_server_shutdown_waits_for_dns_caches_and_drain_propagation(version):
    rendered = render_chart(f"--kube-version={version}", drainDelaySeconds=40)
    spec = get_pod_template(rendered)["spec"]
    assert_restricted_native_sidecar(spec)
    assert rendered["Deployment"]["spec"]["minReadySeconds"] > 35
    assert spec["terminationGracePeriodSeconds"] == 70
    drain = spec["initContainers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert drain[2:] == ["--after", "40", "127.0.0.1:9471"]
    hook = {"httpGet": {"path": "/drained?delay=0&timeout=65", "port": 9471}}
    assert spec["containers"][0]["lifecycle"] == {"preStop": hook}


@pytest.mark.parametrize(
    "values, hook, grace",
    [
        ({}, "/drained?delay=0&timeout=25", 30),
        ({"appDelaySeconds": 20}, "/drained?delay=20&timeout=25", 45),
        ({"appDelaySeconds": 20, "drainDelaySeconds": 40}, "/drained?delay=20&timeout=65", 85),
        ({"istio": True}, 5, 30),
        ({"istio": True, "appDelaySeconds": 20, "drainDelaySeconds": 40}, 60, 85),
    ],
)
def test_app_delay_extends_termination_grace_period(values, hook, grace):
    spec = get_pod_template(render_chart("--kube-version=1.30.0", **values))["spec"]
    sleep, request = {"sleep": {"seconds": hook}}, {"httpGet": {"path": hook, "port": 9471}}
    expected = sleep if values.get("istio") else request
    assert spec["containers"][0]["lifecycle"] == {"preStop": expected}
    assert spec["terminationGracePeriodSeconds"] == grace


@pytest.mark.parametrize(
    "resources, has_library, expected",
    [
        ({"requests": {"cpu": "50m"}}, False, {"requests": {"cpu": "150m"}}),
        ({"requests": {"cpu": "50m"}}, True, {"requests": {"cpu": "350m"}}),
        (
            {"requests": {"memory": "1Gi"}, "limits": {"memory": "2Gi"}},
            True,
            {"requests": {"memory": f"{1056 << 10}Ki"}, "limits": {"memory": f"{2304 << 10}Ki"}},
        ),
        (
            {"limits": {"cpu": 1, "memory": "1Gi"}},
            False,
            dict.fromkeys(("requests", "limits"), {"cpu": "1500m", "memory": f"{1280 << 10}Ki"}),
        ),
    ],
)
def test_pod_level_resources_cover_the_added_containers(resources, has_library, expected):
    rendered = render_chart(workload={"resources": resources}, preload={"enabled": has_library})
    assert get_pod_template(rendered)["spec"]["resources"] == expected


@pytest.mark.parametrize(
    "release, name",
    [("db", "db-sidelane"), ("3scale", "sidelane-3scale"), ("shop.db", "shop-db-sidelane")],
)
def test_service_name_is_a_dns_label(release, name):
    values = {"certManager": {"issuerRef": {"name": "mesh"}}}
    objects = {
        item["kind"]: item for item in parse_objects(run_helm("template", release, values=values))
    }
    assert objects["Service"]["metadata"]["name"] == name
    assert objects["Certificate"]["spec"]["dnsNames"][0] == name


def test_inherited_preload_is_kept_and_defined_before_references_to_it():
    indirect = {"name": "LD_PRELOAD", "valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}}}
    source = {"configMapRef": {"name": "a"}}
    containers = [
        make_container("indirect", env=[indirect, {"name": "CHILD", "value": "$(LD_PRELOAD)"}]),
        make_container("env-from", envFrom=[source]),
    ]
    values = {"preload": {"enabled": True}, "workload": {"containers": containers}}
    objects = parse_objects(run_helm("template", "db", values=values))
    by_name = {item["metadata"]["name"]: item for item in objects}
    first, second = by_name["db"]["spec"]["template"]["spec"]["containers"]
    assert list(index_by_name(first["env"])) == [
        "SIDELANE_FORMER_PRELOAD",
        "LD_PRELOAD",
        "CHILD",
        "SIDELANE_CAPTURE",
    ]
    assert second["env"] == [{"name": "LD_PRELOAD", "value": f"$(LD_PRELOAD):{LIBRARY}"}, CAPTURE]
    defaults = {"configMapRef": {"name": "db-sidelane-env"}}
    assert (first["envFrom"], second["envFrom"]) == ([defaults], [defaults, source])
    assert by_name["db-sidelane-env"]["data"] == {"LD_PRELOAD": "", "SIDELANE_FORMER_PRELOAD": ""}


@pytest.mark.parametrize(
    "values", [{"capture": True}, {"preload": {"enabled": True}}, {"preload": {"inImage": True}}]
)
def test_capture_key_is_accepted_with_any_way_to_capture(values):
    assert "Deployment" in render_chart(config=CAPTURING_ROUTE, **values)


def assert_reads_ranges_from_sidecar(spec, container):
    sidecar = spec["initContainers"][0]
    path = index_by_name(sidecar["env"])["SIDELANE_CAPTURE_FILE"]["value"]
    assert index_by_name(container["env"])["SIDELANE_CAPTURE"]["value"] == f"@{path}"
    mount = {"name": "sidelane-capture", "mountPath": path.rpartition("/")[0]}
    assert mount in sidecar["volumeMounts"]
    assert {**mount, "readOnly": True} in container["volumeMounts"]
    assert {"name": "sidelane-capture", "emptyDir": {}} in spec["volumes"]


@pytest.mark.parametrize("key", ["enabled", "inImage"])
def test_each_container_with_the_library_gets_the_captured_ranges(key):
    own = {"name": "SIDELANE_CAPTURE", "value": "10.0.0.1:80"}
    workload = {
        "podAnnotations": {"sidelane/preload-skip": "out", "sidelane/preload-by-file": "file"},
        "initContainers": [make_container("init")],
        "containers": [
            *map(make_container, ["app", "file", "out"]),
            make_container("own", env=[own]),
        ],
    }
    spec = get_pod_template(render_chart(preload={key: True}, workload=workload))["spec"]
    containers = index_by_name(spec["initContainers"] + spec["containers"])
    for name in ("init", "app", "file"):
        assert_reads_ranges_from_sidecar(spec, containers[name])
    assert not containers["out"].keys() & {"env", "volumeMounts"}
    assert own in containers["own"]["env"] and CAPTURE not in containers["own"]["env"]
    assert ("LD_PRELOAD" in json.dumps(spec)) == (key == "enabled")


def test_library_gets_no_ranges_if_nftables_captures():
    """With ranges, the library would terminate a Go program that nftables captures."""
    workload = {"containers": [make_container("app")]}
    chart = render_chart(preload={"enabled": True}, capture=True, workload=workload)
    (container,) = get_pod_template(chart)["spec"]["containers"]
    assert list(index_by_name(container["env"])) == ["LD_PRELOAD"]
    assert '"SIDELANE_CAPTURE"' not in json.dumps(chart).replace("\\", "")


def test_network_policy_admits_peers_only_from_the_releases_namespaces():
    rendered = render_chart("-n", "shop", namespaces=["web"], networkPolicy={"enabled": True})
    (source,) = rendered["NetworkPolicy"]["spec"]["ingress"][0]["from"]
    assert source["namespaceSelector"]["matchExpressions"] == [
        {"key": "kubernetes.io/metadata.name", "operator": "In", "values": ["shop", "web"]}
    ]


def test_library_is_preloaded_into_each_selected_container():
    other = {"configMapKeyRef": {"name": "a", "key": "b"}}
    own = {"name": "LD_PRELOAD", "value": "/lib/jemalloc.so"}
    workload = {
        "podAnnotations": {"sidelane/preload-skip": "a, out", "sidelane/preload-by-file": "file"},
        "initContainers": [make_container("init")],
        "containers": [
            make_container("own", env=[own]),
            make_container("indirect", env=[{"name": "LD_PRELOAD", "valueFrom": other}]),
            make_container("out"),
            make_container("file"),
        ],
    }
    spec = get_pod_template(
        render_chart(preload={"enabled": True}, workload=workload, runAsUser=4000)
    )["spec"]
    assert list(index_by_name(spec["initContainers"])) == ["sidelane", "sidelane-preload", "init"]
    rendered = index_by_name(spec["initContainers"] + spec["containers"])
    env = {name: index_by_name(container.get("env", [])) for name, container in rendered.items()}
    assert (
        rendered["sidelane-preload"]["securityContext"] == rendered["sidelane"]["securityContext"]
    )
    assert env["init"]["LD_PRELOAD"]["value"] == LIBRARY
    assert env["own"]["LD_PRELOAD"]["value"] == f"/lib/jemalloc.so:{LIBRARY}"
    assert env["own"]["SIDELANE_UID"]["value"] == "4000"
    assert env["indirect"]["SIDELANE_FORMER_PRELOAD"]["valueFrom"] == other
    assert env["indirect"]["LD_PRELOAD"]["value"] == f"$(SIDELANE_FORMER_PRELOAD):{LIBRARY}"
    assert not env["out"] and "volumeMounts" not in rendered["out"]
    assert "LD_PRELOAD" not in env["file"]
    assert rendered["file"]["volumeMounts"][1]["mountPath"] == "/etc/ld.so.preload"
    directory = rendered["sidelane-preload"]["args"][1]
    assert (
        LIBRARY.startswith(directory)
        and rendered["own"]["volumeMounts"][0]["mountPath"] == directory
    )


def test_a_client_opens_no_peer_port_and_takes_settings_from_annotations(tmp_path, monkeypatch):
    config = ROUTE.replace("db:", "${SIDELANE_DB_HOST:-db}:")
    rendered = render_chart(
        config=config, ipv6=True, extraEnv=[{"name": "POD_NAME", "value": "mine"}]
    )
    sidecar = get_pod_template(rendered)["spec"]["initContainers"][0]
    assert list(index_by_name(sidecar["ports"])) == ["sidelane-admin"]
    assert list(index_by_name(rendered["Service"]["spec"]["ports"])) == ["admin"]
    assert "minReadySeconds" not in rendered["Deployment"]["spec"]
    env = index_by_name(sidecar["env"])
    assert len(env) == len(sidecar["env"]) and env["POD_NAME"]["value"] == "mine"
    source = env["SIDELANE_DB_HOST"]["valueFrom"]["fieldRef"]["fieldPath"]
    assert source == "metadata.annotations['sidelane/db-host']"
    monkeypatch.setenv("SIDELANE_DB_HOST", "other")
    ini = get_canonical_config(rendered["ConfigMap"], tmp_path)
    assert "peer = other:7471" in ini and "admin = [::]:9471" in ini and "]:7471" not in ini


def test_a_pod_can_have_its_own_routes_and_services(tmp_path):
    annotations = {"sidelane/config": "[service own]\nbackend = 127.0.0.1:80"}
    config = f"workers = 3\n{ROUTE}[rdma]\ndscp = 26"
    pod = get_pod_template(render_chart(config=config, workload={"podAnnotations": annotations}))
    ini = check_annotation_file(pod, tmp_path).stdout
    for line in ("listen = 0.0.0.0:7471", "workers = 3", "dscp = 26", "[service own]"):
        assert line in ini
    assert "[route" not in ini
    assert "sidelane-peer" in index_by_name(pod["spec"]["initContainers"][0]["ports"])


def test_pods_roll_only_for_keys_that_cannot_reload():
    reference = run_sidelane("reference").stdout
    listed = re.search(
        r"\$reloading := list (.*) }}", (CHART / "templates/_config.tpl").read_text()
    )
    reloading = json.loads(f"[{listed[1].replace(' ', ',')}]")
    assert set(reloading) <= set(re.findall(r"(?m)^\| `(\w+)`.*Reloads\.", reference))

    before = get_pod_template(render_chart(config=ROUTE))
    two_routes = ROUTE + ROUTE.replace("db]", "b]")
    assert (
        get_pod_template(render_chart(config=two_routes, proxy=dict.fromkeys(reloading, "on")))
        == before
    )
    assert get_pod_template(render_chart(config=ROUTE, proxy={"workers": 2})) != before
    assert get_pod_template(render_chart(config=ROUTE + "[rdma]\ndscp = 26")) != before
    variable = render_chart(config=ROUTE.replace("db:", "${SIDELANE_DB:-db}:"))
    assert get_pod_template(variable)["metadata"] != before["metadata"]
    captures = [
        render_chart(capture=True, config=f"{ROUTE}capture = 192.0.2.{n}:1") for n in (1, 2)
    ]
    assert get_pod_template(captures[0]) != get_pod_template(captures[1])

    sidecar, rules = get_pod_template(captures[0])["spec"]["initContainers"]
    user, group = (str(sidecar["securityContext"][key]) for key in ("runAsUser", "runAsGroup"))
    assert rules["args"][-4:] == ["--uid", user, "--gid", group] and group != user


def test_a_hook_catches_a_bad_key(tmp_path):
    job = render_chart(proxy={"wrokers": 2})["Job"]
    assert job["metadata"]["annotations"]["helm.sh/hook"] == "pre-install,pre-upgrade"
    pod = job["spec"]["template"]
    assert pod["spec"]["containers"][0]["args"] == ["check", "/etc/sidelane/sidelane.ini"]
    assert "sidelane/inject" not in pod["metadata"]["labels"]
    result = check_annotation_file(pod, tmp_path, "check")
    assert result.returncode == 2 and "wrokers" in result.stderr


def test_the_hook_checks_the_shared_file_beside_the_workloads_own(tmp_path):
    workload = {"podAnnotations": {"sidelane/config": ROUTE}}
    pod = render_chart(config=ROUTE + "balanse = first", workload=workload)["Job"]["spec"][
        "template"
    ]
    mounts = [container["volumeMounts"][0]["name"] for container in pod["spec"]["containers"]]
    assert [check_annotation_file(pod, tmp_path, mount).returncode for mount in mounts] == [0, 2]


def test_guaranteed_pod_keeps_qos_class_and_sidecar_requests():
    resources = {"limits": {"cpu": 1, "memory": "1Gi"}}
    resources["requests"] = {"cpu": "1000m", "memory": "1024Mi"}
    rendered = render_chart(
        resources={"requests": {"cpu": 4}},
        workload={"containers": [make_container(resources=resources)]},
    )
    limits = {"cpu": 4, "memory": "256Mi"}
    (sidecar,) = get_pod_template(rendered)["spec"]["initContainers"]
    assert sidecar["resources"] == {"limits": limits, "requests": limits}


def test_each_namespace_has_its_own_identity_also_without_injection():
    names = {
        "dnsNames": ["orders.a.svc", "cart.b.svc", "db.example"],
        "uris": ["spiffe://prod/ns/${POD_NAMESPACE}"],
    }
    values = {"namespaces": ["b"], "certManager": {"issuerRef": {"name": "mesh"}, **names}}
    items = parse_objects(
        run_helm("template", "db", "-n", "a", "--kube-version=1.30.0", values=values)
    )
    a, b = (item["spec"] for item in items if item["kind"] == "Certificate")
    assert (a["uris"], b["uris"]) == (["spiffe://prod/ns/a"], ["spiffe://prod/ns/b"])
    assert (a["dnsNames"][4:], b["dnsNames"][4:]) == (
        ["orders.a.svc", "db.example"],
        ["cart.b.svc"],
    )


def test_the_port_of_a_listen_key_is_the_one_that_is_opened():
    rendered = render_chart(
        proxy={"listen": "0.0.0.0:8000"}, ports={"peer": 7471}, networkPolicy={"enabled": True}
    )
    assert rendered["NetworkPolicy"]["spec"]["ingress"][0]["ports"][0]["port"] == 8000
    assert index_by_name(rendered["Service"]["spec"]["ports"])["peer"]["port"] == 8000


def test_openshift_istio_and_a_guaranteed_pod():
    apis = ("security.openshift.io/v1", "networking.istio.io/v1beta1")
    rendered = render_chart(
        *(f"--api-versions={api}" for api in apis),
        preload={"enabled": True},
        resources={"limits": {"memory": "1Gi"}},
        workload={
            "containers": [make_container(resources={"limits": {"cpu": 2, "memory": "4Gi"}})]
        },
    )
    assert "runAsUser" not in json.dumps(rendered)
    sidecar, preload = get_pod_template(rendered)["spec"]["initContainers"]
    assert "exec" in sidecar["startupProbe"] and "exec" in sidecar["livenessProbe"]
    limits = {"cpu": "500m", "memory": "1Gi"}
    assert sidecar["resources"] == {"limits": limits, "requests": limits}
    assert preload["resources"]["limits"] == preload["resources"]["requests"]


@pytest.mark.parametrize(
    "existing, joined",
    [
        ("storage, ns/fabric", "storage,ns/fabric"),
        ("storage", "storage,ns/fabric"),
        ('[{"name": "storage"}]', '[{"name":"storage"},{"name":"fabric","namespace":"ns"}]'),
    ],
)
def test_rdma_network_is_appended_to_existing_networks(existing, joined):
    rendered = render_chart(
        rdma={"network": "ns/fabric"}, workload={"podAnnotations": {NETWORKS: existing}}
    )
    assert get_pod_template(rendered)["metadata"]["annotations"][NETWORKS] == joined


def test_labels_scheduling_certificates_and_monitoring_options(tmp_path):
    digest, on = "sha256:" + "a" * 64, {"enabled": True}
    scheduling = {"nodeSelector": {"rdma": "yes"}, "tolerations": [{"operator": "Exists"}]}
    values = {
        "commonLabels": {"team": "db"},
        "image": {"digest": digest},
        "imagePullSecrets": [{"name": "registry"}],
        "rdma": {"claimTemplate": "nic"},
        "workload": {**scheduling, "serviceAccountName": "db"},
        "certManager": {"issuerRef": {"name": "mesh", "kind": "ClusterIssuer"}},
        "injection": on,
        "namespaces": ["other"],
        **dict.fromkeys(["podMonitor", "prometheusRule", "dashboard", "networkPolicy"], on),
    }
    items = parse_objects(run_helm("template", "db", "-n", "shop", values=values))
    for item in items:
        labels = item["metadata"]["labels"]
        assert (labels["team"], labels["app.kubernetes.io/name"]) == ("db", "sidelane")
    others = {item["kind"]: item for item in items if item["metadata"].get("namespace") == "other"}
    assert set(others) == {"ConfigMap", "Service", "Certificate", "NetworkPolicy"}
    assert "cert_file" in get_canonical_config(others["ConfigMap"], tmp_path)
    certificate = others["Certificate"]["spec"]
    assert "db-sidelane.other.svc" in certificate["dnsNames"]
    assert {"client auth", "server auth"} <= set(certificate["usages"])
    rules = others["NetworkPolicy"]["spec"]["ingress"]
    assert [rule["ports"][0]["port"] for rule in rules if rule["from"]] == [7471, 9471]

    rendered = {item["kind"]: item for item in items}
    spec = get_pod_template(rendered)["spec"]
    for pod_spec in (spec, rendered["Job"]["spec"]["template"]["spec"]):
        assert {
            **scheduling,
            "imagePullSecrets": [{"name": "registry"}],
        }.items() <= pod_spec.items()
    sidecar, (claim,) = spec["initContainers"][0], spec["resourceClaims"]
    assert spec["serviceAccountName"] == "db" and sidecar["image"].endswith(f"@{digest}")
    assert sidecar["resources"]["claims"] == [{"name": claim["name"]}]
    credentials = index_by_name(spec["volumes"])["sidelane-credentials"]["secret"]
    assert credentials["secretName"] == certificate["secretName"] == "db-sidelane-tls"

    monitor = rendered["PodMonitor"]["spec"]
    assert (
        monitor["selector"]["matchLabels"].items()
        <= get_pod_template(rendered)["metadata"]["labels"].items()
    )
    assert monitor["namespaceSelector"]["matchNames"] == ["shop", "other"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    assert endpoint["honorLabels"] and endpoint["port"] in index_by_name(sidecar["ports"])
    monitoring = ROOT / "deploy/monitoring"
    alerts = yaml.safe_load((monitoring / "alerts.yaml").read_text())
    assert rendered["PrometheusRule"]["spec"] == alerts
    (dashboard,) = [item for item in items if "grafana_dashboard" in item["metadata"]["labels"]]
    assert dashboard["data"]["sidelane.json"] == (monitoring / "dashboard.json").read_text()


def test_umbrella_chart_with_two_aliases_and_own_workload(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/sidelane")
    aliases = [{"name": "sidelane", "version": "*", "alias": name} for name in ("db", "web")]
    chart = {"apiVersion": "v2", "name": "shop", "version": "1.0.0", "dependencies": aliases}
    (tmp_path / "Chart.yaml").write_text(json.dumps(chart))
    (tmp_path / "templates").mkdir()
    manual = (ROOT / "docs/kubernetes.md").read_text()
    (example,) = re.findall(r"```yaml\n# templates/web.yaml\n(.*?)```", manual, re.DOTALL)
    (tmp_path / "templates/web.yaml").write_text(example)
    values = {"web": {"config": ROUTE, "workload": {"enabled": False}}}
    items = parse_objects(
        run_helm("template", "a", "--kube-version=1.30.0", values=values, chart=tmp_path)
    )
    rendered = {(item["kind"], item["metadata"]["name"]): item for item in items}
    assert len(rendered) == len(items)
    for deployment, instance in (("a-db", "a-db"), ("web", "a-web")):
        pod = rendered["Deployment", deployment]["spec"]["template"]
        selector = rendered["Service", f"{instance}-sidelane"]["spec"]["selector"]
        assert selector == {"sidelane/inject": pod["metadata"]["labels"]["sidelane/inject"]}
        assert pod["spec"]["volumes"][0]["configMap"]["name"] == f"{instance}-sidelane"
    assert "route db" in rendered["ConfigMap", "a-web-sidelane"]["data"]["sidelane.ini"]


def test_kustomize_components_match_chart(tmp_path):
    for directory in ("kustomize", "example/kustomize"):
        shutil.copytree(ROOT / "deploy" / directory, tmp_path / directory)
    example = tmp_path / "example/kustomize"
    web = yaml.safe_load((example / "web.yaml").read_text())
    unrelated = {**json.loads(json.dumps(web)), "metadata": {"name": "unrelated"}}
    spec = web["spec"]["template"]["spec"]
    spec["initContainers"] = [make_container("init")]
    spec["containers"].append(make_container("own", env=[{"name": "LD_PRELOAD", "value": "/a.so"}]))
    (example / "web.yaml").write_text(yaml.safe_dump_all([web, unrelated]))
    command = [require_program("kustomize"), "build", example]
    untouched, web = parse_objects(subprocess.run(command, capture_output=True, text=True))
    assert untouched == unrelated

    pod = web["spec"]["template"]
    assert "[route redis]" in check_annotation_file(pod, tmp_path).stdout
    preloads = [container["env"][0]["value"] for container in pod["spec"]["containers"]]
    assert preloads == [f":{LIBRARY}", f"/a.so:{LIBRARY}"]
    image = {"repository": "registry.example/sidelane"}
    chart = render_chart(config=ROUTE, preload={"enabled": True}, image=image)

    def normalize_container(container):
        fields = {key: container[key] for key in container.keys() - {"env", "imagePullPolicy"}}
        return {**fields, "volumeMounts": index_by_name(container.get("volumeMounts", []))}

    expected = [*get_pod_template(chart)["spec"]["initContainers"], make_container("init")]
    actual = pod["spec"]["initContainers"]
    assert list(map(normalize_container, actual)) == list(map(normalize_container, expected))
    for container in pod["spec"]["containers"]:
        assert_reads_ranges_from_sidecar(pod["spec"], container)
    mounts = get_pod_template(chart)["spec"]["containers"][0]["volumeMounts"]
    assert pod["spec"]["containers"][0]["volumeMounts"] == mounts


def test_kustomize_accepts_yaml_and_json_applications(tmp_path):
    shutil.copytree(ROOT / "deploy/kustomize", tmp_path / "kustomize")
    for name, dump in (("a", yaml.safe_dump), ("b", json.dumps)):
        directory = shutil.copytree(ROOT / "deploy/example/kustomize", tmp_path / "example" / name)
        web = yaml.safe_load((directory / "web.yaml").read_text())
        web["metadata"]["name"] = name
        (directory / "web.yaml").write_text(dump(web))
    (tmp_path / "kustomization.yaml").write_text("resources: [example/a, example/b]")
    command = [require_program("kustomize"), "build", tmp_path]
    rendered = parse_objects(subprocess.run(command, capture_output=True, text=True))
    assert [len(item["spec"]["template"]["spec"]["initContainers"]) for item in rendered] == [2, 2]
