"""Unpacks Debian's kernel, which has Soft-RoCE, for the guests to boot. Nothing is installed."""
import contextlib
import dataclasses
import fcntl
import lzma
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Callable, Iterator

from host import ROOT, HostError

CACHE = Path(os.environ.get("SIDELANE_CACHE", ROOT / ".cache")).resolve()
XZ_MAGIC = b"\xfd7zXZ\0"


@dataclasses.dataclass
class Kernel:
    root: Path
    version: str

    @property
    def image(self) -> Path:
        """The kernel image, decompressed if it uses xz, which takes a guest seconds."""
        image = self.root / f"boot/vmlinux-{self.version}"
        if not image.exists():
            original = self.root / f"boot/vmlinuz-{self.version}"
            compressed = original.read_bytes()
            if XZ_MAGIC not in compressed:
                return original
            temporary = image.with_name(f"partial{os.getpid()}")
            temporary.write_bytes(
                lzma.LZMADecompressor().decompress(compressed[compressed.index(XZ_MAGIC) :])
            )
            temporary.rename(image)
        return image


def run_and_get_output(*command: object, cwd: Path = ROOT, stdin_text: str = "") -> str:
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, input=stdin_text, text=True, capture_output=True
    )
    if result.returncode != 0:
        raise HostError(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def get_dependencies(package: str, prefix: str) -> list[str]:
    """Returns the dependencies of `package` that start with `prefix`; raises if there is none."""
    names = re.findall(
        rf"Depends: ({prefix}\S+)", run_and_get_output("apt-cache", "depends", package)
    )
    if not names:
        raise HostError(f"apt lists no dependency {prefix}* for {package}")
    return names


def download_packages(directory: Path, get_packages: Callable[[], list[str]]) -> None:
    try:
        run_and_get_output("apt-get", "download", *get_packages(), cwd=directory)
    except HostError:  # the package lists are missing or stale
        run_and_get_output(*["sudo"] * (os.geteuid() != 0), "apt-get", "update")
        run_and_get_output("apt-get", "download", *get_packages(), cwd=directory)


@contextlib.contextmanager
def lock_cache() -> Iterator[None]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "kernel.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@lock_cache()
def fetch_kernel() -> Kernel:
    root = CACHE / "kernel"
    if not root.exists():
        if platform.machine() != "x86_64" or not shutil.which("apt-get"):
            raise HostError("the Soft-RoCE guests need Debian on x86-64")
        with tempfile.TemporaryDirectory(dir=CACHE) as name:
            directory, temporary = Path(name), Path(name, "root")
            download_packages(
                directory, lambda: get_dependencies("linux-image-amd64", "linux-image-")[:1]
            )
            run_and_get_output("dpkg", "-x", next(directory.glob("*.deb")), temporary)
            if not (temporary / "lib").exists():
                (temporary / "lib").symlink_to("usr/lib")
            run_and_get_output(
                "depmod", "-b", temporary, next((temporary / "lib/modules").iterdir()).name
            )
            temporary.rename(root)
    return Kernel(root, next((root / "lib/modules").iterdir()).name)


def make_initramfs(kernel: Kernel, modules: list[str], script: str, path: Path) -> None:
    """Writes to `path` an initramfs in which Busybox loads `modules` and then runs `script`."""
    tree = path.with_suffix(".tree")
    for directory in ("bin", "dev", "new"):
        (tree / directory).mkdir(parents=True)
    shutil.copy("/bin/busybox", tree / "bin")
    dependency_list = run_and_get_output(
        "modprobe", "-d", kernel.root, "-S", kernel.version, "--show-depends", "-a", *modules
    )
    lines = ["#!/bin/busybox sh", "/bin/busybox --install -s /bin", "set -e"]
    for module in dict.fromkeys(re.findall(r"^insmod (\S+)", dependency_list, re.MULTILINE)):
        shutil.copy(module, tree)
        # Some modules need instructions that the emulated CPU lacks.
        lines.append(f"insmod /{Path(module).name} || true")
    (tree / "init").write_text("\n".join([*lines, script]))
    (tree / "init").chmod(0o755)
    names = "".join(f"{file.relative_to(tree)}\n" for file in tree.rglob("*"))
    run_and_get_output("cpio", "-o", "-H", "newc", "-O", path, cwd=tree, stdin_text=names)
