"""Parsing of ini files, and the command line."""
import re

import pytest

from harness import ROOT, run_sidelane

CANONICAL = """[proxy]
name = web
listen = 127.0.0.1:7471
stream_window = 512K
[route cache]
listen = 127.0.0.1:6380
peer = 127.0.0.1:7471, localhost:7472
protocol = http2
[service redis]
backend = unix:/run/redis.sock
"""
ROUTE = "[route a]\nlisten = 127.0.0.1:1\npeer = 127.0.0.1:2\n"


@pytest.fixture
def run_check(tmp_path):
    def run_check(text):
        (tmp_path / "a.ini").write_bytes(text if isinstance(text, bytes) else text.encode())
        return run_sidelane("check", "a.ini", cwd=tmp_path)

    return run_check


def replace_in_each_line(pattern, replacement):
    return re.sub(pattern, replacement, CANONICAL, flags=re.MULTILINE)


@pytest.mark.parametrize(
    "variant",
    {
        "bom": "\ufeff" + CANONICAL,
        "crlf": CANONICAL.replace("\n", "\r\n"),
        "no final newline": CANONICAL.rstrip(),
        "indented": replace_in_each_line("^", " \t"),
        "no-break spaces": replace_in_each_line(" = ", "\xa0=\xa0"),
        "tight": replace_in_each_line(" = ", "="),
        "colons": replace_in_each_line(" = ", ": "),
        "upper case": replace_in_each_line(r"^\[?\w+", lambda word: word[0].upper()),
        "padded sections": replace_in_each_line(r"\[(.*)\]", r"[ \1 ]"),
        "quoted": replace_in_each_line(r"= (.*)", r'= "\1"').replace("cache", "'cache'"),
        "quoted items": CANONICAL.replace(
            "127.0.0.1:7471, localhost:7472", "'127.0.0.1:7471', 'localhost:7472',"
        ),
        "comments": replace_in_each_line("$", " ; one # two") + "# three",
        "hash comments": replace_in_each_line("$", "\t# it's [x] = y"),
        "wide alignment": CANONICAL.replace(" = ", " " * 300 + "=" + " " * 300),
        "long comment": CANONICAL.replace("name", "; " + "x" * 197 + "workers = 9\nname"),
        "spellings": CANONICAL.replace("512K", "0.5 MiB").replace("http2", "gRPC"),
    }.items(),
    ids=lambda item: item[0],
)
def test_syntax_variant_parses_like_canonical_file(run_check, variant):
    result = run_check(variant[1])
    assert (result.returncode, result.stdout) == (0, run_check(CANONICAL).stdout), result.stderr


def test_long_values_and_names_are_not_truncated(run_check):
    peers = ", ".join(f"127.0.0.{host}:7471" for host in range(1, 41))
    names = ["n" * 100 + "1", "n" * 100 + "2"]
    text = "".join(
        f"[route {name}]\nlisten = 127.0.0.1:{name[-1]}\npeer = {peers}\n" for name in names
    )
    printed = run_check(text + '[proxy]\nname = "a ; b"\n').stdout
    assert printed.count(f"peer = {peers}\n") == 2 and 'name = "a ; b"\n' in printed
    assert all(f"[route {name}]" in printed for name in names)


@pytest.mark.parametrize(
    "value, expected",
    [
        ("'unix:/a b,c ;d' ; comment", '"unix:/a b,c ;d"'),
        ('"unix:/a, b"', "'\"unix:/a, b\"'"),
        ('"unix:/a, unix:/b"', "unix:/a, unix:/b"),
        ("unix:/a,unix:/b", "unix:/a, unix:/b"),
        ("db:1, 'unix:/a b',", 'db:1, "unix:/a b"'),
    ],
)
def test_quotes_enclose_one_backend_path_or_a_whole_list(run_check, value, expected):
    printed = run_check(CANONICAL.replace("unix:/run/redis.sock", value)).stdout
    assert f"backend = {expected}\n" in printed
    assert run_check(printed).stdout == printed


@pytest.mark.parametrize(
    "text, line, cause",
    [
        (CANONICAL.replace("redis.sock", "my app.sock"), 10, "needs quotes"),
        (CANONICAL.replace("/run/redis.sock", '"/tmp/a b"'), 10, 'as in "unix:PATH"'),
        ("[proxy]\nlog level = info\n[rdma]\n", 2, "expected 'key = value'"),
        ("[proxy]\n\nlisen = 127.0.0.1:1\n", 3, "did you mean 'listen'?"),
        ("[proxy]\nbackend = 127.0.0.1:1\n", 2, "[service] has such a key"),
        ("[proxy]\nsecret = a\n", 2, "did you mean 'secret_file'?"),
        (ROUTE + "  127.0.0.1:3\n", 4, "one line"),
        ("[proxy]\nlisten = 7471\n", 2, "host is missing"),
        (ROUTE + "rate_limit = 10Mb\n", 4, "bits"),
        (ROUTE + "[route b]\nlisten = 0.0.0.0:1\npeer = 127.0.0.1:2\n", 5, "on that port"),
        ("[rout a]\n", 1, "did you mean [route NAME]?"),
        (ROUTE + "PEER = 127.0.0.1:3\n", 4, "repeated; the first is on line 3"),
        (ROUTE + ROUTE, 4, "[route a] is repeated"),
        ("[service b]\n; nothing\n" + ROUTE, 1, "[service b] is empty"),
        (ROUTE + "[rdma]", 4, "[rdma] is empty"),
        ("; nothing\n", 1, "the file is empty"),
        ("name = a\n", 1, "before any section"),
        ("[route]\n", 1, "name is missing"),
        ("[proxy\n", 1, "']' is missing"),
        ("[proxy]\nlisten 127.0.0.1\n", 2, "expected 'key = value'"),
        ("[proxy]\nname =\n", 2, "value is missing"),
        ('[proxy]\nname = "a\n', 2, "quotes"),
        ("[proxy]\nworkers = 0\n", 2, "from 1 to 256"),
        ("[proxy]\nmax_buffered = 99999999999999999999999G\n", 2, "out of range"),
        ("[proxy]\nresume_timeout = 15\n", 2, "with its unit"),
        ("[proxy]\ntransport = rdma, udp\n", 2, "not 'udp'"),
        ("[route a]\nlisten = 127.0.0.1:1\n", 1, "needs the key 'peer'"),
        (ROUTE.replace(":2", ":70000"), 3, "from 1 to 65535"),
        (ROUTE + "path_prefix = /a\n", 4, "needs protocol = http2"),
        (ROUTE + ROUTE.replace(" a]", " b]"), 5, "route a already listens there"),
        ("[service a]\nbackend = 127.0.0.1:1\n", 1, "needs listen in [proxy]"),
        ("[proxy]\nlisten = 0.0.0.0:1\n", 2, "secret_file"),
        (ROUTE.replace("127.0.0.1:2", "db.example:2"), 3, "allow_unauthenticated = on"),
        ("[proxy]\ncert_file = a\n", 2, "needs key_file"),
        (CANONICAL + "allow = web\n", 11, "needs cert_file"),
        (CANONICAL.encode("utf-16"), 1, "UTF-16"),
        ("[proxy]\nna\x1bme = 1\n", 2, r"na\x1bme"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_error_names_cause_and_line(run_check, text, line, cause):
    result = run_check(text)
    assert result.returncode == 2 and result.stdout == ""
    assert result.stderr.startswith(f"a.ini:{line}: ") and cause in result.stderr, result.stderr


@pytest.mark.parametrize("command", ["check", "run"])
def test_error_for_a_missing_file_has_no_line_number(tmp_path, command):
    result = run_sidelane(command, "nope.ini", cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr == "nope.ini: cannot read the file: No such file or directory\n"


def test_oversized_file_is_refused():
    for command in ("check", "run"):
        result = run_sidelane(command, "/dev/zero")
        assert result.returncode == 2 and "limit of 1 MiB" in result.stderr


@pytest.mark.parametrize("path", sorted((ROOT / "conf").iterdir()), ids=lambda path: path.name)
def test_example_loads_and_its_canonical_form_is_stable(run_check, path):
    result = run_sidelane("check", path)
    assert result.returncode == 0 and run_check(result.stdout).stdout == result.stdout


def test_reference_page_is_current():
    assert (ROOT / "docs/configuration.md").read_text() == run_sidelane("reference").stdout


def test_help_version_and_bad_usage():
    assert re.fullmatch(r"sidelane \d+\.\d+\.\d+\n", run_sidelane("--version").stdout)
    commands = re.findall(r"^  (\w+) ", run_sidelane("--help").stdout, re.MULTILINE)
    assert {"run", "check", "status", "drain", "doctor"} <= set(commands)
    for command in commands:
        assert f"Usage: sidelane {command}" in run_sidelane(command, "--help").stdout
        assert run_sidelane(command, "too", "many", "words").returncode == 2
        assert re.search(
            rf"^\.B\w? {command}\b", (ROOT / "docs/sidelane.1").read_text(), re.MULTILINE
        )
    assert run_sidelane().returncode == run_sidelane("frobnicate").returncode == 2
