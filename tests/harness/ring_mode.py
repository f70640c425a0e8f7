"""`pytest --rings` preloads the library into Python, so that a test's own sockets use rings.

It runs the tests marked `preloaded`, which run in no other mode, and reruns the stream and failover
tests. In those, Pair.open_stream() and Load return only once their streams use rings.
"""
import contextlib
import os
import sys
from pathlib import Path

import pytest

from . import backends, client
from .load import Load
from .pair import Pair
from .proxy import Proxy
from .rings import EXEC_PREFIX, LIBRARY, attach_rings, get_status_getters, wait_for_ring_traffic

PRELOADED = LIBRARY.name in Path("/proc/self/maps").read_text()
RERUN_FILES = {"test_streams.py", "test_failover.py"}
LOW_TRAFFIC_TESTS = {  # these never attach; test_rings.py covers many streams and IPv6
    "test_client_is_reset_after_connect_timeout",
    "test_client_waits_for_link_to_come_up",
    "test_ipv6_hostname_and_unix_addresses",
    "test_many_streams_share_one_link",
    "test_proxy_can_have_both_routes_and_services",
    "test_refusal_resets_client_and_logs_reason",
    "test_peers_can_have_different_timeouts",
}
SMALL_CHUNK_SIZE = 4096  # so that every transfer makes enough calls to attach rings


class RingPair(Pair):
    by_address = {}

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.by_address[self.address] = self

    def open_stream(self):
        sockets = super().open_stream()
        attach_rings(*sockets)
        assert all(get_section()["ring_bytes"] > 0 for get_section in get_status_getters(self))
        return sockets


def count_descriptors_without_notifiers(proxy):
    """Excludes each notifier's eventfd, control connection and waiter pipes, which stay open until
    the application exits."""
    process, count = Path(f"/proc/{proxy.pid}"), 0
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += not os.readlink(descriptor).startswith("pipe:")
    return count - 2 * (process / "maps").read_text().count("memfd:sidelane-notifier")


class SelectionPlugin:
    def pytest_collection_modifyitems(self, config, items):
        def is_selected(item):
            if item.get_closest_marker("preloaded"):
                return PRELOADED
            is_rerun = item.path.name in RERUN_FILES and item.originalname not in LOW_TRAFFIC_TESTS
            return is_rerun or not PRELOADED

        config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
        items[:] = filter(is_selected, items)


class AttachPlugin:
    @pytest.fixture(autouse=True)
    def attach_streams_to_rings(self, request, monkeypatch):
        monkeypatch.delenv("LD_PRELOAD")  # child processes run without the library
        if request.path.name not in RERUN_FILES:
            return
        start_load = Load.__enter__

        def start_load_on_rings(load):
            start_load(load)
            wait_for_ring_traffic(
                load.wait_for_progress, *get_status_getters(RingPair.by_address[load.address])
            )
            return load

        monkeypatch.setattr(Load, "__enter__", start_load_on_rings)
        monkeypatch.setattr(Proxy, "count_descriptors", count_descriptors_without_notifiers)
        for module in (backends, client):
            monkeypatch.setattr(module, "CHUNK_SIZE", SMALL_CHUNK_SIZE)


def configure_pytest(config):
    """With --rings, re-executes pytest with the library preloaded and does not return."""
    if config.getoption("rings") and not PRELOADED:
        if LIBRARY.name in os.environ.get("LD_PRELOAD", ""):
            raise pytest.UsageError(f"{sys.executable} does not load {LIBRARY}")
        os.execv(EXEC_PREFIX[0], [*EXEC_PREFIX, sys.executable, *sys.orig_argv[1:]])
    config.pluginmanager.register(SelectionPlugin())
    if PRELOADED:
        config.pluginmanager.register(AttachPlugin())
