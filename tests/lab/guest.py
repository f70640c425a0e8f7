"""A QEMU guest whose root is a read-only view of this machine's, with agent.py as init."""
import contextlib
import socket
import subprocess
from pathlib import Path

from host import AGENT, Host, HostError
from kernel import Kernel, make_initramfs

MODULES = [
    "virtio_pci",
    "9pnet_virtio",
    "9p",
    "overlay",
    "virtio_console",
    "virtio_net",
    "crc32_generic",
    "rdma_rxe",
    "ib_uverbs",
]

# Disables features that are slower under emulation than the fallback code: string copies, wide
# vectors, carry-less multiplication, five-level paging and memory access checks.
CPU_MODEL = (
    "max,-erms,-fsrm,-avx,-avx2,-fma,-f16c,-vaes,-xsave,-xsaveopt,-pclmulqdq,-la57,-mpx,-smap,-pku"
)

# QEMU caches translated code by address, so with norandmaps it translates a library only once.
KERNEL_OPTIONS = (
    "console=ttyS0 quiet oops=panic panic=-1 no_timer_check tsc=reliable "
    "mitigations=off norandmaps init_on_alloc=0 cryptomgr.notests"
)

# The guest's writes go to a tmpfs overlay.
INIT = f"""
mkdir /host /changes
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t tmpfs changes /changes
mkdir -m 755 /changes/files /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/files,workdir=/changes/work root /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs dev /new/dev
mount -t tmpfs run /new/run
mkdir -m 1777 /new/dev/shm /new/run/tmp
ln -s /proc/self/fd /new/dev/fd
export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run/tmp HOME=/run/tmp PYTHONDONTWRITEBYTECODE=1
until [ -e /new/dev/vport*p1 ]; do sleep 0.1; done
exec 3<>$(echo /new/dev/vport*p1)
exec switch_root /new /usr/bin/python3 {AGENT} <&3 >&3
"""


class Guest:
    """Starts booting immediately. QEMU is killed when `stack` closes or this process exits.

    It uses emulation, since KVM is often missing or broken on CI machines.
    """

    def __init__(
        self,
        stack: contextlib.ExitStack,
        kernel: Kernel,
        path: Path,
        modules: list[str],
        options: list[str],
        init: str = INIT,
    ) -> None:
        self._path = path
        make_initramfs(kernel, MODULES + modules, init, path.with_suffix(".cpio"))
        command = [
            "setpriv",
            "--pdeathsig",
            "KILL",
            "qemu-system-x86_64",
            "-accel",
            "tcg,thread=multi",
            "-cpu",
            CPU_MODEL,
            "-nodefaults",
            "-display",
            "none",
            "-no-reboot",
            "-serial",
            f"file:{path}.console",
            "-kernel",
            str(kernel.image),
            "-initrd",
            f"{path}.cpio",
            "-append",
            KERNEL_OPTIONS,
            "-virtfs",
            "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
            "-chardev",
            f"socket,id=agent,path={path}.agent",
            "-device",
            "virtio-serial-pci",
            "-device",
            "virtserialport,chardev=agent",
            *options,
        ]
        with socket.create_server(f"{path}.agent", family=socket.AF_UNIX) as listener:
            listener.settimeout(60)
            stack.callback(
                stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL)).kill
            )
            self._agent_socket = stack.enter_context(listener.accept()[0])

    def wait_until_booted(self, address: str) -> Host:
        """Waits for the agent, assigns `address` to eth0, and returns the Host."""
        name = self._path.name
        try:
            host = Host(
                name, address, self._agent_socket.makefile("rb"), self._agent_socket.makefile("wb")
            )
        except HostError as error:
            raise HostError(f"{error}:\n{Path(f'{self._path}.console').read_text()}") from None
        host.console = Path(f"{self._path}.console")
        host.run(
            f"echo {name} >/proc/sys/kernel/hostname; ip link set lo up; "
            f"ip addr add {address}/24 dev eth0; ip link set eth0 up"
        )
        return host
