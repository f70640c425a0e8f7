"""Builds Soft-iWARP, which Debian's kernel lacks, from Debian's source. Nothing is installed."""
import os
import re
import tempfile
from pathlib import Path

from host import HostError
from kernel import (
    Kernel,
    download_packages,
    fetch_kernel,
    get_dependencies,
    lock_cache,
    run_and_get_output,
)


def _list_packages(kernel: Kernel, source: str) -> list[str]:
    headers = f"linux-headers-{kernel.version}"
    needed = get_dependencies(headers, "linux-(?:headers|kbuild)-")
    version = re.findall(
        r"^Version: (\S+)", run_and_get_output("apt-cache", "show", headers), re.MULTILINE
    )
    return [f"{name}={version[0]}" for name in (headers, *needed, source)]


def _unpack_driver(package: Path, source: str, directory: Path) -> None:
    """Extracts only the driver, since the full source exceeds a gigabyte."""
    run_and_get_output(
        "bash",
        "-c",
        f'set -o pipefail; dpkg --fsys-tarfile "$0" | tar -xO ./usr/src/{source}.tar.xz | '
        f"tar -xJ --strip-components=4 {source}/drivers/infiniband/sw/siw",
        package,
        cwd=directory,
    )


def _compile_module(directory: Path) -> None:
    (common,) = directory.glob("usr/src/linux-headers-*-common")
    (headers,) = directory.glob("usr/src/linux-headers-*-amd64")
    run_and_get_output(
        "make",
        f"--jobs={os.cpu_count()}",
        f"--directory={headers}",
        f"--file={common}/Makefile",  # the one in `headers` looks for it in /usr/src
        f"M={directory}/siw",
        "CONFIG_RDMA_SIW=m",
        "CONFIG_DEBUG_INFO_BTF_MODULES=",
        "KCFLAGS=-g0",
        "modules",
    )


@lock_cache()
def build_siw(kernel: Kernel) -> Path:
    """Returns the path of siw.ko, which is cached in the directory of `kernel`."""
    module = kernel.root / "siw.ko"
    if module.exists():
        return module
    source = "linux-source-" + ".".join(kernel.version.split(".")[:2])
    with tempfile.TemporaryDirectory(dir=kernel.root) as name:
        directory = Path(name)
        try:
            download_packages(directory, lambda: _list_packages(kernel, source))
        except HostError as error:
            raise HostError(
                f"{error}\nIf Debian has a newer kernel, remove {kernel.root}"
            ) from None
        for package in directory.glob("*.deb"):
            if package.name.startswith(source):
                _unpack_driver(package, source, directory)
            else:
                run_and_get_output("dpkg", "-x", package, directory)
        _compile_module(directory)
        (directory / "siw/siw.ko").rename(module)
    return module


if __name__ == "__main__":
    print(build_siw(fetch_kernel()))
