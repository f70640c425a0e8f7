"""Streams are listed and terminated when the peer runs a release."""
import grpc
import pytest

from harness import TIMEOUT, allocate_address, assert_reset, read_exactly
from harness.grpc_service import GrpcClient, GrpcServer


@pytest.fixture(params=["ingress", "egress"])
def start_pair(request, make_mixed_pair):
    """start_pair(backend, ...) returns the pair and its proxy that runs the current program."""

    def start_pair(backend, **options):
        proxies = make_mixed_pair(request.param, backend, **options)
        return proxies, proxies.egress if request.param == "ingress" else proxies.ingress

    return start_pair


def terminate_stream(proxy, stream):
    assert proxy.query_admin(f"/streams/end?id={stream['id']}", "POST")[0] == 200


def test_terminating_a_stream_resets_both_ends(start_pair, start_listener):
    proxies, current = start_pair(start_listener())
    unrelated_stream, (client, server) = proxies.open_stream(), proxies.open_stream()
    client.sendall(b"a")
    assert read_exactly(server, 1) == b"a"
    stream = current.wait_for_stream(waits_for="backend_send")
    assert stream["client"] == "%s:%d" % client.getsockname()
    for proxy in (proxies.ingress, proxies.egress):
        assert proxy.wait_for_stream(id=stream["id"])["client"] == stream["client"]
    terminate_stream(current, stream)
    assert_reset(client)
    assert_reset(server)
    unrelated_stream[0].sendall(b"b")
    assert read_exactly(unrelated_stream[1], 1) == b"b"


def test_terminating_a_call_cancels_both_ends(start_pair, close_at_teardown):
    server = close_at_teardown(GrpcServer(allocate_address()))
    proxies, current = start_pair(server, route={"protocol": "grpc"})
    call = close_at_teardown(GrpcClient(proxies.address)).hang.future(b"", timeout=TIMEOUT)
    assert server.hang_started.acquire(timeout=TIMEOUT)
    terminate_stream(current, current.wait_for_stream(method="/test.Service/Hang"))
    assert call.code() == grpc.StatusCode.CANCELLED
    assert server.hang_ended.acquire(timeout=TIMEOUT)
