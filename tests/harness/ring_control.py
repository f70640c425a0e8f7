"""A mock application that implements common/ring_abi.h itself, so that it can violate it."""
import contextlib
import mmap
import os
import socket
import struct

from .client import assert_echoes, connect
from .ports import get_port
from .wait import TIMEOUT, wait_until

VERSION, RING_INDEX_COUNT, MAX_NOTIFIERS, MAX_WAITERS = 1, 4096, 64, 256
ATTACH, ADD_WAITER, EVICT, CONNECT = 1, 2, 3, 4
GRANTED = 0
REQUEST = struct.Struct(f"IIII{MAX_NOTIFIERS}Q16sHHI")
REPLY = struct.Struct("IIQQQIIi16sHH")

HEADER_SIZE, CLOSED = 4096, 1 << 63
UP_HEAD, UP_BASE, DOWN_TAIL, APP_ATTACHED = 0, 8, 16, 44
HEADER_USED = 128
BITMAP_SUMMARY, BITMAP_WORDS = 8, 16


def get_control_address(kind, address, instance_index=0):
    return f"\0sidelane/{kind}/{get_port(address)}/{instance_index}"


def encode_request(
    kind,
    ring_index=0,
    notifier_ids=(),
    version=VERSION,
    notifier_count=None,
    destination=(b"", 0, 0),
):
    count = len(notifier_ids) if notifier_count is None else notifier_count
    padded = [*notifier_ids, *[0] * (MAX_NOTIFIERS - len(notifier_ids))]
    return REQUEST.pack(version, kind, ring_index, count, *padded, *destination, 0)


class ControlCall:
    """One connection to a ring control socket. Owns the descriptors that the reply passes."""

    def __init__(self, name):
        self.passed_fds, self.granted = [], False
        self.sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.sock.connect(name)
        self.sock.settimeout(TIMEOUT)

    def send(self, message, *descriptors):
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self.sock, [message], descriptors)
        return self

    def wait(self):
        """Waits for a reply or for the proxy to close the connection."""
        with contextlib.suppress(ConnectionError):
            reply, self.passed_fds, _, _ = socket.recv_fds(self.sock, 4096, 8)
            if reply:
                version, status, self.notifier_id, *_ = REPLY.unpack(reply)
                assert version == VERSION
                self.granted = status == GRANTED
        return self

    def close(self):
        self.sock.close()
        while self.passed_fds:
            os.close(self.passed_fds.pop())


class MockApplication:
    """One connection to an echo backend, attached to rings, with its own notifier."""

    def __init__(self, address, ring_index=0):
        self.control_address, self.ring_index = get_control_address("route", address), ring_index
        self.sock = connect(address)
        assert_echoes(self.sock)
        wait_until(self._request_rings, "the proxy to grant rings to the mock application")
        rings, notifier, self.wakeup_fd = self.call.passed_fds
        self.rings, self.notifier = mmap.mmap(rings, 0), mmap.mmap(notifier, 0)
        self.rings[APP_ATTACHED] = 1

    def _request_rings(self):
        message = encode_request(ATTACH, self.ring_index)
        self.call = ControlCall(self.control_address).send(message, self.sock.fileno()).wait()
        if not self.call.granted:
            self.call.close()
        return self.call.granted

    def load_u64(self, offset):
        return struct.unpack_from("Q", self.rings, offset)[0]

    def store_u64(self, offset, value):
        """Stores `value` with a single write, which struct.pack_into() does not guarantee."""
        with memoryview(self.rings) as view, view.cast("Q") as words:
            words[offset // 8] = value % (1 << 64)

    @property
    def is_closed(self):
        return bool(self.load_u64(UP_HEAD) & CLOSED)

    def write(self, data):
        """Writes `data` to the up ring, which must be empty."""
        head = self.load_u64(UP_HEAD)
        self.store_u64(UP_BASE, head)
        self.rings[HEADER_SIZE : HEADER_SIZE + len(data)] = data
        self.store_u64(UP_HEAD, head + len(data))

    def notify_worker(self):
        word, bit = divmod(self.ring_index, 64)
        struct.pack_into("Q", self.notifier, BITMAP_WORDS + word * 8, 1 << bit)
        struct.pack_into("Q", self.notifier, BITMAP_SUMMARY, 1 << word)
        os.eventfd_write(self.wakeup_fd, 1)

    def close(self):
        for part in (self.rings, self.notifier, self.call, self.sock):
            part.close()
