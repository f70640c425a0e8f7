"""The current commands, admin endpoints, JSON fields and metrics include all of a release's."""
import contextlib
import http.client
import json
import re
from types import SimpleNamespace

import pytest

from harness import (
    SIDELANE,
    TIMEOUT,
    allocate_address,
    assert_echoes,
    assert_reset,
    close_with_reset,
    connect,
    run_sidelane,
    wait_until,
)
from harness.application import ECHO_PROGRAM, Daemon, run_and_get_output
from harness.certificates import CertificateAuthority
from harness.grpc_service import GrpcClient, GrpcServer
from harness.ports import get_port
from harness.proxy import LABEL, SAMPLE
from harness.rings import EXEC_PREFIX

PRELOADED_ECHO = [*EXEC_PREFIX, *ECHO_PROGRAM]

# String values that differ between runs or versions.
VOLATILE_PATHS = {"/version", "/links[]/address", "/links[]/peer", "/links[]/reason"}


def get_commands(program):
    """Returns the flags and subcommands in the help text of each command."""
    usage = run_sidelane("--help", program=program).stdout
    words_by_command = {}
    for name in re.findall(r"^  (\w+) ", usage, re.MULTILINE):
        text = run_sidelane(name, "--help", program=program).stdout
        verbs = re.findall(r"\b[a-z]+\b", text.splitlines()[0].removeprefix("Usage:"))
        words_by_command[name] = {*verbs, *re.findall(r"--[a-z-]+", text)}
    return words_by_command


def test_commands_and_their_flags(release):
    released, current = get_commands(release.program), get_commands(SIDELANE)
    assert "--watch" in released["status"] and "install" in released["capture"]
    assert {name: words & current.get(name, set()) for name, words in released.items()} == released


def test_exit_statuses(release, tmp_path):
    good, bad, unused_address = tmp_path / "good.ini", tmp_path / "bad.ini", allocate_address()
    good.write_text("[route a]\nlisten = 127.0.0.1:1\npeer = 127.0.0.1:2\ncapture = 192.0.2.1:3\n")
    bad.write_text("[route a]\nlisten = 127.0.0.1:1\n")
    for line in (
        "",
        "--version",
        "help",
        "-h",
        "reference",
        f"check {good}",
        f"check {bad}",
        f"run {bad}",
        f"doctor {bad}",
        f"capture print {good} --uid 7",
        f"status {unused_address}",
        f"status --watch --json {unused_address}",
        f"drain {unused_address}",
    ):
        released, current = (
            run_sidelane(*line.split(), program=p) for p in (release.program, SIDELANE)
        )
        assert current.returncode == released.returncode, line


@pytest.fixture
def collect_from_both(release, spawn_proxy, close_at_teardown, tmp_path):
    """collect_from_both(collect) returns collect(proxy) for the release and the current program.

    The proxy is its own peer. It has an open stream, a health check and a link that is down, and
    has counted a gRPC call, a reset and a backend failure.
    """
    peer, plain, calls, refused, backend = (allocate_address() for _ in range(5))
    close_at_teardown(Daemon(backend, *PRELOADED_ECHO, "serve", get_port(backend)))
    grpc_backend = close_at_teardown(GrpcServer(allocate_address()))
    proxy = spawn_proxy(
        "both",
        {
            "proxy": {
                "listen": peer,
                **CertificateAuthority(tmp_path, "ca").issue("both", "both.example"),
            },
            "route app": {"listen": plain, "peer": peer},
            "route calls": {"listen": calls, "peer": peer, "protocol": "grpc"},
            "route down": {"listen": allocate_address(), "peer": allocate_address()},
            "route refused": {"listen": refused, "peer": peer},
            "service app": {"backend": backend, "health_check": "tcp"},
            "service refused": {"backend": allocate_address()},
            "service calls": {"backend": grpc_backend.address},
        },
        start=False,
    )

    def run_and_collect(program, collect):
        proxy.program = program
        proxy.start().wait_for_links(2, state="up", transport="shm")
        client = connect(plain)
        assert_echoes(client)
        close_with_reset(client)
        assert_reset(close_at_teardown(connect(refused)))
        assert_echoes(close_at_teardown(connect(plain)))
        with contextlib.closing(GrpcClient(calls)) as grpc_client:
            assert grpc_client.echo(b"one", timeout=TIMEOUT) == b"one"
        wait_until(lambda: proxy.get_service()["resets"], "the reset to be counted")
        for kind in ("route", "service"):
            wait_until(
                lambda: proxy.get_metric(f"{kind}_grpc_calls_total"), "the call to be counted"
            )
        wait_until(lambda: any(link["reason"] for link in proxy.get_links()), "a dial to fail")
        wait_until(lambda: proxy.get_metric("service_backend_healthy"), "the health check")
        collected = collect(proxy)
        proxy.stop()
        return collected

    return lambda collect: [
        run_and_collect(program, collect) for program in (release.program, SIDELANE)
    ]


def test_admin_routes(release, collect_from_both):
    page = (release.tree / "docs/observability.md").read_text()
    routes = re.findall(r"^\| `(GET|POST) (\S+)`", page, re.MULTILINE)
    assert ("POST", "/drain") in routes

    def send_request(proxy, method, path):
        with contextlib.closing(
            http.client.HTTPConnection(proxy.admin, timeout=TIMEOUT)
        ) as connection:
            connection.request(method, path)
            response = connection.getresponse()
            return method, path, response.status, response.getheader("Content-Type")

    requests = [("GET", "/status?format=table"), ("HEAD", "/healthz"), *routes, ("GET", "/readyz")]
    released, current = collect_from_both(
        lambda proxy: [send_request(proxy, *route) for route in requests]
    )
    assert current == released


def flatten_json(value, path=""):
    """Yields each path with its type, and with its value if that is a non-volatile string."""
    yield path, type(value).__name__, value if type(
        value
    ) is str and path not in VOLATILE_PATHS else ""
    if isinstance(value, dict):
        for name, member in value.items():
            yield from flatten_json(member, f"{path}/{name}")
    elif isinstance(value, list):
        for member in value:
            yield from flatten_json(member, f"{path}[]")


def test_json_fields_and_their_types(collect_from_both):
    def collect_fields(proxy):
        text = run_sidelane("status", "--json", proxy.admin, program=proxy.program).stdout
        return set(flatten_json(json.loads(text)))

    released, current = collect_from_both(collect_fields)
    assert {
        ("/links[]/transport", "str", "shm"),
        ("/links[]/transport", "NoneType", ""),
    } <= released
    assert released - current == set()
    paths, types = {field[0] for field in released}, {field[:2] for field in released}
    assert {field[:2] for field in current if field[0] in paths} == types


def test_metrics_with_their_types_and_labels(collect_from_both):
    def collect_metrics(proxy):
        run_and_get_output(*PRELOADED_ECHO, "call", get_port(proxy.config["route app"]["listen"]))
        for kind in ("route", "service"):
            wait_until(lambda: proxy.get_metric(f"{kind}_ring_exits_total"), "rings to close")
        page = proxy.query_admin("/metrics")[1]
        page = re.sub(r'version="[^"]*"', 'version=""', page)
        # Why a connection is off its rings depends on timing.
        page = re.sub(r'((?:ring_exits_total|socket_streams)\{.*reason=)"\w+"', r'\1""', page)
        return SimpleNamespace(
            types=set(re.findall(r"^# TYPE (\w+) (\w+)$", page, re.MULTILINE)),
            series=[(name, set(LABEL.findall(labels))) for name, labels, _ in SAMPLE.findall(page)],
        )

    released, current = collect_from_both(collect_metrics)
    assert released.types - current.types == set()
    assert [
        family
        for family, _ in released.types
        if not any(name.startswith(family) for name, _ in released.series)
    ] == []
    assert [
        (name, labels)
        for name, labels in released.series
        if not any(name == other and labels <= others for other, others in current.series)
    ] == []
