"""The proxy on iWARP, which requires the RDMA connection manager."""
import pytest
from test_fabric_failures import (
    PACKET_LOSS_FAULT,
    PORT_DOWN_FAULT,
    fail_over_and_return,
    wait_for_resource_usage,
)
from test_traffic import SHARDS_BY_HALF, UNENCRYPTED, check_transfer, run_pytest_in_guests


@pytest.fixture
def fabric():
    return "iwarp"


def assert_on_iwarp(pair):
    for proxy in pair.proxies:
        (link,) = proxy.get_status()["links"]
        assert (link["transport"], link["fabric"]) == ("rdma", "iwarp")


def test_bulk_transfer_uses_rdma_interface(start_roce_pair):
    pair = start_roce_pair(both=UNENCRYPTED)
    assert_on_iwarp(pair)
    check_transfer(pair, 10_000_000)
    assert all(proxy.sum_link_counter("bulk_bytes") > 0 for proxy in pair.proxies)


def test_failovers_and_returns_lose_and_leak_nothing(start_roce_pair):
    pair = start_roce_pair(transport="rdma, tcp", both={"max_probation": "0"})
    idle = [proxy.get_resource_usage() for proxy in pair.proxies]
    with pair.run_load(bulk_interval=0.15):
        for fault in (PACKET_LOSS_FAULT, PORT_DOWN_FAULT):
            fail_over_and_return(pair, [pair.client], fault, pair.wait_for_progress)
            pair.wait_for_progress()
    assert_on_iwarp(pair)
    for proxy in pair.proxies:
        assert proxy.sum_link_counter("failovers") >= 2 and proxy.sum_link_counter("returns") >= 2
    assert pair.ingress.get_status()["routes"][0]["resets"] == {}
    wait_for_resource_usage(pair, idle)


def test_stream_tests_pass(guests, bytecode_cache):
    run_pytest_in_guests(guests, bytecode_cache, "tests/e2e/test_streams.py", SHARDS_BY_HALF)
