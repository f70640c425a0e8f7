"""`exec --config` and the proxy give the library the captured ranges in advance."""
import errno
import os
import signal
import sys
from pathlib import Path

import pytest

from harness import allocate_address, run_sidelane

ROUTE = "[route a]\nlisten = [::]:15471\npeer = 127.0.0.1:7471\n"


def run_with_config(tmp_path, text, **variables):
    """Runs a command that prints SIDELANE_CAPTURE."""
    (tmp_path / "a.ini").write_text(text)
    command = ["exec", "--config", tmp_path / "a.ini", "--", "printenv", "SIDELANE_CAPTURE"]
    return run_sidelane(*command, env={**os.environ, **variables})


def test_exec_needs_only_the_variables_of_capture_and_fallback(tmp_path):
    text = f"""[proxy]
        secret_file = ${{UNSET_DIRECTORY}}/secret
        {ROUTE}capture = ${{DB}}:80, [2001:db8::]/48:80
        [route ${{UNSET_NAME}}]
        listen = [::]:${{UNSET_PORT}}
        peer_port = 7471
        capture = 10.2.0.0/16:6379
        fallback = direct"""
    result = run_with_config(tmp_path, text, DB="192.0.2.7", SIDELANE_CAPTURE="@/own")
    assert result.stdout == "@/own,192.0.2.7/32:80,[2001:db8::]/48:80,?10.2.0.0/16:6379\n"


@pytest.mark.parametrize(
    "line", ["capture = ${UNSET}:80", "captur = 192.0.2.7:80", "capture = a:1"]
)
def test_exec_refuses_a_file_whose_ranges_are_invalid(tmp_path, line):
    result = run_with_config(tmp_path, ROUTE + line)
    assert (result.returncode, result.stdout) == (2, "") and "a.ini:4: " in result.stderr


@pytest.mark.parametrize("range_count, is_in_file", [(4000, False), (20000, True)])
def test_exec_passes_thousands_of_ranges(tmp_path, range_count, is_in_file):
    ranges = [f"10.0.{index // 256}.{index % 256}/32:80" for index in range(range_count)]
    text = ROUTE + "capture = " + ", ".join(ranges)
    value = run_with_config(tmp_path, text, TMPDIR=str(tmp_path)).stdout.strip()
    if is_in_file:
        path = Path(value.removeprefix("@"))
        assert path.parent == tmp_path and path.read_text().splitlines() == ranges
    else:
        assert value.split(",") == ranges


@pytest.mark.parametrize("other_range_count", [0, 20000])
def test_listed_range_is_not_dialled_directly_while_no_proxy_runs(
    start_listener, tmp_path, other_range_count
):
    required, optional, unlisted = (start_listener().address for _ in range(3))
    others = "".join(f"10.0.{i // 256}.{i % 256}:80, " for i in range(other_range_count))
    (tmp_path / "a.ini").write_text(
        f"{ROUTE}capture = {others}{required}\n"
        f"{ROUTE.replace('route a', 'route b')}capture = {optional}\nfallback = direct"
    )
    script = """import socket, sys
for host, port in (address.split(":") for address in sys.argv[1:]):
    print(socket.socket().connect_ex((host, int(port))))"""
    command = [sys.executable, "-c", script, required, optional, unlisted]
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    result = run_sidelane("exec", "--config", tmp_path / "a.ini", "--", *command, env=env)
    assert list(map(int, result.stdout.split())) == [errno.ECONNREFUSED, 0, 0]


def test_proxy_keeps_the_capture_file_equal_to_its_active_ranges(spawn_proxy, tmp_path):
    path = tmp_path / "shared/ranges"
    path.parent.mkdir()
    route = {"listen": allocate_address(), "peer": allocate_address(), "capture": "192.0.2.7:80"}
    proxy = spawn_proxy("proxy", {"route app": route}, env={"SIDELANE_CAPTURE_FILE": str(path)})
    assert path.read_text() == "192.0.2.7/32:80\n" and path.stat().st_mode & 0o777 == 0o644

    proxy.config["route app"].update(capture="192.0.2.0/24:80", fallback="direct")
    proxy.reload()
    assert path.read_text() == "?192.0.2.0/24:80\n"

    path.unlink()
    path.parent.rmdir()
    proxy.config["route app"]["capture"] = "192.0.2.8:80"
    proxy.write_config()
    proxy.signal(signal.SIGHUP)
    proxy.wait_for_log("nothing has changed: SIDELANE_CAPTURE_FILE: cannot write")
