"""Numbers as people write them, with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from math import nan

from ...errors import CupressoError

MISSING = frozenset(("", "?", "nan", "na", "n/a", "#n/a", "null"))
_NUMBER = re.compile(r"[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(?:[,' \u00a0\u202f]\d{3})+(?:\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(?:[.' \u00a0\u202f]\d{3})+(?:,\d*)?"),
}
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class NumberFormat:
    mark: str = "."
    has_thousands: bool = False  # They are accepted only if the user has named the decimal mark.

    def parse(self, cell: str) -> float | None:
        """Return the cell's number, NaN if it is missing, or None if it is something else."""
        cell = cell.strip().replace("\N{MINUS SIGN}", "-")
        if is_number(cell) and ("," if self.mark == "." else ".") not in cell:
            return float(cell.replace(",", "."))
        if self.has_thousands and _GROUPED[self.mark].fullmatch(cell):
            whole, _, fraction = cell.partition(self.mark)
            return float(re.sub(r"[^\d-]", "", whole) + "." + fraction)
        return nan if cell.lower() in MISSING else None


def is_number(cell: str) -> bool:
    """Return whether the cell is a number with either decimal mark."""
    return _NUMBER.fullmatch(cell) is not None


def is_numeral(cell: str) -> bool:
    """Return whether the cell is a number, perhaps with marks between its thousands."""
    return is_number(cell) or any(pattern.fullmatch(cell) for pattern in _GROUPED.values())


def is_word(cell: str) -> bool:
    return not is_numeral(cell.replace("\N{MINUS SIGN}", "-")) and cell.lower() not in MISSING


def number_format(cells: Iterable[str], decimal: str, separator: str, name: str) -> NumberFormat:
    """Return the format that `decimal` names, or else that of the first cell that shows it.

    A cell such as 1,971 does not, since its mark may separate thousands. If all are like that,
    they must have the mark that goes with the table's separator.
    """
    if decimal:
        return NumberFormat("," if decimal == "comma" else ".", has_thousands=True)
    doubtful, has_whole = "", False
    for cell in filter(is_number, cells):
        if _MAYBE_THOUSANDS.fullmatch(cell):
            doubtful = doubtful or cell
        elif "," in cell or "." in cell:
            return NumberFormat("," if "," in cell else ".")
        else:
            has_whole |= len(cell) > 2
    if "," not in doubtful and not (doubtful and separator == ";" and has_whole):
        return NumberFormat(".")
    if separator == ";" and not has_whole:
        return NumberFormat(",")
    whole, fraction = re.split("[.,]", doubtful)
    flags = ("point", "comma") if "," in doubtful else ("comma", "point")
    raise CupressoError(
        f'{name}: "{doubtful}" may be {whole}{fraction} or {whole}.{fraction}. Give '
        f"--decimal={flags[0]} for the first, or --decimal={flags[1]} for the second."
    )
