"""Draws speed.svg, the README's chart, from the training table of performance.md: `make docs`."""

import re
from html import escape
from pathlib import Path

PAGE = Path(__file__).with_name("performance.md")
CHART = Path(__file__).with_name("speed.svg")

_WIDTH, _TOP, _ROW = 640, 66, 17
_LEFT, _LONGEST_BAR = 170, 410
_BAR, _MEAN_BAR, _INK, _FAINT = "#6b9bd1", "#1f4e85", "#1f2328", "#59636e"


def read_table(page: str) -> tuple[str, dict[str, float]]:
    """Return the line that names the hardware, and the speed ratio of each net and of the mean."""
    section = page.split("<!-- begin training -->")[1].split("<!-- end training -->")[0]
    rows = re.findall(r"(?m)^\|(.*)\|$", section)
    header, _, *body = ([cell.strip(" *") for cell in row.split("|")] for row in rows)
    column = header.index("Speed ratio")
    ratios = {cells[0]: float(cells[column]) for cells in body if cells[0] != "Median"}
    return section.strip().splitlines()[0], ratios


def chart(page: str) -> str:
    hardware, ratios = read_table(page)
    mean = ratios.pop("Geometric mean")
    bars = [(name, ratios[name], _BAR) for name in sorted(ratios, key=lambda x: -ratios[x])]
    bars.append(("Geometric mean", mean, _MEAN_BAR))
    scale, bottom = _LONGEST_BAR / max(1, *ratios.values()), _TOP + _ROW * len(bars)
    parity = f"{_LEFT + scale:.1f}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 10}" '
        f'viewBox="0 0 {_WIDTH} {bottom + 10}" font-family="sans-serif" font-size="12" '
        f'fill="{_INK}">',
        '<rect width="100%" height="100%" rx="6" fill="white"/>',
        '<text x="12" y="22" font-size="14" font-weight="bold">'
        "Training speed on a CPU, relative to eager PyTorch</text>",
        f'<text x="12" y="39" fill="{_FAINT}">{escape(hardware)} Longer is faster.</text>',
        f'<text x="{parity}" y="{_TOP - 8}" text-anchor="middle">PyTorch = 1</text>',
    ]
    for number, (name, ratio, colour) in enumerate(bars):
        y, width = _TOP + _ROW * number, ratio * scale
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 11}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="13" fill="{colour}"/>',
            f'<text x="{_LEFT + max(width, scale) + 6:.1f}" y="{y + 11}">{ratio:.2f}</text>',
        ]
    line = f'<path d="M{parity} {_TOP - 4}V{bottom}" stroke="{_INK}" stroke-dasharray="3 2"/>'
    return "\n".join([*parts, line, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(chart(PAGE.read_text("utf-8")), "utf-8", newline="\n")
