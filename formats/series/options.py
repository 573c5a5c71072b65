"""The options for reading a file of series, and what a model expects of a later file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from ...errors import CupressoError

PLACES = ("first", "last", "none")
"""The values of `label_column` that are not names."""


@dataclass(frozen=True)
class TableOptions:
    """How a table becomes series. A model keeps these. docs/series-files.md describes each."""

    label_column: str = ""
    id_column: str = ""
    time_column: str = ""
    group: str = ""
    channels: Sequence[str] = ()
    ignore: Sequence[str] = ()
    series_in_rows: bool = False
    window: int | None = None
    stride: int | None = None
    max_gap: int | None = None
    missing: str = ""
    period: float | None = None  # the usual time between two steps in training

    def __post_init__(self) -> None:
        for name, least in (("window", 1), ("stride", 1), ("max_gap", 0)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise CupressoError(
                    f"--{name} is {value!r}, but must be a whole number of at least {least}."
                )
            object.__setattr__(self, name, value and int(value))  # JSON takes none of NumPy's.
        _check_choice("missing", self.missing, ("drop", "interpolate"))
        if self.window and self.series_in_rows:
            raise CupressoError("--window cuts a recording, so it excludes --series_in_rows.")


@dataclass(frozen=True)
class TextOptions:
    """How one file spells its text, numbers and dates, where that is not clear from the file."""

    encoding: str = ""
    decimal: str = ""
    time_format: str = ""

    def __post_init__(self) -> None:
        _check_choice("decimal", self.decimal, ("point", "comma"))
        if "%" not in self.time_format:
            choices = ("dayfirst", "monthfirst", "a format such as %d/%m/%Y")
            _check_choice("time_format", self.time_format, choices)
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError) as error:
            raise CupressoError(
                f'--encoding is "{self.encoding}", but must be a name such as utf-8 or cp1252.'
            ) from error


@dataclass(frozen=True)
class Training:
    """What the training data looked like. A later file is read in the same way."""

    steps: int
    channels: int
    columns: Sequence[str] = ()
    options: TableOptions = field(default_factory=TableOptions)
    label_place: str = ""  # first or last, if no header named the labels

    @property
    def has_named_steps(self) -> bool:
        """Whether `columns` names the steps of a series in a row, and not the channels."""
        return len(self.columns) > self.channels


@dataclass(frozen=True)
class ReadOptions:
    table: TableOptions = field(default_factory=TableOptions)
    text: TextOptions = field(default_factory=TextOptions)
    task: str | None = None
    training: Training | None = None  # None for the training file itself
    needs_labels: bool = True  # False in prediction, where a column of labels is left out


def names_in(given: str | Sequence[Any] | None) -> tuple[str, ...]:
    """Return a list of columns, which may be given as one text with commas."""
    if isinstance(given, str):
        return tuple(name.strip() for name in given.split(",") if name.strip())
    return () if given is None else tuple(map(str, given))


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value and value not in choices:
        raise CupressoError(f'--{name} is "{value}", but must be {" or ".join(choices)}.')
