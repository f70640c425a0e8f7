"""Measures the cost of 1,000 idle links, now and in the last release: bench/run --links

One proxy connects to the other at 1,000 addresses in 127.0.0.0/8. Both run in a private network
namespace, since the responder listens on all addresses.
"""
import contextlib
import itertools
import random
import statistics
import time
from typing import Iterator, NamedTuple

import backends
from configurations import CONFIGS, SECRET, Hop, ProxyChain, Traffic
from host import wait_until
from report import format_number, format_table
from thresholds import format_result
from topologies import Topology, allocate_port, run_server
from workloads import CPU_METRIC, measure_requests

FEW_LINKS, MANY_LINKS = 10, 1000
SETTLE_SECONDS, IDLE_SECONDS = 5, 7.5  # until links are dormant; one heartbeat
TRANSPORTS = ["shm", "tcp"]


class Threshold(NamedTuple):
    title: str
    maximum: float


CPU_PERCENT = Threshold("1,000 idle links: % of a core", 1)
RESIDENT = Threshold("the same: MiB resident", 24)
RATIO = Threshold("CPU per request, 1,000 links over 10", 1.3)


def format_config(hop: Hop, transport: str, links: int) -> str:
    """The first link carries the load. The others belong to unused routes."""
    hop.admin = f"127.0.0.1:{allocate_port()}"
    lines = ["[proxy]", f"admin = {hop.admin}", f"secret_file = {hop.host.write('secret', SECRET)}"]
    lines += ["transport = tcp"] * (transport == "tcp")
    if not hop.is_ingress:
        lines += [f"listen = {hop.listen}", "[service app]", f"backend = {hop.target}"]
        return "\n".join(lines)
    port = hop.target.rpartition(":")[2]
    peers = [f"127.1.{index // 250}.{index % 250 + 1}:{port}" for index in range(links)]
    lines += ["[route app]", f"listen = {hop.listen}", f"peer = {peers[0]}"]
    for start in range(1, links, 8):
        lines += [f"[route idle{start}]", f"listen = 127.0.0.1:{allocate_port()}", "service = app"]
        lines += [f"peer = {', '.join(itertools.islice(peers, start, start + 8))}"]
    return "\n".join(lines)


@contextlib.contextmanager
def start_linked_chain(
    topology: Topology, program: str, transport: str, links: int
) -> Iterator[ProxyChain]:
    config, traffic = CONFIGS["sidelane"], Traffic(backends.start_echo)
    backend, peer = f"127.0.0.1:{allocate_port()}", f"0.0.0.0:{allocate_port()}"
    remote = Hop(topology, topology.server, peer, backend, traffic, is_ingress=False)
    local = Hop(
        topology, topology.client, f"127.0.0.1:{allocate_port()}", peer, traffic, is_ingress=True
    )

    def are_links_up() -> bool:
        used = [link["transport"] for link in local.host.get_status(local.admin)["links"]]
        time.sleep(0.2)
        return used.count(transport) == links

    with contextlib.ExitStack() as stack:
        stack.enter_context(
            traffic.backend(topology, backend, config.get_launcher(topology, "backend"))
        )
        for hop in (remote, local):
            path = hop.host.write(f"{hop.is_ingress}.ini", format_config(hop, transport, links))
            hop.pid = stack.enter_context(run_server(hop.host, f"{program} run {path}", hop.listen))
        wait_until(are_links_up, f"{links} links over {transport}")
        yield ProxyChain(topology, config, local.listen, [local, remote])


def measure_program(
    topology: Topology, program: str, transport: str, rounds: int, seconds: float
) -> dict[Threshold, float]:
    with start_linked_chain(topology, program, transport, MANY_LINKS) as many:
        time.sleep(SETTLE_SECONDS)
        before = [hop.get_cpu_seconds() for hop in many.hops]
        time.sleep(IDLE_SECONDS)
        cpu = max(hop.get_cpu_seconds() - start for hop, start in zip(many.hops, before))
        resident = max(hop.get_resident_bytes() for hop in many.hops)

        ratios = []
        with start_linked_chain(topology, program, transport, FEW_LINKS) as few:
            rng = random.Random(transport)
            for _ in range(rounds):
                pairs = rng.sample([(FEW_LINKS, few), (MANY_LINKS, many)], 2)
                costs = {
                    links: measure_requests(chain, seconds)[CPU_METRIC] for links, chain in pairs
                }
                ratios.append(costs[MANY_LINKS] / costs[FEW_LINKS])
    return {
        CPU_PERCENT: 100 * cpu / IDLE_SECONDS,
        RESIDENT: resident / 2**20,
        RATIO: statistics.median(ratios),
    }


def measure_release(
    topology: Topology, transport: str, rounds: int, seconds: float
) -> dict[Threshold, str]:
    measurements = measure_program(topology, topology.release, transport, rounds, seconds)
    return {threshold: format_number(value) for threshold, value in measurements.items()}


def format_tables(topology: Topology, rounds: int, seconds: float) -> str:
    rows = []
    for transport in TRANSPORTS:
        current = measure_program(
            topology, f"{topology.bin_directory}/sidelane", transport, rounds, seconds
        )
        release = measure_release(topology, transport, rounds, seconds)
        rows += [
            [
                threshold.title,
                f"`{transport}`",
                f"≤ {threshold.maximum:g}",
                format_number(value),
                release[threshold],
            ]
            + [format_result(value <= threshold.maximum)]
            for threshold, value in current.items()
        ]
    return format_table(["threshold", "on", "bound", "measured", "the release", "result"], rows)
