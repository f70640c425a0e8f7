"""Draws the rates of one topology as an SVG bar chart, with a line at direct TCP."""
import html
from typing import Iterator

from configurations import CONFIGS, REFERENCE_PROXIES
from report import format_number, format_ratio_to
from results import Results, Rounds, get_median, get_primary_metric, is_lower_better
from workloads import WORKLOADS

COLOURS = {
    "direct": "#b9bec6",
    "rings": "#0b63ce",
    "rings-yield": "#0b63ce",
    "rings-tcp-encrypted": "#0b63ce",
    "sidelane": "#6ea8ee",
}
REFERENCE_COLOUR = "#d9822b"
LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, HEAD_HEIGHT, PANEL_WIDTH = 185, 175, 19, 26, 440


def select_configurations(configs: dict[str, Rounds]) -> list[str]:
    """Returns the configurations to draw, with only the fastest reference proxy."""
    references = sorted(
        set(REFERENCE_PROXIES) & set(configs), key=lambda name: get_median(configs[name])
    )
    return [name for name in COLOURS if name in configs] + references[-1:]


def draw_panel(workload: str, configs: dict[str, Rounds]) -> Iterator[str]:
    names, direct = select_configurations(configs), configs["direct"]
    scale = BAR_WIDTH / max(get_median(configs[name]) for name in names)
    yield f'<text font-weight="bold">{html.escape(WORKLOADS[workload].title)}</text>'
    rate = f"{format_number(get_median(direct))} {get_primary_metric(direct)}"
    yield f'<text y="16" fill="#555">direct: {rate}</text>'
    yield (
        f'<path d="M{LABEL_WIDTH + scale * get_median(direct):.0f} {HEAD_HEIGHT - 3}'
        f'v{ROW_HEIGHT * len(names)}" stroke="#888" stroke-dasharray="2"/>'
    )
    for row, name in enumerate(names):
        top, width = HEAD_HEIGHT + ROW_HEIGHT * row, scale * get_median(configs[name])
        prefix = "Sidelane on " * (name in COLOURS and name != "direct")
        label = prefix + CONFIGS[name].label.replace("encrypted tcp", "encrypted")
        yield (
            f'<text y="{top + 11}">{label}</text><rect x="{LABEL_WIDTH}" y="{top}" '
            f'width="{width:.0f}" height="14" fill="{COLOURS.get(name, REFERENCE_COLOUR)}"/>'
            f'<text x="{LABEL_WIDTH + BAR_WIDTH + 8}" y="{top + 11}">'
            f"{format_ratio_to('direct', configs, name)}</text>"
        )


def draw_chart(title: str, results: Results) -> str:
    workloads = [
        workload
        for workload, configs in results.items()
        if "direct" in configs and not is_lower_better(get_primary_metric(configs["direct"]))
    ]
    parts, top = [], 55
    for pair in (workloads[offset : offset + 2] for offset in range(0, len(workloads), 2)):
        for column, workload in enumerate(pair):
            parts += [f'<g transform="translate({15 + PANEL_WIDTH * column} {top})">']
            parts += [*draw_panel(workload, results[workload]), "</g>"]
        top += (
            HEAD_HEIGHT
            + 30
            + ROW_HEIGHT * max(len(select_configurations(results[workload])) for workload in pair)
        )
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * PANEL_WIDTH} {top - 15}" '
            'font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<text x="15" y="25" font-size="14">{title}. Longer is faster.</text>',
            *parts,
            "</svg>\n",
        ]
    )
