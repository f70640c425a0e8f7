"""Statistics over the measurements of all rounds."""
import statistics
from typing import Optional

Rounds = dict[str, list[float]]  # the values of one configuration, by metric
Results = dict[str, dict[str, Rounds]]  # one topology, by workload and configuration


def get_median(rounds: Rounds, metric: Optional[str] = None) -> float:
    """Returns the median of `metric`, by default the primary one."""
    return statistics.median(rounds[metric or get_primary_metric(rounds)])


def get_primary_metric(rounds: Rounds) -> str:
    return next(iter(rounds))


def get_ratio(candidate: Rounds, baseline: Rounds, metric: Optional[str] = None) -> float:
    return get_median(candidate, metric) / get_median(baseline, metric)


def format_quartiles(candidate: Rounds, baseline: Rounds, metric: Optional[str] = None) -> str:
    """Formats the first and third quartile of the per-round ratios, as a measure of noise."""
    metric = metric or get_primary_metric(candidate)
    ratios = [a / b for a, b in zip(candidate[metric], baseline[metric]) if b]
    if len(ratios) < 2:
        return ""
    low, _, high = statistics.quantiles(ratios, method="inclusive")
    return f"{low:.2f} to {high:.2f}"


def is_lower_better(metric: str) -> bool:
    return "/s" not in metric and metric != "share of the limit"
