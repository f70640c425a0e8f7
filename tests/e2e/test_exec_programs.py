"""`sidelane exec` reports the programs that the library cannot intercept, and starts the others."""
import os
import shutil
import struct
import subprocess

import pytest

from harness import PLAIN_SIDELANE, SIDELANE, require_program, require_root, run_sidelane
from harness.application import get_setpriv_prefix
from harness.ports import get_port
from harness.rings import EXEC_PREFIX, LIBRARY

SOURCE = '#include <stdio.h>\nint main(void) { return puts("ran") < 0; }\n'
ROUTE = "[route a]\nlisten = 127.0.0.1:15471\npeer = 127.0.0.1:7471\n"

# Echoes bytes through the port in argv[1] until one arrives on a ring.
RING_CLIENT_SOURCE = r"""
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <unistd.h>

int main(int, char **argv)
{
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[1])), {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(fd, (void *)&address, sizeof address) != 0)
        return 2;
    struct tcp_info info = {};
    for (size_t byte_count = 0; info.tcpi_bytes_received == byte_count; byte_count++) {
        char byte;
        if (write(fd, "x", 1) != 1 || read(fd, &byte, 1) != 1 || byte != 'x')
            return 3;
        getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    }
    return close(fd);
}
"""


def compile_program(path, *options, compiler="gcc", source=SOURCE):
    command = [require_program(compiler), *options, "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def config_path(world_readable_path):
    path = world_readable_path / "capture.ini"
    path.write_text(ROUTE + "capture = 192.0.2.7:80\n")
    return path


@pytest.fixture(scope="module")
def static_program(tmp_path_factory):
    return compile_program(tmp_path_factory.mktemp("bin") / "static", "-static")


def assert_refused(config_path, command, cause, **options):
    result = run_sidelane("exec", "--config", config_path, "--", command, **options)
    assert (result.returncode, result.stdout) == (126, "") and cause in result.stderr


def assert_warned_and_refused(config_path, command, cause, **options):
    result = run_sidelane("exec", "--", command, **options)
    assert (result.returncode, result.stdout) == (0, "ran\n")
    (line,) = result.stderr.splitlines()
    assert "warning" in line and cause in line
    assert_refused(config_path, command, cause, **options)


def test_static_program_is_found_through_path_and_interpreter_lines(
    config_path, static_program, tmp_path
):
    (tmp_path / "static").touch()  # not executable, so the search continues
    env = {**os.environ, "PATH": f"{tmp_path}:{static_program.parent}"}
    commands = [
        static_program,
        "static",
        write_script(tmp_path / "direct", f"#! {static_program} -x\n"),
        write_script(tmp_path / "nested", f"#!{tmp_path}/direct"),
        write_script(tmp_path / "by-env", "#!/usr/bin/env static\n"),
        write_script(tmp_path / "by-env-split", "#!/usr/bin/env -S -u B A=1 static -x\n"),
    ]
    for command in commands:
        cause = f"{static_program} is statically linked"
        assert_warned_and_refused(config_path, command, cause, env=env)


def test_static_program_runs_if_the_file_captures_nothing(config_path, static_program):
    config_path.write_text(ROUTE)
    assert run_sidelane("exec", "--config", config_path, "--", static_program).stdout == "ran\n"


@pytest.mark.parametrize(
    "compiler, options, cause",
    [("gcc", ["-static-pie"], "is statically linked"), ("musl-gcc", [], "another C library")],
)
def test_program_without_our_loader_is_reported(config_path, tmp_path, compiler, options, cause):
    program = compile_program(tmp_path / "a", *options, compiler=compiler)
    assert_warned_and_refused(config_path, program, cause)


def test_go_program_is_reported(config_path):
    """The go command is one, and Debian links it dynamically."""
    assert_refused(config_path, require_program("go"), "is a Go program")


def test_other_architecture_is_reported(config_path, static_program, tmp_path):
    content = bytearray(static_program.read_bytes())
    struct.pack_into("H", content, 18, 22)  # e_machine = EM_S390
    (tmp_path / "a").write_bytes(content)
    (tmp_path / "a").chmod(0o755)
    assert_refused(config_path, tmp_path / "a", "another architecture")


def test_privileged_program_is_reported_only_if_its_loader_ignores_the_library(
    config_path, world_readable_path
):
    require_root("change users")
    sidelane = shutil.copy(SIDELANE, world_readable_path)
    shutil.copy(LIBRARY, world_readable_path)
    user = get_setpriv_prefix(1234)
    net_raw_capability = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
    causes = {0o4755: "is setuid", 0o2755: "is setgid", 0o755: "has file capabilities"}
    for mode, cause in causes.items():
        program = shutil.copy(require_program("cat"), world_readable_path / f"cat{mode:o}")
        program.chmod(mode)
        if mode == 0o755:
            os.setxattr(program, "security.capability", net_raw_capability)
        for prefix in ([], user, [require_program("setpriv"), "--no-new-privs", *user]):
            command = [*prefix, sidelane, "exec", "--", program, "/proc/self/maps"]
            result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
            assert "libc" in result.stdout, result.stderr
            assert (cause in result.stderr) == (LIBRARY.name not in result.stdout), command


def test_interceptable_programs_run_without_a_warning(config_path, tmp_path):
    program = compile_program(tmp_path / "a")
    headers = subprocess.check_output(["readelf", "-l", program], text=True)
    loader = headers.split("interpreter: ")[1].split("]")[0]
    commands = [
        [program],
        [loader, program],
        [write_script(tmp_path / "by-env", "#!/usr/bin/env sh\necho ran")],
        [write_script(tmp_path / "no-interpreter", "echo ran")],
    ]
    for command in commands:
        result = run_sidelane("exec", "--config", config_path, "--", *command)
        assert (result.returncode, result.stdout, result.stderr) == (0, "ran\n", "")


def test_script_that_is_its_own_interpreter_fails_as_without_exec(tmp_path):
    result = run_sidelane("exec", "--", write_script(tmp_path / "a", f"#!{tmp_path}/a\n"))
    assert result.returncode == 126 and "Too many levels" in result.stderr


def test_address_sanitizer_starts_with_only_ld_preload(tmp_path):
    program = compile_program(tmp_path / "a", "-fsanitize=address")
    assert subprocess.check_output([program], env={"LD_PRELOAD": LIBRARY}) == b"ran\n"


def test_address_sanitizer_starts_with_its_own_default_options(tmp_path):
    source = SOURCE + 'const char *__asan_default_options(void) { return "detect_leaks=0"; }'
    program = compile_program(tmp_path / "a", "-fsanitize=address", "-rdynamic", source=source)
    assert subprocess.check_output([PLAIN_SIDELANE, "exec", "--", program], env={}) == b"ran\n"


def test_valgrind_reports_nothing_on_rings(make_pair, start_server, tmp_path):
    program = compile_program(tmp_path / "a", source=RING_CLIENT_SOURCE)
    port = get_port(make_pair(start_server(), "shm").address)
    command = [*EXEC_PREFIX, require_program("valgrind"), "-q", program, str(port)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
