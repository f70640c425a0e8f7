"""A file in which a captured address would reach the server of another is refused."""
import re

import pytest

from harness import run_sidelane

LISTEN = "127.0.0.1:15471"


def make_route_section(name, keys):
    return f"[route {name}]\nlisten = {LISTEN}\n" + keys.replace("; ", "\n") + "\n"


@pytest.mark.parametrize(
    "routes, line, message",
    [
        (["capture = 10.0.0.1:80, 10.0.0.2:81; peer = a:1"], 5, "ports 80 and 81.*its own route"),
        (["capture = 10.0.0.1:80, 10.0.0.1:81; peer = 10.0.0.1:1"], 5, "ports 80 and 81 of 10"),
        (["capture = 10.0.0.0/8:80, 10.9.0.0/16:81; peer_port = 1"], 5, "own route and service"),
        (
            [
                "capture = 10.9.0.1:81; peer = a:1, b:1",
                "capture = 10.200.0.0/8:80; peer = b:1, a:1; service = r0",
            ],
            9,
            "another service than route r0",
        ),
        (["capture = 10.0.0.0/8:80; peer_port = 1; fallback = a:80"], 7, "use fallback = direct"),
        (
            ["capture = 10.0.0.0/8:80; peer = 10.0.0.1:1, 10.0.0.2:1; fallback = a:80"],
            7,
            "use fallback = direct",
        ),
        ([f"capture = 10.0.0.1:80, 10.0.0.2:80, {LISTEN}; peer = a:1; fallback = a:80"], 0, ""),
        (["capture = 10.0.0.1:80; peer_port = 1; fallback = a:80"], 0, ""),
        (["capture = 10.0.0.1:80, 10.0.0.2:81; peer = 10.0.0.1:1, 10.0.0.2:1"], 0, ""),
        (["capture = 10.0.0.0/24:80, 10.0.1.0/24:81; peer_port = 1"], 0, ""),
        (
            ["capture = 10.0.0.0/8:80; peer_port = 1", "capture = 10.0.0.0/8:81; peer_port = 1"],
            0,
            "",
        ),
        (
            [
                "capture = 10.0.0.1:80; peer = a:1",
                "capture = 10.0.0.1:81; peer = b:1; service = r0",
            ],
            0,
            "",
        ),
        (
            [
                "capture = 10.0.0.1:80; peer = a:1",
                "capture = 10.0.0.2:81; peer = a:1; service = r0",
            ],
            0,
            "",
        ),
    ],
)
def test_file_that_misdirects_a_captured_address_is_refused(tmp_path, routes, line, message):
    path = tmp_path / "a.ini"
    sections = [make_route_section(f"r{index}", keys) for index, keys in enumerate(routes)]
    path.write_text("[proxy]\nallow_unauthenticated = on\n" + "".join(sections))
    result = run_sidelane("check", path)
    assert result.returncode == (2 if message else 0), result.stderr
    assert not message or re.match(f"{path}:{line}: .*{message}", result.stderr), result.stderr
