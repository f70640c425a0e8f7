"""Includes and calls point down only, and no files of one directory call each other in a cycle."""
import subprocess

import pytest

from harness import ROOT, SIDELANE, skip_or_fail
from harness.layers import ExternalDependency, Layer, SourceTree, find_objects

DEPENDENCIES = {
    "sockets": ExternalDependency(
        r"sys/socket\.h|sys/un\.h|netinet/.*|arpa/inet\.h|netdb\.h|sys/epoll\.h|poll\.h",
        functions="socket socketpair bind listen accept accept4 connect shutdown send sendto "
        "sendmsg sendmmsg recv recvfrom recvmsg recvmmsg getsockopt setsockopt getsockname "
        "getpeername getaddrinfo getnameinfo poll ppoll select pselect epoll_create1 epoll_ctl "
        "epoll_wait",
    ),
    "descriptors": ExternalDependency(
        r"unistd\.h", functions="open read readv write writev close ioctl fcntl syscall"
    ),
    "clocks": ExternalDependency(
        r"include/time\.h|sys/time\.h|sys/timerfd\.h",
        functions="clock clock_gettime gettimeofday time timespec_get sleep usleep nanosleep "
        "clock_nanosleep timerfd_create timer_create",
    ),
    "libevent": ExternalDependency(r"event2/.*|event\.h", ("event_core", "event_extra")),
    "inih": ExternalDependency(r"ini\.h", ("inih",)),
    "nghttp2": ExternalDependency(r"nghttp2/.*", ("nghttp2",)),
    "openssl": ExternalDependency(r"openssl/.*", ("ssl", "crypto")),
    "verbs": ExternalDependency(r"infiniband/.*|rdma/rdma_.*", ("ibverbs", "rdmacm")),
}
SYSTEM = "sockets descriptors clocks"
LOOP = f"{SYSTEM} libevent"

# From the bottom up. What a layer includes through another's headers counts as its own use.
CORE = "common base event net"
BELOW_RDMA = f"{CORE} crypto transport"
RDMA = "rdma/common rdma/verbs rdma/setup rdma/rc rdma/ud"
BELOW_PEER = f"{BELOW_RDMA} balance mux rdma/common rdma/setup rdma link"
STREAMS = f"{CORE} balance mux stream"
CALLS = f"{STREAMS} ring http/session http"
CONFIG = "crypto transport rdma/common config"
BELOW_WORKER = f"{BELOW_PEER} {CALLS} peer/handshake peer config ingress egress health admin"
SERVER = f"{BELOW_WORKER} server/worker server/restart"
BELOW_SOCKET = "common preload/base preload/ring preload/scan"
LAYERS = {
    "common": Layer(dependencies=SYSTEM),
    "base": Layer("common", "descriptors clocks"),
    "event": Layer("common base", LOOP),
    "net": Layer("common base event", LOOP),
    "balance": Layer("base net", "sockets"),
    "mux": Layer("base"),
    "crypto": Layer("base", f"{SYSTEM} openssl"),
    "transport": Layer(f"{CORE} crypto", f"{LOOP} openssl"),
    "rdma/common": Layer(BELOW_RDMA, SYSTEM),
    "rdma/verbs": Layer(f"{BELOW_RDMA} rdma/common", f"{LOOP} verbs"),
    "rdma/setup": Layer(f"{BELOW_RDMA} rdma/common rdma/verbs", LOOP),
    "rdma/rc": Layer(f"{BELOW_RDMA} rdma/common rdma/verbs rdma/setup", LOOP),
    "rdma/ud": Layer(f"{BELOW_RDMA} rdma/common rdma/verbs rdma/setup", LOOP),
    "rdma": Layer(f"{BELOW_RDMA} {RDMA}", LOOP),
    "link": Layer("base mux crypto transport"),
    "peer/handshake": Layer(BELOW_PEER, LOOP),
    "peer": Layer(f"{BELOW_PEER} peer/handshake", LOOP),
    "stream": Layer(f"{CORE} balance mux", LOOP),
    "ring": Layer(STREAMS, LOOP),
    "http/session": Layer(STREAMS, f"{LOOP} nghttp2"),
    "http": Layer(f"{STREAMS} http/session", LOOP),
    "config": Layer(f"{CORE} balance mux crypto transport rdma/common", f"{SYSTEM} inih"),
    "egress": Layer(f"{CALLS} {CONFIG}", LOOP),
    "ingress": Layer(f"{BELOW_PEER} {CALLS} config peer/handshake peer", LOOP),
    "health": Layer(f"{CALLS} {CONFIG} egress", LOOP),
    "admin": Layer(f"{STREAMS} ring crypto transport link health", LOOP),
    "server/worker": Layer(BELOW_WORKER, LOOP),
    "server/restart": Layer(f"{BELOW_WORKER} server/worker", LOOP),
    "server": Layer(SERVER, LOOP),
    "cli": Layer(f"{SERVER} server", LOOP),
    "preload/base": Layer("common", SYSTEM),
    "preload/ring": Layer("common preload/base", SYSTEM),
    "preload/scan": Layer("common preload/base", SYSTEM),
    "preload/socket": Layer(BELOW_SOCKET, SYSTEM),
    "preload/intercept": Layer(f"{BELOW_SOCKET} preload/socket", SYSTEM),
}

LAYER_NAMES = list(SourceTree(ROOT, {}, LAYERS, DEPENDENCIES).directories)


@pytest.fixture(scope="module")
def product():
    build = SIDELANE.parent
    if not (build / "compile_commands.json").exists():
        skip_or_fail(f"{SIDELANE} is not in its build directory")
    if "-flto" in (build / "compile_commands.json").read_text():
        skip_or_fail("objects for LTO hide some of their calls; use a sanitizer's build")
    return SourceTree(ROOT, find_objects(build), LAYERS, DEPENDENCIES)


def test_every_directory_is_a_layer_that_uses_only_layers_below_it():
    assert set(LAYER_NAMES) <= set(LAYERS)
    for number, layer in enumerate(LAYERS.values()):
        assert set(layer.uses.split()) <= set(list(LAYERS)[:number])
        assert set(layer.dependencies.split()) <= set(DEPENDENCIES)


@pytest.mark.parametrize("layer", LAYER_NAMES)
def test_layer_sees_only_what_it_may_use(layer):
    assert SourceTree(ROOT, {}, LAYERS, DEPENDENCIES).find_bad_includes(layer) == []


@pytest.mark.parametrize("layer", LAYER_NAMES)
def test_layer_calls_only_what_it_may_use(product, layer):
    assert product.find_bad_calls(layer) == []


@pytest.mark.parametrize("layer", LAYER_NAMES)
def test_files_of_a_layer_form_no_cycle(product, layer):
    assert product.find_cycles(layer) == []


@pytest.fixture
def tree(tmp_path):
    """tree({"mux/a.c": text, ...}) compiles those files, and returns them as a SourceTree."""

    def build_tree(files):
        (tmp_path / "proxy").mkdir()
        paths = [
            tmp_path / (n if n.startswith(("common/", "preload/")) else f"proxy/{n}") for n in files
        ]
        for path, text in zip(paths, files.values()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")
        objects = {path: path.with_suffix(".o") for path in paths if path.suffix == ".c"}
        for source, output in objects.items():
            command = [
                "cc",
                "-c",
                "-fno-builtin",
                "-w",
                f"-I{tmp_path}",
                f"-I{tmp_path}/proxy",
                "-o",
                output,
            ]
            subprocess.run([*command, source], check=True)
        return SourceTree(tmp_path, objects, LAYERS, DEPENDENCIES)

    return build_tree


def make_call_source(callee, name="caller"):
    """Declares `callee` itself, so that only the symbol check can find the call."""
    return f"void {callee}(void); void {name}(void) {{ {callee}(); }}"


@pytest.mark.parametrize(
    "layer, header, dependency",
    [
        ("base", "sys/socket.h", "sockets"),
        ("mux", "sys/socket.h", "sockets"),
        ("link", "netinet/in.h", "sockets"),
        ("mux", "time.h", "clocks"),
        ("mux", "unistd.h", "descriptors"),
        ("link", "event2/event.h", "libevent"),
        ("ingress", "nghttp2/nghttp2.h", "nghttp2"),
        ("peer", "openssl/ssl.h", "openssl"),
        ("transport", "infiniband/verbs.h", "verbs"),
        ("cli", "ini.h", "inih"),
    ],
)
def test_checker_finds_a_system_header_behind_another(tree, layer, header, dependency):
    bad = tree(
        {"base/wrapper.h": f"#include <{header}>", f"{layer}/a.c": '#include "base/wrapper.h"'}
    )
    assert f"{layer}/a.c sees a header of {dependency}" in bad.find_bad_includes(layer)


def test_checker_finds_a_layer_behind_a_header(tree):
    bad = tree(
        {
            "event/loop.h": "",
            "transport/transport.h": '#include "../event/loop.h"',
            "link/a.c": '#include "transport/transport.h"',
        }
    )
    assert bad.find_bad_includes("link") == ["link/a.c sees event/loop.h"]
    assert bad.find_bad_includes("transport") == []


def test_checker_lets_preload_see_the_ring_abi_alone(tree):
    bad = tree(
        {
            "base/util.h": "",
            "stream/local_conn.h": "",
            "common/ring_abi.h": "",
            "preload/base/a.c": '#include "common/ring_abi.h"',
            "preload/base/b.c": '#include "proxy/stream/local_conn.h"\n'
            '#include "proxy/base/util.h"',
        }
    )
    assert bad.find_bad_includes("preload/base") == [
        "preload/base/b.c sees base/util.h",
        "preload/base/b.c sees stream/local_conn.h",
    ]


@pytest.mark.parametrize(
    "layer, function, dependency, allowed_in",
    [
        ("mux", "clock_gettime", "clocks", "base"),
        ("link", "clock_gettime", "clocks", "peer"),
        ("mux", "send", "sockets", "net"),
        ("link", "close", "descriptors", "event"),
        ("link", "event_add", "libevent", "event"),
        ("egress", "nghttp2_submit_ping", "nghttp2", "http/session"),
        ("peer", "SSL_read", "openssl", "crypto"),
        ("rdma", "EVP_EncryptUpdate", "openssl", "transport"),
        ("cli", "ibv_get_device_list", "verbs", "rdma/verbs"),
    ],
)
def test_checker_finds_a_call_into_a_library(tree, layer, function, dependency, allowed_in):
    bad = tree(
        {
            f"{layer}/a.c": make_call_source(function),
            f"{allowed_in}/b.c": make_call_source(function, "other"),
        }
    )
    assert bad.find_bad_calls(layer) == [f"{layer}/a.c calls {function} of {dependency}"]
    assert bad.find_bad_calls(allowed_in) == []


def test_checker_finds_a_call_into_a_layer_above(tree):
    bad = tree(
        {"link/a.c": make_call_source("high", "low"), "peer/b.c": make_call_source("low", "high")}
    )
    assert bad.find_bad_calls("link") == ["link/a.c calls high of peer/"]
    assert bad.find_bad_calls("peer") == []


def test_checker_finds_a_cycle_of_three_files_and_accepts_a_chain(tree):
    bad = tree(
        {
            "http/a.c": make_call_source("b", "a"),
            "http/b.c": make_call_source("c", "b"),
            "http/c.c": make_call_source("a", "c"),
            "mux/d.c": make_call_source("e", "d"),
            "mux/e.c": "void e(void) {}",
        }
    )
    assert bad.find_cycles("http") == ["http/ has a cycle: a.c -> b.c -> c.c -> a.c"]
    assert bad.find_cycles("mux") == []
