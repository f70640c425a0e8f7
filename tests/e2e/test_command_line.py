"""The option syntax that all commands share."""
import json
import os

import pytest

from harness import run_sidelane

CAPTURE = """
[route app]
listen = 127.0.0.1:7000
peer = 127.0.0.1:7471
capture = 10.0.0.1:80
"""


@pytest.fixture
def capture_file(tmp_path):
    path = tmp_path / "capture.ini"
    path.write_text(CAPTURE)
    return path


@pytest.mark.parametrize(
    "arguments",
    [
        "print FILE --uid 7 --gid 8",
        "print FILE --uid=7 --gid=8",
        "--uid=7 print --gid 8 FILE",
        "print --uid=1 --uid=7 --gid=8 -- FILE",
    ],
)
@pytest.mark.parametrize("env", [{}, {"POSIXLY_CORRECT": "1"}])
def test_options_take_either_form_in_any_position(capture_file, arguments, env):
    arguments = [capture_file if word == "FILE" else word for word in arguments.split()]
    result = run_sidelane("capture", *arguments, env={**os.environ, **env})
    assert "meta skuid 7 meta skgid 8 return" in result.stdout, result.stderr


def test_admin_commands_accept_key_equals_value(make_pair, start_server):
    pair = make_pair(start_server())
    admin = pair.ingress.admin
    with pair.connect():
        stream = pair.ingress.wait_for_stream(route="app")
        listed = run_sidelane("streams", admin, "--route=app", "--min-age=0s", "--json")
        assert [row["id"] for row in json.loads(listed.stdout)["streams"]] == [stream["id"]]
        assert run_sidelane("streams", f"--end={stream['id']}", admin).returncode == 0
    assert run_sidelane("drain", "--after=0", admin).stdout == "draining\n"


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("status --json=yes", "invalid option '--json=yes'"),
        ("status -x", "invalid option '-x'"),
        ("streams --min 5s", "invalid option '--min'"),
        ("streams --e 1111111111111111", "invalid option '--e'"),
        ("streams --en=1111111111111111", "invalid option '--en=1"),
        ("run --r a.ini", "invalid option '--r'"),
        ("status --hel", "invalid option '--hel'"),
        ("drain --after", "missing value for option '--after'"),
        ("drain --after=", "--after takes 0 to 3600"),
        ("run --replace", "missing argument"),
        ("check a b", "unexpected argument 'b'"),
        ("exec true --help", "expected -- and a command"),
        ("exec --", "expected -- and a command"),
    ],
)
def test_invalid_usage_names_its_cause(arguments, cause):
    result = run_sidelane(*arguments.split())
    assert result.returncode == 2 and cause in result.stderr


def test_help_takes_precedence_over_invalid_options():
    result = run_sidelane("streams", "--colour", "-h")
    assert result.returncode == 0 and result.stdout.startswith("Usage: sidelane streams")
