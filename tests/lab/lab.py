"""Two guests connected by Soft-RoCE or Soft-iWARP, for real verbs without RDMA hardware.

As in a cluster, eth0 carries TCP and eth1 carries RDMA. Both networks are Unix sockets, so no
packet leaves the machine.
"""
import contextlib
import tempfile
from pathlib import Path
from typing import Iterator

from guest import Guest
from host import Host, wait_until
from kernel import Kernel, fetch_kernel
from siw import build_siw

# The limits of a pod: a non-root user, no capabilities, and 8 MiB of lockable memory.
UNPRIVILEGED_PREFIX = "prlimit --memlock=8388608 setpriv --reuid 65534 --regid 65534 --clear-groups"
RDMA_MTU = 4200


def _boot_guest(stack: contextlib.ExitStack, kernel: Kernel, directory: Path, number: int) -> Guest:
    # ACPI stays enabled: without its timers a guest cannot calibrate its clock and uses 4 ms ticks.
    options = ["-m", "1536"]
    for network in (0, 1):
        options += [
            "-netdev",
            f"stream,id=w{network},server={'on' if number == 1 else 'off'},"
            f"addr.type=unix,addr.path={directory}/wire{network}",
            "-device",
            f"virtio-net-pci,netdev=w{network},mac=52:54:00:00:0{network}:0{number}," "romfile=",
        ]
    guest = Guest(stack, kernel, directory / f"guest{number}", ["sch_netem", "macvlan"], options)
    wait_until(
        lambda: (directory / "wire0").exists() and (directory / "wire1").exists(), "QEMU to start"
    )
    return guest


def _configure_guest(guest: Guest, number: int, programs: list[Path]) -> Host:
    host = guest.wait_until_booted(f"192.0.2.{number}")
    # Tests take eth1 down. A virtio device would then keep its sent packets, and Soft-RoCE in
    # Linux 6.1 crashes when one outlives its queue pair. So eth1 is a macvlan on one that stays up.
    host.run(
        f"""
        ip link set eth1 name wire mtu {RDMA_MTU} up; ip link add eth1 link wire type macvlan
        echo 1 >/proc/sys/net/ipv4/conf/wire/arp_ignore
        ip addr add 198.51.100.{number}/24 dev eth1; ip link set eth1 mtu {RDMA_MTU} up
        rdma link add rxe0 type rxe netdev eth1
        chmod 666 /dev/infiniband/uverbs0
        install {' '.join(map(str, programs))} /run"""
    )
    return host


@contextlib.contextmanager
def boot_two_guests(programs: list[Path]) -> Iterator[tuple[Host, Host]]:
    """Yields two guests, each with a copy of `programs` in /run that any user can execute."""
    kernel = fetch_kernel()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sidelane-lab-")))
        first, second = [_boot_guest(stack, kernel, directory, number) for number in (1, 2)]
        yield _configure_guest(first, 1, programs), _configure_guest(second, 2, programs)


def _replace_device(guest: Host, old_driver: str, driver: str) -> None:
    guest.run(
        f"rdma link delete {old_driver}0; rdma link add {driver}0 type {driver} netdev eth1; "
        "chmod 666 /dev/infiniband/*"
    )


def switch_to_iwarp(guest: Host) -> None:
    """Replaces rxe0, which no process may have open, with siw0."""
    kernel = fetch_kernel()
    guest.run(
        f"modprobe -d {kernel.root} -a rdma_ucm crc32c_generic libcrc32c; "
        f"[ -d /sys/module/siw ] || insmod {build_siw(kernel)}"
    )
    _replace_device(guest, "rxe", "siw")


def switch_to_roce(guest: Host) -> None:
    """Reverts switch_to_iwarp(), and unloads the connection manager, which RoCE must not need."""
    _replace_device(guest, "siw", "rxe")
    guest.run("rmmod rdma_ucm")


def get_tx_bytes(guest: Host, interface: str) -> int:
    return int(guest.read(f"/sys/class/net/{interface}/statistics/tx_bytes"))


def get_device_counter(guest: Host, counter: str) -> int:
    return int(guest.read(f"/sys/class/infiniband/rxe0/ports/1/hw_counters/{counter}"))
