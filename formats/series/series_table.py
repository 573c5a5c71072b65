"""Time series in a table. Decides whether a row is a whole series or one step."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from ...errors import CupressoError
from .columns import Roles, completed, ordered, roles_of
from .names import are_steps, is_id, is_part, listed, places_of
from .numbers import NumberFormat, number_format
from .options import PLACES, ReadOptions, TableOptions
from .series_file import SeriesFile
from .series_rows import MAX_UNNAMED_CHANNELS, WHICH_LAYOUT, label_place, series_in_rows
from .series_steps import StepTable
from .table import LAST, Cells, Table, Wanted, keys_of, read_cells


def parse_table(table: Table, options: ReadOptions) -> SeriesFile:
    settings = completed(table, options)
    if settings.stride and not settings.window:
        raise CupressoError("--stride is the steps between two windows, so it needs --window.")
    options = replace(options, table=settings)
    roles = roles_of(table, settings, options.training)
    has_steps = _has_a_step_in_each_row(table, roles, options)
    if not has_steps and roles.times:  # The time of a whole series tells it from the others.
        roles = replace(roles, ids=[*roles.ids, *roles.times], times=())
    roles, place, ends = _with_unnamed_label(table, roles, options, has_steps)
    roles = ordered(table, roles, options, are_steps=not has_steps)

    sample = table.sampled([*roles.values, *roles.times])
    style = number_format(sample, options.text.decimal, table.separator, table.name)
    texts = roles.ids if roles.label is None or ends else [*roles.ids, roles.label]
    cells = read_cells(table, Wanted(roles.values, texts, roles.times, ends), style)
    label_style = _label_style(table, cells, roles, options)
    if has_steps:
        roles = _without_row_numbers(table, cells, _without_empty_ids(table, cells, roles), options)
        steps = StepTable(table, cells, roles, options, style)
        if settings.window:
            file = steps.windows(settings.window, label_style)
        else:
            file = steps.whole_series(label_style)
    else:
        file = series_in_rows(table, cells, roles, options, label_style)
    return replace(
        file,
        label_place=place,
        options=_to_keep(table, roles, file.options or settings, has_steps),
        notes=[*file.notes, *_notes(table, roles, options)],
    )


def _has_a_step_in_each_row(table: Table, roles: Roles, options: ReadOptions) -> bool:
    settings, training = options.table, options.training
    if settings.window or settings.series_in_rows:
        return bool(settings.window)
    names = [table.header[column] for column in roles.values] if table.header else []
    if training and training.has_named_steps and places_of(training.columns, names) is not None:
        return False
    # Many series may share a subject, and so may series of numbered steps share a session.
    is_wide = are_steps(names) and len(names) > MAX_UNNAMED_CHANNELS and not roles.times
    has_series_ids = bool(settings.id_column) or any(
        is_id(table.names[column]) or (is_part(table.names[column]) and not is_wide)
        for column in roles.ids
    )
    if has_series_ids and _ids_repeat(table, roles.ids):
        return True
    if training and training.columns and not training.has_named_steps:
        # With no ids, the model's channels make one series.
        return bool(roles.times) or places_of(training.columns, names) is not None
    if roles.times:
        time = table.names[roles.times[-1]]
        raise CupressoError(
            f'{table.name}: it has times in "{time}", but no id that the rows of a series share. '
            + WHICH_LAYOUT
        )
    return False


def _ids_repeat(table: Table, ids: Sequence[int]) -> bool:
    sampled = [tuple(row[n] for n in ids) for row in table.sample if len(row) > max(ids)]
    if len({key for key in sampled if all(key)}) < sum(map(all, sampled)):
        return True
    keys = keys_of(read_cells(table, Wanted(texts=ids), NumberFormat()), ids)
    return bool(keys.max() + 1 < len(keys))


def _with_unnamed_label(
    table: Table, roles: Roles, options: ReadOptions, has_steps: bool
) -> tuple[Roles, str, list[int]]:
    """Return the roles with a label that no name gives, its place, and the columns of `LAST`."""
    settings, training = options.table, options.training
    place = settings.label_column.lower()
    if roles.label is not None or not roles.values or (has_steps and place not in PLACES):
        return roles, "", []
    columns = list(range(table.width)) if has_steps or settings.channels else roles.values
    names = [table.header[column] for column in roles.values] if table.header else []
    is_complete = training and training.columns and places_of(training.columns, names) is not None
    if not place and not options.needs_labels and (settings.channels or is_complete):
        return roles, "", []
    place, ends = label_place(table, columns, options)
    if place == "none":
        return roles, place, []
    if place == "last" and len(ends) > 1:  # The rows differ in length.
        return replace(roles, label=LAST), place, sorted(ends)
    label = columns[0] if place == "first" else max(ends)
    values = [n for n in roles.values if n != label and (place == "first" or n < label)]
    ids, times = ([n for n in each if n != label] for each in (roles.ids, roles.times))
    group = None if roles.group == label else roles.group
    return Roles(values, label, ids, group, times), place, []


def _label_style(table: Table, cells: Cells, roles: Roles, options: ReadOptions) -> NumberFormat:
    """Return the format of the labels. Where they leave a doubt, it is that of the values."""
    if roles.label is None or not options.needs_labels:
        return NumberFormat()
    sample = chain(cells.texts[roles.label].values, table.sampled([*roles.values, *roles.times]))
    return number_format(sample, options.text.decimal, table.separator, table.name)


def _without_empty_ids(table: Table, cells: Cells, roles: Roles) -> Roles:
    """Drop a column of ids that is empty. One that is partly so is an error."""
    ids = [column for column in roles.ids if any(cells.texts[column].values)]
    for column in ids:
        text = cells.texts[column]
        if not all(text.values):
            line = cells.lines[(text.values == "")[text.codes].argmax()]
            raise table.error(line, f'"{table.names[column]}" is empty. Fill it in every row.')
    return replace(roles, ids=ids, group=roles.group if roles.group in ids else None)


def _without_row_numbers(table: Table, cells: Cells, roles: Roles, options: ReadOptions) -> Roles:
    """Drop an id that changes in nearly every row of a recording, since it only counts them."""
    if not options.table.window or options.table.id_column:
        return roles
    counters = []
    for column in roles.ids:
        codes = cells.texts[column].codes
        is_counter = (codes[1:] != codes[:-1]).sum() > 0.9 * len(codes)
        if is_counter and is_id(table.names[column]) and codes.max() ** 2 >= len(codes):
            counters.append(column)
    return replace(roles, ids=[column for column in roles.ids if column not in counters])


def _to_keep(table: Table, roles: Roles, settings: TableOptions, has_steps: bool) -> TableOptions:
    """Return the options for a later table. They name the label wherever it has a name."""
    label = ""
    if roles.label is not None and roles.label != LAST and (table.header or has_steps):
        label = table.names[roles.label]
    return replace(settings, label_column=label, channels=() if table.header else settings.channels)


def _notes(table: Table, roles: Roles, options: ReadOptions) -> list[str]:
    notes = []
    if roles.label is not None and options.needs_labels:
        if table.header:
            notes.append(f'Label: "{table.header[roles.label]}"')
        else:
            column = "the last cell" if roles.label == LAST else f"column {roles.label + 1}"
            notes.append(f"Label: {column}")
    if left_out := roles.left_out(table):
        notes.append(f"Columns left out: {listed(left_out)}")
    return notes
