"""With the default resume_timeout, streams outlast an outage but not their peer, and those that a
stopping peer never received are retried. tests/sim covers long outages on a virtual clock."""
import signal
import threading

import pytest

from harness import assert_reset, read_exactly, wait_until
from harness.h2_peer import H2Peer, make_request_headers

FAST_FAILOVER = {"failover_timeout": "600ms"}


def assert_connected(client, server):
    for sender, receiver in ((client, server), (server, client)):
        sender.sendall(b"alive")
        assert read_exactly(receiver, 5) == b"alive"


def test_new_stream_falls_back_during_an_outage_and_an_open_one_continues(
    make_pair, start_listener, fault_proxy
):
    fallback = start_listener()
    proxies = make_pair(
        start_listener(),
        via=fault_proxy,
        route={"fallback": fallback.address},
        both={**FAST_FAILOVER, "handshake_timeout": "1s"},
    )
    established = proxies.open_stream()
    assert_connected(*established)
    proxies.fault_proxy.pause_forwarding()
    proxies.ingress.wait_for_links(1, state="resuming")
    assert_connected(proxies.connect(), fallback.accept())
    proxies.fault_proxy.resume_forwarding()
    assert_connected(*established)


def test_peer_that_is_killed_after_a_silence_resets_its_streams(make_pair, start_listener):
    proxies = make_pair(start_listener(), both=FAST_FAILOVER)
    client, server = proxies.open_stream()
    assert_connected(client, server)
    proxies.egress.signal(signal.SIGSTOP)
    proxies.ingress.wait_for_links(1, state="resuming")
    proxies.egress.kill()
    assert assert_reset(client) == b""
    proxies.ingress.wait_for_log("the peer is gone")


@pytest.mark.parametrize("protocol", ["tcp", "http2"])
def test_stopping_peer_has_only_the_streams_that_it_never_received_retried(
    make_pair, start_listener, fault_proxy, protocol
):
    drops_requests = threading.Event()

    def filter_chunk(data, upstream):
        return None if upstream and drops_requests.is_set() else data

    def send_request(path):
        sock = proxies.connect()
        if protocol == "tcp":
            sock.sendall(path.encode())
            return sock
        client = H2Peer(sock)
        client.open_stream(make_request_headers(path))
        return client

    def assert_request(listener, path):
        sock = listener.accept()
        if protocol == "tcp":
            assert read_exactly(sock, len(path)) == path.encode()
        else:
            request = H2Peer(sock, client=False).expect_event("RequestReceived")
            assert dict(request.headers)[":path"] == path

    fallback = start_listener()
    proxies = make_pair(
        start_listener(),
        via=lambda target: fault_proxy(target, tamper=filter_chunk),
        route={"protocol": protocol, "fallback": fallback.address},
        both={"failover_timeout": "1m"},
    )
    send_request("/delivered")
    assert_request(proxies.backend, "/delivered")
    drops_requests.set()
    send_request("/lost")
    wait_until(lambda: proxies.ingress.get_links()[0]["streams"] == 2, "both streams on the link")
    proxies.egress.stop()

    assert_request(fallback, "/lost")
    wait_until(lambda: proxies.ingress.get_route()["resets"] == {"link_lost": 1}, "one reset")
    route = proxies.ingress.get_route()
    assert route["retries"] == route["fallbacks"] == 1
