"""Links that use datagram queue pairs."""
import collections

import pytest
from test_fabric_failures import PACKET_LOSS_FAULT, PORT_DOWN_FAULT, fail_over_and_return
from test_traffic import SHARDS_BY_HALF, assert_sent_over_rdma, check_transfer, run_pytest_in_guests

from harness import ROOT

DATAGRAMS = {"queue_pairs": "datagram"}
ADD_PACKET_LOSS = "tc qdisc add dev eth1 root netem loss 1%"
SERVER_ADDRESSES = [f"203.0.113.{index}" for index in range(1, 251)]


def count_queue_pair_types(proxy):
    return collections.Counter(link["queue_pair"] for link in proxy.get_status()["links"])


@pytest.fixture
def server_addresses(guests):
    """Routes all SERVER_ADDRESSES to the server."""
    client, server = guests
    server.run("ip route add local 203.0.113.0/24 dev lo")
    client.run(f"ip route add 203.0.113.0/24 via {server.address}")
    yield SERVER_ADDRESSES
    server.run("ip route del local 203.0.113.0/24 dev lo")
    client.run("ip route del 203.0.113.0/24")


def test_transfer_with_loss_and_rekeys_then_failovers(start_roce_pair):
    pair = start_roce_pair(
        transport="rdma, tcp",
        rdma=DATAGRAMS,
        both={"rekey_after": "256K", "max_probation": "0", "failover_timeout": "1500ms"},
    )
    for guest in (pair.client, pair.server):
        guest.run(ADD_PACKET_LOSS)
    check_transfer(pair, 5_000_000)
    for proxy in pair.proxies:
        assert count_queue_pair_types(proxy) == {"datagram": 1}
        assert proxy.sum_link_counter("failovers") == 0
        assert proxy.sum_link_counter("resends") > 0 and proxy.sum_link_counter("rekeys") > 0
        proxy.guest.run("tc qdisc del dev eth1 root")

    with pair.run_load(bulk_interval=0.15):
        for fault in (PACKET_LOSS_FAULT, PORT_DOWN_FAULT):
            fail_over_and_return(pair, [pair.client], fault, pair.wait_for_progress)
            pair.wait_for_progress()
    assert count_queue_pair_types(pair.ingress) == {"datagram": 1}
    assert pair.ingress.get_status()["routes"][0]["resets"] == {}


def test_many_links_fit_memlock_limit_and_bulk_link_gets_connected_queue_pair(
    start_roce_pair, server_addresses
):
    # No credentials: 250 key exchanges take an emulated guest a minute. The benchmark covers them.
    pair = start_roce_pair(
        addresses=server_addresses, credentials={}, both={"allow_unauthenticated": "on"}
    )
    for proxy in pair.proxies:
        status = proxy.get_status()
        assert status["pinned_bytes"] <= status["pinned_limit_bytes"] == 8 << 20
        assert count_queue_pair_types(proxy)["connected"] >= 10
        assert count_queue_pair_types(proxy)["datagram"] >= 200
        proxy.guest.run(ADD_PACKET_LOSS)

    size = 20000
    # TCP carries the heartbeats
    with assert_sent_over_rdma(pair, size * len(server_addresses), tcp_share=0.5):
        pair.client.run(
            f"python3 {ROOT}/tests/roce/traffic.py parallel {pair.port} 250 {size}", 300
        )
    links = pair.ingress.get_status()["links"]
    assert sum(link["bytes_received"] >= size for link in links) == len(server_addresses)

    # Round robin selects the next link each time, and most links use datagrams.
    was_upgraded = False
    while not was_upgraded:
        before = {link["address"]: link for link in pair.ingress.get_status()["links"]}
        pair.transfer_bytes(3_000_000)
        links = pair.ingress.get_status()["links"]
        busiest_link = max(
            links, key=lambda x: x["bytes_sent"] - before[x["address"]]["bytes_sent"]
        )
        was_upgraded = before[busiest_link["address"]]["queue_pair"] == "datagram"
        assert busiest_link["queue_pair"] == "connected"
    assert pair.ingress.get_status()["routes"][0]["resets"] == {}


def test_stream_and_failover_tests_pass(guests, bytecode_cache):
    modules = "tests/e2e/test_streams.py tests/e2e/test_failover.py"
    run_pytest_in_guests(guests, bytecode_cache, modules, SHARDS_BY_HALF, queue_pairs="datagram")
