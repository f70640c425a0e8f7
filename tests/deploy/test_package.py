"""The package, the installed files, the image and the demo."""
import os
import re
import shutil
import subprocess

import pytest

from harness import PLAIN_SIDELANE, ROOT, require_program, require_root, run_sidelane
from harness.rings import LIBRARY, get_loaded_libraries

BUILD = PLAIN_SIDELANE.parent
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
UNIT = "usr/lib/systemd/system/sidelane.service"
EXAMPLE = "etc/sidelane/sidelane.ini.example"


def run_checked(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def check_manual(directory):
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        installed = directory / page.relative_to(ROOT)
        for target in re.findall(r"\]\(([\w./-]+)[#)]", installed.read_text()):
            if not re.match(r"(\.\./)?(bench|proxy|preload|tests)/", target):
                assert (installed.parent / target).exists(), f"{page.name} links to {target}"
    assert (directory / "configuration.md").exists()


def check_installed(root, prefix):
    program = root / prefix.lstrip("/") / "bin/sidelane"
    share = program.parents[1] / "share"
    assert "[route cache]" in run_checked(
        program, "check", share / "doc/sidelane/examples/client.ini", cwd="/"
    )
    assert str(ROOT).encode() not in program.read_bytes()
    library, link = program.parents[1] / "lib" / LIBRARY.name, root / "link"
    link.symlink_to(program)
    assert library in get_loaded_libraries(program) and library in get_loaded_libraries(link)
    assert str(ROOT).encode() not in library.read_bytes()
    assert "doctor" in run_checked(
        require_program("man"), "--warnings", "-l", share / "man/man1/sidelane.1"
    )
    check_manual(share / "doc/sidelane")
    unit = (program.parents[1] / "lib/systemd/system/sidelane.service").read_text()
    assert f"ExecStart={prefix}/bin/sidelane run" in unit


def test_cmake_install(tmp_path):
    run_checked(
        "cmake",
        "--install",
        BUILD,
        "--strip",
        "--prefix",
        "/opt/sidelane",
        env={**os.environ, "DESTDIR": tmp_path},
    )
    assert os.listdir(tmp_path) == ["opt"] and os.listdir(tmp_path / "opt") == ["sidelane"]
    check_installed(tmp_path, "/opt/sidelane")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    require_program("musl-gcc")
    directory = tmp_path_factory.mktemp("package")
    run_checked("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", directory)
    (package,) = directory.glob("*.deb")
    return package


@pytest.fixture
def systemctl(tmp_path):
    """A mock systemctl. Returns an environment that has it in PATH, and the log of its calls."""
    program, calls = tmp_path / "bin/systemctl", tmp_path / "calls"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\necho "$@" >>{calls}\nexit "$STATUS"\n')
    program.chmod(0o755)
    calls.touch()
    return {"PATH": f"{program.parent}:/usr/bin:/bin:/usr/sbin:/sbin", "STATUS": "0"}, calls


@pytest.fixture
def unit(package, tmp_path):
    """The values of each key in the package's unit file. Unpacks the package in tmp_path."""
    run_checked("dpkg-deb", "-x", package, tmp_path)
    keys = {}
    for key, value in re.findall(r"(?m)^(\w+)=(.*)", (tmp_path / UNIT).read_text()):
        keys.setdefault(key, []).extend(value.split())
    return keys


def test_debian_package(package, tmp_path):
    depends = run_checked("dpkg-deb", "--field", package, "Depends")
    assert all(
        name in depends for name in ("ibverbs-providers", "libibverbs1", "libnghttp2", "libssl")
    )
    run_checked("dpkg-deb", "-x", package, tmp_path / "root")
    check_installed(tmp_path / "root", "/usr")
    assert "[service redis]" in run_checked(PLAIN_SIDELANE, "check", tmp_path / "root" / EXAMPLE)


def test_preload_works_from_the_package(package, tmp_path):
    assert "musl" not in run_checked("dpkg-deb", "--field", package, "Depends")
    run_checked("dpkg-deb", "-x", package, tmp_path / "root")
    result = run_sidelane("preload", tmp_path, program=tmp_path / "root/usr/bin/sidelane")
    assert result.returncode == 0, result.stderr
    (notice,) = result.stderr.splitlines()
    assert "LD_PRELOAD replaces" in notice and "sidelane/preload-by-file" in notice
    assert (tmp_path / "$PLATFORM" / LIBRARY.name).exists()
    environment = {"LD_PRELOAD": f"{tmp_path}/$PLATFORM/{LIBRARY.name}"}
    mappings = run_checked("/bin/cat", "/proc/self/maps", env=environment)
    assert f"{tmp_path}/glibc/{LIBRARY.name}" in mappings


def test_dpkg_installs_upgrades_and_purges_and_keeps_the_operators_file(
    package, systemctl, tmp_path
):
    require_root("run dpkg")
    require_program("systemd-sysusers")
    (env, calls), root = systemctl, tmp_path / "root"
    operator_config = root / "etc/sidelane/sidelane.ini"
    enabled = root / "etc/systemd/system/multi-user.target.wants/sidelane.service"
    for directory in (operator_config.parent, enabled.parent, root / "var/lib/dpkg"):
        directory.mkdir(parents=True)
    operator_config.write_text("[proxy]\n")
    enabled.symlink_to(f"/{UNIT}")
    dpkg = ["dpkg", f"--root={root}", "--log=/dev/null", "--force-script-chrootless,depends"]
    dpkg += ["--path-include=*"]  # minimal systems exclude manuals

    for _ in range(2):
        run_checked(*dpkg, "--install", package, env=env, stdin=subprocess.DEVNULL)
    assert (root / "etc/passwd").read_text().startswith("sidelane:")
    run_checked(*dpkg, "--remove", "sidelane", env=env)
    assert not (root / UNIT).exists() and (root / EXAMPLE).exists() and enabled.is_symlink()
    run_checked(*dpkg, "--purge", "sidelane", env=env)
    assert not (root / EXAMPLE).exists() and not enabled.is_symlink()
    assert not (root / "usr").exists() and operator_config.read_text() == "[proxy]\n"
    assert calls.read_text() == ""  # installing into another root must not call systemctl


@pytest.mark.parametrize(
    "script, action, status, expected",
    [
        ("prerm", "remove", "0", ["daemon-reload", "stop sidelane.service"]),
        ("prerm", "remove", "1", ["daemon-reload"]),
        ("prerm", "upgrade", "0", []),
        ("prerm", "failed-upgrade", "0", []),
        ("postrm", "remove", "0", ["daemon-reload"]),
        ("postrm", "remove", "1", ["daemon-reload"]),
        ("postrm", "upgrade", "0", []),
    ],
)
def test_only_removal_stops_the_proxy(systemctl, script, action, status, expected):
    """Status 1 simulates a machine on which systemd is not running."""
    env, calls = systemctl
    run_checked(ROOT / "deploy/systemd" / script, action, env={**env, "STATUS": status})
    assert calls.read_text().splitlines() == expected


def test_unit_passes_systemd_analyze(unit, tmp_path):
    path = tmp_path / UNIT
    path.write_text(path.read_text().replace("ExecStart=", f"ExecStart={tmp_path}"))
    verify = [
        require_program("systemd-analyze"),
        "verify",
        "--man=no",
        "--recursive-errors=no",
        path,
    ]
    assert "sidelane" not in run_checked(*verify, stderr=subprocess.STDOUT)


def test_unit_loads_the_modules_before_it_allows_their_devices(unit):
    modules = {"char-infiniband_verbs": "ib_uverbs", "/dev/infiniband/rdma_cm": "rdma_ucm"}
    modules["char-231"] = "ib_uverbs"
    loaders = {f"modprobe@{modules[device]}.service" for device in unit["DeviceAllow"][::2]}
    assert len(loaders) == 2 and loaders <= set(unit["Wants"]) & set(unit["After"])


def test_unit_shares_socket_directories(unit):
    assert unit["ProtectSystem"] == ["full"] and unit["RuntimeDirectoryPreserve"] == ["yes"]
    assert not {"PrivateTmp", "DynamicUser", "PrivateDevices"} & set(unit)


def test_unit_restarts_until_credentials_exist(unit, tmp_path):
    config = tmp_path / "late.ini"
    config.write_text(f"[proxy]\nlisten = 127.0.0.1:7471\nsecret_file = {tmp_path}/late\n")
    result = run_sidelane("run", config)
    assert result.returncode != 0 and "secret_file" in result.stderr
    assert str(result.returncode) not in unit.get("RestartPreventExitStatus", [])
    assert unit["Restart"] == ["on-failure"] and unit["StartLimitIntervalSec"] == ["0"]
    assert int(*unit["RestartSec"]) >= 1


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Runs the Dockerfile's last step on the existing build. tests/cluster builds the real
    image."""
    directory = tmp_path_factory.mktemp("image")
    context, image = directory / "src", directory / "image"
    context.mkdir()
    first_pattern, *kept = (ROOT / ".dockerignore").read_text().split()
    assert first_pattern == "*"
    for name in (line.removeprefix("!") for line in kept):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    run_checked("cmake", "-S", context, "-B", directory / "build", "-G", "Ninja")

    steps = re.findall(r"(?m)^RUN ((?:.*\\\n)*.*)", DOCKERFILE)
    path_map = {"/src": context, "/build": BUILD, "/image": image}
    run_checked(
        "sh", "-ec", re.sub("|".join(path_map), lambda match: str(path_map[match[0]]), steps[-1])
    )
    return image


def test_image_has_what_it_needs_to_build_and_to_preload(image):
    require_root("call chroot")
    (image / "proc").mkdir()
    chroot_prefix = [
        require_program("unshare"),
        "--mount-proc",
        "--root",
        image,
        "--setuid",
        "65532",
    ]
    loader_log = run_checked(
        *chroot_prefix,
        *("sidelane", "exec", "--", "nft", "--version"),
        env={"PATH": "/usr/bin:/usr/sbin", "LD_DEBUG": "files"},
        stderr=subprocess.STDOUT,
    )
    assert f"calling init: /usr/lib/{LIBRARY.name}" in loader_log


def test_image_names_its_packages_and_has_their_licences(image):
    query = ["dpkg-query", f"--admindir={image}/var/lib/dpkg"]
    packages = run_checked(*query, "--show", "--showformat=${Package}\n").split()
    assert {"libc6", "libibverbs1", "ibverbs-providers", "nftables"} <= set(packages)
    assert "gcc" not in packages and "ID=debian" in (image / "etc/os-release").read_text()
    assert run_checked(*query, "--show", *packages) == run_checked(
        "dpkg-query", "--show", *packages
    )
    for name in packages:
        copyright = (image / "usr/share/doc" / name / "copyright").resolve(strict=True)
        assert copyright.is_relative_to(image)
    assert (image / "usr/share/common-licenses/GPL-2").exists()
    sums = run_checked(*query, "--control-show", "libc6", "md5sums")
    assert "/libc.so.6: OK" in run_checked("md5sum", "--check", input=sums, cwd=image)


def test_image_keeps_versioned_name_of_libibverbs(image):
    (verbs,) = image.glob("usr/lib/*/libibverbs.so.1")
    assert re.fullmatch(r"libibverbs\.so(\.\d+){4}", verbs.resolve(strict=True).name)


def test_image_is_labelled_with_the_programs_version():
    label = re.search(r'image\.version="(.*?)"', DOCKERFILE)[1]
    assert label in run_checked(PLAIN_SIDELANE, "--version").split()


def test_library_that_needs_a_newer_glibc_is_refused():
    check, library = ROOT / "deploy/lib/check-glibc.sh", BUILD / LIBRARY.name
    run_checked(check, "2.34", library)
    result = subprocess.run([check, "2.4", library], capture_output=True, text=True)
    assert result.returncode == 1 and "GLIBC_2.34" in result.stderr and "dlvsym" in result.stderr
    assert "GLIBC_2.2.5" not in result.stderr


def test_local_demo():
    demo_output = run_checked(ROOT / "deploy/demo", "--local", timeout=600)
    assert (
        "hello" in demo_output
        and "Hello, Sidelane" in demo_output
        and re.search(r" up +shm ", demo_output)
    )
    assert re.search(r"\ndirect .* 1.00x\nsocket .*\dx\nring .*\dx\n", demo_output)
    assert "say nothing about RDMA hardware" in demo_output
