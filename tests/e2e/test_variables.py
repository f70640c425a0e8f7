"""${NAME} and ${NAME:-default} in the ini file."""
import os

import pytest

from harness import allocate_address, assert_echoes, connect, run_sidelane

ROUTE = "[route app]\nlisten = 127.0.0.1:5432\npeer = 127.0.0.1:7471\n"


@pytest.fixture
def run_check(tmp_path):
    """Runs `check`, and verifies that checking its output reproduces that output."""

    def run_once(text, env):
        (tmp_path / "a.ini").write_text(text, errors="surrogateescape")
        env = {"PATH": os.environ["PATH"], **env}
        return run_sidelane("check", "a.ini", cwd=tmp_path, env=env, errors="surrogateescape")

    def run_twice(text, **env):
        result = run_once(text, env)
        if result.returncode == 0:
            repeated = run_once(result.stdout, env)
            assert (repeated.returncode, repeated.stdout) == (0, result.stdout), repeated.stderr
        return result

    return run_twice


@pytest.mark.parametrize(
    "pod_ip, expected", [("192.0.2.5", "192.0.2.5:80"), ("2001:db8::5", "[2001:db8::5]:80")]
)
def test_bracketed_variable_accepts_both_ip_families(run_check, pod_ip, expected):
    result = run_check(
        "[proxy]\nlisten = 127.0.0.1:7471\n[service app]\nbackend = [${POD_IP}]:80\n", POD_IP=pod_ip
    )
    assert result.returncode == 0 and f"backend = {expected}\n" in result.stdout


def test_names_and_defaults(run_check):
    result = run_check(
        "; ${IN_A_COMMENT}\n[proxy]\nworkers = ${EMPTY:-3}\nname = $5-${A}${A}${EMPTY} # ${NO}\n"
        "[route ${A}]\nlisten = 127.0.0.1:${PORT:-5432}\npeer = ${PEERS}\nservice = ${A:-b}\n",
        A="a",
        EMPTY="",
        PEERS="127.0.0.1:1, 127.0.0.1:2",
    )
    assert (result.returncode, result.stderr) == (0, "")
    expected = {"workers = 3", "name = $5-aa", "[route a]", "listen = 127.0.0.1:5432"}
    expected |= {"peer = 127.0.0.1:1, 127.0.0.1:2", "service = a"}
    assert expected <= set(result.stdout.splitlines())


@pytest.mark.parametrize(
    "text, line, cause",
    [
        (ROUTE.replace("5432", "${PORT}"), 2, "PORT is not set"),
        (ROUTE.replace("5432", "${PORT:-1}") + "service = ${APP}\n", 4, "APP is not set"),
        (ROUTE + "service = ${APP:-a}\nfallback = unix:${DIR}/a\n", 5, "DIR is not set"),
        (ROUTE.replace("5432", "${PORT-1}"), 2, "neither ${NAME} nor"),
        (ROUTE.replace("5432", "${PORT:-${OTHER}}"), 2, "may not hold another"),
        (ROUTE + "service = ${LINES}\n", 4, "control character"),
        (ROUTE + "service = ${UNSET:-}\n", 4, "missing; it is written as ${UNSET:-}"),
        (ROUTE.replace("app", "${BRACKET}"), 1, "has a ']'"),
    ],
)
def test_error_names_the_variable_and_the_line(run_check, text, line, cause):
    result = run_check(text, LINES="a\n[proxy]\nallow_unauthenticated = on", BRACKET="a] ; b")
    assert result.returncode == 2
    assert result.stderr.startswith(f"a.ini:{line}: ") and cause in result.stderr


def test_values_are_literal_and_check_output_preserves_them(spawn_proxy, run_check):
    values = ["a ; b", "'a'", " a ", "${HOME}", '"it\'s" ; ${HOME} ', "a\u00a0b"]
    config = {"proxy": {"listen": allocate_address(), "admin": allocate_address()}}
    for index in range(len(values)):
        config[f"route {index}"] = {
            "listen": allocate_address(),
            "peer": config["proxy"]["listen"],
            "service": f"${{V{index}}}",
        }
    env = {"HOME": "/", **{f"V{index}": value for index, value in enumerate(values)}}
    proxy = spawn_proxy("proxy", config, start=False, env=env)
    printed = run_check(proxy.path.read_text(), **env).stdout
    proxy.path.write_text(printed, errors="surrogateescape")
    assert [route["service"] for route in proxy.start().get_status()["routes"]] == values


def test_run_expands_variables(spawn_proxy, start_server):
    listen, address = allocate_address(), allocate_address()
    config = {
        "proxy": {"listen": listen},
        "route ${APP}": {"listen": address, "peer": listen, "service": "${UNSET:-a}"},
        "service ${UNSET:-a}": {"backend": start_server().address},
    }
    proxy = spawn_proxy("proxy", config, env={"APP": "db"})
    with connect(address) as sock:
        assert_echoes(sock)
    assert proxy.get_route("db")["service"] == "a"
