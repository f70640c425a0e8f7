"""Streams survive the failure of a transport or TCP connection, but not that of their peer."""
import signal
import time

import pytest

from harness import (
    Load,
    allocate_address,
    assert_echoes,
    assert_reset,
    break_shared_memory,
    wait_until,
)

FAST_FAILOVER = {"failover_timeout": "1s", "resume_timeout": "10m"}


def sum_link_counter(proxy, counter):
    return sum(link[counter] for link in proxy.get_links())


def test_shm_fails_over_to_tcp_and_returns(make_pair, start_server, workers):
    proxies = make_pair(start_server(), "shm, tcp", workers)
    proxies.wait_until_up("shm")
    descriptor_count = proxies.ingress.count_descriptors()
    with Load(proxies.address) as load:
        for round_number in range(1, 4):
            break_shared_memory(proxies.ingress)
            wait_until(
                lambda: sum_link_counter(proxies.ingress, "returns") == round_number * workers,
                "the return to shm",
            )
            proxies.wait_until_up("shm")
            load.wait_for_progress()
    assert (
        sum_link_counter(proxies.ingress, "failovers")
        == sum_link_counter(proxies.egress, "failovers")
        == 3 * workers
    )
    proxies.ingress.wait_for_log(r"failed over to tcp \(shm: .+\)")
    proxies.egress.wait_for_log("returned to shm")
    wait_until(
        lambda: proxies.ingress.count_descriptors() <= descriptor_count, "descriptors to be closed"
    )


def test_reset_tcp_connection_is_resumed(make_parametrized_pair, start_server, fault_proxy):
    proxies = make_parametrized_pair(start_server(), via=fault_proxy)
    with Load(proxies.address) as load:
        for round_number in range(1, 6):
            proxies.fault_proxy.reset_connections()
            wait_until(
                lambda: sum_link_counter(proxies.ingress, "resumes")
                >= round_number * proxies.workers,
                "a resume",
            )
            load.wait_for_progress()
    assert len(proxies.egress.get_links()) == proxies.workers
    assert proxies.ingress.get_route()["resets"] == {}
    if proxies.transport != "tcp":
        assert sum_link_counter(proxies.ingress, "failovers") == 0


def test_link_survives_middlebox_reset_and_brief_outage(make_pair, start_server, fault_proxy):
    proxies = make_pair(start_server(), via=fault_proxy, both={"failover_timeout": "30s"})
    with Load(proxies.address):
        proxies.fault_proxy.close()
        proxies.ingress.wait_for_log("Connection refused")
        time.sleep(0.5)
        fault_proxy(proxies.egress.listen, proxies.fault_proxy.address)


def test_silent_tcp_connection_is_replaced(make_pair, start_server, fault_proxy, workers):
    proxies = make_pair(start_server(), "tcp", workers, via=fault_proxy, both=FAST_FAILOVER)
    with Load(proxies.address):
        proxies.fault_proxy.pause_forwarding()
        proxies.ingress.wait_for_links(workers, state="resuming", transport=None)
        waiting = proxies.connect()
        proxies.fault_proxy.resume_forwarding()
        assert_echoes(waiting)
    proxies.ingress.wait_for_log("tcp failed: silent for 1000 ms")


def test_stopped_peer_keeps_streams_within_resume_timeout(make_parametrized_pair, start_server):
    proxies = make_parametrized_pair(start_server(), both=FAST_FAILOVER)
    for stopped, other in ((proxies.egress, proxies.ingress), (proxies.ingress, proxies.egress)):
        with Load(proxies.address):
            stopped.signal(signal.SIGSTOP)
            other.wait_for_links(proxies.workers, state="resuming")
            stopped.signal(signal.SIGCONT)
        proxies.wait_until_up()


def test_stopped_peer_loses_streams_after_resume_timeout(make_parametrized_pair, start_listener):
    proxies = make_parametrized_pair(start_listener(), both={"resume_timeout": "2s"})
    client, server = proxies.open_stream()
    proxies.egress.signal(signal.SIGSTOP)
    start_time = time.monotonic()
    assert assert_reset(client) == b""
    assert time.monotonic() - start_time > 1
    proxies.ingress.wait_for_log("resume_timeout")
    proxies.egress.signal(signal.SIGCONT)
    assert assert_reset(server) == b""


def test_restarted_peer_behind_middlebox_resets_old_streams(make_pair, start_listener, fault_proxy):
    proxies = make_pair(start_listener(), via=fault_proxy, both={"resume_timeout": "10m"})
    client, _ = proxies.open_stream()
    proxies.egress.kill()
    proxies.egress.start()
    assert assert_reset(client) == b""
    proxies.ingress.wait_for_log("the peer has restarted")


def test_peers_can_have_different_timeouts(make_parametrized_pair, start_server):
    long_timeouts = {"failover_timeout": "10m", "resume_timeout": "10m"}
    proxies = make_parametrized_pair(
        start_server(), ingress=long_timeouts, egress={"failover_timeout": "3s"}
    )
    time.sleep(3.5)
    assert_echoes(proxies.connect())
    assert (
        sum_link_counter(proxies.ingress, "resumes")
        == sum_link_counter(proxies.egress, "failovers")
        == 0
    )


@pytest.mark.parametrize("trigger", ["reload", "stop"])
def test_unused_link_is_resumed_before_it_is_closed(make_pair, start_server, fault_proxy, trigger):
    """Without CLOSE, a responder whose last frames are unacked would wait for resume_timeout."""
    timeouts = {"failover_timeout": "30s", "drain_timeout": "30s"}
    proxies = make_pair(start_server(), "tcp", via=fault_proxy, both=timeouts)
    proxies.egress.wait_for_links(state="up")
    proxies.ingress.wait_for_links(state="up")
    middlebox = proxies.fault_proxy
    middlebox.refusing = True
    middlebox.reset_connections()
    proxies.ingress.wait_for_log("tcp failed")
    if trigger == "reload":
        proxies.ingress.config["route app"]["peer"] = allocate_address()
        proxies.ingress.reload()
    else:
        proxies.ingress.signal(signal.SIGTERM)
    expected_count = middlebox.connection_count + 5
    wait_until(lambda: middlebox.connection_count >= expected_count, "further redials")
    middlebox.refusing = False
    proxies.egress.wait_for_log("ended: closed by the peer")
    if trigger == "stop":
        assert proxies.ingress.wait() == 0
