"""Test backends: a bare listening socket, and a server with a thread per connection."""
import contextlib
import hashlib
import socket
import threading

from .client import CHUNK_SIZE
from .ports import allocate_address, parse_address
from .wait import TIMEOUT


class Listener:
    """A listening socket. The test calls accept(), so one thread has both ends of a stream."""

    def __init__(self, address=None):
        self.address = address or allocate_address()
        self.accepted = []
        family, target = parse_address(self.address)
        self.socket = socket.create_server(target, family=family, backlog=4096)
        self.socket.settimeout(TIMEOUT)

    def accept(self):
        sock, _ = self.socket.accept()
        sock.settimeout(TIMEOUT)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.accepted.append(sock)
        return sock

    def close(self):
        for sock in [self.socket, *self.accepted]:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)  # wakes a thread that is blocked on it
            sock.close()


class Server(Listener):
    """Runs `handler(sock)` in a thread for each connection, then closes the socket.

    An OSError ends the handler and is appended to `errors`; any other exception fails the test.
    `len(accepted)` is the number of connections.
    """

    def __init__(self, handler, address=None):
        super().__init__(address)
        self.errors = []
        self._handler = handler
        self.socket.settimeout(None)
        self._acceptor = threading.Thread(target=self._accept_all, daemon=True)
        self._acceptor.start()

    def _accept_all(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._handle_connection, args=[self.accept()], daemon=True
                ).start()

    def _handle_connection(self, sock):
        try:
            with sock:
                sock.settimeout(None)
                self._handler(sock)
        except OSError as error:
            self.errors.append(error)

    def close(self):
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self._acceptor.join(TIMEOUT)
        super().close()


def serve_echo(sock):
    while data := sock.recv(CHUNK_SIZE):
        sock.sendall(data)


def serve_digest(sock):
    """Reads until EOF, then sends the SHA-256 digest of the received bytes."""
    digest = hashlib.sha256()
    while data := sock.recv(CHUNK_SIZE):
        digest.update(data)
    sock.sendall(digest.digest())
