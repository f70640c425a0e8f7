"""`sidelane doctor` without an RDMA device. tests/roce/test_doctor.py covers the rest."""
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import allocate_address, render_ini, run_sidelane
from harness.certificates import CertificateAuthority, write_secret

WEB, DB = "spiffe://prod/ns/shop/sa/web", "db.prod.test"


@pytest.fixture
def run_doctor(tmp_path):
    """run_doctor(config, *flags) runs the command with a nonexistent RDMA device."""

    def run_with_config(config, *flags):
        path = tmp_path / "doctor.ini"
        path.write_text(render_ini({**config, "rdma": {"device": "absent0"}}))
        result = run_sidelane("doctor", *flags, path)
        assert result.returncode == 1 and result.stderr == ""
        return json.loads(result.stdout) if flags else result.stdout

    return run_with_config


@pytest.fixture
def start_peer(spawn_proxy, start_server):
    def start_peer(name="egress", **keys):
        proxy = {"listen": allocate_address(), "name": name, **keys}
        return spawn_proxy(
            "egress", {"proxy": proxy, "service app": {"backend": start_server().address}}
        )

    return start_peer


def make_route(address):
    return {"listen": allocate_address(), "peer": address}


def test_reports_missing_rdma_device_and_continues(run_doctor):
    lines = run_doctor({}).splitlines()
    assert lines[0].startswith("note credentials: none")
    assert lines[1].startswith("ok   shm: ")
    assert lines[2].startswith("FAIL no RDMA device")
    assert lines[3].startswith("RDMA will not work")


def test_measures_each_peer_once_without_contacting_backends(run_doctor, start_peer, tmp_path):
    authority = CertificateAuthority(tmp_path, "ca")
    egress = start_peer(name='a "quoted" name', **authority.issue("db", DB))
    routes = {f"route {name}": make_route(egress.listen) for name in ("app", "other")}
    report = run_doctor({"proxy": authority.issue("web", WEB), **routes}, "--json")

    assert report["credentials"]["works"] and report["credentials"]["certificate_expires"]
    assert report["shm"]["works"] and not report["rdma_works"]
    assert "no RDMA device" in report["rdma"]["failure"]
    (peer_report,) = report["peers"]
    assert peer_report["name"] == 'a "quoted" name' and DB in peer_report["identity"]
    for transport, encrypted in (("shm", False), ("tcp", True)):
        link_test = peer_report[transport]
        assert link_test["works"] and link_test["encrypted"] == encrypted
        assert link_test["round_trip_ns"] > 0 and link_test["bytes_per_second"] > 0
    assert egress.get_service()["streams_total"] == 0


def test_reports_missing_and_denied_services(run_doctor, spawn_proxy, start_server, tmp_path):
    authority, server = CertificateAuthority(tmp_path, "ca"), start_server()
    egress = spawn_proxy(
        "egress",
        {
            "proxy": {
                "listen": allocate_address(),
                "transport": "tcp",
                **authority.issue("db", DB),
            },
            "service app": {"backend": server.address, "allow": WEB},
            "service private": {"backend": server.address, "allow": "other.test"},
        },
    )
    routes = {f"route {name}": make_route(egress.listen) for name in ("app", "private", "typo")}
    config = {"proxy": authority.issue("web", WEB), **routes}
    assert [
        (item["route"], item["result"]) for item in run_doctor(config, "--json")["services"]
    ] == [
        ("app", "offered"),
        ("private", "denied"),
        ("typo", "missing"),
    ]
    text = run_doctor(config)
    assert f"ok   route app, peer {egress.listen}: offers service 'app'\n" in text
    assert f"FAIL route private, peer {egress.listen}: service 'private' does not allow" in text
    assert f"FAIL route typo, peer {egress.listen}: unknown service 'typo'; set " in text
    assert text.endswith("A peer lacks or denies the service of a route.\n")
    assert server.accepted == []
    assert egress.get_metric("service_resets_total") == egress.get_metric("unserved_total") == 0


def test_peer_port_route_is_checked_for_single_addresses(run_doctor, start_peer):
    host, port = start_peer(transport="tcp").listen.split(":")
    route = {"listen": allocate_address(), "capture": [f"{host}:80", "127.1.0.0/16:80"]}
    report = run_doctor({"route typo": {**route, "peer_port": port}}, "--json")
    assert [(item["address"], item["result"]) for item in report["services"]] == [
        (f"{host}:{port}", "missing"),
        ("127.1.0.0/16", "undetermined"),
    ]


def test_distinguishes_causes_of_peer_failures(run_doctor, start_peer, tmp_path):
    egress = start_peer(secret_file=write_secret(tmp_path / "remote"))
    absent = allocate_address()
    routes = {"route untrusted": make_route(egress.listen), "route absent": make_route(absent)}
    text = run_doctor({"proxy": {"secret_file": write_secret(tmp_path / "local")}, **routes})
    untrusted_line, absent_line = [
        line for line in text.splitlines() if line.startswith("FAIL route")
    ]
    assert f"route untrusted, peer {egress.listen}" in untrusted_line and "secret" in untrusted_line
    assert f"route absent, peer {absent}" in absent_line and "Connection refused" in absent_line


def test_transport_that_peer_omits_is_only_a_note(run_doctor, start_peer):
    text = run_doctor({"route app": make_route(start_peer(transport="tcp").listen)})
    assert "note route app" in text and "shm: not in the peer's transport list" in text
    assert ": tcp  round trip" in text


def test_retries_and_reports_first_attempt_failure(run_doctor, start_peer, world_readable_path):
    directory = world_readable_path / "shm"  # short enough for shm_dir
    egress = start_peer(shm_dir=directory)
    config = {"proxy": {"shm_dir": directory / "late"}, "route app": make_route(egress.listen)}
    with ThreadPoolExecutor() as pool:
        report = pool.submit(run_doctor, config, "--json")
        egress.wait_for_log("shm is not available")
        directory.mkdir(exist_ok=True)
        (directory / "late").symlink_to(directory)
    (peer_report,) = report.result()["peers"]
    assert peer_report["shm"]["works"] and "late" in peer_report["shm"]["first_attempt_failure"]
    assert peer_report["tcp"]["works"] and peer_report["tcp"]["first_attempt_failure"] is None


def test_failed_shm_test_causes_no_warning_at_the_peer(run_doctor, start_peer, world_readable_path):
    egress = start_peer(shm_dir=world_readable_path / "peer")
    config = {
        "proxy": {"shm_dir": world_readable_path / "doctor"},
        "route app": make_route(egress.listen),
    }
    (peer_report,) = run_doctor(config, "--json")["peers"]
    assert peer_report["tcp"]["works"] and not peer_report["shm"]["works"]
    assert "no usable transport" in egress.log and "warning" not in egress.log


def test_each_failed_link_test_names_its_transport_once(run_doctor, start_peer):
    egress = start_peer(transport="tcp")
    egress.query_admin("/drain", method="POST")
    egress.wait_for_log("draining")
    shm, tcp = run_doctor({"route app": make_route(egress.listen)}).splitlines()[4:6]
    assert f"{egress.listen}: shm: not in the peer's" in shm and f"{egress.listen}: tcp: " in tcp


def test_unknown_option_is_not_parsed_as_file():
    result = run_sidelane("doctor", "--jsn")
    assert result.returncode == 2 and "invalid option '--jsn'" in result.stderr


def test_reports_unusable_shm_dir(run_doctor):
    report = run_doctor({"proxy": {"shm_dir": "/proc/absent"}}, "--json")
    assert not report["shm"]["works"] and "/proc/absent" in report["shm"]["failure"]
