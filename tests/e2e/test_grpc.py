"""A grpcio client and server through the proxies, with one stream per call."""
import collections
import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness import TIMEOUT, allocate_address, make_payload, wait_until
from harness.certificates import CertificateAuthority
from harness.grpc_service import GrpcClient, GrpcServer

GRPC = {"protocol": "grpc"}
Code = grpc.StatusCode


@pytest.fixture
def start_backend(close_at_teardown):
    return lambda **options: close_at_teardown(GrpcServer(allocate_address(), **options))


@pytest.fixture
def connect_client(close_at_teardown):
    return lambda address, **options: close_at_teardown(GrpcClient(address, **options))


@pytest.fixture
def start_streaming_call():
    """start_streaming_call(client) keeps one bidirectional call active until the test ends."""
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        calls = []
        yield lambda client: calls.append(pool.submit(client.stream_until, stop.is_set))
        stop.set()
        assert all(call.result(TIMEOUT) > 0 for call in calls)


def get_call_error(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **{"timeout": TIMEOUT, **options})
    return caught.value.code(), caught.value.details()


def wait_until_calls_end(proxies):
    wait_until(lambda: proxies.count_streams() == (0, 0), "all calls to end")


@pytest.mark.parametrize("protocol", ["grpc", "tcp"])
def test_all_call_types_and_large_messages(
    make_parametrized_pair, start_backend, connect_client, protocol
):
    proxies = make_parametrized_pair(start_backend(), route={"protocol": protocol})
    client = connect_client(proxies.address)
    client.check_all_call_types(TIMEOUT)
    large = make_payload(20 << 20)
    assert client.echo(large, timeout=TIMEOUT) == large
    assert proxies.ingress.get_route()["streams_total"] == (5 if protocol == "grpc" else 1)


def test_metadata_keeps_order_repeats_and_binary_values(make_pair, start_backend, connect_client):
    client = connect_client(make_pair(start_backend(), route=GRPC).address)
    metadata = [
        ("x-b", "2"),
        ("x-a", "1"),
        ("x-b", "3"),
        ("x-key-bin", bytes(range(256))),
        ("x-empty", ""),
        *((f"x-large-{i}", "~" * 24000) for i in range(4)),
    ]
    _, call = client.mirror.with_call(b"", metadata=metadata, timeout=TIMEOUT)
    for returned in (call.initial_metadata(), call.trailing_metadata()):
        assert [tuple(pair) for pair in returned if pair[0].startswith("x-")] == metadata


@pytest.mark.parametrize("side", ["ingress", "egress"])
@pytest.mark.parametrize("size", [20000, 200000])
def test_oversized_metadata_fails_only_that_call(
    make_pair, start_backend, connect_client, start_streaming_call, side, size
):
    client = connect_client(
        make_pair(start_backend(), route=GRPC, **{side: {"max_header_size": "16K"}}).address
    )
    start_streaming_call(client)
    code, details = get_call_error(client.mirror, b"", metadata=[("x-large", "a" * size)])
    assert code == Code.RESOURCE_EXHAUSTED and "max_header_size" in details
    assert client.echo(b"next", timeout=TIMEOUT) == b"next"


def test_early_reply_to_a_large_upload_keeps_its_status(
    make_parametrized_pair, start_backend, connect_client
):
    proxies = make_parametrized_pair(start_backend(), route=GRPC)
    client = connect_client(proxies.address)
    for _ in range(10):
        assert get_call_error(client.refuse, itertools.repeat(bytes(1 << 20))) == (
            Code.FAILED_PRECONDITION,
            "refused, 100% reproducible",
        )
    wait_until_calls_end(proxies)
    assert proxies.ingress.get_metric("route_grpc_calls_total", code="FAILED_PRECONDITION") == 10
    assert proxies.egress.get_metric("service_grpc_calls_total", code="FAILED_PRECONDITION") == 10


def test_cancellation_and_deadlines_reach_the_server(make_pair, start_backend, connect_client):
    server = start_backend()
    proxies = make_pair(server, route=GRPC)
    client = connect_client(proxies.address)
    call = client.hang.future(b"", timeout=1000)
    assert server.hang_started.acquire(timeout=TIMEOUT)
    assert 900 < server.deadlines[0] < 1100
    call.cancel()
    assert server.hang_ended.acquire(timeout=TIMEOUT)
    assert get_call_error(client.hang, b"", timeout=0.5)[0] == Code.DEADLINE_EXCEEDED
    wait_until_calls_end(proxies)


def test_idle_call_survives_all_proxy_timeouts(make_pair, start_backend, connect_client):
    server = start_backend()
    short_timeout = {"connect_timeout": "1s"}
    proxies = make_pair(
        server,
        route={**GRPC, **short_timeout},
        service=short_timeout,
        both={"resume_timeout": "2s", "handshake_timeout": "2s"},
    )
    call = connect_client(proxies.address).hang.future(b"still here")
    assert server.hang_started.acquire(timeout=TIMEOUT)
    time.sleep(2.5)
    server.resume_hung_calls.set()
    assert call.result(TIMEOUT) == b"still here"


def test_slow_reader_slows_only_its_own_call(make_pair, start_backend, connect_client):
    server = start_backend()
    proxies = make_pair(server, route=GRPC)
    client = connect_client(proxies.address, options=[("grpc.http2.bdp_probe", 0)])
    flood = client.flood(b"")
    next(flood)

    def is_stalled():
        before = server.flood_count
        time.sleep(0.3)
        return server.flood_count == before

    wait_until(is_stalled)
    assert server.flood_count * 65536 < 16 << 20
    client.check_all_call_types(TIMEOUT)
    assert len(list(itertools.islice(flood, 500))) == 500
    flood.cancel()


def test_routes_on_one_listener_choose_by_prefix_and_authority(
    spawn_proxy, start_backend, connect_client
):
    address, peer = allocate_address(), allocate_address()
    matches = {
        "package": {"path_prefix": "/shop."},
        "cart": {"path_prefix": "/shop.Cart/"},
        "staging": {"path_prefix": "/shop.Cart/", "authority": "Staging.test"},
    }
    spawn_proxy(
        "egress",
        {
            "proxy": {"listen": peer},
            **{
                f"service {name}": {"backend": start_backend(name=name).address} for name in matches
            },
        },
    )
    ingress = spawn_proxy(
        "ingress",
        {
            f"route {name}": {"listen": address, "peer": peer, **GRPC, **match}
            for name, match in matches.items()
        },
    )

    def get_serving_backend(service, authority="app.test"):
        client = connect_client(
            address, service=service, options=[("grpc.default_authority", authority)]
        )
        return client.name(b"", timeout=TIMEOUT)

    assert (
        get_serving_backend("shop.Search")
        == get_serving_backend("shop.Search", "staging.test")
        == b"package"
    )
    assert (
        get_serving_backend("shop.Cart")
        == get_serving_backend("shop.Cart", "staging.test.evil")
        == b"cart"
    )
    assert get_serving_backend("shop.Cart", "staging.test:443") == b"staging"
    code, details = get_call_error(connect_client(address, service="other.Thing").name, b"")
    assert code == Code.UNIMPLEMENTED and "/other.Thing/Name" in details
    assert ingress.get_metric("unrouted_total") == 1


def test_one_channel_is_balanced_over_all_peers_including_new_ones(
    spawn_proxy, start_backend, connect_client
):
    peers = [
        spawn_proxy(
            name,
            {
                "proxy": {"listen": allocate_address()},
                "service app": {"backend": start_backend(name=name).address},
            },
            start=False,
        )
        for name in "abc"
    ]
    address = allocate_address()
    ingress = spawn_proxy(
        "ingress",
        {"route app": {"listen": address, **GRPC, "peer": [peer.listen for peer in peers]}},
    )
    client = connect_client(address)
    for count, peer in enumerate(peers, 1):
        peer.start()
        ingress.wait_for_links(count, state="up")
        responses = collections.Counter(client.name(b"", timeout=TIMEOUT) for _ in range(12))
        assert list(responses.values()) == [12 // count] * count


def test_call_goes_to_another_peer_when_a_backend_is_down(
    spawn_proxy, start_backend, connect_client
):
    server = start_backend()
    peers = [
        spawn_proxy(
            name,
            {"proxy": {"listen": allocate_address()}, "service app": {"backend": backend_address}},
        )
        for name, backend_address in (("bad", allocate_address()), ("good", server.address))
    ]
    address = allocate_address()
    ingress = spawn_proxy(
        "ingress",
        {"route app": {"listen": address, **GRPC, "peer": [peer.listen for peer in peers]}},
    )
    ingress.wait_for_links(2, state="up")
    client, requests = connect_client(address), [make_payload(100000, seed) for seed in range(6)]
    assert [client.echo(request, timeout=TIMEOUT) for request in requests] == requests
    assert server.calls == requests and ingress.get_route()["retries"] > 0


def test_calls_beyond_backend_stream_limit_open_more_connections(
    make_pair, start_backend, connect_client
):
    server = start_backend(options=[("grpc.max_concurrent_streams", 10)], threads=160)
    client = connect_client(make_pair(server, route=GRPC).address)
    calls = [client.hang.future(b"%d" % index) for index in range(150)]
    assert all(server.hang_started.acquire(timeout=TIMEOUT) for _ in calls)
    server.resume_hung_calls.set()
    assert [call.result(TIMEOUT) for call in calls] == [b"%d" % index for index in range(150)]


def test_max_connection_age_neither_fails_nor_duplicates_calls(
    make_pair, start_backend, connect_client, start_streaming_call
):
    server = start_backend(options=[("grpc.max_connection_age_ms", 100)])
    client = connect_client(make_pair(server, route=GRPC).address)
    start_streaming_call(client)

    def call_until_rotated(worker):
        for index in itertools.count():
            request = b"%d %d" % (worker, index)
            assert client.echo(request, timeout=TIMEOUT) == request
            if len(server.peers) > 10:
                return index + 1

    with ThreadPoolExecutor(4) as pool:
        call_count = sum(pool.map(call_until_rotated, range(4)))
    assert len(server.calls) == len(set(server.calls)) == call_count


def test_proxy_errors_map_to_grpc_status(make_pair, start_backend, connect_client):
    proxies = make_pair(allocate_address(), route={**GRPC, "connect_timeout": "200ms"})
    client = connect_client(proxies.address)
    code, details = get_call_error(client.echo, b"")
    assert code == Code.UNAVAILABLE and "route app" in details and "Connection refused" in details
    proxies.egress.stop()
    wait_until(lambda: not proxies.ingress.get_links(state="up"), "the link to end")
    code, details = get_call_error(client.echo, b"")
    assert code == Code.UNAVAILABLE and "route app: no peer within 200 ms" in details


def test_lost_link_ends_a_streaming_call_as_unavailable(make_pair, start_backend, connect_client):
    proxies = make_pair(start_backend(), route=GRPC)
    flood = connect_client(proxies.address).flood(b"")
    next(flood)
    proxies.egress.kill()
    with pytest.raises(grpc.RpcError):
        collections.deque(flood, 0)
    assert flood.code() == Code.UNAVAILABLE


def test_streaming_call_survives_tcp_resets(
    make_parametrized_pair, start_backend, connect_client, fault_proxy, start_streaming_call
):
    proxies = make_parametrized_pair(start_backend(), route=GRPC, via=fault_proxy)
    client = connect_client(proxies.address)
    start_streaming_call(client)
    for reset_count in range(1, 4):
        client.check_all_call_types(TIMEOUT)
        proxies.fault_proxy.reset_connections()
        wait_until(
            lambda: proxies.ingress.get_metric("link_resumes_total")
            >= reset_count * proxies.workers
        )


def test_sigterm_lets_a_call_finish_and_ends_an_idle_channel(
    make_pair, start_backend, connect_client
):
    server = start_backend()
    proxies = make_pair(server, route=GRPC, both={"drain_timeout": "10m"})
    connect_client(proxies.address).echo(b"", timeout=TIMEOUT)
    call = connect_client(proxies.address).hang.future(b"done")
    assert server.hang_started.acquire(timeout=TIMEOUT)
    for proxy in (proxies.ingress, proxies.egress):
        proxy.signal(signal.SIGTERM)
        proxy.wait_for_log("draining")
    server.resume_hung_calls.set()
    assert call.result(TIMEOUT) == b"done"
    assert proxies.ingress.wait() == proxies.egress.wait() == 0


def test_10000_cancellations_do_not_affect_streaming_call(
    make_pair, start_backend, connect_client, start_streaming_call
):
    proxies = make_pair(start_backend(), route=GRPC)
    client = connect_client(proxies.address)
    start_streaming_call(client)
    while proxies.ingress.get_route()["resets"].get("local_reset", 0) < 10000:
        calls = [client.flood(b"") for _ in range(200)]
        assert all(call.cancel() for call in calls)
    client.check_all_call_types(TIMEOUT)


def test_rate_limit_applies_to_calls(make_pair, start_backend, connect_client):
    proxies = make_pair(start_backend(), route={**GRPC, "rate_limit": "1M", "rate_burst": "16K"})
    start_time = time.monotonic()
    assert connect_client(proxies.address).echo(bytes(1 << 19), timeout=TIMEOUT) == bytes(1 << 19)
    assert time.monotonic() - start_time > 0.9


def test_tls_passes_through_tcp_route(make_pair, tmp_path):
    files = CertificateAuthority(tmp_path, "ca").issue("app", "app.test")
    key, certificate, authority = (
        files[name].read_bytes() for name in ("key_file", "cert_file", "ca_file")
    )
    server = grpc.server(
        ThreadPoolExecutor(1),
        [
            grpc.method_handlers_generic_handler(
                "s", {"m": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
            )
        ],
    )
    address = allocate_address()
    server.add_secure_port(address, grpc.ssl_server_credentials([(key, certificate)]))
    server.start()
    with grpc.secure_channel(
        make_pair(address).address,
        grpc.ssl_channel_credentials(authority),
        [("grpc.ssl_target_name_override", "app.test"), ("grpc.enable_http_proxy", 0)],
    ) as channel:
        assert channel.unary_unary("/s/m")(b"private", timeout=TIMEOUT) == b"private"
    server.stop(0).wait()
