"""The results of a run: rows of figures that are stored as JSON and shown as Markdown tables."""

import json
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]  # the figures of one case
Rows = Mapping[str, Row]  # by the name of the case


def check(what: str, value: float, *, at_most: float | None = None, at_least: float = 0) -> Row:
    """Return a figure with its target. A run prints the entries of a row's "checks"."""
    is_met = value >= at_least and (at_most is None or value <= at_most)
    target = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    return {"what": what, "value": value, "target": target, "is_met": is_met}


def twin_check(peer: str, milliseconds: float, of_twin: float) -> Row:
    """Return the check that our harness does not slow a peer. A tenth allows for noise."""
    return check(f"{peer}'s time over its plain twin's", milliseconds / of_twin, at_most=1.1)


def verdict(entry: Row) -> str:
    outcome = "met" if entry["is_met"] else "MISSED"
    return f"{entry['what']}: {entry['value']:.2f}, {entry['target']}: {outcome}"


def load(path: Path) -> dict[str, Row]:
    return json.loads(path.read_text()) if path.exists() else {}


def store(path: Path, case: str, row: Row) -> None:
    """Add a row to a part's file. The rows of its other cases stay."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(load(path) | {case: row}, indent=1) + "\n")


def figure(value: float | None) -> str:
    """Return three significant digits, or all the digits before the point."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def shape(sizes: Sequence[int]) -> str:
    return " x ".join(map(str, sizes))


def table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table. A line that is shorter than the header ends with empty cells."""

    def written(cells: Sequence[object]) -> str:
        padded = [*cells, *[""] * (len(header) - len(cells))]
        return "|" + "".join(" |" if cell == "" else f" {cell} |" for cell in padded)

    return "\n".join([written(header), "|---" * len(header) + "|", *map(written, lines)])


def ratio_table(lines: Sequence[Row]) -> str:
    """Return a table of lines by their columns' names. The first column holds labels.

    Cells that are floats are speed ratios, and each column of them gets two averages.
    """
    header = list(dict.fromkeys(name for line in lines for name in line))
    cells = [[line.get(name, "") for name in header] for line in lines]
    ratios = [[x for x in column if isinstance(x, float)] for column in zip(*cells, strict=True)]
    cells = [[f"**{x:.2f}**" if isinstance(x, float) else x for x in line] for line in cells]
    for label, mean in ("Geometric mean", statistics.geometric_mean), ("Median", statistics.median):
        cells.append([label, *(f"**{mean(each):.2f}**" if each else "" for each in ratios[1:])])
    return table(header, cells)


def conditions(rows: Rows) -> str:
    """Return a sentence that says on what and how the rows were measured."""
    return "Measured on " + "; and on ".join(sorted({row["on"] for row in rows.values()})) + "."


def replace_section(page: str, part: str, text: str) -> str:
    """Return the page with `text` between the part's two comments."""
    start, end = f"<!-- begin {part} -->", f"<!-- end {part} -->"
    page, count = re.subn(f"(?s){start}.*{end}", lambda _: f"{start}\n{text}\n{end}", page)
    if count != 1:
        raise ValueError(f"The page needs the comments {start} and {end}.")
    return page
