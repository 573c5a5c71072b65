"""Gives each column of a table its role: label, id, group, time, value, or none."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from ...errors import CupressoError
from ...spelling import did_you_mean
from . import names as known
from .names import key_of, listed, places_of, words_of
from .options import PLACES, ReadOptions, TableOptions, Training
from .table import Table

_ONE_COLUMN = ("label_column", "id_column", "time_column", "group")


@dataclass(frozen=True)
class Roles:
    """The numbers, from 0, of the columns in each role. A column of groups may also be an id."""

    values: Sequence[int]
    label: int | None = None
    ids: Sequence[int] = ()  # Together they tell the series or the recordings apart.
    group: int | None = None
    times: Sequence[int] = ()  # one column, or those of the date and of the time of day

    def left_out(self, table: Table) -> list[str]:
        used = {*self.values, self.label, *self.ids, self.group, *self.times}
        return [name for n, name in enumerate(table.header) if name and n not in used]


def completed(table: Table, options: ReadOptions) -> TableOptions:
    """Return the given options, and for the rest those of training that apply to this table."""
    if options.training is None:
        return options.table
    kept, keys = options.training.options, set(map(key_of, table.names))
    defaults = asdict(TableOptions())
    given = {name: x for name, x in asdict(options.table).items() if x != defaults[name]}
    named = [*options.table.channels, *options.table.ignore]
    keys -= {key_of(name) for name in named + [given.get(each, "") for each in _ONE_COLUMN]}
    settings = asdict(kept)
    settings |= {name: "" for name in _ONE_COLUMN if key_of(settings[name]) not in keys}
    settings["ignore"] = [name for name in kept.ignore if key_of(name) in keys]
    if table.header:  # Channels with names are matched by `ordered`.
        settings["channels"] = ()
    return TableOptions(**settings | given)


def roles_of(table: Table, options: TableOptions, training: Training | None) -> Roles:
    """Take the columns that the options name, and then those whose names show their role."""
    free = _FreeColumns(table)
    free.take_all(options.ignore, "ignore")
    is_placed = options.label_column.lower() in PLACES
    label = None if is_placed else free.take(options.label_column, "label_column")
    time = free.take(options.time_column, "time_column")
    own_id = free.take(options.id_column, "id_column")
    is_id = options.group and key_of(options.group) == key_of(options.id_column)
    group = own_id if is_id else free.take(options.group, "group")
    chosen = free.take_all(options.channels, "channels")
    # A column that a model was trained on keeps that role, whatever it is called.
    trained = {key_of(name) for name in training.columns} if training and not chosen else set()
    reserved = free.take_if(lambda name: key_of(name) in trained) if trained else []
    # No name of a role is a bare number, and a wide table has many of those.
    reserved += free.take_if(str.isdecimal)

    if label is None and not is_placed:
        has_axes = "x" in map(key_of, table.header)
        label = free.take_first([x for x in known.LABELS if x != "y" or not has_axes])
    if own_id is None:
        own_id = free.take_first(known.IDS)
    subjects, parts = free.take_if(known.is_subject), free.take_if(known.is_part)
    if options.id_column:
        parts = []
    ids = sorted({column for column in (*subjects, *parts, own_id, group) if column is not None})
    if group is None and subjects:
        group = subjects[0]
    times = _times(free, time)
    free.take_if(known.is_index)
    values = chosen or sorted(reserved + free.take_if(lambda name: True))
    return Roles(values, label, ids, group, times)


def ordered(table: Table, roles: Roles, options: ReadOptions, are_steps: bool) -> Roles:
    """Put the values in the order of the training table, or of the numbers in their names."""
    if not roles.values:
        raise CupressoError(
            f"{table.name}: none of the columns {listed(table.names)} is left for the values. "
            "Name those in --channels."
        )
    if options.table.channels or not table.header:
        return roles
    names = [table.header[column] for column in roles.values]
    order, training = known.numbered_order(names), options.training
    if training and training.columns and training.has_named_steps == are_steps:
        wanted = training.columns
        is_numbered_alike = are_steps and known.are_steps([*wanted, *names])
        matched = places_of(wanted, names)
        if matched is None and not is_numbered_alike:
            raise CupressoError(
                f"{table.name}: it has the columns {listed(names)}, but the model was trained on "
                f"{listed(wanted)}. Rename them, or list them in that order in --channels."
            )
        # Numbered steps may be more or fewer than in training, which makes another length.
        if matched is not None and (len(matched) == len(names) or not is_numbered_alike):
            order = matched
    elif not are_steps and len(set(map(key_of, names))) < len(names):
        raise CupressoError(f"{table.name}: two of the columns {listed(names)} have one name.")
    return replace(roles, values=[roles.values[place] for place in order])


def _times(free: "_FreeColumns", given: int | None) -> list[int]:
    """Choose the column of times. Further ones are taken too, so that they are not channels."""
    found = free.take_if(known.is_time)
    if given is not None:
        return [given]
    found = found or free.take_if(known.may_be_time)
    words = {words_of(free.table.header[column]): column for column in found}
    date = words.pop("date", None)
    if not words:
        return found[:1]
    time = words.get("time", words.get("timestamp", next(iter(words.values()))))
    return [time] if date is None else [date, time]


class _FreeColumns:
    """The columns that have no role yet."""

    def __init__(self, table: Table) -> None:
        self.table, self._free = table, dict(enumerate(table.names))

    @cached_property
    def _places(self) -> dict[str, int]:
        """Each name's first column. An exact name comes before one that differs in case."""
        pairs = list(enumerate(self.table.names))[::-1]
        return {key_of(name): n for n, name in pairs} | {name: n for n, name in pairs}

    def take(self, name: str, flag: str) -> int | None:
        return self.take_all([name], flag)[0] if name else None

    def take_all(self, names: Sequence[str], flag: str) -> list[int]:
        columns = []
        for name in names:
            column = self._places.get(name, self._places.get(key_of(name)))
            if column is None:
                header = self.table.header
                hint = did_you_mean(name, header) or f" Its columns are {listed(header)}."
                raise CupressoError(
                    f'{self.table.name}: no header names a column "{name}", as --{flag} does.'
                    + (hint if header else " With no header, give a column's number, from 1.")
                )
            if self._free.pop(column, None) is None:
                raise CupressoError(
                    f'{self.table.name}: --{flag} names "{name}", which has a role already.'
                )
            columns.append(column)
        return columns

    def take_if(self, test: Callable[[str], bool]) -> list[int]:
        columns = [column for column, name in self._free.items() if test(name)]
        for column in columns:
            del self._free[column]
        return columns

    def take_first(self, choices: Sequence[str]) -> int | None:
        places = {words_of(name): column for column, name in reversed(self._free.items())}
        column = next((places[choice] for choice in choices if choice in places), None)
        if column is not None:
            del self._free[column]
        return column
