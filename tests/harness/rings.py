"""Attaches connections to rings and verifies that the rings carry their traffic.

A process that is descheduled for 100 ms can lose its rings. If its proxy is descheduled for 250 ms,
the process requests none for 10 s. These helpers therefore retry until the timeout.
"""
import socket
import struct
from pathlib import Path

from .application import run_and_get_output
from .client import make_payload, read_exactly
from .program import SIDELANE
from .wait import wait_until

LIBRARY = SIDELANE.with_name("libsidelane-preload.so")
EXEC_PREFIX = [SIDELANE, "exec", "--"]

ROUND_TRIPS_TO_ATTACH = 20  # more than the library requires before it attaches rings
LARGEST_RING_MESSAGE_SIZE = 80 * 1024  # too large for all but the largest ring


def get_loaded_libraries(sidelane, **options):
    """Returns the files that a command maps when it runs under `sidelane exec`."""
    maps = run_and_get_output(sidelane, "exec", "--", "cat", "/proc/self/maps", **options)
    return {Path(line.split()[-1]) for line in maps.splitlines()}


def get_socket_bytes_received(sock):
    """Returns tcpi_bytes_received, which excludes the bytes that arrived on a ring."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
    return struct.unpack_from("Q", info, 128)[0]


def check_round_trip(client, server, data):
    """Sends `data` both ways. If `server` is None, the backend must echo."""
    client.sendall(data)
    if server:
        server.sendall(read_exactly(server, len(data)))
    assert read_exactly(client, len(data)) == data


def attach_rings(client, server=None, size=1):
    """Repeats round trips until one of `size` bytes bypasses the kernel. Returns `client`."""
    sockets = [sock for sock in (client, server) if sock]

    def bypasses_kernel():
        for _ in range(ROUND_TRIPS_TO_ATTACH):
            check_round_trip(client, server, b".")
        before = list(map(get_socket_bytes_received, sockets))
        check_round_trip(client, server, make_payload(size))
        return list(map(get_socket_bytes_received, sockets)) == before

    wait_until(bypasses_kernel, "the connection to attach rings", interval=0.001)
    return client


def wait_for_ring_traffic(send_traffic, *status_getters, min_fraction=0.5):
    """Repeats `send_traffic()` until rings carry `min_fraction` of the bytes of one repetition.

    Each of `status_getters` returns the status of a route or service, as `proxy.get_route` does.
    """
    __tracebackhide__ = True

    def read_counters():
        statuses = [get_status() for get_status in status_getters]
        return [(s["ring_bytes"], s["bytes_in"] + s["bytes_out"]) for s in statuses]

    def rings_carry_traffic():
        before = read_counters()
        send_traffic()
        deltas = [(new[0] - old[0], new[1] - old[1]) for old, new in zip(before, read_counters())]
        print("(bytes on rings, all bytes):", deltas, [s()["ring_exits"] for s in status_getters])
        return all(ring_bytes >= min_fraction * total > 0 for ring_bytes, total in deltas)

    wait_until(rings_carry_traffic, f"rings to carry {min_fraction:.0%} of the bytes")


def get_status_getters(pair):
    """Returns the `status_getters` of both proxies for wait_for_ring_traffic()."""
    return pair.ingress.get_route, pair.egress.get_service
