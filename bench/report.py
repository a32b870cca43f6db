"""Runs the whole comparison with Triton, prints the manual's tables, and draws its chart. Takes about ten minutes."""

from functools import cache

from compare import compare
from harness.server import ROOT
from in_process import limit
from workloads import WORKLOADS

OURS = {"Default flags": "--metrics_enable", "2 workers": "--metrics_enable --workers 2"}
SPECS = [*(f"corkage:FLAGS={flags}" for flags in OURS.values()), "triton-py"]
COLOURS = ["#2a6f97", "#d98324"]


def figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.1f}" if number >= 10 else f"{number:.2f}"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def chart(ratios):
    left, top, unit, row_height = 110, 56, 160, 32
    bottom, parts = top + row_height * len(ratios), []
    for index, (label, colour) in enumerate(zip(OURS, COLOURS, strict=True)):
        x = left + 110 * index
        parts.append(f'<rect x="{x}" y="30" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 17}" y="40">{label}</text>')
    for row, (workload, own) in enumerate(ratios.items()):
        y = top + row * row_height
        parts.append(f'<text x="{left - 8}" y="{y + 20}" text-anchor="end">{workload}</text>')
        for index, (ratio, colour) in enumerate(zip(own, COLOURS, strict=True)):
            width, bar = round(ratio * unit), y + 11 * index
            parts.append(f'<rect x="{left}" y="{bar}" width="{width}" height="10" fill="{colour}"/>')
            # Beyond Triton's line, if it would cross it.
            label = left + 4 + (unit if unit - 30 < width < unit else width)
            parts.append(f'<text x="{label}" y="{bar + 9}" font-size="10">{ratio:.2f}</text>')
    parts.append(f'<path d="M{left + unit} {top - 6}V{bottom}" stroke="#333" stroke-dasharray="3"/>')
    parts.append(f'<text x="{left + unit}" y="{bottom + 14}" text-anchor="middle">Triton</text>')
    title = "Requests per second, as a multiple of Triton's Python backend"
    width = max(560, left + 50 + round(unit * max(map(max, ratios.values()))))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 24}" font-family="sans-serif"'
    background = f'<rect width="100%" height="100%" fill="white"/><text x="{left}" y="18" font-size="14">{title}</text>'
    return "\n".join([f'{head} font-size="12">', background, *parts, "</svg>\n"])


if __name__ == "__main__":
    results = compare(SPECS, list(WORKLOADS), seconds=0.4, rounds=11)
    ratios = {name: [row[spec][2] for spec in SPECS[:-1]] for name, row in results.items()}
    # The protocol makes no difference in process.
    engine_limit = cache(lambda work: limit(next(name for name, own in WORKLOADS.items() if own[::2] == work)))
    rates = [
        [
            name,
            *(f"{figure(row[spec][0])} ({ratio:.2f})" for spec, ratio in zip(SPECS, ratios[name], strict=False)),
            figure(row["triton-py"][0]),
            figure(engine_limit(WORKLOADS[name][::2])),
        ]
        for name, row in results.items()
    ]
    print_table(["Workload", *OURS, "Triton", "In process"], rates)
    latencies = [[name, *(figure(p99) for _, p99, _ in row.values())] for name, row in results.items()]
    print_table(["p99, ms", *OURS, "Triton"], latencies)
    (ROOT / "docs/performance.svg").write_text(chart(ratios))
