"""A client's keepalive tests the backend, across a link and through a fallback."""
import time

import grpc
import pytest

from harness import TIMEOUT, allocate_address
from harness.grpc_service import GrpcClient, GrpcServer
from harness.h2_peer import H2Peer

GRPC = {"protocol": "grpc"}


def make_keepalive_options(timeout_ms):
    return [
        ("grpc.keepalive_time_ms", 500),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


@pytest.fixture(params=["link", "fallback"])
def start_proxies(request, make_pair):
    def start_proxies(backend):
        if request.param == "link":
            return make_pair(backend, route=GRPC)
        proxies = make_pair(backend, route={**GRPC, "fallback": backend.address}, start=False)
        proxies.ingress.start()
        return proxies

    return start_proxies


def test_keepalive_detects_a_frozen_backend(start_proxies, start_listener, close_at_teardown):
    proxies = start_proxies(start_listener())
    client = close_at_teardown(GrpcClient(proxies.address, options=make_keepalive_options(1000)))
    call = client.hang.future(b"", timeout=TIMEOUT)
    server = H2Peer(proxies.backend.accept(), client=False)
    server.expect_event("RequestReceived")
    assert call.code() == grpc.StatusCode.UNAVAILABLE and "keepalive" in call.details()


def test_keepalive_keeps_a_slow_call_and_sends_no_ping(start_proxies, close_at_teardown):
    backend = close_at_teardown(
        GrpcServer(allocate_address(), options=[("grpc.http2.max_ping_strikes", 1)])
    )
    proxies = start_proxies(backend)
    client = close_at_teardown(GrpcClient(proxies.address, options=make_keepalive_options(1500)))
    call = client.hang.future(b"reply", timeout=TIMEOUT)
    time.sleep(3)
    backend.resume_hung_calls.set()
    assert call.result() == b"reply"
