"""`sidelane exec` executes a command with the library preloaded."""
import os
import shutil
import signal
import subprocess

import pytest

from harness import PLAIN_SIDELANE, SIDELANE, TIMEOUT, run_sidelane
from harness.rings import EXEC_PREFIX, LIBRARY, get_loaded_libraries


def test_library_is_found_in_build_directory_through_symlinks_and_path(tmp_path):
    (tmp_path / "sidelane").symlink_to(SIDELANE)
    assert LIBRARY in get_loaded_libraries(SIDELANE)
    assert LIBRARY in get_loaded_libraries("./sidelane", cwd=tmp_path)
    assert LIBRARY in get_loaded_libraries("sidelane", env={"PATH": f"{tmp_path}:/usr/bin"})


def test_command_keeps_pid_arguments_and_stdin():
    script = 'echo $$; printf "[%s]" "$@"; cat'
    command = [*EXEC_PREFIX, "sh", "-c", script, "sh", "--help", "", "a b", "--"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        output, _ = process.communicate(b"input", TIMEOUT)
    assert output == b"%d\n[--help][][a b][--]input" % process.pid


def test_command_inherits_signal_mask_and_dispositions():
    command = ["grep", "^Sig[BI]", "/proc/self/status"]
    assert subprocess.check_output([*EXEC_PREFIX, *command]) == subprocess.check_output(command)


def test_library_prints_nothing():
    result = run_sidelane("exec", "--", "true")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_exit_status_is_that_of_the_command():
    assert run_sidelane("exec", "--", "sh", "-c", "exit 42").returncode == 42
    assert subprocess.run([*EXEC_PREFIX, "sh", "-c", "kill $$"]).returncode == -signal.SIGTERM


def test_existing_ld_preload_is_kept():
    """Uses the plain build, since a sanitizer's runtime must be loaded first."""
    env = {**os.environ, "LD_PRELOAD": "libm.so.6"}
    loaded = get_loaded_libraries(PLAIN_SIDELANE, env=env)
    assert {"libm.so.6", LIBRARY.name} <= {path.name for path in loaded}

    nested_exec = [PLAIN_SIDELANE, "exec", "--"] * 2
    output = subprocess.check_output([*nested_exec, "printenv", "LD_PRELOAD"], env=env, text=True)
    assert output.count(LIBRARY.name) == output.count("libm.so.6") == 1


@pytest.mark.parametrize("arguments", [[], ["--"]])
def test_no_command_is_a_usage_error(arguments):
    result = run_sidelane("exec", *arguments)
    assert result.returncode == 2 and "a command" in result.stderr


def test_unrunnable_command_is_named_and_gives_shell_exit_status(tmp_path):
    (tmp_path / "text").touch()
    for name, status, cause in [("none", 127, "No such file"), ("text", 126, "Permission denied")]:
        result = run_sidelane("exec", "--", tmp_path / name)
        assert result.returncode == status
        assert str(tmp_path / name) in result.stderr and cause in result.stderr


def test_missing_library_is_an_error_that_names_it(tmp_path):
    result = run_sidelane("exec", "--", "echo", "ran", program=shutil.copy(SIDELANE, tmp_path))
    assert result.returncode != 0 and result.stdout == "" and LIBRARY.name in result.stderr


@pytest.mark.parametrize("name", ["a b", "a:b"])
def test_library_path_with_ld_preload_separator_is_an_error(tmp_path, name):
    (tmp_path / name).mkdir()
    shutil.copy(LIBRARY, tmp_path / name)
    result = run_sidelane(
        "exec", "--", "echo", "ran", program=shutil.copy(SIDELANE, tmp_path / name)
    )
    assert result.returncode != 0 and result.stdout == "" and name in result.stderr
