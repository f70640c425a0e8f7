"""An HTTP/2 client or server that a test drives frame by frame."""
import collections
import struct

import h2.config
import h2.connection
import h2.events

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def encode_h2_frame(kind, flags=0, stream=0, body=b""):
    return struct.pack(">I", len(body))[1:] + struct.pack(">BBI", kind, flags, stream) + body


def make_request_headers(path="/", method="GET", authority="app.test", extra=()):
    return [
        (":method", method),
        (":scheme", "http"),
        (":authority", authority),
        (":path", path),
        *extra,
    ]


class H2Peer:
    """Forwards method calls to an h2 connection and sends the resulting frames immediately."""

    def __init__(self, sock, client=True):
        self.sock = sock
        self.h2 = h2.connection.H2Connection(
            h2.config.H2Configuration(
                client_side=client,
                header_encoding="latin-1",
                validate_outbound_headers=False,
                normalize_outbound_headers=False,
                normalize_inbound_headers=False,
            )
        )
        self.h2.decoder.max_header_list_size = 1 << 20
        self._events = collections.deque()
        self.initiate_connection()

    def __getattr__(self, name):
        def call_and_flush(*arguments, **options):
            result = getattr(self.h2, name)(*arguments, **options)
            self.sock.sendall(self.h2.data_to_send())
            return result

        return call_and_flush

    def open_stream(self, headers, end=True):
        stream = self.h2.get_next_available_stream_id()
        self.send_headers(stream, headers, end_stream=end)
        return stream

    def read_event(self):
        """Returns the next event, skipping settings, window updates and StreamEnded."""
        ignored_events = (
            h2.events.SettingsAcknowledged,
            h2.events.RemoteSettingsChanged,
            h2.events.WindowUpdated,
            h2.events.StreamEnded,
        )
        while not self._events:
            data = self.sock.recv(65536)
            assert data, "EOF while waiting for an HTTP/2 event"
            self._events.extend(
                event for event in self.receive_data(data) if not isinstance(event, ignored_events)
            )
        return self._events.popleft()

    def expect_event(self, kind):
        event = self.read_event()
        assert type(event).__name__ == kind, event
        return event
