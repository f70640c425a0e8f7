"""Replaces a running Proxy with `sidelane run --replace`."""
import re
import signal
import subprocess

from .client import assert_echoes, connect
from .wait import TIMEOUT


def assert_serves(address):
    """Checks an echo on a short connection, which keeps no replaced process alive."""
    with connect(address) as sock:
        assert_echoes(sock)


def start_replacement(proxy, prefix=None):
    """Starts `run --replace` with the ini file and log of `proxy`, and returns the Popen."""
    command = [*(proxy.prefix if prefix is None else prefix), proxy.program, "run", "--replace"]
    with proxy.log_path.open("ab") as log:
        return subprocess.Popen(
            [*command, proxy.path], stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )


class Replacer:
    """replacer(proxy) applies `proxy.config` by a hot restart and returns the previous process.

    `proxy` then refers to the new process. close() fails unless every previous process exits with
    0.
    """

    def __init__(self):
        self._previous = []

    def __call__(self, proxy):
        proxy.write_config()
        previous, proxy.process = proxy.process, start_replacement(proxy)
        self._previous.append(previous)
        proxy.wait_for_log(
            re.compile(rf"took over from process {previous.pid}\b.* is ready", re.DOTALL)
        )
        return previous

    def close(self):
        for process in self._previous:
            process.send_signal(signal.SIGTERM)
        try:
            assert [process.wait(TIMEOUT) for process in self._previous] == [0] * len(
                self._previous
            )
        finally:
            for process in self._previous:
                process.kill()
