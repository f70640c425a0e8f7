"""Compatibility with each release: its configuration stays valid, and it interoperates with the
current program."""
import re

import pytest

from harness import SIDELANE, run_sidelane
from harness.releases import CHANGED_DEFAULTS


def _get_canonical_config(program, path):
    result = run_sidelane("check", path, program=program)
    assert result.returncode == 0, f"{program}: {result.stderr}"
    sections = re.findall(r"^\[(.+)\]\n((?:.+\n)*)", result.stdout, re.MULTILINE)
    assert sections
    return {
        name: dict(line.split(" = ", 1) for line in body.splitlines()) for name, body in sections
    }


@pytest.fixture
def make_mixed_pair(release, make_pair):
    """Like make_pair, but `released_side`, "ingress" or "egress", runs the release."""

    def start_pair(released_side, *arguments, **options):
        pair = make_pair(*arguments, start=False, **options)
        getattr(pair, released_side).program = release.program
        pair.start()
        return pair

    return start_pair


@pytest.fixture
def assert_same_config(release, tmp_path):
    """Asserts that `check` of the release and of the current program parse an ini text equally. The
    current program may print additional keys, and has the CHANGED_DEFAULTS."""

    def compare_configs(text, current_text=None):
        (tmp_path / "released.ini").write_text(text)
        (tmp_path / "current.ini").write_text(current_text or text)
        released = _get_canonical_config(release.program, tmp_path / "released.ini")
        current = _get_canonical_config(SIDELANE, tmp_path / "current.ini")
        for (section, key), (old_default, new_default) in CHANGED_DEFAULTS.items():
            is_set = re.search(rf"^\s*{key}\s*=", text, re.MULTILINE)
            if not is_set and released.get(section, {}).get(key) == old_default:
                released[section][key] = new_default
        assert {
            name: {key: current.get(name, {}).get(key) for key in released[name]}
            for name in released
        } == released

    return compare_configs
