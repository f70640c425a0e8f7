"""Formats results as Markdown tables, relative to direct TCP and to the reference proxies."""
from configurations import CONFIGS, REFERENCE_PROXIES, RELEASED
from results import (
    Results,
    Rounds,
    format_quartiles,
    get_median,
    get_primary_metric,
    get_ratio,
    is_lower_better,
)
from workloads import WORKLOADS

BASELINES = ["direct", "ib_send_bw"]


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def format_ratio(value: float) -> str:
    return f"{value:.2f}×"


def format_table(heading: list[str], rows: list[list[str]]) -> str:
    """Omits empty columns. Returns an empty string if `rows` is empty."""
    used = [index for index in range(len(heading)) if any(row[index] for row in rows)]
    lines = [heading, ["---"] * len(heading), *rows]
    text = "".join(f"| {' | '.join(line[index] for index in used)} |\n" for line in lines)
    return text + "\n" if rows else ""


def format_ratio_to(baseline: str, configs: dict[str, Rounds], name: str) -> str:
    if name not in configs or baseline not in configs:
        return ""
    return format_ratio(get_ratio(configs[name], configs[baseline]))


def format_workload_table(workload: str, configs: dict[str, Rounds]) -> str:
    metrics = list(dict.fromkeys(metric for rounds in configs.values() for metric in rounds))
    rows = []
    for name, rounds in configs.items():
        medians = [get_median(rounds, metric) if metric in rounds else 0 for metric in metrics]
        first_cell, *others = [format_number(value) if value else "" for value in medians]
        ratios = [format_ratio_to(baseline, configs, name) for baseline in BASELINES]
        rows.append([CONFIGS[name].label, first_cell, *ratios, *others])
    headings = [f"against {baseline}" for baseline in BASELINES]
    return format_table([WORKLOADS[workload].title, metrics[0], *headings, *metrics[1:]], rows)


SUMMARISED = ["rings", "rings-yield", "rings-tcp-encrypted", "sidelane"]


def format_summary(results: Results) -> str:
    rows = []
    for workload, configs in results.items():
        if "direct" not in configs or is_lower_better(get_primary_metric(configs["direct"])):
            continue
        direct = configs["direct"]
        references = [name for name in REFERENCE_PROXIES if name in configs]
        best = max(references, key=lambda name: get_median(configs[name]), default="")
        best_ratio = format_ratio_to("direct", configs, best)
        rows.append(
            [
                WORKLOADS[workload].title,
                f"{format_number(get_median(direct))} {get_primary_metric(direct)}",
                *(format_ratio_to("direct", configs, name) for name in SUMMARISED),
                best and f"{best_ratio} ({CONFIGS[best].label})",
            ]
        )
    labels = [CONFIGS[name].label for name in SUMMARISED]
    return format_table(
        ["rate against direct", "direct TCP", *labels, "the best reference proxy"], rows
    )


def format_release_table(results: Results) -> str:
    rows = []
    for workload, configs in results.items():
        for released, current in RELEASED.items():
            if released not in configs or current not in configs:
                continue
            baseline, candidate = configs[released], configs[current]
            rows += [
                [
                    f"{WORKLOADS[workload].title}; {CONFIGS[current].label}",
                    metric + " (lower is better)" * is_lower_better(metric),
                    format_number(get_median(baseline, metric)),
                    format_number(get_median(candidate, metric)),
                    format_ratio(get_ratio(candidate, baseline, metric)),
                    format_quartiles(candidate, baseline, metric),
                ]
                for metric in baseline
                if get_median(baseline, metric)
            ]
    heading = ["against the release", "metric", "the release", "current", "ratio", "quartiles"]
    return format_table(heading, rows)
