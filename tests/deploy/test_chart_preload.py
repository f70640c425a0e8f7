"""The libraries that the chart's init container installs, as glibc and musl programs load them."""
import os
import re
import shutil
import subprocess

import pytest

from harness import ROOT, SIDELANE, require_program, require_root, run_sidelane

LIBRARY_NAME = "libsidelane-preload.so"

# Prints the file that provides read(), after enough I/O for the library to request rings.
PROGRAM = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netinet/in.h>
#include <stdio.h>
#include <unistd.h>

int main(void)
{
    struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t len = sizeof at;
    int listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (void *)&at, len) || listen(listener, 1) ||
        getsockname(listener, (void *)&at, &len) || connect(client, (void *)&at, len))
        return 1;
    int server = accept(listener, NULL, NULL);
    for (char sent = 0, got; sent < 40; sent++)
        if (write(client, &sent, 1) != 1 || read(server, &got, 1) != 1 || got != sent)
            return 2;
    Dl_info found;
    return dladdr(dlsym(RTLD_DEFAULT, "read"), &found) && puts(found.dli_fname) >= 0 ? 0 : 3;
}
"""


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    require_program("musl-gcc")
    image, directory = tmp_path_factory.mktemp("image"), tmp_path_factory.mktemp("shared")
    (image / "bin").mkdir()
    program = shutil.copy(SIDELANE, image / "bin")
    assert "portable-preload.sh" in run_sidelane("preload", directory, program=program).stderr
    subprocess.run(
        [ROOT / "deploy/lib/portable-preload.sh", image / "lib/sidelane"],
        env={**os.environ, "CFLAGS": "-O0"},
        check=True,
    )
    for _ in range(2):  # an init container may run again
        subprocess.run([program, "preload", directory], check=True, umask=0o077)
    return directory


def compile_program(compiler, path):
    subprocess.run([compiler, "-xc", "-", "-o", path], input=PROGRAM, text=True, check=True)
    return path


def get_read_provider(*command, **environment):
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


@pytest.mark.parametrize("compiler, directory", [("gcc", "glibc"), ("musl-gcc", "$PLATFORM")])
def test_each_loader_picks_its_own_build_from_one_setting(
    shared_directory, tmp_path, compiler, directory
):
    found = get_read_provider(
        compile_program(compiler, tmp_path / "a"),
        LD_PRELOAD=f"{shared_directory}/$PLATFORM/{LIBRARY_NAME}",
    )
    assert os.path.samefile(found, shared_directory / directory / LIBRARY_NAME)
    # As the Kustomize component writes it.
    assert (
        get_read_provider(
            tmp_path / "a", LD_PRELOAD=f":{shared_directory}/$PLATFORM/{LIBRARY_NAME}"
        )
        == found
    )


def test_library_is_world_readable_and_has_no_glibc_symbol_versions(shared_directory):
    assert all(path.stat().st_mode & 0o004 for path in shared_directory.rglob("*"))
    symbols = subprocess.check_output(
        ["nm", "-D", shared_directory / "glibc" / LIBRARY_NAME], text=True
    )
    assert re.search(r" U getpid$", symbols, re.MULTILINE) and "GLIBC" not in symbols


def test_ld_so_preload_works_in_image_with_only_libc(shared_directory, tmp_path):
    require_root("call chroot")
    program, root = compile_program("gcc", tmp_path / "a"), tmp_path / "root"
    subprocess.run([ROOT / "deploy/lib/copy-with-libraries.sh", root, program], check=True)
    shutil.copytree(shared_directory, f"{root}{shared_directory}", symlinks=True)
    (root / "etc").mkdir()
    shutil.copy(shared_directory / "ld.so.preload", root / "etc")
    assert (
        get_read_provider(require_program("chroot"), root, program)
        == f"{shared_directory}/glibc/{LIBRARY_NAME}"
    )


def test_invalid_directories_are_refused(tmp_path):
    assert run_sidelane("preload").returncode == 2
    result = run_sidelane("preload", tmp_path / "absent")
    assert result.returncode == 1 and "absent" in result.stderr
