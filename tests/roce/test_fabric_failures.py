"""Streams survive failures of the RDMA fabric."""
import signal
import time

from harness import ROOT, TIMEOUT
from host import wait_until

PACKET_LOSS_FAULT = "tc qdisc add dev eth1 root netem loss 100%", "tc qdisc del dev eth1 root"
PORT_DOWN_FAULT = "ip link set eth1 down", "ip link set eth1 up"
GRPC_COMMAND = f"python3 {ROOT}/tests/harness/grpc_service.py"


def fail_over_and_return(pair, guests, fault, while_down):
    """Injects and repairs `fault`. Returns the seconds that the failover and the return took."""

    def run_and_wait_for_transport(command, transport):
        for guest in guests:
            guest.run(command)
        start_time = time.monotonic()
        pair.wait_for_transport(transport)
        return time.monotonic() - start_time

    failover_seconds = run_and_wait_for_transport(fault[0], "tcp")
    while_down()
    return failover_seconds, run_and_wait_for_transport(fault[1], "rdma")


def wait_for_resource_usage(pair, expected):
    wait_until(
        lambda: [proxy.get_resource_usage() for proxy in pair.proxies] == expected,
        f"the resources to be {expected} again",
        TIMEOUT,
    )


def test_twenty_failovers_and_peer_kills_leak_nothing(start_roce_pair):
    pair = start_roce_pair(
        transport="rdma, tcp", both={"max_probation": "0", "failover_timeout": "1500ms"}
    )
    client, server = pair.client, pair.server
    faults = [
        ([client, server], PACKET_LOSS_FAULT),
        ([client], PORT_DOWN_FAULT),
        ([server], PACKET_LOSS_FAULT),
        ([server], PORT_DOWN_FAULT),
        ([client], PACKET_LOSS_FAULT),
    ]
    idle = [proxy.get_resource_usage() for proxy in pair.proxies]
    with pair.run_load(bulk_interval=0.15):
        for guests, fault in faults * 4:
            seconds = fail_over_and_return(pair, guests, fault, pair.wait_for_progress)
            print("%s: failover in %.1f s, return in %.1f s" % (fault[0], *seconds))
            pair.wait_for_progress()
    for proxy in pair.proxies:
        assert proxy.sum_link_counter("failovers") >= 20 and proxy.sum_link_counter("returns") >= 20
        assert "the port went down" in proxy.log and "returned to rdma" in proxy.log
    assert pair.ingress.get_status()["routes"][0]["resets"] == {}
    wait_for_resource_usage(pair, idle)

    for killed, survivor in (pair.proxies, pair.proxies[::-1]):
        lost_count = survivor.log.count("link_lost")
        sender_pid = client.start(f"socat OPEN:/dev/zero TCP:127.0.0.1:{pair.port}", "flood.log")
        pair.wait_for_progress()
        killed.stop(signal.SIGKILL)
        assert client.stop(sender_pid, 0) == 1
        wait_until(
            lambda: survivor.log.count("link_lost") > lost_count, "the survivor to reset the stream"
        )
        killed.start()
        pair.wait_for_transport("rdma")
        pair.transfer_bytes(100000)
    wait_for_resource_usage(pair, idle)


def test_rdma_only_streams_wait_for_recovery(start_roce_pair):
    pair = start_roce_pair(workers=2, both={"encrypt": "off", "resume_timeout": "60s"})
    with pair.run_load():
        pair.client.run(PORT_DOWN_FAULT[0])
        wait_until(
            lambda: {link["state"] for link in pair.ingress.get_status()["links"]} == {"resuming"},
            "the links to enter the state resuming",
        )
        pair.client.run(PORT_DOWN_FAULT[1])
        pair.wait_for_progress()


def test_grpc_calls_survive_failover(start_roce_pair, guests):
    client, server = guests
    backend = server.start(f"{GRPC_COMMAND} serve 127.0.0.1:50051", "grpc.log")
    server.wait_until_listening(50051)
    pair = start_roce_pair(backend=50051, transport="rdma, tcp", route={"protocol": "grpc"})
    client_pid = client.start(
        f"{GRPC_COMMAND} call 127.0.0.1:{pair.port} {client.directory}/stop", "grpc.log"
    )
    wait_until(lambda: "all call types passed" in client.read("grpc.log"), "the calls")
    pair.wait_for_progress(10000)
    fail_over_and_return(pair, guests, PACKET_LOSS_FAULT, lambda: pair.wait_for_progress(10000))
    pair.wait_for_progress(10000)
    client.write("stop", "")
    assert client.stop(client_pid, 0) == 0, client.read("grpc.log")
    server.stop(backend)


def test_low_memlock_limit_falls_back_to_tcp_and_reports_reason(start_roce_pair):
    pair = start_roce_pair(
        transport="rdma, tcp",
        expected_transport="tcp",
        user="prlimit --memlock=65536 setpriv " "--reuid 65534 --regid 65534 --clear-groups",
    )
    pair.transfer_bytes(100000)
    assert (
        "too little lockable memory: a link needs" in pair.egress.get_status()["links"][0]["reason"]
    )
    assert pair.ingress.get_status()["pinned_bytes"] == 0
