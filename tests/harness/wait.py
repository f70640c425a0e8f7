"""Waits for conditions, and checks the prerequisites of a test."""
import os
import shutil
import time

import pytest

# In seconds. Only a failing test waits this long, so it suits a loaded or emulated machine.
TIMEOUT = float(os.environ.get("SIDELANE_TEST_DEADLINE", "30"))


def wait_until(condition, description=None, timeout=TIMEOUT, interval=0.02):
    """Returns the first true value of `condition()`; fails the test after `timeout` seconds."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(
                f"timed out after {timeout:g} s waiting for {description or condition.__name__}"
            )
        time.sleep(interval)
        interval = min(interval * 1.3, max(interval, 0.2))
    return value


def skip_or_fail(reason):
    """Skips the test, or fails it if the environment variable CI is set."""
    __tracebackhide__ = True
    if os.environ.get("CI"):
        pytest.fail(f"cannot run: {reason}", pytrace=False)
    pytest.skip(f"cannot run: {reason}")


def require_program(name):
    """Returns the path of the program `name`, or calls skip_or_fail()."""
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    return path or skip_or_fail(f"{name} is not installed")


def require_root(purpose):
    if os.geteuid() != 0:
        skip_or_fail(f"root is required to {purpose}")
