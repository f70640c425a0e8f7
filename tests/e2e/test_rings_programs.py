"""Unmodified servers and clients exchange verified traffic over rings."""
import shutil
import sys
from pathlib import Path

import pytest

from harness import (
    SIDELANE,
    Pair,
    allocate_address,
    connect,
    make_payload,
    read_exactly,
    require_program,
    require_root,
    wait_until,
)
from harness.application import ECHO_PROGRAM, Daemon, get_setpriv_prefix, run_and_get_output
from harness.ports import get_port
from harness.postgres import Postgres
from harness.rings import EXEC_PREFIX, LIBRARY, get_status_getters, wait_for_ring_traffic

PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture
def start_daemon(close_at_teardown):
    return lambda *arguments, **options: close_at_teardown(Daemon(*arguments, **options))


@pytest.fixture
def start_echo_server(start_daemon):
    def start_echo_server(*program, **options):
        address = allocate_address()
        return start_daemon(address, *program, "serve", get_port(address), **options)

    return start_echo_server


def make_echo_client(proxies, *program, **options):
    def run_client():
        assert (
            run_and_get_output(*program, "call", get_port(proxies.address), **options)
            == "checked\n"
        )

    return run_client


def test_redis_also_while_it_forks_to_save(start_daemon, make_pair, tmp_path):
    address = allocate_address()
    options = ["--bind", "127.0.0.1", "--port", get_port(address), "--dir", tmp_path, "--save", ""]
    server = start_daemon(address, *EXEC_PREFIX, require_program("redis-server"), *options)
    proxies = make_pair(server, "shm")
    route = ["-p", get_port(proxies.address)]
    cli = [*EXEC_PREFIX, require_program("redis-cli"), *route]

    def increment_counter():
        benchmark = [require_program("redis-benchmark"), *route, "-c", 20, "-n", 10000]
        run_and_get_output(*EXEC_PREFIX, *benchmark, "incr", "counter")
        assert run_and_get_output(*cli, "getdel", "counter") == "10000\n"

    def store_and_fetch_across_a_save():
        wait_until(
            lambda: "rdb_bgsave_in_progress:0" in run_and_get_output(*cli, "info", "persistence")
        )
        values = [make_payload(1000, seed).hex() for seed in range(300)]
        stores = [f"set {key} {value}" for key, value in enumerate(values)]
        fetches = [f"get {key}" for key in range(len(values))]
        replies = run_and_get_output(
            *cli, input="\n".join([*stores, "bgsave", *fetches])
        ).splitlines()
        assert replies == ["OK"] * len(values) + ["Background saving started", *values]

    wait_for_ring_traffic(increment_counter, *get_status_getters(proxies))
    # Half of the bytes come after the fork.
    wait_for_ring_traffic(
        store_and_fetch_across_a_save, *get_status_getters(proxies), min_fraction=0.8
    )
    wait_until((tmp_path / "dump.rdb").exists, "the child to save")


def test_memcached(start_daemon, make_pair, close_at_teardown):
    address = allocate_address()
    server = start_daemon(
        address, *EXEC_PREFIX, require_program("memcached"), "-u", "nobody", "-l", address
    )
    proxies = make_pair(server, "shm")
    clients = [
        close_at_teardown(connect(proxies.address)) for _ in range(6)
    ]  # more than it has threads

    def store_and_fetch():
        for key in range(600):
            value, client = make_payload(1 + key * 37, key), clients[key % len(clients)]
            client.sendall(b"set %d 0 0 %d\r\n%s\r\nget %d\r\n" % (key, len(value), value, key))
            expected = b"STORED\r\nVALUE %d 0 %d\r\n%s\r\nEND\r\n" % (key, len(value), value)
            assert read_exactly(client, len(expected)) == expected

    wait_for_ring_traffic(store_and_fetch, proxies.egress.get_service)


@pytest.fixture
def start_nginx(start_daemon, world_readable_path):
    """start_nginx(http) starts nginx with two workers. LISTEN in `http` becomes its address."""

    def start_nginx(http):
        address = allocate_address()
        directories = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        config = world_readable_path / f"{get_port(address)}.conf"
        config.write_text(
            f"daemon off; worker_processes 2; pid {config}.pid; events {{}} http {{ access_log off;"
            + "".join(f"{name}_temp_path {world_readable_path}/{name};" for name in directories)
            + http.replace("LISTEN", address)
            + "}"
        )
        return start_daemon(
            address, *EXEC_PREFIX, require_program("nginx"), "-e", "stderr", "-c", config
        )

    return start_nginx


@pytest.fixture
def download_files(world_readable_path):
    """download_files(address) fetches and checks a set of files with curl, on one connection."""
    files = [make_payload(size, size) for size in [*range(100, 200000, 2000), 1 << 20]]
    for index, content in enumerate(files):
        (world_readable_path / str(index)).write_bytes(content)

    def fetch_and_check(address):
        curl = [require_program("curl"), "-qsSf", "--noproxy", "*"]
        urls = f"http://{address}/[0-{len(files) - 1}]"
        assert run_and_get_output(*EXEC_PREFIX, *curl, urls, text=False) == b"".join(files)

    return fetch_and_check


def test_nginx_with_sendfile_to_curl_and_to_another_nginx(
    start_nginx, download_files, make_pair, world_readable_path
):
    server = start_nginx(
        f"sendfile on; tcp_nopush on; server {{ listen LISTEN; root {world_readable_path}; }}"
    )
    proxies = make_pair(server, "shm")
    wait_for_ring_traffic(lambda: download_files(proxies.address), *get_status_getters(proxies))

    frontend = start_nginx(
        f"upstream route {{ server {proxies.address}; keepalive 4; }} server {{ listen LISTEN;"
        "location / { proxy_pass http://route; proxy_http_version 1.1;"
        "proxy_set_header Connection ''; } }"
    )
    wait_for_ring_traffic(lambda: download_files(frontend.address), *get_status_getters(proxies))


def test_http2_between_nghttpd_and_its_client_over_ipv6(start_daemon, make_pair, tmp_path):
    content, address = make_payload(4 << 20), allocate_address("[::1]")
    (tmp_path / "file").write_bytes(content)
    options = ["--no-tls", "-d", tmp_path, "-a", "::1", get_port(address)]
    server = start_daemon(address, *EXEC_PREFIX, require_program("nghttpd"), *options)
    proxies = make_pair(
        server, "shm", route={"protocol": "http2", "listen": allocate_address("[::1]")}
    )

    def fetch_and_check():
        url = f"http://{proxies.address}/file"
        assert (
            run_and_get_output(*EXEC_PREFIX, require_program("nghttp"), url, text=False) == content
        )

    wait_for_ring_traffic(fetch_and_check, *get_status_getters(proxies))


@pytest.fixture
def world_readable_exec(world_readable_path):
    """Like EXEC_PREFIX, but in a directory that other users can read."""
    shutil.copy(LIBRARY, world_readable_path)
    return [shutil.copy(SIDELANE, world_readable_path), *EXEC_PREFIX[1:]]


def test_postgresql(close_at_teardown, make_pair, world_readable_path, world_readable_exec):
    server = close_at_teardown(Postgres(world_readable_path, world_readable_exec))
    proxies = make_pair(server, "shm")
    programs, database = server.bin_directory, server.wait_until_ready(proxies.address)

    def run_psql(script):
        return run_and_get_output(*EXEC_PREFIX, programs / "psql", "-XAtq", database, input=script)

    def run_transactions():
        run_psql("drop table if exists counter; create table counter as select 0 as n;")
        script = "update counter set n = n + 1;"
        options = ["-n", "-c", 4, "-j", 2, "-t", 300, "-f", "-", database]
        run_and_get_output(*EXEC_PREFIX, programs / "pgbench", *options, input=script)
        assert run_psql("select n from counter") == "1200\n"

    def run_queries():
        values = [make_payload(10 * seed + 1, seed).hex() for seed in range(300)]
        assert run_psql("".join(f"select '{value}';\n" for value in values)).split() == values

    wait_for_ring_traffic(run_transactions, *get_status_getters(proxies))
    wait_for_ring_traffic(run_queries, *get_status_getters(proxies))


@pytest.fixture(params=["asyncio", "node", "java"])
def runtime(request, tmp_path):
    if request.param == "java":
        run_and_get_output(require_program("javac"), "-d", tmp_path, PROGRAMS / "Echo.java")
        return [require_program("java"), "-XX:-UsePerfData", "-cp", tmp_path, "Echo"]
    return (
        ECHO_PROGRAM
        if request.param == "asyncio"
        else [require_program("node"), PROGRAMS / "echo.js"]
    )


def test_runtime_as_client_and_server(start_echo_server, make_pair, runtime):
    proxies = make_pair(start_echo_server(*EXEC_PREFIX, *runtime), "shm")
    wait_for_ring_traffic(
        make_echo_client(proxies, *EXEC_PREFIX, *runtime), *get_status_getters(proxies)
    )


@pytest.mark.parametrize("side", ["client", "server"])
def test_library_can_be_preloaded_on_one_side_only(start_echo_server, make_pair, side):
    client, server = (EXEC_PREFIX, []) if side == "client" else ([], EXEC_PREFIX)
    proxies = make_pair(start_echo_server(*server, *ECHO_PROGRAM), "shm")
    get_ring_side_status, get_socket_side_status = get_status_getters(proxies)[
        :: 1 if side == "client" else -1
    ]
    wait_for_ring_traffic(make_echo_client(proxies, *client, *ECHO_PROGRAM), get_ring_side_status)
    assert get_socket_side_status()["ring_bytes"] == 0


def test_application_may_be_another_user_in_another_container(
    start_echo_server, spawn_proxy, world_readable_path
):
    """As in a pod, the application shares only the network namespace with its proxy."""
    require_root("create namespaces")

    def make_container_command(uid):
        """Passes the script as text and the library as descriptor 3, since tmpfs hides both."""
        setpriv = " ".join(get_setpriv_prefix(uid))
        script = f"""
            exec 3<"$0"
            for directory in /tmp /run /dev/shm {world_readable_path.parent}; do
                mount -t tmpfs none $directory
            done
            cat <&3 >/run/library.so
            exec env -C / LD_PRELOAD=/run/library.so {setpriv} "$@" 3<&-"""
        namespaces = ["unshare", "--mount-proc", "--pid", "--ipc", "--uts", "--kill-child"]
        python = [sys.executable, "-c", ECHO_PROGRAM[1].read_text()]
        return [*namespaces, "sh", "-ec", script, LIBRARY, *python]

    def spawn_unprivileged(name, config, **options):
        return spawn_proxy(
            name, config, prefix=get_setpriv_prefix(4241), directory=world_readable_path, **options
        )

    proxies = Pair(
        spawn_unprivileged, start_echo_server(*make_container_command(4242)), start=False
    )
    proxies.start(shutil.copy(SIDELANE, world_readable_path))
    wait_for_ring_traffic(
        make_echo_client(proxies, *make_container_command(4243)), *get_status_getters(proxies)
    )
