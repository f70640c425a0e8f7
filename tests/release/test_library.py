"""The library of a release works with the current proxy, and the reverse."""
import pytest

from harness import SIDELANE, allocate_address
from harness.application import ECHO_PROGRAM, Daemon, run_and_get_output
from harness.ports import get_port
from harness.rings import LIBRARY, get_loaded_libraries, get_status_getters, wait_for_ring_traffic


@pytest.mark.parametrize("released_part", ["library", "proxy"])
def test_client_and_server_use_rings(release, make_pair, close_at_teardown, released_part):
    if released_part == "library":
        launcher, library, proxy_program = release.program, release.library, SIDELANE
    else:
        launcher, library, proxy_program = SIDELANE, LIBRARY, release.program
    assert library in get_loaded_libraries(launcher)
    echo, address = [launcher, "exec", "--", *ECHO_PROGRAM], allocate_address()
    server = close_at_teardown(Daemon(address, *echo, "serve", get_port(address)))
    pair = make_pair(server, "shm", start=False)
    pair.start(proxy_program)

    def run_client():
        assert run_and_get_output(*echo, "call", get_port(pair.address)) == "checked\n"

    wait_for_ring_traffic(run_client, *get_status_getters(pair))
    assert pair.ingress.get_route()["resets"] == {}
