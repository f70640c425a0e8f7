"""A faulty application affects only its own streams, and an untrusted listener receives nothing."""
import contextlib
import os
import random
import select
import signal
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import (
    TIMEOUT,
    Load,
    allocate_address,
    assert_echoes,
    assert_reset,
    connect,
    fill_send_buffer,
    make_payload,
    read_all,
    read_exactly,
    require_root,
    ring_control,
    wait_until,
)
from harness.application import get_setpriv_prefix, run_and_get_output
from harness.ring_control import (
    ADD_WAITER,
    ATTACH,
    CONNECT,
    EVICT,
    ControlCall,
    MockApplication,
    encode_request,
)
from harness.rings import (
    ROUND_TRIPS_TO_ATTACH,
    attach_rings,
    get_status_getters,
    wait_for_ring_traffic,
)

pytestmark = pytest.mark.preloaded


@pytest.fixture
def proxies(make_pair, start_server, workers):
    """Unrelated traffic is checked throughout, and a new connection must attach rings at the
    end."""
    proxies = make_pair(start_server(), "shm", workers)
    proxies.control_address = ring_control.get_control_address("route", proxies.address)
    with Load(proxies.address, streams=2, max_block_size=8000) as proxies.unrelated_load:
        yield proxies
        wait_for_ring_traffic(
            proxies.unrelated_load.wait_for_progress, *get_status_getters(proxies)
        )
        attach_rings(proxies.connect())


@pytest.fixture
def start_mock_application(proxies, close_at_teardown):
    return lambda **options: close_at_teardown(MockApplication(proxies.address, **options))


@pytest.fixture
def send_request(proxies, close_at_teardown):
    """send_request(message, *files) returns the ControlCall once the proxy replies or closes it."""

    def send_request(message, *files):
        return (
            close_at_teardown(ControlCall(proxies.control_address))
            .send(message, *(f.fileno() for f in files))
            .wait()
        )

    return send_request


def wait_until_mock_streams_end(proxies):
    wait_until(lambda: proxies.ingress.get_route()["streams"] == 2, "the mock's streams to end")


def test_invalid_offsets_reset_that_stream(proxies, start_mock_application):
    for offset, distance in [
        (ring_control.UP_HEAD, 1 << 20),
        (ring_control.UP_HEAD, 1 << 62),
        (ring_control.DOWN_TAIL, 9),
    ]:
        application = start_mock_application()
        application.store_u64(offset, application.load_u64(offset) + distance)
        application.notify_worker()
        assert assert_reset(application.sock) == b""
    assert proxies.ingress.get_route()["ring_exits"]["corrupt"] == 3
    wait_until_mock_streams_end(proxies)


def test_corrupted_ring_and_notifier_memory_affects_no_other_stream(proxies):
    for seed in range(40):
        rng = random.Random(seed)
        application = MockApplication(proxies.address, rng.randrange(ring_control.RING_INDEX_COUNT))
        with contextlib.closing(application):
            application.write(make_payload(5000))
            for _ in range(30):
                offset = rng.randrange(0, ring_control.HEADER_USED, 8)
                nearby_value = application.load_u64(offset) + rng.randint(-300, 5000)
                application.store_u64(
                    offset, rng.choice([nearby_value, nearby_value, rng.getrandbits(64), -1])
                )
                if seed % 2:
                    application.notifier[:] = rng.randbytes(len(application.notifier))
                application.notify_worker()
                os.sched_yield()
    wait_until_mock_streams_end(proxies)


def test_memory_cannot_be_resized_and_full_eventfd_does_not_block(proxies, start_mock_application):
    application = start_mock_application()
    for memory in application.call.passed_fds[:2]:
        for size in (0, 1 << 30):
            with pytest.raises(PermissionError):
                os.ftruncate(memory, size)
    application.notifier[:] = b"\xff" * len(application.notifier)
    os.set_blocking(application.wakeup_fd, False)
    with contextlib.suppress(BlockingIOError):
        os.eventfd_read(application.wakeup_fd)
    os.eventfd_write(application.wakeup_fd, (1 << 64) - 2)
    os.set_blocking(application.wakeup_fd, True)
    proxies.unrelated_load.wait_for_progress(ROUND_TRIPS_TO_ATTACH)


def test_stalled_application_receives_its_bytes_on_socket(proxies, start_mock_application):
    application, data = start_mock_application(), make_payload(10000)
    application.write(data)
    application.notify_worker()
    assert read_exactly(application.sock, len(data)) == data
    assert application.is_closed and proxies.ingress.get_route()["ring_exits"]["stalled"] > 0
    assert_echoes(application.sock)


def test_killed_application_has_its_last_bytes_delivered(make_pair, start_listener, workers):
    proxies = make_pair(start_listener(), "shm", workers)
    with ThreadPoolExecutor(1) as pool:
        server_future = pool.submit(accept_and_echo, proxies.backend)
        application = MockApplication(proxies.address)
    inherited_fds = [application.sock.fileno(), application.call.sock.fileno()]
    with subprocess.Popen(["sleep", "600"], pass_fds=inherited_fds) as process:
        application.write(b"last words")
        application.close()
        process.kill()
    assert read_all(server_future.result()) == b"last words"


def accept_and_echo(listener):
    server = listener.accept()
    server.sendall(read_exactly(server, 4))
    return server


def test_malformed_requests_and_other_versions_are_denied(proxies, send_request):
    client, valid = proxies.connect(), encode_request(ATTACH)
    assert_echoes(client)
    messages = [
        b"",
        valid[:4],
        valid[:-1],
        valid + bytes(9000),
        encode_request(ATTACH, version=0),
        encode_request(ATTACH, version=ring_control.VERSION + 1),
        encode_request(0),
        encode_request(99),
        encode_request(ATTACH, ring_index=ring_control.RING_INDEX_COUNT),
        encode_request(ATTACH, ring_index=0xFFFFFFFF),
        encode_request(ATTACH, notifier_count=ring_control.MAX_NOTIFIERS + 1),
        encode_request(ATTACH, notifier_count=0xFFFFFFFF),
        encode_request(ADD_WAITER),
        encode_request(ADD_WAITER, notifier_ids=[12345]),
        encode_request(CONNECT, destination=(b"", 0xFFFF, 80)),
        *(valid[:8] + make_payload(len(valid) - 8, seed) for seed in range(5)),
    ]
    for message in messages:
        for files in ([client], []):
            call = send_request(message, *files)
            assert not call.granted and not call.passed_fds, message[:16]
    assert not send_request(valid).granted
    assert_echoes(client)
    wait_until(lambda: send_request(valid, client).granted, "the valid request to be granted")


def test_unrelated_descriptors_are_denied_and_closed(
    proxies, send_request, start_listener, close_at_teardown
):
    other_listener = start_listener()
    reader, writer = (
        close_at_teardown(open(fd, mode)) for fd, mode in zip(os.pipe(), ("rb", "wb"))
    )
    local, remote = map(close_at_teardown, socket.socketpair())
    datagrams = close_at_teardown(socket.socket(type=socket.SOCK_DGRAM))
    datagrams.connect(proxies.connect().getpeername())
    unrelated_socket = close_at_teardown(connect(other_listener.address))
    files = [
        writer,
        local,
        datagrams,
        other_listener.socket,
        unrelated_socket,
        close_at_teardown(socket.socket()),
    ]
    for passed in [*([file] for file in files), files * 30]:
        for kind in (ATTACH, EVICT):
            assert not send_request(encode_request(kind), *passed).passed_fds
    for file in (writer, local, unrelated_socket):
        file.close()
    assert select.select([reader], [], [], TIMEOUT)[0] and reader.read() == b""
    remote.settimeout(TIMEOUT)
    assert read_all(remote) == read_all(other_listener.accept()) == b""


def test_socket_with_blocking_close_delays_no_traffic(proxies, start_listener, close_at_teardown):
    other_listener = start_listener()
    for message in (encode_request(ATTACH), b"malformed"):
        lingering = connect(other_listener.address)
        fill_send_buffer(lingering, idle_seconds=0.1)
        lingering.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 600))
        # Stop the proxy, so that its descriptor is the last reference to the socket.
        call = close_at_teardown(ControlCall(proxies.control_address))
        proxies.ingress.signal(signal.SIGSTOP)
        call.send(message, lingering.fileno())
        lingering.close()
        proxies.ingress.signal(signal.SIGCONT)
    proxies.unrelated_load.wait_for_progress(10 * ROUND_TRIPS_TO_ATTACH)
    assert_echoes(proxies.connect())
    assert proxies.ingress.query_admin("/healthz")[0] == 200
    for _ in range(2):
        other_listener.accept().close()


def test_waiters_are_limited_and_released(proxies, start_mock_application):
    application, pipes = start_mock_application(), 0
    for _ in range(ring_control.MAX_WAITERS + 20):
        with contextlib.closing(ControlCall(proxies.control_address)) as call:
            pipes += (
                call.send(encode_request(ADD_WAITER, notifier_ids=[application.call.notifier_id]))
                .wait()
                .granted
            )
    assert 0 < pipes <= ring_control.MAX_WAITERS
    descriptor_count = proxies.ingress.count_descriptors()
    application.close()
    wait_until(
        lambda: proxies.ingress.count_descriptors() <= descriptor_count - pipes,
        "the pipes to be closed",
    )


def test_idle_connections_cannot_exhaust_control_socket(proxies, close_at_teardown):
    before = proxies.ingress.count_descriptors()
    silent = [close_at_teardown(ControlCall(proxies.control_address)) for _ in range(600)]
    attach_rings(proxies.connect())
    assert not any(call.wait().granted for call in silent)
    wait_until(lambda: proxies.ingress.count_descriptors() < before + 50, "the proxy to close them")


@pytest.fixture
def start_rogue_listener(close_at_teardown):
    """start_rogue_listener(kind, address) binds a control address as another user. It returns a
    function that yields the (bytes, descriptors) that each connection has sent."""
    require_root("run as another user")

    def bind_as_other_user(kind, address):
        listener = close_at_teardown(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.bind(ring_control.get_control_address(kind, address))
        # SO_PEERCRED reports the user that called listen().
        script = "import socket; socket.socket(fileno=0).listen(1024)"
        run_and_get_output(
            *get_setpriv_prefix(4244), sys.executable, "-c", script, stdin=listener, cwd="/"
        )

        def read_messages():
            while select.select([listener], [], [], 0)[0]:
                with listener.accept()[0] as connection:
                    yield socket.recv_fds(connection, 4096, 8)[:2]

        return read_messages

    return bind_as_other_user


def assert_connected_but_sent_nothing(read_messages):
    messages = list(read_messages())
    assert messages and all(message == (b"", []) for message in messages)


def test_rogue_listener_on_ring_control_address_receives_nothing(
    start_rogue_listener, make_pair, start_server
):
    route, backend = allocate_address(), start_server()
    rogue_listeners = [
        start_rogue_listener("route", route),
        start_rogue_listener("service", backend.address),
    ]
    proxies = make_pair(backend, route={"listen": route})
    with Load(route) as load:
        wait_for_ring_traffic(load.wait_for_progress, *get_status_getters(proxies))
    for read_messages in rogue_listeners:
        assert_connected_but_sent_nothing(read_messages)


def test_rogue_listener_on_capture_address_receives_nothing(
    start_rogue_listener, make_pair, start_server, close_at_teardown
):
    direct = start_server(lambda sock: sock.sendall(b"direct"))
    captured = direct.address.replace("127.0.0.1", "127.0.0.2")
    read_messages = start_rogue_listener("capture", captured)
    make_pair(start_server(lambda sock: sock.sendall(b"routed")), route={"capture": captured})
    assert read_all(close_at_teardown(connect(captured))) == b"routed"
    assert read_all(close_at_teardown(connect(direct.address))) == b"direct"
    assert_connected_but_sent_nothing(read_messages)
