"""Compares Sidelane with direct TCP and other proxy pairs, and prints medians as Markdown.

By default it measures every workload in every local topology, which takes about 15 minutes. One row
takes seconds: bench/run --works redis-get --subjects direct rings --rounds 3
"""
import argparse
import collections
import contextlib
import math
import os
import random
import subprocess
import sys
from pathlib import Path
from typing import Optional

import datagrams
import links
import matrix
import report
import thresholds
import topologies
from chart import draw_chart
from configurations import CONFIGS, RELEASED, start_chain
from host import ROOT, HostError
from results import Results, Rounds
from workloads import WORKLOADS, measure_ib_send_bw

TOPOLOGIES = {
    "loopback": topologies.open_loopback,
    "pods": topologies.open_pods,
    "busy": topologies.open_busy_loopback,
    "quota": topologies.open_quota_loopback,
    "roce": topologies.open_roce,
}
LOCAL_TOPOLOGIES = ["loopback", "pods", "busy", "quota"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench/run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def add_list(
        group: argparse._ActionsContainer, flag: str, name: str, choices: list[str]
    ) -> None:
        text = f"only these of: {' '.join(choices)}"
        group.add_argument(flag, nargs="+", choices=choices, metavar=name, help=text)

    add_list(parser, "--works", "WORKLOAD", list(WORKLOADS))
    selection = parser.add_mutually_exclusive_group()
    add_list(selection, "--subjects", "CONFIGURATION", list(CONFIGS))
    selection.add_argument("--targets", action="store_true", help="only the library's thresholds")
    selection.add_argument(
        "--release", action="store_true", help="sockets and rings, against the last release"
    )
    selection.add_argument("--links", action="store_true", help="only the cost of 1,000 idle links")
    selection.add_argument(
        "--datagrams", action="store_true", help="only datagrams and 1,000 links, on Soft-RoCE"
    )
    location = parser.add_mutually_exclusive_group()
    add_list(location, "--places", "TOPOLOGY", LOCAL_TOPOLOGIES)
    location.add_argument("--roce", action="store_true", help="between two Soft-RoCE guests")
    location.add_argument(
        "--remote",
        nargs=2,
        metavar=("LOGIN", "IP"),
        help="over RDMA to a host with the same packages, and the same build at the "
        "same path; such as: 'ssh node2' 10.0.0.2",
    )
    parser.add_argument(
        "--rounds", type=int, help="default 7; 13 with --targets or --release; 5 with --roce"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        help="per round; default 0.5, or 3 with --roce; rounded for wrk, pgbench and memcaslap",
    )
    parser.add_argument(
        "--tables", type=Path, metavar="FILE", help="also write the manual's tables"
    )
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also write an SVG chart")
    arguments = parser.parse_args()

    if arguments.rounds is None:
        arguments.rounds = (
            5 if arguments.roce else 13 if arguments.targets or arguments.release else 7
        )
    if arguments.seconds is None:
        arguments.seconds = 3 if arguments.roce else 0.5
    if arguments.rounds < 1 or not arguments.seconds > 0:
        parser.error("--rounds and --seconds must be above 0")
    return arguments


def select_topologies(arguments: argparse.Namespace) -> list[str]:
    if arguments.roce or arguments.remote:
        return ["roce" if arguments.roce else "remote"]
    if arguments.places:
        return list(arguments.places)
    if arguments.works or arguments.subjects or arguments.targets or arguments.release:
        return ["loopback"]
    if os.geteuid() != 0:
        print("bench: skipping the pods and quota topologies, which need root", file=sys.stderr)
        return ["loopback", "busy"]
    return LOCAL_TOPOLOGIES


def select_matrix(arguments: argparse.Namespace, topology_name: str) -> matrix.Matrix:
    full_matrix = default_matrix = matrix.BY_TOPOLOGY[topology_name]
    if arguments.targets or arguments.release:
        full_matrix = matrix.THRESHOLDS if arguments.targets else matrix.RELEASE
    chosen = {}
    for workload in arguments.works or default_matrix:
        names = full_matrix.get(workload, matrix.LOOPBACK[workload])
        if arguments.subjects:  # --works allows any configuration
            suitable = CONFIGS if arguments.works else [*names, *matrix.RELEASE[workload]]
            names = [name for name in arguments.subjects if name in suitable]
        chosen[workload] = [name for name in CONFIGS if name in names]
    return {workload: names for workload, names in chosen.items() if names}


def measure_workload(
    topology: topologies.Topology, name: str, configs: list[str], rounds: int, seconds: float
) -> dict[str, Rounds]:
    """Shuffles many short rounds, so that noise affects all configurations equally."""
    workload = WORKLOADS[name]
    samples: dict[str, Rounds] = {config: collections.defaultdict(list) for config in configs}
    rng = random.Random(name)
    for _ in range(math.ceil(rounds * workload.rounds_fraction)):
        for config in rng.sample(configs, len(configs)):
            measure_round = measure_ib_send_bw if config == "ib_send_bw" else workload.measure
            try:
                with start_chain(topology, CONFIGS[config], workload.traffic) as chain:
                    measurements = measure_round(chain, seconds)
                    if workload.uses_rings:
                        chain.require_rings()
            except HostError as failure:
                raise HostError(f"{name}, with {config}: {failure}") from None
            for metric, value in measurements.items():
                samples[config][metric].append(value)
    return {config: dict(values) for config, values in samples.items()}


def build_release() -> Path:
    """Builds the last release with the tests' harness and returns its program."""
    script = "from harness.releases import RELEASES; print(RELEASES[-1].build().program)"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT / "tests", capture_output=True, text=True
    )
    if result.returncode != 0:
        raise HostError(f"cannot build the release:\n{result.stdout}{result.stderr}")
    return Path(result.stdout.splitlines()[-1])


def open_topology(
    arguments: argparse.Namespace, topology_name: str, release: Optional[Path]
) -> contextlib.AbstractContextManager[topologies.Topology]:
    if arguments.remote:
        return topologies.open_remote(release, *arguments.remote)
    return TOPOLOGIES[topology_name](release)


def measure_topology(arguments: argparse.Namespace, topology_name: str) -> Results:
    selected = select_matrix(arguments, topology_name)
    if not selected:
        raise HostError("no workload uses those --subjects by default; add --works")
    released = any(name in RELEASED for names in selected.values() for name in names)
    results: Results = {}
    with open_topology(arguments, topology_name, build_release() if released else None) as topology:
        print(f"## {topologies.TITLES[topology_name]}\n", flush=True)
        for workload, configs in selected.items():
            results[workload] = measure_workload(
                topology, workload, configs, arguments.rounds, arguments.seconds
            )
            print(report.format_workload_table(workload, results[workload]), end="", flush=True)
    return results


def format_manual_tables(by_topology: dict[str, Results]) -> str:
    return "".join(
        f"## {topologies.TITLES[topology_name]}\n\n{report.format_summary(results)}"
        + "".join(
            report.format_workload_table(workload, configs) for workload, configs in results.items()
        )
        for topology_name, results in by_topology.items()
    )


def main() -> None:
    arguments = parse_arguments()
    if arguments.links:
        with topologies.open_isolated_loopback(build_release()) as topology:
            print(links.format_tables(topology, arguments.rounds, arguments.seconds), end="")
        return
    if arguments.datagrams:
        with topologies.open_roce(None) as topology:
            for table in datagrams.format_tables(
                topology, arguments.rounds, max(arguments.seconds, 3)
            ):
                print(table, end="", flush=True)
        return
    by_topology = {}
    for topology_name in select_topologies(arguments):
        by_topology[topology_name] = results = measure_topology(arguments, topology_name)
        print(report.format_summary(results) * (len(results) > 1), end="")
        print(report.format_release_table(results), end="")
        print(thresholds.format_tables(topology_name, results), end="", flush=True)
    if arguments.tables:
        arguments.tables.write_text(format_manual_tables(by_topology))
    if arguments.chart:
        topology_name, results = next(iter(by_topology.items()))
        arguments.chart.write_text(draw_chart(topologies.TITLES[topology_name], results))


if __name__ == "__main__":
    try:
        main()
    except HostError as failure:
        sys.exit(f"bench: {failure}")
