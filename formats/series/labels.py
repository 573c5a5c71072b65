"""Turns the cells that hold labels into classes or regression targets."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from math import isnan
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from .numbers import NumberFormat

log = logging.getLogger(__name__)

MISSING_LABELS = ("", "?", "nan")
_FEW_CLASSES = 20
_ZERO_PADDED = re.compile(r"0\d+")


def labels_of(
    cells: Sequence[str] | Counter[str], name: str, task: str | None, style: NumberFormat
) -> NDArray[Any]:
    """Return the labels as numbers if all are, unless that would lose the spelling of a class.

    A Counter gives one label for each of its keys.
    """
    counts = Counter(cells)
    parsed = {cell: style.parse(cell) for cell in counts}
    numbers = {cell: x for cell, x in parsed.items() if x is not None and not isnan(x)}
    if len(numbers) == len(counts) and not _are_codes(numbers, name, task):
        return np.array([numbers[cell] for cell in cells])
    if task == "regression":
        cell = next(cell for cell in counts if cell not in numbers)
        raise CupressoError(f'{name}: the target "{cell[:40]}" is not a number.')
    spellings = _usual_spellings(counts, name)
    return np.array([spellings[cell] for cell in cells])


def could_be_classes(found: NDArray[Any]) -> bool:
    """Return whether these different, sorted numbers are whole, and few or counted from 0 or 1."""
    is_numbering = found[0] in (0, 1) and found[-1] - found[0] == len(found) - 1
    is_whole = np.array_equal(found, np.round(found))
    return is_whole and (len(found) <= _FEW_CLASSES or bool(is_numbering))


def _are_codes(numbers: Mapping[str, float], name: str, task: str | None) -> bool:
    """Return whether these are classes such as 007 or 1.10. The label 1.0 is the class 1."""
    if task == "regression":
        return False
    if any(map(_ZERO_PADDED.fullmatch, numbers)):
        return True
    if all(value.is_integer() for value in numbers.values()):
        return any(abs(value) >= 2**53 for value in numbers.values())
    if task == "classification":
        return any(cell != f"{value:.15g}" for cell, value in numbers.items())
    spellings = {value: cell for cell, value in numbers.items()}
    if len(spellings) < len(numbers) <= _FEW_CLASSES:
        cell = next(cell for cell, value in numbers.items() if spellings[value] != cell)
        raise CupressoError(
            f'{name}: the labels "{cell}" and "{spellings[numbers[cell]]}" are two classes or one '
            "amount. Give --task: classification or regression."
        )
    return False


def _usual_spellings(counts: Counter[str], name: str) -> dict[str, str]:
    """Map words that differ only in case to the commonest of them."""
    by_folded: dict[str, str] = {}
    spellings = {}
    for cell, _ in counts.most_common():
        label = unicodedata.normalize("NFC", cell)
        # In handwriting, "a" and "A" are two classes.
        folded = label.casefold() if len(label) > 2 else label
        spellings[cell] = by_folded.setdefault(folded, label)
        if spellings[cell] != label:
            log.warning('%s: the label "%s" is read as "%s".', name, label, spellings[cell])
    return spellings
