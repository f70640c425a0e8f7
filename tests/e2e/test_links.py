"""Transport negotiation, and validation of the messages that a peer sends."""
import os
import struct
import time

import pytest

from harness import allocate_address, assert_echoes, assert_reset, connect, require_root, wire
from harness.wire import WirePeer, encode_field, encode_frame

NO_RDMA = {"device": "absent0"}


def test_auto_prefers_shared_memory(make_pair, start_server):
    proxies = make_pair(start_server(), "auto")
    proxies.wait_until_up("shm")
    assert proxies.ingress.get_links()[0]["peer"] == "egress"
    assert proxies.egress.get_links()[0]["peer"] == "ingress"
    assert proxies.ingress.get_links()[0]["reason"] is None


@pytest.mark.parametrize(
    "initiator, responder, chosen",
    [("tcp, shm", "shm, tcp", "tcp"), ("shm, tcp", "tcp, shm", "shm"), ("auto", "tcp", "tcp")],
)
def test_initiator_preference_selects_among_common_transports(
    make_pair, start_server, initiator, responder, chosen
):
    proxies = make_pair(
        start_server(), ingress={"transport": initiator}, egress={"transport": responder}
    )
    assert_echoes(proxies.connect())
    proxies.wait_until_up(chosen)


def start_without_rdma(proxies):
    for proxy in (proxies.egress, proxies.ingress):
        proxy.config["rdma"] = NO_RDMA
        proxy.write_config()
        proxy.start()


def test_link_without_rdma_uses_tcp_and_both_sides_log_reason(make_pair, start_server):
    proxies = make_pair(start_server(), "rdma, tcp", start=False)
    start_without_rdma(proxies)
    assert_echoes(proxies.connect())
    for proxy in (proxies.ingress, proxies.egress):
        (link,) = proxy.get_links(transport="tcp")
        assert "RDMA device" in link["reason"]
        proxy.wait_for_log("rdma is not available: .*RDMA device")


def test_unlisted_transport_is_not_used(make_pair, start_listener):
    proxies = make_pair(
        start_listener(),
        "rdma",
        both={"resume_timeout": "1s"},
        route={"connect_timeout": "10m"},
        start=False,
    )
    start_without_rdma(proxies)
    start_time = time.monotonic()
    assert assert_reset(proxies.connect()) == b""
    assert time.monotonic() - start_time >= 1
    assert proxies.ingress.get_links()[0]["transport"] is None
    assert proxies.egress.get_service()["streams_total"] == 0
    for proxy in (proxies.ingress, proxies.egress):
        proxy.wait_for_log("warning: .*no usable transport: rdma: ")


def test_shm_dir_is_used_and_left_empty(make_pair, start_server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("shm")
    proxies = make_pair(start_server(), "shm", both={"shm_dir": directory})
    assert_echoes(proxies.connect())
    assert not list(directory.iterdir())


def test_each_worker_has_its_own_link(make_pair, start_server):
    proxies = make_pair(start_server(), "shm", workers=3)
    for proxy in (proxies.ingress, proxies.egress):
        assert sorted(link["worker"] for link in proxy.get_links()) == [0, 1, 2]


def test_workers_auto_follows_the_cpu_affinity(spawn_proxy):
    cpu = min(os.sched_getaffinity(0))
    proxy = spawn_proxy("one", {"proxy": {"workers": "auto"}}, prefix=["taskset", "-c", cpu])
    proxy.wait_for_log(r"workers 1\b")


def test_port_in_use_fails_at_run_time(spawn_proxy, start_listener, workers):
    used_address = start_listener().address
    proxy = spawn_proxy(
        "late",
        {
            "proxy": {"workers": workers},
            "route app": {"listen": used_address, "peer": allocate_address()},
        },
        start=False,
    )
    proxy.start(wait=False)
    assert proxy.wait() == 1
    assert f"route app: cannot listen on {used_address}: Address already in use" in proxy.log


def test_unknown_fields_and_higher_versions_are_accepted(
    make_pair, start_server, close_at_teardown
):
    proxies = make_pair(start_server())
    peer = close_at_teardown(
        WirePeer(proxies.egress.listen, versions=(1, 9), extra=encode_field(200, b"new"))
    )
    assert peer.hello_fields[wire.HELLO_FIELD_NAME] == b"egress"
    peer.send(
        encode_frame(wire.OPEN, 1, encode_field(200, b"new") + encode_field(1, b"app"))
        + encode_frame(wire.DATA, 1, b"hello")
    )
    assert peer.read_frame() == (wire.ACCEPT, 0, 1, b"")
    assert peer.read_frame() == (wire.DATA, 0, 1, b"hello")


def test_no_common_version_is_refused_with_reason(make_pair, start_server, close_at_teardown):
    proxies = make_pair(start_server())
    peer = close_at_teardown(WirePeer(proxies.egress.listen, versions=(7, 9)))
    assert b"no protocol version in common" in peer.hello_fields[wire.HELLO_FIELD_REFUSAL]


def test_resume_requires_same_incarnation_and_higher_generation(
    make_pair, start_server, close_at_teardown
):
    address, link = make_pair(start_server()).egress.listen, os.urandom(16)

    def get_hello_status(**options):
        peer = close_at_teardown(WirePeer(address, link=link, **options))
        return peer.hello_fields.get(wire.HELLO_FIELD_STATUS, [wire.HELLO_ACCEPTED])[0]

    assert get_hello_status(generation=1) == wire.HELLO_UNKNOWN_LINK
    assert get_hello_status() == wire.HELLO_ACCEPTED
    assert get_hello_status(generation=1, incarnation=os.urandom(16)) == wire.HELLO_UNKNOWN_LINK
    assert get_hello_status(generation=2) == wire.HELLO_ACCEPTED
    assert get_hello_status(generation=1) == wire.HELLO_REFUSED


OPEN_FRAME = encode_frame(wire.OPEN, 1, encode_field(1, b"app"))


@pytest.mark.parametrize(
    "data, cause",
    [
        (encode_frame(99, 1), "unknown frame type 99"),
        (OPEN_FRAME + encode_frame(13, 1), "unknown frame type 13"),
        (encode_frame(wire.OPEN, 5, encode_field(1, b"app")), "OPEN has stream id 5, expected 1"),
        (encode_frame(wire.OPEN, 1, b"\1\xff\xff"), "malformed OPEN"),
        (encode_frame(wire.DATA, 7, b"x"), "never opened"),
        (OPEN_FRAME + encode_frame(wire.DATA, 1, bytes(40000)), "DATA exceeds the window"),
        (
            OPEN_FRAME
            + encode_frame(wire.DATA, 1, flags=wire.END)
            + encode_frame(wire.DATA, 1, b"x"),
            "DATA after FIN",
        ),
        (OPEN_FRAME + encode_frame(wire.HEADERS, 1, b"x"), "HEADERS on a TCP stream"),
        (
            OPEN_FRAME + encode_frame(wire.WINDOW, 1, struct.pack(">Q", 5)),
            "WINDOW lowers the limit",
        ),
        (struct.pack(">BBIQ", wire.DATA, 0, 1 << 31, 1), "has length 2147483648"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_protocol_error_closes_only_that_link(
    make_pair, start_server, close_at_teardown, data, cause
):
    proxies = make_pair(start_server())
    client = proxies.connect()
    peer = close_at_teardown(WirePeer(proxies.egress.listen))
    peer.send(data)
    assert cause in peer.read_close_reason()
    assert_echoes(client)


def test_shm_works_across_network_namespaces_through_shm_dir(
    spawn_proxy, start_server, tmp_path_factory, fault_proxy, close_at_teardown
):
    require_root("create a network namespace")
    directory = tmp_path_factory.mktemp("pod")
    inner, route = allocate_address(), allocate_address()
    common = {"transport": "shm", "shm_dir": directory}
    # The namespace has only loopback, so the link enters it through a Unix socket and socat.
    script = f"ip link set lo up; socat UNIX-LISTEN:{directory}/peer TCP:{inner},retry=99 & exec $*"
    spawn_proxy(
        "egress",
        {
            "proxy": {"listen": inner, "admin": None, **common},
            "service app": {"backend": start_server(address=f"unix:{directory}/app").address},
        },
        prefix=["unshare", "-n", "sh", "-c", script, "sh"],
    )
    ingress = spawn_proxy(
        "ingress",
        {
            "proxy": common,
            "route app": {"listen": route, "peer": fault_proxy(f"unix:{directory}/peer").address},
        },
    )
    assert_echoes(close_at_teardown(connect(route)))
    assert ingress.get_links(transport="shm")
