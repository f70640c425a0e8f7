"""A guest that runs systemd as PID 1, and the packages to install in it."""
import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from guest import Guest
from harness import PLAIN_SIDELANE, skip_or_fail
from harness.releases import RELEASES
from host import AGENT
from kernel import fetch_kernel

# The guest boots a minimal Debian, mounts this machine at /host, and writes to a tmpfs overlay.
INIT = """
mkdir /host /changes
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t tmpfs changes /changes
mkdir -m 755 /changes/files /changes/work
mount -t overlay -o lowerdir=/host{root},upperdir=/changes/files,workdir=/changes/work root /new
mkdir -p /new/host /new/usr/lib/modules
mount -o bind /host /new/host
mount -o bind /host{kernel}/lib/modules /new/usr/lib/modules
mount -t devtmpfs dev /dev
until [ -e /dev/vport*p1 ]; do sleep 0.1; done
cat >/new/etc/systemd/system/agent.service <<END
[Unit]
Wants=multi-user.target
[Service]
ExecStart=/bin/sh -c 'exec python3 /host{agent} <>$(echo /dev/vport*p1) >&0'
END
rm -r /new/lib/systemd/system-generators  # slow under emulation, and run at every reload
for unit in getty timers; do ln -s /dev/null /new/etc/systemd/system/$unit.target; done
exec switch_root /new /lib/systemd/systemd --unit=agent.service
"""


def build_package(build, directory, *options):
    subprocess.run(
        ["cpack", "--config", build / "CPackConfig.cmake", "-B", directory, *options], check=True
    )
    (package,) = directory.glob("*.deb")
    return package


def build_release_package(release):
    """Returns the package of `release`, which is cached next to its program."""
    package = release.program.with_suffix(".deb")
    if not package.exists():
        with tempfile.TemporaryDirectory(dir=package.parent) as name:
            subprocess.run(["cmake", "-S", release.tree, "-B", name, "-G", "Ninja"], check=True)
            subprocess.run(["cmake", "--build", name], check=True)
            build_package(Path(name), Path(name)).rename(package)
    return package


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """Guest paths of the packages. "newer" is the current build with a higher version."""
    build, directory = PLAIN_SIDELANE.parent, tmp_path_factory.mktemp("packages")
    paths = {
        "released": build_release_package(RELEASES[-1].build()),
        "current": build_package(build, directory / "current"),
        "newer": build_package(
            build, directory / "newer", "-D", "CPACK_DEBIAN_PACKAGE_VERSION=999"
        ),
    }
    return {name: f"/host{path.resolve()}" for name, path in paths.items()}


@pytest.fixture(scope="session")
def guest(packages, tmp_path_factory):
    if "GUEST_ROOT" not in os.environ:
        skip_or_fail("GUEST_ROOT is not set; use tests/portability")
    kernel, root = fetch_kernel(), Path(os.environ["GUEST_ROOT"]).resolve()
    init = INIT.format(root=root, kernel=kernel.root, agent=AGENT)
    options = ["-m", "1536", "-netdev", "hubport,id=nowhere,hubid=0"]
    options += ["-device", "virtio-net-pci,netdev=nowhere,romfile="]
    with contextlib.ExitStack() as stack:
        path = tmp_path_factory.mktemp("guest") / "systemd"
        guest = Guest(stack, kernel, path, [], options, init).wait_until_booted("192.0.2.1")
        assert guest.read("/proc/1/comm") == "systemd\n"
        yield guest
