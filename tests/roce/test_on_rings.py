"""The failover tests, with the library preloaded into clients and servers."""
import pytest
import test_fabric_failures as failures
from test_traffic import run_server

from harness import ROOT
from harness.rings import LIBRARY
from host import wait_until

ENVIRONMENT = f"LD_PRELOAD=/run/{LIBRARY.name} SIDELANE_UID=65534"
ECHO_PORT = 7001


class PreloadingGuest:
    """Wraps a guest so that its background commands, except proxies, preload the library."""

    def __init__(self, guest):
        self._guest = guest

    def __getattr__(self, name):
        return getattr(self._guest, name)

    def start(self, command, log):
        prefix = "" if "/run/sidelane run" in command else f"env {ENVIRONMENT} "
        return self._guest.start(prefix + command, log)


@pytest.fixture
def guests(guests):
    return tuple(map(PreloadingGuest, guests))


@pytest.fixture
def start_roce_pair(start_roce_pair, guests):
    """Extends wait_for_progress() to also wait for ring traffic at both proxies."""

    def start_pair_on_rings(**options):
        pair = start_roce_pair(**{"backend": ECHO_PORT, **options})
        wait_for_progress = pair.wait_for_progress

        def get_ring_bytes():
            sections = pair.ingress.get_status()["routes"] + pair.egress.get_status()["services"]
            return [section["ring_bytes"] for section in sections]

        def wait_for_ring_progress(*arguments):
            before = get_ring_bytes()
            wait_for_progress(*arguments)
            wait_until(
                lambda: all(map(int.__gt__, get_ring_bytes(), before)), "rings to carry traffic"
            )

        pair.wait_for_progress = wait_for_ring_progress
        return pair

    return start_pair_on_rings


def test_streams_survive_failovers_and_returns(start_roce_pair, guests):
    echo_command = f"python3 {ROOT}/tests/roce/traffic.py serve {ECHO_PORT}"
    with run_server(guests[1], echo_command, ECHO_PORT):
        pair = start_roce_pair(transport="rdma, tcp", workers=2)
        with pair.run_load():
            for fault in (failures.PACKET_LOSS_FAULT, failures.PORT_DOWN_FAULT):
                failures.fail_over_and_return(pair, guests[:1], fault, pair.wait_for_progress)
                pair.wait_for_progress()
    for proxy in pair.proxies:
        assert "the library does not intercept" not in proxy.log


def test_grpc_calls_survive_failover(start_roce_pair, guests):
    guests[0].run(f"cd {guests[0].directory}; rm -f stop grpc.log")  # left by the run on sockets
    failures.test_grpc_calls_survive_failover(start_roce_pair, guests)
