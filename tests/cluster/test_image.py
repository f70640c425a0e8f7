"""The image that tests/cluster/run has built, unpacked and run as its configured user."""
import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from harness import ROOT, Pair, allocate_address, skip_or_fail
from harness.application import Daemon, run_and_get_output

LIBRARY = "libsidelane-preload.so"


class Image:
    def __init__(self, archive, root):
        with tarfile.open(archive) as parts:
            (manifest,) = json.load(parts.extractfile("manifest.json"))
            self.config = json.load(parts.extractfile(manifest["Config"]))["config"]
            for layer in manifest["Layers"]:
                data = parts.extractfile(layer).read()
                subprocess.run(["tar", "-xC", root], input=data, check=True)
        self.root = root
        self.files = {f"/{p.relative_to(root)}" for p in root.rglob("*") if is_regular(p)}
        (self.program,) = self.config["Entrypoint"]
        user, group = self.config["User"].split(":")
        self.chroot_prefix = ["unshare", "--mount-proc", "--root", root, "-S", user, "-G", group]
        root.chmod(0o755)
        (root / "proc").mkdir()

    def run(self, *arguments):
        command = [*self.chroot_prefix, self.program, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    def create_shared_directory(self, directory):
        """Returns a directory that has the same path inside and outside the image."""
        inner_path = Path(f"{self.root}{directory}")
        inner_path.mkdir(parents=True)
        (directory / "mirror").symlink_to(inner_path)
        (inner_path / "mirror").symlink_to(".")
        return directory / "mirror"

    def run_dpkg_query(self, *arguments):
        return run_and_get_output("dpkg-query", f"--admindir={self.root}/var/lib/dpkg", *arguments)


def is_regular(path):
    return path.is_file() and not path.is_symlink()


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    if "CLUSTER" not in os.environ:
        skip_or_fail("CLUSTER is not set; use tests/cluster/run")
    return Image(Path(os.environ["CLUSTER"], "sidelane.tar"), tmp_path_factory.mktemp("image"))


def test_labels_name_the_program_and_its_base(image):
    labels = {
        key.split(".", 3)[3]: value
        for key, value in image.config["Labels"].items()
        if key.startswith("org.opencontainers.image.")
    }
    assert labels["version"] in image.run("--version").stdout.split()
    assert re.fullmatch("[0-9a-f]{40}", labels["revision"])
    assert labels["base.name"].endswith("debian:13")
    assert 'VERSION_ID="13"' in (image.root / "etc/os-release").read_text()


def test_every_third_party_library_belongs_to_a_package(image):
    packages = image.run_dpkg_query("--show", "--showformat=${binary:Package}\n").split()
    listed = set(image.run_dpkg_query("--listfiles", *packages).split())
    code = {name for name in image.files if re.match("/usr/(lib|lib64|s?bin)/", name)}
    assert {name for name in code - listed if "sidelane" not in name} == set()
    sums = "".join(image.run_dpkg_query("--control-show", name, "md5sums") for name in packages)
    checked = run_and_get_output("md5sum", "--check", input=sums, cwd=image.root)
    assert all(f"{name[1:]}: OK" in checked for name in code & listed)


def test_providers_are_new_enough_for_mana_and_doctor_can_read_their_version(image):
    (verbs,) = image.root.glob("usr/lib/*/libibverbs.so.1")
    assert int(verbs.resolve().name.split(".")[4]) >= 53
    for name in ("bnxt_re", "irdma", "mana", "mlx5", "rxe", "siw"):
        assert (image.root / f"etc/libibverbs.d/{name}.driver").exists()
        (provider,) = verbs.parent.glob(f"libibverbs/lib{name}-rdmav*.so")
        assert provider.exists()


def test_libraries_for_other_images_need_no_newer_glibc(image):
    directory = image.root / "usr/lib"
    for version, library in {"2.34": LIBRARY, "2.17": f"sidelane/glibc/{LIBRARY}"}.items():
        run_and_get_output(ROOT / "deploy/lib/check-glibc.sh", version, directory / library)
        assert str(directory / library) in run_and_get_output(
            "cat", "/proc/self/maps", env={"LD_PRELOAD": directory / library}
        )


def test_preload_installs_both_builds(image, world_readable_path):
    directory = image.create_shared_directory(world_readable_path)
    directory.chmod(0o777)
    result = image.run("preload", directory)
    assert result.returncode == 0, result.stderr
    assert {path.parent.name for path in directory.glob(f"*/{LIBRARY}")} >= {"glibc", "$PLATFORM"}


def test_doctor_runs(image):
    result = image.run("doctor")
    assert "ok   shm" in result.stdout and result.stderr == ""
    # The root has no /sys or /dev.
    assert result.returncode == 1 and "no RDMA device" in result.stdout


def test_a_pair_carries_a_grpc_call(
    image, spawn_proxy, close_at_teardown, world_readable_path, transport
):
    directory, backend = image.create_shared_directory(world_readable_path), allocate_address()
    (directory / "secret").write_text(os.urandom(32).hex())

    def spawn_inside(name, config, **options):
        proxy = spawn_proxy(
            name, config, directory=directory, prefix=image.chroot_prefix, **options
        )
        proxy.program = image.program
        return proxy

    greeter = [sys.executable, ROOT / "deploy/lib/greeter.py"]
    server = close_at_teardown(Daemon(backend, *greeter, "serve", backend))
    keys = {"route": {"protocol": "grpc"}, "both": {"secret_file": directory / "secret"}}
    pair = Pair(spawn_inside, server, transport, **keys)
    pair.wait_until_up(transport)
    assert run_and_get_output(*greeter, "call", pair.address).strip() == "Hello, Sidelane"
