"""A program observes the same behaviour with the preload library as without it.

The cases are in tests/preload. Each owns both ends of its connections, checks its results, verifies
with the kernel's counters whether its bytes used rings, and prints a transcript.
"""
import contextlib
import os
import re
import signal
import socket
import subprocess
import threading
import time
import warnings

import pytest

from harness import (
    ROOT,
    SIDELANE,
    TIMEOUT,
    Pair,
    Proxy,
    allocate_address,
    allocate_port,
    require_program,
    skip_or_fail,
    wait_until,
)

PROGRAM = SIDELANE.parent / "tests/preload/preload-calls"
LIBRARY = SIDELANE.parent / "libsidelane-preload.so"

EXIT_UNEXPECTED = 1  # as in tests/preload/case.h
MAX_ATTEMPTS = 6
CONTROL_TIMEOUT = 0.24  # seconds that the library waits for the proxy's reply
SIDES = ["dialled", "accepted"]  # the end of the connection that a case tests


def list_cases(*topics):
    """Returns the names of the cases in the files `topics` of tests/preload."""
    if not PROGRAM.exists():
        return ["unbuilt"]
    listing = subprocess.run([PROGRAM, "list"], capture_output=True, text=True, check=True).stdout
    return [name for topic, name in map(str.split, listing.splitlines()) if topic in topics]


@pytest.fixture(scope="module", autouse=True)
def require_built_program():
    if not PROGRAM.exists():
        skip_or_fail(f"{PROGRAM} is not built; it needs -DSIDELANE_TESTS=ON")


def run_case(case, route, backend, side, proxy_pid=0, env=None):
    """Returns the exit status and the transcript. On timeout it kills the case's process group."""
    process = subprocess.Popen(
        [PROGRAM, case, route, backend, side, str(proxy_pid)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={"PATH": os.environ["PATH"], **(env or {})},
        start_new_session=True,
    )
    try:
        transcript, errors = process.communicate(timeout=TIMEOUT)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        pytest.fail(f"{case} hangs with {env} after:\n{process.communicate()[0]}", pytrace=False)
    assert errors == ""
    return process.returncode, transcript


def make_preload_env(**variables):
    return {"LD_PRELOAD": str(LIBRARY), **variables}


def get_ring_counters(pair):
    """Returns the bytes on rings, and the number of rings closed as stalled or idle."""
    entries = [pair.ingress.get_route(), pair.egress.get_service()]
    exits = [entry["ring_exits"] for entry in entries]
    return (
        sum(entry["ring_bytes"] for entry in entries),
        sum(item.get("stalled", 0) + item.get("idle", 0) for item in exits),
    )


def compare_transcripts(pair, case, side, env=None, route=None, backend=None):
    """Runs `case` without and with the library, and compares the transcripts.

    The proxy closes the rings of a process that is descheduled for long. Only then is the case
    retried; wrong bytes, a crash or a hang always fail. One attempt must pass with its rings left
    open, since closing them would also hide a lost wakeup or a call that is not intercepted.
    """
    addresses = (route or pair.address, backend or pair.backend, side)
    status, on_sockets = run_case(case, *addresses)
    assert status == 0 and on_sockets.endswith("done\n"), f"without the library:\n{on_sockets}"
    for _ in range(MAX_ATTEMPTS):
        ring_bytes, timeout_count = get_ring_counters(pair)
        started = time.monotonic()
        status, on_rings = run_case(case, *addresses, env=make_preload_env(**(env or {})))
        slow = time.monotonic() - started >= CONTROL_TIMEOUT
        stalled = get_ring_counters(pair)[1] != timeout_count
        if status == 0 and (not stalled or "may stall\n" in on_rings):
            break
        assert status == 0 or (status == EXIT_UNEXPECTED and (stalled or slow)), on_rings
        warnings.warn(f"{case} is retried after:\n{on_rings}")
    else:
        pytest.fail(f"no attempt passed with its rings left open:\n{on_rings}")
    assert on_rings == on_sockets
    if "attached\n" in on_rings:
        wait_until(
            lambda: get_ring_counters(pair)[0] > ring_bytes, "the proxy to count bytes on rings"
        )


@pytest.fixture(scope="module")
def shared_pair(tmp_path_factory):
    """One pair, shared by the cases that do not stop or reconfigure a proxy."""
    directory, proxies = tmp_path_factory.mktemp("calls"), []

    def spawn_proxy(name, config, start):
        proxies.append(Proxy(directory, name, config))
        return proxies[-1]

    try:
        # Too small for 1 MiB rings: the cases that fill a ring assume 256 KiB.
        yield Pair(spawn_proxy, allocate_address(), both={"max_buffered": "8M"})
    finally:
        for proxy in proxies:
            proxy.begin_teardown()
        errors = [(proxy.finish_teardown(), proxy.log) for proxy in proxies]
    assert [error for error in errors if error[0]] == []


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("case", list_cases("io", "unintercepted_calls"))
def test_io_as_client_and_as_server(shared_pair, case, side):
    compare_transcripts(shared_pair, case, side)


@pytest.mark.parametrize(
    "case",
    list_cases("kernel_fallback", "descriptors", "descriptor_limit", "processes", "transfers"),
)
def test_kernel_fallback_descriptors_and_processes(shared_pair, case):
    compare_transcripts(shared_pair, case, "dialled")


@pytest.mark.parametrize("yield_setting", ["0", "1"], ids=["sleeping", "yielding"])
@pytest.mark.parametrize(
    "case",
    list_cases(
        "epoll",
        "blocking_calls",
        "signals",
        "close_semantics",
        "aborted_calls",
        "caller_arrays",
        "polling",
    ),
)
def test_blocking_and_readiness_calls(shared_pair, case, yield_setting):
    compare_transcripts(
        shared_pair, case, SIDES[int(yield_setting)], env={"SIDELANE_YIELD": yield_setting}
    )


def test_one_wait_covers_several_workers(make_pair):
    pair = make_pair(allocate_address(), "shm", workers=2)
    for side in SIDES:
        compare_transcripts(pair, "small_event_array_starves_no_item", side)
        compare_transcripts(pair, "one_shot_item_goes_to_one_thread", side)
        compare_transcripts(pair, "poll_mixes_rings_with_other_descriptors", side)


def test_io_uring_can_be_allowed(shared_pair):
    case = "io_uring_is_refused_unless_allowed"
    compare_transcripts(shared_pair, case, "dialled", env={"SIDELANE_IO_URING": "1"})


def run_proxy_failure_case(make_pair, case, env):
    """Returns the transcript. Each attempt needs new proxies; compare_transcripts() explains the
    retries."""
    for _ in range(MAX_ATTEMPTS):
        pair = make_pair(allocate_address())
        started = time.monotonic()
        arguments = (case, pair.address, pair.backend, "dialled", pair.ingress.pid, env)
        status, transcript = run_case(*arguments)
        slow = time.monotonic() - started >= CONTROL_TIMEOUT
        if case.startswith("killed"):
            pair.ingress.kill()
        if status != EXIT_UNEXPECTED or not slow:
            break
    assert status == 0, f"with {env}:\n{transcript}"
    return transcript


@pytest.mark.parametrize("case", list_cases("proxy_failure"))
def test_proxy_failure(make_pair, case):
    assert run_proxy_failure_case(make_pair, case, None) == run_proxy_failure_case(
        make_pair, case, make_preload_env()
    )


def require_ipv6():
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError:
        skip_or_fail("there is no IPv6 on the loopback interface")


def test_ipv6(make_pair):
    require_ipv6()
    pair = make_pair(allocate_address("[::1]"), route={"listen": allocate_address("[::1]")})
    for side in SIDES:
        compare_transcripts(pair, "socket_queries_are_unchanged", side)
        compare_transcripts(pair, "child_io_preserves_data_in_flight", side)


@pytest.mark.parametrize("side", SIDES)
def test_ipv4_on_an_ipv6_socket(shared_pair, side):
    require_ipv6()
    route, backend = (
        address.replace("127.0.0.1", "[::ffff:127.0.0.1]")
        for address in (shared_pair.address, shared_pair.backend)
    )
    for case in ("socket_queries_are_unchanged", "child_io_preserves_data_in_flight"):
        compare_transcripts(shared_pair, case, side, route=route, backend=backend)


SOCKET_ONLY_CASE = "busy_connection_stays_on_its_socket"


def test_with_rings_off(make_pair):
    pair = make_pair(allocate_address(), both={"rings": "off"})
    for side in SIDES:
        compare_transcripts(pair, SOCKET_ONLY_CASE, side)
    assert get_ring_counters(pair) == (0, 0)


def compare_without_proxy(address, side):
    baseline = run_case(SOCKET_ONLY_CASE, address, address, side)
    assert baseline[0] == 0, baseline[1]
    assert run_case(SOCKET_ONLY_CASE, address, address, side, env=make_preload_env()) == baseline


@pytest.mark.parametrize("side", SIDES)
def test_with_no_proxy(side):
    compare_without_proxy(allocate_address(), side)


def test_proxy_with_other_abi_version_is_ignored(close_at_teardown):
    port, requests = allocate_port(), []
    control_listener = close_at_teardown(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    control_listener.bind(f"\0sidelane/route/{port}/0")
    control_listener.listen()

    def reply_with_other_version():
        with contextlib.suppress(OSError):
            while True:
                with control_listener.accept()[0] as connection:
                    requests.append(connection.recv(4096))
                    connection.send(b"\xff" * 4 + bytes(60))

    thread = threading.Thread(target=reply_with_other_version)
    thread.start()
    try:
        compare_without_proxy(f"127.0.0.1:{port}", "dialled")
    finally:
        control_listener.shutdown(socket.SHUT_RDWR)
        thread.join()
    assert requests


def test_sidelane_debug_enables_logging(shared_pair):
    result = subprocess.run(
        [PROGRAM, "fallback_on_dup", shared_pair.address, shared_pair.backend, "dialled", "0"],
        env=make_preload_env(SIDELANE_DEBUG="1"),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert re.search(r"^sidelane\[\d+\]: descriptor \d+ is on rings", result.stderr, re.MULTILINE)


def run_tool(tool, *arguments):
    return subprocess.check_output([require_program(tool), *arguments], text=True)


def get_exported_symbols(path):
    lines = run_tool("nm", "--dynamic", "--defined-only", path).splitlines()
    return {name.partition("@")[0] for _, kind, name in map(str.split, lines) if kind != "A"}


def test_library_needs_only_libc():
    assert re.findall(r"NEEDED.*\[(.*)\]", run_tool("readelf", "-d", LIBRARY)) == ["libc.so.6"]


def test_library_exports_only_intercepted_functions():
    source = "".join(path.read_text() for path in (ROOT / "preload/intercept").glob("wrap_*.c"))
    wrapped = set(re.findall(r"^WRAP(?:_ALIAS\(|\([^,]+, )(?:old_)?(\w+)", source, re.MULTILINE))
    libc = re.search(r"libc\.so\.6 => (\S+)", run_tool("ldd", LIBRARY))[1]
    assert get_exported_symbols(LIBRARY) == wrapped | {"__asan_default_options"}
    assert wrapped - get_exported_symbols(libc) == {"__gmon_start__"}
