"""Draws the first table of docs/performance.md as docs/performance.svg: `python -m benchmarks.chart`."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
ROW = re.compile(r"^\| (\w+) \|.*\| \*\*([\d.]+)\*\* \| ([\d.]+) \|$", re.MULTILINE)

LEFT, TOP, ROW_HEIGHT, BAR_HEIGHT, PER_RATIO, WIDTH = 170, 60, 22, 14, 160, 700
FASTER, SLOWER, INK, MUTED = "#2468bd", "#c2491a", "#1f2328", "#656d76"


def ratios(page: str) -> list[tuple[str, float, float]]:
    """Each workload with its ratio and its target."""
    table = page.partition("## Kernels")[2].partition("\n#")[0]
    return [(name, float(ratio), float(target)) for name, ratio, target in ROW.findall(table)]


def chart(rows: list[tuple[str, float, float]]) -> str:
    bottom, parity = TOP + len(rows) * ROW_HEIGHT, LEFT + PER_RATIO
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 28}" font-family="sans-serif"'
        f' font-size="12" fill="{INK}">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="16" y="24" font-size="15">Speed on an H100, as the fastest peer\'s time divided by ours</text>',
        f'<text x="16" y="44" fill="{MUTED}">Right of the line, hipgraph is faster. A tick marks the target.</text>',
    ]
    for place, (name, ratio, target) in enumerate(sorted(rows, key=lambda row: -row[1])):
        y, end, tick = TOP + place * ROW_HEIGHT, LEFT + ratio * PER_RATIO, LEFT + target * PER_RATIO
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 11}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{end - LEFT:.1f}" height="{BAR_HEIGHT}"'
            f' fill="{FASTER if ratio >= 1 else SLOWER}"/>',
            f'<path d="M{tick:.1f} {y - 2}v{BAR_HEIGHT + 4}" stroke="{INK}" stroke-width="2"/>',
            f'<text x="{LEFT + 6}" y="{y + 11}" fill="white" font-weight="bold">{ratio:.2f}</text>',
        ]
    parts += [
        f'<path d="M{parity} {TOP - 6}V{bottom}" stroke="{MUTED}"/>',
        f'<text x="{parity}" y="{bottom + 16}" text-anchor="middle" fill="{MUTED}">1.00</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(chart(ratios((DOCS / "performance.md").read_text("utf-8"))), "utf-8")
