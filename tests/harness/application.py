"""Runs third-party programs as servers and clients."""
import contextlib
import os
import signal
import subprocess
import sys

from .client import wait_until_listening
from .program import ROOT
from .wait import TIMEOUT

ECHO_PROGRAM = [sys.executable, ROOT / "tests/e2e/programs/echo.py"]


def get_setpriv_prefix(uid):
    """Returns a prefix that runs a command as `uid`, without capabilities."""
    return ["setpriv", "--reuid", str(uid), "--regid", str(uid), "--clear-groups"]


def run_and_get_output(*command, **options):
    """Asserts that `command` succeeds and returns its stdout, as text unless text=False."""
    __tracebackhide__ = True
    options = {"capture_output": True, "text": True, "timeout": 2 * TIMEOUT, **options}
    result = subprocess.run(list(map(str, command)), **options)
    assert result.returncode == 0, (result.stdout[-2000:], result.stderr[-2000:])
    return result.stdout


class Daemon:
    """A command that listens on `address`. close() kills it and its children."""

    def __init__(self, address, *command, **options):
        self.address = address
        self.process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, start_new_session=True, **options
        )
        try:
            wait_until_listening(address)
        except BaseException:
            self.close()
            raise

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
