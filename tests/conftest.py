"""Fixtures for all Python tests. docs/testing.md shows how to use them."""
import contextlib
import ctypes
import os
import resource
import subprocess
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import FaultProxy, Listener, Pair, Proxy, Server, serve_echo  # noqa: E402
from harness import require_program, require_root, ring_mode  # noqa: E402
from harness.releases import RELEASES  # noqa: E402

LOG_TAIL_BYTES = 12000
CLONE_NEWNET = 0x40000000


def pytest_addoption(parser):
    parser.addoption(
        "--transports",
        default="tcp,shm",
        help="the values of the `transport` fixture (default: %(default)s)",
    )
    parser.addoption(
        "--rings",
        action="store_true",
        help="preload the library into Python and run the tests that use rings",
    )
    parser.addoption("--half", type=int, choices=(0, 1), help="run only every other test")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if (half := config.getoption("half")) is not None:
        items[:] = items[half::2]


def pytest_configure(config):
    ring_mode.configure_pytest(config)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def pytest_generate_tests(metafunc):
    if "transport" in metafunc.fixturenames and not _is_parametrized(metafunc, "transport"):
        metafunc.parametrize("transport", metafunc.config.getoption("transports").split(","))


def _is_parametrized(metafunc, name):
    return any(name in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))


@pytest.fixture(
    params=[pytest.param(1, id="1w"), pytest.param(2, id="2w", marks=pytest.mark.two_workers)]
)
def workers(request):
    return request.param


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    """Parametrizes the test by released commit, which is built unless it is cached."""
    return request.param.build()


@pytest.fixture
def close_at_teardown():
    """close_at_teardown(closable) returns `closable` and closes it when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda closable: stack.enter_context(contextlib.closing(closable))


@pytest.fixture(autouse=True)
def world_readable_path():
    """Like tmp_path, but readable by other users. As an autouse fixture it is set up first, and so
    outlives the processes that use it."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


@pytest.fixture
def private_netns():
    """Moves this thread and its children into a network namespace that has only loopback."""
    require_root("create a network namespace")
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as original_netns:
        assert libc.unshare(CLONE_NEWNET) == 0
        try:
            for command in (
                "link set lo up",
                "addr add 192.0.2.1/24 dev lo",
                "addr add 2001:db8::7/64 dev lo nodad",
            ):
                subprocess.run([require_program("ip"), *command.split()], check=True)
            yield
        finally:
            assert libc.setns(original_netns.fileno(), CLONE_NEWNET) == 0


@pytest.fixture
def spawn_proxy(tmp_path):
    """spawn_proxy(name, config, start=True, directory=tmp_path, prefix=(), env=None) -> Proxy.

    The test fails if a proxy crashes, hangs at exit or logs a sanitizer report, including leaks.
    """
    proxies = []

    def spawn_proxy(name, config, start=True, directory=tmp_path, **options):
        proxies.append(Proxy(directory, name, config, **options))
        return proxies[-1].start() if start else proxies[-1]

    yield spawn_proxy
    for proxy in proxies:
        proxy.begin_teardown()
    errors = [(proxy, proxy.finish_teardown()) for proxy in proxies]
    for proxy in proxies:
        print(f"--- {proxy.name} ---\n{proxy.log[-LOG_TAIL_BYTES:]}")  # shown only on failure
    if any(error for _, error in errors):
        pytest.fail(
            "; ".join(f"{proxy.name} {error}" for proxy, error in errors if error), pytrace=False
        )


@pytest.fixture
def start_listener(close_at_teardown):
    """start_listener(address=None) returns a Listener, on which the test calls accept()."""
    return lambda address=None: close_at_teardown(Listener(address))


@pytest.fixture
def start_server(close_at_teardown):
    """start_server(handler=serve_echo, address=None) returns a Server."""
    return lambda handler=serve_echo, address=None: close_at_teardown(Server(handler, address))


@pytest.fixture
def fault_proxy(close_at_teardown):
    """fault_proxy(target, address=None, tamper=None) returns a FaultProxy; see Pair's `via`."""
    return lambda *arguments, **options: close_at_teardown(FaultProxy(*arguments, **options))


@pytest.fixture
def make_pair(spawn_proxy):
    """make_pair(backend, transport="tcp", workers=1, ...) returns a Pair whose link is up."""
    pair_class = ring_mode.RingPair if ring_mode.PRELOADED else Pair
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            contextlib.closing(pair_class(spawn_proxy, *arguments, **options))
        )


@pytest.fixture
def make_parametrized_pair(make_pair, transport, workers):
    """Like make_pair(backend, ...), but parametrizes the test by transport and worker count."""
    return lambda backend, **options: make_pair(backend, transport, workers, **options)


@pytest.fixture
def hosts(tmp_path):
    """Returns a hosts file, and spawn_proxy options that make it the only source of names."""
    require_root("give a process its own /etc/hosts")
    path = tmp_path / "hosts"
    path.touch()
    (tmp_path / "nsswitch.conf").write_text("hosts: files\n")
    script = (
        f"mount --bind {path} /etc/hosts && "
        f"mount --bind {tmp_path}/nsswitch.conf /etc/nsswitch.conf && exec $*"
    )
    return path, {
        "prefix": ["unshare", "-m", "sh", "-c", script, "sh"],
        "env": {"RESOLV_MULTI": "on"},
    }
