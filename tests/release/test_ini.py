"""A release's ini files have the same meaning to the current program."""
import re
from typing import NamedTuple

import yaml

from harness import SIDELANE, render_ini, run_sidelane
from harness.releases import CHANGED_DEFAULTS

# Completes an example that shows only routes or services.
PROXY_SECTION = (
    "[proxy]\nlisten = 0.0.0.0:7471\ncert_file = a.crt\nkey_file = a.key\nca_file = ca.crt\n"
)

# Values that the reference does not list, by key or by type.
SAMPLES = {
    ("proxy", "listen"): ["0.0.0.0:7471", "[::]:7471"],
    ("proxy", "admin"): ["127.0.0.1:9471", "unix:/run/admin.sock"],
    ("proxy", "transport"): ["auto", "tcp", "rdma, shm"],
    ("route", "listen"): ["127.0.0.1:15001"],
    ("route", "path_prefix"): ["/package.Service/"],
    ("route", "capture"): ["10.96.0.15:6379, 10.97.0.0/24:6379, [2001:db8::]/32:6379"],
    ("service", "health_check"): ["tcp", "http:/healthz", "grpc", "grpc:shop.Cart"],
    "text": ["some-text", "'with ; and blanks'"],
    "address": ["db.example:6379", "[::1]:6379", "unix:/run/db.sock"],
    "addresses": ["a.example:7471, 192.0.2.7:7471, [2001:db8::7]:7471"],
    "name patterns": ["spiffe://prod/ns/shop/*, reports.example"],
}
SECRET_KEYS = {"secret_file", "old_secret_file"}
CERTIFICATE_KEYS = {"cert_file", "key_file", "ca_file", "peer_identity", "allow"}
HTTP2_KEYS = {"path_prefix", "authority"}
# Route keys that cannot all be set together: each variant overrides some, or omits them with None.
ROUTE_VARIANTS = [
    {"peer_port": None, "socket_mode": None},
    {
        "peer": None,
        "balance": None,
        "prefer_local": None,
        "socket_mode": None,
        "fallback": "direct",
    },
    {"listen": "unix:/run/app.sock", "peer_port": None, "capture": None, "fallback": None},
]


class Key(NamedTuple):
    values: str
    default: str
    reloads: bool


def parse_reference(program):
    """Returns each Key by (section type, name)."""
    page, keys = run_sidelane("reference", program=program).stdout, {}
    for kind, table in re.findall(r"^## `\[(\w+).*\n((?:(?!## ).*\n)*)", page, re.MULTILINE):
        for row in re.findall(r"^\| (`.*) \|$", table, re.MULTILINE):
            key, values, default, meaning = (cell.strip() for cell in row.split("|", 3))
            keys[kind, key.strip("`")] = Key(values, default, meaning.endswith("Reloads."))
    assert len(keys) > 50
    return keys


def get_test_values(name, key):
    """Returns every keyword that the reference lists, and both bounds of a range."""
    if name in SAMPLES:
        return SAMPLES[name]
    values = []
    for part in key.values.split(", "):
        values += SAMPLES.get(part) or part.strip("`").split(" to ")
    return values


def make_full_config(keys, iteration):
    """Returns a value for every key. Mutually exclusive keys alternate with `iteration`."""
    values = {name: get_test_values(name, key) for name, key in keys.items()}
    chosen = {name: choices[iteration % len(choices)] for name, choices in values.items()}
    excluded = SECRET_KEYS if iteration % 2 else CERTIFICATE_KEYS
    if chosen["route", "protocol"] == "tcp":
        excluded = excluded | HTTP2_KEYS
    return {name: value for name, value in chosen.items() if name[1] not in excluded}


def test_every_key_with_each_of_its_values(release, assert_same_config):
    keys, tried = parse_reference(release.program), set()
    for iteration in range(max(len(get_test_values(*item)) for item in keys.items())):
        for variant in ROUTE_VARIANTS:
            overrides = {("route", key): value for key, value in variant.items()}
            sections = {}
            for (kind, key), value in (make_full_config(keys, iteration) | overrides).items():
                if value is not None:
                    name = f"{kind} app" if kind in ("route", "service") else kind
                    sections.setdefault(name, {})[key] = value
                    tried.add((kind, key))
            assert_same_config(render_ini(sections))
    assert tried == set(keys)


def test_keys_keep_their_defaults_and_still_reload(release):
    released, current = parse_reference(release.program), parse_reference(SIDELANE)
    assert set(released) - set(current) == set()
    for name, key in released.items():
        defaults = key.default.strip("`"), current[name].default.strip("`")
        if defaults != CHANGED_DEFAULTS.get(name):
            assert key.default in (current[name].default, "required"), name
        assert current[name].reloads or not key.reloads, name
    assert [
        name for name in set(current) - set(released) if current[name].default == "required"
    ] == []


def test_files_in_conf(release, assert_same_config):
    paths = list(release.tree.glob("conf/*.ini"))
    assert paths
    for path in paths:
        assert_same_config(path.read_text())


def test_examples_in_the_docs(release, assert_same_config):
    pages = [release.tree / "README.md", *release.tree.glob("docs/*.md")]
    text = "".join(page.read_text() for page in pages)
    examples = re.findall(r"^```ini\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    manual = (release.tree / "docs/sidelane.1").read_text()
    manual_examples = re.findall(r"^\.EX\n(\[.*?)^\.EE", manual, re.MULTILINE | re.DOTALL)
    assert examples and manual_examples
    for example in examples + manual_examples:
        assert_same_config(example if "[proxy]" in example else PROXY_SECTION + example)


def test_examples_for_kubernetes(release, assert_same_config):
    examples = [
        item["data"]["sidelane.ini"]
        for path in release.tree.glob("deploy/example/*.yaml")
        for item in yaml.safe_load_all(path.read_text())
        if item["kind"] == "ConfigMap"
    ]
    assert examples
    for example in examples:
        assert_same_config(example)
