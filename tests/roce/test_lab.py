"""Checks the guests' RDMA setup without the proxy, to rule it out as a cause of failures."""
import pytest

from lab import UNPRIVILEGED_PREFIX, get_tx_bytes

PINGS, PING_BYTES = 10, 30000


@pytest.mark.parametrize("fabric", ["iwarp"])
def test_rping_uses_rdma_interface_on_soft_iwarp(guests):
    client, server = guests
    rping = f"{UNPRIVILEGED_PREFIX} rping -a 198.51.100.2 -p 7174 -V -C {PINGS} -S {PING_BYTES}"
    pid = server.start(f"{rping} -s", "rping.log")
    server.wait_until_listening(7174)
    before = get_tx_bytes(client, "eth1")
    assert client.run(f"{rping} -c -v").count("ping data") == PINGS
    server.stop(pid)
    assert get_tx_bytes(client, "eth1") - before > PINGS * PING_BYTES
    for guest in guests:
        assert guest.run("ls /sys/class/infiniband") == "siw0\n"
