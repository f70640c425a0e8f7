"""Simulated pods: network namespaces attached to a bridge in the `private_netns` namespace."""
import contextlib
import ctypes
import os

from .application import run_and_get_output
from .network import assert_private_netns
from .wait import require_program

CLONE_NEWNET = 0x40000000
POD_SUBNET, BRIDGE_IP = "10.2.0.0/24", "10.2.0.1"

_libc = ctypes.CDLL(None)


def _run_ip_commands(*commands):
    run_and_get_output(require_program("ip"), "-batch", "-", input="\n".join(commands))


def _open_current_netns():
    return open("/proc/thread-self/ns/net")


def create_bridge():
    assert_private_netns()
    _run_ip_commands(
        "link add br0 type bridge", f"addr add {BRIDGE_IP}/24 dev br0", "link set br0 up"
    )


class Pod:
    """Within `with pod:`, this thread and its children are in the pod's namespace."""

    def __init__(self, number):
        assert_private_netns()
        self.ip = f"10.2.0.{number}"
        self._bridge_netns = _open_current_netns()
        assert _libc.unshare(CLONE_NEWNET) == 0
        self._pod_netns = _open_current_netns()
        with contextlib.ExitStack() as stack:
            stack.push(self)
            bridge_netns = f"/proc/{os.getpid()}/fd/{self._bridge_netns.fileno()}"
            _run_ip_commands(
                f"link add eth0 type veth peer name pod{number} netns {bridge_netns}",
                f"addr add {self.ip}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            )
        _run_ip_commands(f"link set pod{number} master br0 up")

    def __enter__(self):
        assert _libc.setns(self._pod_netns.fileno(), CLONE_NEWNET) == 0

    def __exit__(self, *_):
        assert _libc.setns(self._bridge_netns.fileno(), CLONE_NEWNET) == 0

    def close(self):
        self._pod_netns.close()
        self._bridge_netns.close()
