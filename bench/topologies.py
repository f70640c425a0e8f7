"""The hosts on which the load generator and the backend run."""
import contextlib
import dataclasses
import itertools
import os
import shlex
import signal
from pathlib import Path
from typing import Iterator, Optional

from host import ROOT, Host, HostError, open_local_host, open_remote_host, wait_until
from lab import boot_two_guests

BUILD = ROOT / "build"
LIBRARY = "libsidelane-preload.so"

# Below the ephemeral port range. Each round uses new ports, which avoids TIME_WAIT.
_ports = itertools.cycle(range(10000, 20000))


def allocate_port() -> int:
    return next(_ports)


@dataclasses.dataclass
class Topology:
    """The load runs on `client` and the backend on `server`; they may be one machine."""

    client: Host
    server: Host
    bin_directory: str  # has sidelane, its library and bench-load on both hosts
    release: str  # the released program, if a configuration needs it
    transport: str = "shm"  # the fastest transport between the two hosts
    shm_dir: str = ""
    emulated: bool = False


@contextlib.contextmanager
def run_server(
    host: Host, command: str, address: str, stop_signal: int = signal.SIGKILL
) -> Iterator[int]:
    """Yields the process id once the command listens on `address`."""
    port = int(address.rpartition(":")[2])
    pid = host.start(f"prlimit --nofile=20000 {command}", f"{port}.log")
    try:
        try:
            wait_until(lambda: host.run(f"ss -Hltn sport = {port}"), f"`{command}`", 30)
        except HostError as failure:
            raise HostError(f"{failure}\n{host.read(f'{port}.log')}") from None
        yield pid
    finally:
        host.stop(pid, stop_signal)


@contextlib.contextmanager
def open_loopback(release: Optional[Path]) -> Iterator[Topology]:
    with open_local_host() as local_host:
        yield Topology(local_host, local_host, str(BUILD), str(release))


@contextlib.contextmanager
def open_busy_loopback(release: Optional[Path]) -> Iterator[Topology]:
    with open_loopback(release) as topology:
        for _ in range(2):  # they are killed when the Host closes
            topology.client.start("sh -c 'while :; do :; done'", "busy.log")
        yield topology


@contextlib.contextmanager
def open_quota_loopback(release: Optional[Path]) -> Iterator[Topology]:
    """Limits the load, the backend and both proxies together to half a core."""
    if os.geteuid() != 0:
        raise HostError("root is required to create a cgroup")
    root = Path("/sys/fs/cgroup")
    is_v1 = (root / "cpu/cpu.cfs_quota_us").exists()
    group = (root / "cpu" if is_v1 else root) / f"sidelane-bench-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("cpu.cfs_quota_us" if is_v1 else "cpu.max")).write_text("50000")  # per 100 ms
        with open_loopback(release) as topology:
            (group / "cgroup.procs").write_text(str(_get_agent_pid(topology.client)))
            yield topology
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text(), "the cgroup to be empty")
        group.rmdir()


def _open_namespace(name: str, address: str) -> contextlib.AbstractContextManager[Host]:
    """Returns a Host in a new network namespace, which exists as long as its agent runs."""
    return open_remote_host(
        ["unshare", "--net", "sh", "-c", 'ip link set lo up; eval "exec $1"', name], address
    )


@contextlib.contextmanager
def open_isolated_loopback(release: Optional[Path]) -> Iterator[Topology]:
    """Like open_loopback(), but in a private network namespace."""
    if os.geteuid() != 0:
        raise HostError("root is required to create a network namespace")
    with _open_namespace("isolated", "127.0.0.1") as local_host:
        yield Topology(local_host, local_host, str(BUILD), str(release))


def _get_agent_pid(host: Host) -> int:
    return int(host.run("echo $PPID"))


POD_NETWORKS = {1: "198.51.100", 2: "203.0.113"}


def _configure_node(node: Host, pod: Host, number: int) -> None:
    """Configures `node` like flannel: a bridge, connection tracking, and VXLAN to the other
    node."""
    local_subnet, remote_subnet = POD_NETWORKS[number], POD_NETWORKS[3 - number]
    node.run(
        f"""
        ip addr add {node.address}/24 dev eth0; ip link set eth0 up
        ip link add cni0 type bridge; ip addr add {local_subnet}.1/24 dev cni0; ip link set cni0 up
        ip link add veth0 mtu 1450 type veth peer name eth0 mtu 1450 netns {_get_agent_pid(pod)}
        ip link set veth0 master cni0 up
        ip link add vxlan0 type vxlan id 1 dev eth0 remote 192.0.2.{3 - number} dstport 8472
        ip addr add {local_subnet}.0/32 dev vxlan0; ip link set vxlan0 up
        ip route add {remote_subnet}.0/24 via {remote_subnet}.0 dev vxlan0 onlink
        echo 1 >/proc/sys/net/ipv4/ip_forward
        nft 'add table ip node
             add chain ip node forward {{ type filter hook forward priority 0; }}
             add rule ip node forward ct state established,related accept'"""
    )
    pod.run(
        f"""
        ip addr add {pod.address}/24 dev eth0; ip link set eth0 up
        ip route add default via {local_subnet}.1"""
    )


@contextlib.contextmanager
def open_pods(release: Optional[Path]) -> Iterator[Topology]:
    if os.geteuid() != 0:
        raise HostError("root is required to create the pods' network namespaces")
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(_open_namespace(f"node {n}", f"192.0.2.{n}")) for n in (1, 2)]
        client, server = [
            stack.enter_context(_open_namespace(f"pod {n}", f"{POD_NETWORKS[n]}.2")) for n in (1, 2)
        ]
        nodes[0].run(f"ip link add eth0 type veth peer name eth0 netns {_get_agent_pid(nodes[1])}")
        _configure_node(nodes[0], client, 1)
        _configure_node(nodes[1], server, 2)
        yield Topology(client, server, str(BUILD), str(release), shm_dir=nodes[0].directory)


@contextlib.contextmanager
def open_roce(release: Optional[Path]) -> Iterator[Topology]:
    programs = [BUILD / "sidelane", BUILD / "bench-load", *BUILD.glob(LIBRARY)]
    with boot_two_guests(programs + [release] if release else programs) as (client, server):
        name = release.name if release else ""
        yield Topology(client, server, "/run", f"/run/{name}", "rdma", emulated=True)


@contextlib.contextmanager
def open_remote(release: Optional[Path], login: str, address: str) -> Iterator[Topology]:
    with open_local_host() as local_host, open_remote_host(
        shlex.split(login), address
    ) as remote_host:
        yield Topology(local_host, remote_host, str(BUILD), str(release), "rdma")


TITLES = {
    "loopback": "On one host, against loopback TCP",
    "pods": "From pod to pod, against bridges and VXLAN; only tcp would cross real nodes",
    "busy": "On one host, beside two busy processes",
    "quota": "On one host, under a CPU quota of half a core",
    "roce": "On Soft-RoCE, between two emulated guests",
    "remote": "Over RDMA, between two hosts",
}
