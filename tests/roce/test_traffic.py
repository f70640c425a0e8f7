"""Real services over real verbs, with `transport = rdma` and an unprivileged user."""
import contextlib
import glob
import os
import re
import shutil
import subprocess
import tempfile

import pytest

from harness import PLAIN_SIDELANE, ROOT, skip_or_fail
from host import wait_until
from lab import UNPRIVILEGED_PREFIX, get_tx_bytes

FIFTY_MB = 50_000_000
UNENCRYPTED = {"encrypt": "off"}
SHARDS_BY_WORKERS = "-k '1w and rdma'", "-k '2w and rdma'"
SHARDS_BY_HALF = "-k '2w and rdma' --half=0", "-k '2w and rdma' --half=1"


@contextlib.contextmanager
def run_server(guest, command, port):
    pid = guest.start(command, f"server{port}.log")
    try:
        guest.wait_until_listening(port)
        yield
    finally:
        guest.stop(pid)


@contextlib.contextmanager
def assert_sent_over_rdma(pair, size, tcp_share=0.01):
    """Asserts that each guest sends over `size` bytes on the RDMA interface during the block, and
    less than `tcp_share` of that on the TCP interface."""

    def read_tx_counters():
        return [
            get_tx_bytes(guest, interface)
            for interface in ("eth1", "eth0")
            for guest in (pair.client, pair.server)
        ]

    before = read_tx_counters()
    yield
    sent = [after - start for start, after in zip(before, read_tx_counters())]
    assert min(sent[:2]) > size and max(sent[2:]) < size * tcp_share


def check_transfer(pair, size=FIFTY_MB):
    with assert_sent_over_rdma(pair, size):
        pair.transfer_bytes(size)


def run_pytest_in_guests(
    guests, bytecode_cache, arguments, shards=SHARDS_BY_WORKERS, queue_pairs=""
):
    """Each guest runs one of `shards` against its own device."""
    log = "pytest.log"
    for guest in guests:
        guest.write(log, "")
    pids = [
        guest.start(
            f"env -C {ROOT} SIDELANE={PLAIN_SIDELANE} SIDELANE_TEST_EMULATED=1 CI=true "
            "SIDELANE_TEST_DEADLINE=90 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "
            f"SIDELANE_TEST_QUEUE_PAIRS={queue_pairs} PYTHONPYCACHEPREFIX={bytecode_cache} "
            f"python3 -m pytest -q --durations=5 --transports=rdma {shard} {arguments}",
            log,
        )
        for guest, shard in zip(guests, shards)
    ]
    statuses = [guest.stop(pid, 0, 600) for guest, pid in zip(guests, pids)]
    outputs = [guest.read(log) for guest in guests]
    print(*outputs)
    passed = sum(int(count) for count in re.findall(r"\b(\d+) passed", "".join(outputs)))
    assert statuses == [0, 0] and passed >= (20 if shards == SHARDS_BY_WORKERS else 10)


def test_transfer_registers_and_releases_bulk_buffer(start_roce_pair):
    pair = start_roce_pair(both=UNENCRYPTED)
    idle = pair.egress.get_status()["pinned_bytes"]
    assert idle * 16 <= pair.egress.get_status()["pinned_limit_bytes"] == 8 << 20
    assert [link["fabric"] for link in pair.egress.get_status()["links"]] == ["roce"]
    check_transfer(pair)
    assert all(proxy.sum_link_counter("bulk_bytes") > 0 for proxy in pair.proxies)
    wait_until(lambda: pair.egress.get_status()["pinned_bytes"] == idle, "pinned_bytes to shrink")


def test_transfer_with_one_percent_loss(start_roce_pair):
    pair = start_roce_pair(both=UNENCRYPTED, rdma={"ack_timeout": "100ms"})
    for guest in (pair.client, pair.server):
        guest.run("tc qdisc add dev eth1 root netem loss 1%")
    check_transfer(pair)
    assert not re.search(r"dropped 0\b", pair.client.run("tc -s qdisc show dev eth1"))


def test_transfer_with_unequal_mtus_and_sends_only(start_roce_pair, guests):
    guests[1].run("ip link set eth1 mtu 2200")
    pair = start_roce_pair(both=UNENCRYPTED, rdma={"bulk": "off"})
    check_transfer(pair)
    assert pair.ingress.sum_link_counter("bulk_bytes") == 0


def test_encrypted_transfer_with_forced_rekeys_and_two_workers(start_roce_pair):
    pair = start_roce_pair(workers=2, both={"rekey_after": "64K"})
    pair.transfer_bytes(FIFTY_MB // 10)
    assert pair.ingress.sum_link_counter("rekeys") > 100
    assert pair.ingress.sum_link_counter("failovers") == 0


def test_redis_benchmark(start_roce_pair, guests):
    command = "redis-server --bind 127.0.0.1 --port 6379 --protected-mode no --save ''"
    with run_server(guests[1], command, 6379):
        pair = start_roce_pair(backend=6379)
        output = pair.client.run(f"redis-benchmark -p {pair.port} -c 50 -n 2000 -t set,incr -q")
        assert output.count("requests per second") == 2
        assert pair.client.run(f"redis-cli -p {pair.port} get counter:__rand_int__") == "2000\n"


@pytest.fixture
def postgres(guests):
    """Yields PostgreSQL's bin directory. initdb runs on the host, where it is fast."""
    bin_directory = max(glob.glob("/usr/lib/postgresql/*/bin"), default=None) or skip_or_fail(
        "no PostgreSQL"
    )
    server, directory = guests[1], tempfile.mkdtemp()
    os.chmod(directory, 0o777)
    subprocess.run(
        [
            *(UNPRIVILEGED_PREFIX.split() if os.geteuid() == 0 else []),
            f"{bin_directory}/initdb",
            "-N",
            "-A",
            "trust",
            "-U",
            "postgres",
            "--no-locale",
            "--wal-segsize=1",
            f"{directory}/data",
        ],
        check=True,
        capture_output=True,
        cwd="/",
    )
    subprocess.run(["tar", "-C", directory, "-cf", f"{directory}/data.tar", "data"], check=True)
    server.run(f"tar -C /run -xf {directory}/data.tar; chown -R 65534 /run/data")
    server.run("echo host all postgres samehost trust >>/run/data/pg_hba.conf")
    shutil.rmtree(directory)
    with run_server(
        server,
        f"{UNPRIVILEGED_PREFIX} {bin_directory}/postgres -D /run/data -F -k '' -c jit=off",
        5432,
    ):
        wait_until(lambda: server.run(f"{bin_directory}/pg_isready -h 127.0.0.1"), "PostgreSQL")
        yield bin_directory


def test_pgbench(start_roce_pair, postgres):
    pair = start_roce_pair(backend=5432)
    pgbench = f"PGDATABASE=postgres {postgres}/pgbench -h 127.0.0.1 -p {pair.port} -U postgres"
    pair.client.run(f"{pgbench} -i -q -I dtgp", 300)
    assert "processed: 200/200" in pair.client.run(f"{pgbench} -n -c 4 -t 50", 300)


@pytest.mark.parametrize("encrypt, visible", [("on", False), ("off", True)])
def test_payload_is_visible_in_capture_only_without_encryption(start_roce_pair, encrypt, visible):
    pair = start_roce_pair(both={"encrypt": encrypt})
    client, capture = pair.client, f"{pair.client.directory}/{encrypt}.pcap"
    tcpdump_pid = client.start(
        f"tcpdump -Z root --immediate-mode -i eth1 -w {capture} udp port 4791", f"{encrypt}.log"
    )
    wait_until(lambda: "listening" in client.read(f"{encrypt}.log"), "tcpdump to start")
    assert client.run(f"yes MARKER | head -200 | socat -t 30 - TCP:127.0.0.1:{pair.port}") == (
        "MARKER\n" * 200
    )
    wait_until(
        lambda: int(client.run(f"stat -c %s {capture}")) > 8000 or pair.transfer_bytes(20000),
        "packets",
    )
    client.stop(tcpdump_pid)
    assert ("MARKER" in client.read(capture)) == visible


@pytest.mark.parametrize("mode", ["", "--rings"], ids=["sockets", "rings"])
def test_stream_and_failover_tests_pass_on_rdma(guests, bytecode_cache, mode):
    run_pytest_in_guests(
        guests, bytecode_cache, f"{mode} tests/e2e/test_streams.py tests/e2e/test_failover.py"
    )
