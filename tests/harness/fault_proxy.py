"""A TCP proxy that injects faults into the connection between two Sidelane proxies."""
import contextlib
import socket
import struct
import threading

from .backends import Server
from .client import CHUNK_SIZE, connect


class FaultProxy:
    """Forwards connections from `address` to `target`.

    `tamper(data, upstream)` returns the bytes to forward; it may modify or record `data`.
    """

    def __init__(self, target, address=None, tamper=None):
        self.target = target
        self.tamper = tamper
        self.refusing = False  # if true, new connections are closed immediately
        self._forwarding = threading.Event()
        self._forwarding.set()
        self._open_connections = {}
        self._server = Server(self._forward_connection, address)
        self.address = self._server.address

    @property
    def connection_count(self):
        """The total number of accepted connections."""
        return len(self._server.accepted)

    def reset_connections(self):
        """Resets both sides of every open connection and drops the data in flight."""
        for sockets, was_reset in list(self._open_connections.items()):
            was_reset.set()
            for sock in sockets:
                with contextlib.suppress(OSError):
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    sock.shutdown(socket.SHUT_RD)  # wakes _copy_bytes(), sends nothing

    def pause_forwarding(self):
        """Stops forwarding on all connections, including new ones, until resume_forwarding()."""
        self._forwarding.clear()

    def resume_forwarding(self):
        self._forwarding.set()

    def close(self):
        self.refusing = True
        self.reset_connections()
        self.resume_forwarding()
        self._server.close()

    def _forward_connection(self, downstream_sock):
        if self.refusing:
            return
        with connect(self.target) as upstream_sock:
            upstream_sock.settimeout(0.1)
            downstream_sock.settimeout(0.1)
            was_reset = self._open_connections[downstream_sock, upstream_sock] = threading.Event()
            reverse_thread = threading.Thread(
                target=self._copy_bytes,
                args=[upstream_sock, downstream_sock, False, was_reset],
                daemon=True,
            )
            reverse_thread.start()
            self._copy_bytes(downstream_sock, upstream_sock, True, was_reset)
            reverse_thread.join()
            del self._open_connections[downstream_sock, upstream_sock]

    def _copy_bytes(self, source, destination, upstream, was_reset):
        """Every blocking call has a short timeout, so that the loop notices `was_reset`."""
        pending = None
        while not was_reset.is_set():
            try:
                if pending is None:
                    pending = self._read_chunk(source, upstream)
                elif not self._forwarding.wait(0.1):
                    continue
                elif pending:
                    pending = pending[destination.send(pending) :] or None
                else:
                    destination.shutdown(socket.SHUT_WR)
                    return
            except TimeoutError:
                continue
            except OSError:
                was_reset.set()

    def _read_chunk(self, source, upstream):
        """Returns the bytes to forward, b"" at EOF, or None if `tamper` dropped them."""
        data = source.recv(CHUNK_SIZE)
        if data and self.tamper:
            return self.tamper(data, upstream) or None
        return data
