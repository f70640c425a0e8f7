"""Connecting a RoCE queue pair blocks for a second in the kernel if the peer ignores ARP."""
import json

from harness import ROOT

TRAFFIC_COMMAND = f"python3 {ROOT}/tests/roce/traffic.py"
SAMPLE_SECONDS = 10  # covers at least one complete rdma attempt
MAX_DELAY_SECONDS = 0.5
MAX_SAMPLES = 6


def count_failed_resolutions(guest):
    names, *cpu_rows = (
        line.split() for line in guest.read("/proc/net/stat/arp_cache").splitlines()
    )
    return sum(int(counts[names.index("res_failed")], 16) for counts in cpu_rows)


def test_arp_timeout_does_not_delay_streams_on_tcp(start_roce_pair, guests):
    """A worker that blocks on ARP delays every sample, while a busy machine delays only some. One
    sample without a delay therefore suffices, provided that it includes an rdma attempt."""
    for guest in guests:
        guest.run("tc qdisc add dev eth1 root netem loss 100%; ip neigh flush dev eth1")
    pair = start_roce_pair(transport="rdma, tcp", expected_transport="tcp")
    samples = []
    for _ in range(MAX_SAMPLES):
        before = sum(map(count_failed_resolutions, guests))
        result = json.loads(pair.client.run(f"{TRAFFIC_COMMAND} tick {pair.port} {SAMPLE_SECONDS}"))
        delay = result["max_gap_seconds"]
        has_tried_rdma = sum(map(count_failed_resolutions, guests)) > before
        samples.append((delay, has_tried_rdma))
        if has_tried_rdma and delay < MAX_DELAY_SECONDS:
            break
    assert has_tried_rdma and delay < MAX_DELAY_SECONDS, samples

    for guest in guests:
        guest.run("tc qdisc del dev eth1 root")
    pair.wait_for_transport("rdma")
