"""The required compiler, and the scripts that install and copy dependencies."""
import os
import re
import shutil
import subprocess

import pytest

from harness import PLAIN_SIDELANE, ROOT, require_program
from harness.rings import LIBRARY


def write_programs(directory, programs):
    for name, script in programs.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)


def test_other_compiler_is_refused_with_the_name_of_the_right_one(tmp_path):
    command = ["cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja"]
    environment = {**os.environ, "CC": require_program("clang-22")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert "needs GCC 16 or later, but the C compiler is Clang" in " ".join(result.stderr.split())


@pytest.mark.parametrize("name", [PLAIN_SIDELANE.name, LIBRARY.name])
def test_shipped_file_needs_no_library_of_the_compiler(name):
    dynamic = subprocess.check_output(["readelf", "-d", PLAIN_SIDELANE.parent / name], text=True)
    assert "[libc.so.6]" in dynamic
    assert not re.search(r"RPATH|RUNPATH|libatomic|libgcc_s|libstdc|libgomp", dynamic)


def test_libraries_are_copied_from_the_default_directories(tmp_path):
    """A compiler's prefix can precede them, by ld.so.conf or LD_LIBRARY_PATH."""
    prefix, root = tmp_path / "prefix", tmp_path / "root"
    prefix.mkdir()
    path = subprocess.check_output(["cc", "-print-file-name=libinih.so.1"], text=True).strip()
    shutil.copy(path, prefix)
    subprocess.run(
        [ROOT / "deploy/lib/copy-with-libraries.sh", root, PLAIN_SIDELANE],
        env={**os.environ, "LD_LIBRARY_PATH": prefix},
        check=True,
    )
    (copy,) = {path.resolve() for path in root.rglob("libinih.so.1")}
    assert copy.is_relative_to(root / "usr/lib")


def test_installed_servers_are_neither_started_nor_enabled(tmp_path):
    units, runlevel = (
        tmp_path / "etc/systemd/system/multi-user.target.wants",
        tmp_path / "etc/rc2.d",
    )
    policy = tmp_path / "usr/sbin/policy-rc.d"
    for directory in (units, runlevel, policy.parent):
        directory.mkdir(parents=True)
    (units / "existing.service").symlink_to("existing")
    (runlevel / "S01existing").symlink_to("existing")
    install = f"ln -s new {units}/new.service; ln -s new {runlevel}/S01new; {policy}; echo $?"
    write_programs(tmp_path, {"apt-get": install})
    policy_status = subprocess.check_output(
        [ROOT / "deploy/lib/apt-install.sh", "new"],
        env={"PATH": f"{tmp_path}:/usr/bin:/bin", "DPKG_ROOT": tmp_path},
        text=True,
    )
    assert policy_status == "101\n" and not policy.exists()
    assert os.listdir(units) == ["existing.service"]
    assert sorted(os.listdir(runlevel)) == ["K01new", "S01existing"]


def run_require_packages(directory, programs, *names):
    """Returns the output of require_packages with a PATH of only `programs`, given as shell
    scripts."""
    write_programs(directory, programs)
    (directory / "awk").symlink_to(require_program("awk"))
    script = f'. {ROOT}/deploy/lib/packages.sh; PATH={directory}; run_as_root() {{ "$@"; }}'
    script += '; require_packages "$@"'
    return subprocess.check_output(
        ["bash", "-euc", script, "bash", *names], stderr=subprocess.STDOUT, text=True
    )


@pytest.mark.parametrize(
    "program, advice",
    [
        ("dnf", ["dnf install glibc-devel inih-devel", "install what Debian calls: man-db"]),
        ("apk", ["apk add musl-dev linux-headers inih-dev", "install what Debian calls: man-db"]),
        ("pacman", ["install what Debian calls: libc6-dev librdmacm-dev libinih-dev man-db"]),
    ],
)
def test_system_without_apt_gets_install_instructions(tmp_path, program, advice):
    names = ["libc6-dev", "librdmacm-dev", "libinih-dev", "man-db"]
    messages = run_require_packages(tmp_path, {program: "exit 1"}, *names)
    assert [line.strip() for line in messages.splitlines()[1:]] == advice


def test_package_missing_from_apt_does_not_block_others(tmp_path, monkeypatch):
    programs = {
        "apt-get": "",
        "dpkg-query": "exit 1",
        "apt-cache": r"printf 'gcc:\n  Candidate: 4:14\nvirtual:\n  Candidate: (none)\n'",
        "sh": f'shift; echo "$@" >{tmp_path}/installed',
    }
    monkeypatch.delenv("CI", raising=False)
    messages = run_require_packages(tmp_path, programs, "absent", "gcc", "virtual")
    assert "Debian 12 calls: absent virtual\n" in messages
    assert (tmp_path / "installed").read_text() == "gcc\n"

    monkeypatch.setenv("CI", "true")  # in CI a missing package fails immediately
    (tmp_path / "again").mkdir()
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        run_require_packages(tmp_path / "again", programs, "absent", "gcc")
    assert "Debian 12 calls: absent\n" in refusal.value.output
