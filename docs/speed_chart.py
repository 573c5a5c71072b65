"""Draws speed.svg, the README's chart, from the training table of performance.md: `make docs`."""

from html import escape
from pathlib import Path

PAGE = Path(__file__).with_name("performance.md")
CHART = Path(__file__).with_name("speed.svg")

_WIDTH, _TOP, _ROW, _LETTER = 640, 80, 17, 7
_BAR, _MEAN_BAR, _INK, _FAINT = "#6b9bd1", "#1f4e85", "#1f2328", "#59636e"


def read_table(page: str) -> tuple[list[str], dict[str, float]]:
    """Return the lines of the caption, and the speed ratio of each net and of their mean."""
    section = page.split("<!-- begin training -->\n")[1].split("\n<!-- end training -->")[0]
    conditions, table, *_ = section.split("\n\n")
    header, _, *rows = ([x.strip(" *") for x in line.split("|")[1:]] for line in table.splitlines())
    peer = "PyTorch runs eagerly."
    if any("torch.compile" in name for name in header):
        peer = "PyTorch's speed is the better of eager mode and, where it was tried, torch.compile."
    column = header.index("Speed ratio")
    ratios = {cells[0]: float(cells[column]) for cells in rows if cells[0] != "Median"}
    return [conditions.replace("`", ""), peer], ratios


def chart(page: str) -> str:
    caption, ratios = read_table(page)
    left = _LETTER * max(map(len, ratios))
    mean = ratios.pop("Geometric mean")
    bars = [(name, ratios[name], _BAR) for name in sorted(ratios, key=lambda x: -ratios[x])]
    bars.append(("Geometric mean", mean, _MEAN_BAR))
    scale, bottom = (_WIDTH - left - 50) / max(1, *ratios.values()), _TOP + _ROW * len(bars)
    parity = f"{left + scale:.1f}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 10}" '
        f'viewBox="0 0 {_WIDTH} {bottom + 10}" font-family="sans-serif" font-size="12" '
        f'fill="{_INK}">',
        '<rect width="100%" height="100%" rx="6" fill="white"/>',
        '<text x="12" y="22" font-size="14" font-weight="bold">'
        "Training speed on a CPU, relative to PyTorch (longer is faster)</text>",
        f'<text x="{parity}" y="{_TOP - 8}" text-anchor="middle">PyTorch = 1</text>',
    ]
    for number, line in enumerate(caption):
        parts.append(f'<text x="12" y="{39 + 15 * number}" fill="{_FAINT}">{escape(line)}</text>')
    for number, (name, ratio, colour) in enumerate(bars):
        y, width = _TOP + _ROW * number, ratio * scale
        parts += [
            f'<text x="{left - 8}" y="{y + 11}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{left}" y="{y}" width="{width:.1f}" height="13" fill="{colour}"/>',
            f'<text x="{left + max(width, scale) + 6:.1f}" y="{y + 11}">{ratio:.2f}</text>',
        ]
    line = f'<path d="M{parity} {_TOP - 4}V{bottom}" stroke="{_INK}" stroke-dasharray="3 2"/>'
    return "\n".join([*parts, line, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(chart(PAGE.read_text("utf-8")), "utf-8", newline="\n")
