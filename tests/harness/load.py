"""Background traffic that runs while a test injects a failure."""
import random
import socket
import threading

from .client import connect, read_all, read_exactly
from .wait import wait_until


class Load:
    """Each of `streams` threads sends pseudo-random blocks to an echo backend and checks the echo.

    With `reconnect`, each block uses a new connection. Leaving the `with` statement fails the test
    if a byte was wrong or a connection failed.
    """

    def __init__(self, address, streams=4, max_block_size=48 * 1024, reconnect=False):
        self.address, self._max_block_size, self._reconnect = address, max_block_size, reconnect
        self._round_counts = [0] * streams
        self._errors = []
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=self._run_stream, args=[index], daemon=True)
            for index in range(streams)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.wait_for_progress()
        return self

    def __exit__(self, exception_type, *_):
        try:
            if exception_type is None:
                self.wait_for_progress()
        finally:
            self._stop.set()
        for thread in self._threads:
            thread.join()
        assert exception_type or not self._errors, self._errors

    def wait_for_progress(self, rounds=3):
        """Waits until every stream has completed `rounds` more round trips."""
        target_counts = [count + rounds for count in self._round_counts]
        wait_until(
            lambda: self._errors or all(map(int.__ge__, self._round_counts, target_counts)),
            "every stream to make progress",
        )
        assert not self._errors, self._errors

    def _run_stream(self, index):
        rng = random.Random(index)
        try:
            while not self._stop.is_set():
                with connect(self.address) as sock:
                    self._check_round_trip(sock, rng, index)
                    while not self._reconnect and not self._stop.is_set():
                        self._check_round_trip(sock, rng, index)
                    sock.shutdown(socket.SHUT_WR)
                    assert read_all(sock) == b""
        except (OSError, AssertionError) as error:
            self._errors.append(error)

    def _check_round_trip(self, sock, rng, index):
        data = rng.randbytes(rng.randint(1, self._max_block_size))
        sock.sendall(data)
        if read_exactly(sock, len(data)) != data:
            raise AssertionError(f"stream {index}: wrong echo in round {self._round_counts[index]}")
        self._round_counts[index] += 1
