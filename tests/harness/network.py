"""Configures the network namespace of the `private_netns` fixture, and no other."""
import os
import subprocess
from pathlib import Path

from .wait import require_program

HOST_NETNS = os.readlink("/proc/thread-self/ns/net")


def assert_private_netns():
    assert os.readlink("/proc/thread-self/ns/net") != HOST_NETNS, "the test lacks private_netns"


def drop_packets(*matches):
    """Drops packets that meet the nftables `matches` on input, so senders see no error."""
    assert_private_netns()
    rules = "".join(f"{match} drop; " for match in matches)
    table = f"table inet test {{ chain input {{ type filter hook input priority 0; {rules}}}; }}\n"
    subprocess.run([require_program("nft"), "-f", "-"], input=table, text=True, check=True)


def set_ipv4_sysctls(**settings):
    """Writes `settings` to the sysctls under net.ipv4."""
    assert_private_netns()
    for key, value in settings.items():
        Path("/proc/sys/net/ipv4", key).write_text(str(value))


def enable_quickack():
    """Disables delayed ACKs for new connections to 127.0.0.1."""
    assert_private_netns()
    route = "route replace local 127.0.0.1 dev lo table local quickack 1"
    subprocess.run([require_program("ip"), *route.split()], check=True)
