"""The project's performance thresholds, and whether a run meets them."""
from typing import Callable, Iterator, NamedTuple

from configurations import CONFIGS, REFERENCE_PROXIES
from report import format_number, format_ratio, format_table
from results import Results, Rounds, format_quartiles, get_median, get_ratio
from workloads import CPU_METRIC, WORKLOADS


class RingThreshold(NamedTuple):
    """The minimum ratio between the rates of two configurations."""

    workload: str
    minimum: float
    configs: tuple[str, str] = ("rings", "direct")


RING_THRESHOLDS = [
    RingThreshold("grpc-small", 1.4),
    RingThreshold("grpc-one", 1),
    RingThreshold("grpc-1m", 0.7),
    RingThreshold("http2-wide", 1.1),
    RingThreshold("http2", 0.6),
    RingThreshold("redis-get", 5),
    RingThreshold("redis-set", 3),
    RingThreshold("redis-get", 2, ("rings-tcp-encrypted", "direct")),
    RingThreshold("redis-set", 2, ("rings-tcp-encrypted", "direct")),
    RingThreshold("requests", 6),
    RingThreshold("nginx", 1.5),
    RingThreshold("pgbench", 1),
    RingThreshold("pgbench", 1, ("rings", "release-rings")),
    RingThreshold("bulk", 1.5),
    RingThreshold("latency", 1),
    RingThreshold("connects", 0.95, ("rings", "sidelane")),
    RingThreshold("requests", 0.95, ("library-only", "direct")),
    RingThreshold("connects", 0.95, ("library-only", "direct")),
]

Evaluator = Callable[[dict[str, Rounds]], float]  # takes one workload's results


class Threshold(NamedTuple):
    title: str
    workload: str
    bound: str
    evaluate: Evaluator

    def is_met(self, value: float) -> bool:
        limit = float(self.bound.split()[1].rstrip("×"))
        return value >= limit if self.bound[0] == "≥" else value <= limit


def compare_with_best(
    metric: str, best: Callable[[list[float]], float], config: str = "sidelane", added: bool = False
) -> Evaluator:
    def evaluate(configs: dict[str, Rounds]) -> float:
        base = get_median(configs["direct"], metric) if added else 0
        references = [
            get_median(configs[name], metric) for name in REFERENCE_PROXIES if name in configs
        ]
        return (get_median(configs[config], metric) - base) / (best(references) - base)

    return evaluate


def select_metric(metric: str) -> Evaluator:
    return lambda configs: get_median(configs["sidelane"], metric)


def compare_with_device(config: str) -> Evaluator:
    return lambda configs: get_ratio(configs[config], configs["ib_send_bw"])


SOCKET_THRESHOLDS = [
    Threshold("64 connections: rate", "requests", "≥ 1.35×", compare_with_best("requests/s", max)),
    Threshold(
        "the same: proxy CPU per request", "requests", "≤ 0.60×", compare_with_best(CPU_METRIC, min)
    ),
    Threshold(
        "the same over `tcp`: rate",
        "requests",
        "≥ 1.2×",
        compare_with_best("requests/s", max, "sidelane-tcp"),
    ),
    Threshold(
        "one connection: latency added to direct",
        "latency",
        "≤ 0.90×",
        compare_with_best("median us", min, added=True),
    ),
    Threshold(
        "new connections a second", "connects", "≥ 1.25×", compare_with_best("connections/s", max)
    ),
    Threshold("one bulk stream", "bulk", "≥ 0.90×", compare_with_best("MiB/s", max)),
    Threshold("HTTP/2 calls", "http2", "≥ 1.5×", compare_with_best("calls/s", max)),
    Threshold("p99 beside a bulk stream", "mixed", "≤ 1×", compare_with_best("p99 us", min)),
    Threshold("idle: MiB resident", "idle", "≤ 12", select_metric("resident MiB")),
    Threshold("idle: % of a core", "idle", "≤ 0.5", select_metric("% of a core")),
    Threshold("bytes for an idle stream", "idle", "≤ 1024", select_metric("bytes/idle stream")),
    Threshold(
        "CPU per request, 5,000 connections over 500",
        "many-connections",
        "≤ 1.2×",
        select_metric("CPU at 5,000 over 500"),
    ),
    Threshold(
        "a rate limit's error, in %",
        "limit",
        "≤ 5",
        lambda configs: 100 * abs(get_median(configs["sidelane"]) - 1),
    ),
]
COST_THRESHOLDS = [
    Threshold(
        "proxy CPU per h2load call, against the release",
        "http2",
        "≤ 0.45×",
        lambda configs: get_ratio(configs["rings"], configs["release-rings"], CPU_METRIC),
    ),
    Threshold(
        "p99 beside a bulk stream, against direct",
        "mixed",
        "≤ 3×",
        lambda configs: get_ratio(configs["rings"], configs["direct"]),
    ),
]
RDMA_THRESHOLDS = [
    Threshold(
        "bulk on sockets against `ib_send_bw`", "bulk", "≥ 0.6×", compare_with_device("sidelane")
    ),
    Threshold("the same on rings", "bulk", "≥ 0.8×", compare_with_device("rings")),
    Threshold(
        "work requests per request", "requests", "≤ 0.25", select_metric("work requests/request")
    ),
]


def format_result(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def format_ring_rows(results: Results) -> Iterator[list[str]]:
    for threshold in RING_THRESHOLDS:
        configs = results.get(threshold.workload, {})
        if all(name in configs for name in threshold.configs):
            candidate, baseline = (configs[name] for name in threshold.configs)
            yield [
                WORKLOADS[threshold.workload].title,
                *(CONFIGS[name].label for name in threshold.configs),
                f"≥ {threshold.minimum:g}×",
                format_ratio(get_ratio(candidate, baseline)),
                format_quartiles(candidate, baseline),
                format_result(get_ratio(candidate, baseline) >= threshold.minimum),
            ]


def format_rows(thresholds: list[Threshold], results: Results) -> Iterator[list[str]]:
    for threshold in thresholds:
        try:
            value = threshold.evaluate(results[threshold.workload])
        except (KeyError, ValueError):  # not part of this run
            continue
        measured = format_number(value) + "×" * threshold.bound.endswith("×")
        yield [threshold.title, threshold.bound, measured, format_result(threshold.is_met(value))]


def format_tables(topology_name: str, results: Results) -> str:
    columns = ["bound", "measured", "result"]
    if topology_name in ("roce", "remote"):
        return format_table(["threshold", *columns], list(format_rows(RDMA_THRESHOLDS, results)))
    if topology_name != "loopback":
        return ""
    ring_columns = ["configuration", "against", "bound", "measured", "quartiles", "result"]
    rings = format_table(["library threshold", *ring_columns], list(format_ring_rows(results)))
    rings += format_table(["cost on rings", *columns], list(format_rows(COST_THRESHOLDS, results)))
    heading = ["socket threshold, against the best reference proxy", *columns]
    return rings + format_table(heading, list(format_rows(SOCKET_THRESHOLDS, results)))
