"""`sidelane doctor` distinguishes the causes of failure on a real device."""
import json

import pytest

from lab import UNPRIVILEGED_PREFIX

DOCTOR = f"{UNPRIVILEGED_PREFIX} /run/sidelane doctor"


def make_command_that_hides(*directories):
    mounts = "".join(f"mount -t tmpfs none {directory}; " for directory in directories)
    return f"unshare -m sh -c '{mounts}{DOCTOR}'"


@pytest.mark.parametrize(
    "command, repair, cause, hint",
    [
        (
            make_command_that_hides("/sys/class", "/dev"),
            "",
            "no RDMA device",
            "load the device's driver",
        ),
        (make_command_that_hides("/dev/infiniband"), "", "may not be opened", "device plugin"),
        (
            f"chmod 600 /dev/infiniband/uverbs0; {DOCTOR}",
            "chmod 666 /dev/infiniband/uverbs0",
            "may not be opened",
            "let this user",
        ),
        (
            make_command_that_hides("/etc/libibverbs.d"),
            "",
            "provider is missing",
            "ibverbs-providers",
        ),
        (f"ip link set eth1 down; {DOCTOR}", "ip link set eth1 up", "port 1 is down", "cable"),
        (
            f"ip addr del 198.51.100.1/24 dev eth1; sleep 1; {DOCTOR}",
            "ip addr add 198.51.100.1/24 dev eth1",
            "no usable GID",
            "IP address",
        ),
        (DOCTOR.replace("8388608", "65536"), "", "too little lockable memory", "may lock 64 KiB"),
    ],
    ids=["device", "node", "permission", "provider", "port", "gid", "memlock"],
)
def test_each_cause_has_a_hint(guests, command, repair, cause, hint):
    status, output = guests[0].run_unchecked(command)
    guests[0].run(repair)
    assert status == 1 and cause in output and hint in output, output


def test_unreachable_peer_is_not_reported_as_rdma_failure(guests):
    path = guests[0].write("absent.ini", "[route a]\nlisten = 127.0.0.1:2000\npeer = 127.0.0.1:1\n")
    status, output = guests[0].run_unchecked(f"{DOCTOR} {path}")
    assert status == 1 and "a peer was unreachable" in output, output


def test_report_has_device_probe_sizes_and_both_transports(start_roce_pair):
    pair = start_roce_pair(transport="rdma, tcp", rdma={"dscp": 26})
    report = json.loads(pair.client.run(f"{DOCTOR} --json {pair.ingress.path}"))
    (peer,) = report["peers"]
    device = peer["rdma"]["card"]
    assert report["rdma_works"] and report["rdma"]["card"]["device"] == "rxe0"
    assert (device["fabric"], device["provider"], device["mtu"], device["dscp"]) == (
        "roce",
        "rxe",
        4096,
        26,
    )
    assert device["provider_version"][0].isdigit() and device["speed_mbit"] > 0
    assert peer["rdma"]["shapes"] == [
        "inline",
        "one packet",
        "one slot",
        "several slots",
        "one-sided write",
    ]
    for link_test in (peer["rdma"], peer["tcp"]):
        assert link_test["round_trip_ns"] > 0 and link_test["bytes_per_second"] > 0


def test_only_link_test_detects_active_port_that_drops_packets(start_roce_pair):
    pair = start_roce_pair()
    assert "GID 1 (198.51.100.1)" in pair.client.run(DOCTOR)
    pair.server.run("tc qdisc add dev eth1 root netem loss 100%")
    assert pair.client.run_unchecked(DOCTOR)[0] == 0
    status, output = pair.client.run_unchecked(f"{DOCTOR} {pair.ingress.path}")
    assert status == 1 and "FAIL route app, peer 192.0.2.2:7471" in output, output
