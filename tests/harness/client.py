"""Client-side helpers for blocking sockets. Every socket has a timeout."""
import random
import select
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from .ports import parse_address
from .wait import TIMEOUT, wait_until

CHUNK_SIZE = 256 * 1024


def connect(address):
    """Connects to `address`. A reset that arrives right after the handshake is reported by the next
    call on the socket, not by this one."""
    family, target = parse_address(address)
    sock = socket.socket(family)
    sock.settimeout(TIMEOUT)
    try:
        if family == socket.AF_UNIX:
            sock.connect(target)
        else:
            _connect_tcp(sock, target)
    except OSError:
        sock.close()
        raise
    return sock


def _connect_tcp(sock, target):
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setblocking(False)
    sock.connect_ex(target)
    sock.settimeout(TIMEOUT)
    poller = select.poll()
    poller.register(sock, select.POLLOUT)
    if not poller.poll(TIMEOUT * 1000):
        raise TimeoutError(f"connecting to {target}")
    # Reading SO_ERROR would clear a pending reset, so check whether the SYN was acknowledged.
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)
    (bytes_acked,) = struct.unpack_from("Q", info, 120)
    if bytes_acked == 0:
        raise OSError(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), f"connect {target}")


def wait_until_listening(address):
    def is_listening():
        try:
            connect(address).close()
        except ConnectionRefusedError:
            return False
        return True

    wait_until(is_listening, f"a listener on {address}")


def make_payload(size, seed=0):
    """Returns `size` pseudo-random bytes, which expose loss, duplication and reordering."""
    return random.Random(seed).randbytes(size)


def read_response(address):
    """Connects to `address` and returns all bytes that arrive before EOF."""
    with connect(address) as sock:
        return read_all(sock)


def read_exactly(sock, size):
    data = bytearray()
    while len(data) < size:
        chunk = sock.recv(min(size - len(data), CHUNK_SIZE))
        assert chunk, f"EOF after {len(data)} of {size} bytes"
        data += chunk
    return bytes(data)


def read_all(sock):
    """Reads until EOF. A reset raises ConnectionResetError."""
    return b"".join(iter(lambda: sock.recv(CHUNK_SIZE), b""))


def send_and_read_all(sock, data):
    """Sends `data` and half-closes while it reads until EOF. Returns the bytes read."""

    def send_and_shut_down():
        for start in range(0, len(data), CHUNK_SIZE):
            sock.sendall(data[start : start + CHUNK_SIZE])
        sock.shutdown(socket.SHUT_WR)

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send_and_shut_down)
        received = read_all(sock)
        sending.result()
    return received


def fill_send_buffer(sock, idle_seconds=0.5):
    """Writes zeros until `sock` stays unwritable for `idle_seconds`. Returns the byte count."""
    poller = select.poll()
    poller.register(sock, select.POLLOUT)
    zeros, sent = bytes(CHUNK_SIZE), 0
    while poller.poll(idle_seconds * 1000):
        sent += sock.send(zeros)
        assert sent < 1 << 28, f"no backpressure after {sent} bytes"
    return sent


def close_with_reset(sock):
    """Closes with RST."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def assert_reset(sock):
    """Reads until the connection is reset and returns the bytes read. Fails on EOF."""
    __tracebackhide__ = True
    data = bytearray()
    try:
        while chunk := sock.recv(CHUNK_SIZE):
            data += chunk
    except ConnectionResetError:
        return bytes(data)
    pytest.fail(f"expected a reset, got EOF after {len(data)} bytes")


def assert_echoes(sock, data=b"ping"):
    """Checks one round trip to an echo backend. `data` must fit in the socket buffers."""
    sock.sendall(data)
    assert read_exactly(sock, len(data)) == data
