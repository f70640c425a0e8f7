"""A mock peer that implements docs/protocol.md, for sending invalid messages."""
import os
import struct

from .client import connect, read_exactly

OPEN, ACCEPT, DATA, HEADERS, WINDOW, RESET = range(1, 7)
END = 1
CONTROL_CLOSE = 4
REQUIRED_FEATURES = 0x16F
HELLO_FIELD_NAME, HELLO_FIELD_STATUS, HELLO_FIELD_REFUSAL = 1, 9, 10
HELLO_ACCEPTED, HELLO_REFUSED, HELLO_UNKNOWN_LINK = range(3)


def encode_field(tag, value):
    return struct.pack(">BH", tag, len(value)) + value


def encode_frame(frame_type, stream, body=b"", flags=0):
    return struct.pack(">BBIQ", frame_type, flags, len(body), stream) + body


def encode_hello(
    versions=(1, 1),
    link=None,
    incarnation=bytes(16),
    generation=0,
    name=b"wire",
    extra=b"",
    features=REQUIRED_FEATURES,
):
    body = (
        struct.pack(">HHQ", *versions, features)
        + encode_field(1, name)
        + encode_field(2, incarnation)
        + encode_field(4, link or os.urandom(16))
        + encode_field(5, struct.pack(">I", generation))
        + encode_field(7, b"\0")
        + extra
    )
    return b"SDLN" + struct.pack(">H", len(body)) + body


def read_hello(sock):
    """Reads a hello and returns its fields by tag."""
    magic, size = struct.unpack(">4sH", read_exactly(sock, 6))
    assert magic == b"SDLN"
    remaining, fields = read_exactly(sock, size)[12:], {}
    while remaining:
        tag, size = struct.unpack_from(">BH", remaining)
        fields[tag], remaining = remaining[3 : 3 + size], remaining[3 + size :]
    return fields


class WirePeer:
    """An initiator that has no credentials and offers only the tcp transport."""

    def __init__(self, address, **hello_options):
        self.sock = connect(address)
        self.sock.sendall(encode_hello(**hello_options))
        self.hello_fields = read_hello(self.sock)
        self.offset = 0
        self._frames = b""

    def send(self, data, acked_offset=0):
        self.sock.sendall(struct.pack(">4xIQQ", len(data), acked_offset, self.offset) + data)
        self.offset += len(data)

    def _read_record(self):
        flags, size = struct.unpack(">B3xI16x", read_exactly(self.sock, 24))
        return bool(flags & 1), read_exactly(self.sock, size)

    def read_frame(self):
        """Returns (type, flags, stream, payload)."""
        while len(self._frames) < 14 + int.from_bytes(self._frames[2:6].ljust(4, b"\0"), "big"):
            is_control, body = self._read_record()
            assert not is_control, body
            self._frames += body
        frame_type, flags, size, stream = struct.unpack_from(">BBIQ", self._frames)
        body, self._frames = self._frames[14 : 14 + size], self._frames[14 + size :]
        return frame_type, flags, stream, body

    def read_close_reason(self):
        while True:
            is_control, body = self._read_record()
            if is_control and body[0] == CONTROL_CLOSE:
                return body[6:].decode()

    def close(self):
        self.sock.close()
