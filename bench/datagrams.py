"""On Soft-RoCE: compares datagram and connected queue pairs, and runs 1,000 links within 8 MiB."""
import contextlib
import datetime
import re
import statistics
import time
from typing import Any, Callable, Iterator, NamedTuple

import backends
from configurations import (
    SECRET,
    Configuration,
    ProxyChain,
    Traffic,
    configure_sidelane,
    start_chain,
)
from host import Host, HostError, wait_until
from lab import UNPRIVILEGED_PREFIX
from report import format_number, format_ratio, format_table
from thresholds import format_result
from topologies import Topology, allocate_port, run_server
from workloads import run_load_generator

LINK_COUNT = 1000
SUBNET = "198.18.0.0/22"  # reserved for benchmarks by RFC 2544
ADDRESSES = [f"198.18.{n // 250}.{n % 250 + 1}" for n in range(LINK_COUNT)]
KINDS = ("connected", "datagram")


class Comparison(NamedTuple):
    connected: float
    datagram: float
    ratio: float

    def __str__(self) -> str:
        values = f"{format_number(self.datagram)} against {format_number(self.connected)}"
        return f"{format_ratio(self.ratio)} ({values})"


@contextlib.contextmanager
def inject_packet_loss(topology: Topology, percent: int) -> Iterator[None]:
    hosts = [topology.client, topology.server]
    for host in hosts:
        host.run(f"tc qdisc add dev eth1 root netem loss {percent}%")
    try:
        yield
    finally:
        for host in hosts:
            host.run("tc qdisc del dev eth1 root")


def measure_alternately(
    chains: list[ProxyChain], rounds: int, measure: Callable[[ProxyChain], float]
) -> Comparison:
    """The guests' speed drifts, so each ratio compares two consecutive measurements."""
    pairs = []
    for round_index in range(rounds):
        order = 1 if round_index % 2 else -1
        pairs.append([measure(chain) for chain in chains[::order]][::order])
    connected, datagram = (statistics.median(column) for column in zip(*pairs))
    return Comparison(connected, datagram, statistics.median(new / old for old, new in pairs))


def compare_queue_pair_types(topology: Topology, rounds: int, seconds: float) -> list[list[str]]:
    def measure_rate(chain: ProxyChain) -> float:
        result = run_load_generator(chain, "requests", seconds, 64)
        return float(result["requests"] / result["seconds"])

    def measure_p99_ms(chain: ProxyChain) -> float:
        return float(run_load_generator(chain, "requests", seconds, 64)["p99_ns"] / 1e6)

    with contextlib.ExitStack() as stack:
        chains = []
        for kind in KINDS:
            config = Configuration(
                kind, configure_sidelane(rdma=f"queue_pairs = {kind}", encrypt=True)
            )
            chains.append(
                stack.enter_context(start_chain(topology, config, Traffic(backends.start_echo)))
            )
        rates = measure_alternately(chains, rounds, measure_rate)
        with inject_packet_loss(topology, 1):
            tails = measure_alternately(chains, 2 * rounds, measure_p99_ms)
    return [
        ["64 connections, requests/s: datagrams against connected", "≥ 0.8×", str(rates)]
        + [format_result(rates.ratio >= 0.8)],
        ["the same with 1% loss each way: p99 in ms", "≤ 1×", str(tails)]
        + [format_result(tails.ratio <= 1)],
    ]


@contextlib.contextmanager
def run_proxy(topology: Topology, host: Host, listen: str, lines: list[str]) -> Iterator[str]:
    """Runs a proxy with the ini `lines`, and yields its admin address."""
    admin = f"127.0.0.1:{allocate_port()}"
    head = ["[proxy]", f"admin = {admin}", f"secret_file = {host.write('secret', SECRET)}"]
    path = host.write("many-links.ini", "\n".join(head + lines))
    with run_server(
        host, f"{UNPRIVILEGED_PREFIX} {topology.bin_directory}/sidelane run {path}", listen
    ):
        yield admin


def get_rdma_links(host: Host, admin: str) -> list[dict[str, Any]]:
    return [link for link in host.get_status(admin)["links"] if link["transport"] == "rdma"]


def wait_for_links(topology: Topology, admin: str) -> int:
    """Returns the number of links on rdma once all are up or the count stalls for 60 s."""
    max_count, last_increase = 0, time.monotonic()
    while max_count < LINK_COUNT and time.monotonic() - last_increase < 60:
        time.sleep(10)  # /status with 1,000 links is expensive in a guest
        with contextlib.suppress(HostError):
            if (count := len(get_rdma_links(topology.client, admin))) > max_count:
                max_count, last_increase = count, time.monotonic()
    return max_count


def measure_upgrade_seconds(topology: Topology, address: str) -> float:
    """Returns the seconds from the start of a bulk stream until its link has a connected queue
    pair, or 0 if that link already had one."""
    client, log = topology.client, f"{address.rpartition(':')[2]}.log"
    log_offset = len(client.read(log))
    start = client.run(
        f"date +%s.%N; {topology.bin_directory}/bench-load bulk {address} 3 0"
    ).split()[0]
    moves = re.findall(
        r"^(\S+)Z info: link .*: moved to rdma$", client.read(log)[log_offset:], re.M
    )
    if not moves:
        return 0
    return datetime.datetime.fromisoformat(f"{moves[0]}+00:00").timestamp() - float(start)


def measure_many_links(topology: Topology, rounds: int) -> list[list[str]]:
    client, server = topology.client, topology.server
    port = allocate_port()
    backend = f"127.0.0.1:{allocate_port()}"
    address = f"127.0.0.1:{allocate_port()}"
    server.run(f"ip route add local {SUBNET} dev lo")
    client.run(f"ip route add {SUBNET} via {server.address}")
    peers = ", ".join(f"{peer}:{port}" for peer in ADDRESSES)
    egress_lines = [f"listen = 0.0.0.0:{port}", "[service app]", f"backend = {backend}"]
    ingress_lines = ["[route app]", f"listen = {address}", f"peer = {peers}"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            backends.start_echo(
                topology, backend, Configuration("").get_launcher(topology, "backend")
            )
        )
        stack.enter_context(run_proxy(topology, server, f":{port}", egress_lines))
        start_time = time.monotonic()
        count = wait_for_links(
            topology, stack.enter_context(run_proxy(topology, client, address, ingress_lines))
        )
        elapsed = time.monotonic() - start_time
        delays = [
            wait_until(lambda: measure_upgrade_seconds(topology, address), "a link to move")
            for _ in range(rounds)
        ]
    median_delay = statistics.median(delays)
    return [
        [
            "links on RDMA within 8 MiB, as a user without privileges",
            f"{LINK_COUNT:,}",
            f"{count:,}, after {elapsed:.0f} s",
            format_result(count == LINK_COUNT),
        ],
        [
            "seconds until a link with bulk traffic has a connected queue pair",
            "≤ 1",
            f"{median_delay:.2f}; at most {max(delays):.2f}",
            format_result(median_delay <= 1),
        ],
    ]


def format_tables(topology: Topology, rounds: int, seconds: float) -> Iterator[str]:
    heading = ["threshold", "bound", "measured", "result"]
    yield format_table(heading, compare_queue_pair_types(topology, rounds, seconds))
    yield format_table(heading, measure_many_links(topology, rounds))
