"""A table with a step in each row: series that ids tell apart, or recordings to cut up."""

import logging
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...errors import CupressoError
from .columns import Roles
from .groups import are_amounts, can_be_held_out, classes_of, named_groups
from .labels import MISSING_LABELS, labels_of
from .names import listed
from .numbers import NumberFormat
from .options import ReadOptions
from .series_file import SeriesFile
from .stamps import joined_stamps
from .table import Cells, Rows, Table, keys_of
from .timeline import Flags, timeline_of
from .windows import Windows

log = logging.getLogger(__name__)

_UNLABELLED = -1


class StepTable:
    """The rows of a table, by series and time. A `Rows` here counts rows in that order."""

    def __init__(
        self, table: Table, cells: Cells, roles: Roles, options: ReadOptions, style: NumberFormat
    ) -> None:
        self.table, self.cells, self.roles, self.options = table, cells, roles, options
        self.stamps = joined_stamps(cells.times).set_axis(cells.lines) if cells.times else None
        keys = keys_of(cells, roles.ids)
        self.timeline = timeline_of(table, keys, self.stamps, options, style)
        self.order, self.values = self.timeline.order, cells.values
        if (self.order[1:] < self.order[:-1]).any():
            self.values = self.values[self.order]
        self.firsts = np.flatnonzero(self.timeline.is_first)
        self.notes: list[str] = []
        self._warn_of_times()
        if options.training is None and not options.table.channels:
            self._warn_of_metadata()

    def whole_series(self, style: NumberFormat) -> SeriesFile:
        """Return a series for each id. `style` is the format of the labels."""
        firsts, lasts = self.firsts, np.append(self.firsts[1:], len(self.values)) - 1
        labels = self._series_labels(style)
        if self.timeline.is_after_gap.any():
            self._warn(self.timeline.is_after_gap, "gap(s) in time are closed")
        is_missing = self._missing(self.timeline.is_first)
        if is_missing.any():
            is_kept = ~np.logical_or.reduceat(is_missing, firsts)
            if not self.options.table.missing or not is_kept.any():
                raise self.table.error(
                    self._line(is_missing),
                    "a value is missing (NaN). Fill the gap, or give --missing=interpolate, or "
                    "--missing=drop if other series are whole.",
                )
            self.notes.append(f"Left out: {np.count_nonzero(~is_kept)} series with missing values")
            firsts, lasts = firsts[is_kept], lasts[is_kept]
            labels = None if labels is None else labels[is_kept]
        series: Any
        if np.all(lasts - firsts + 1 == len(self.values) / len(firsts)):
            series = self.values.reshape(len(firsts), -1, self.values.shape[1])
        else:
            series = [self.values[a : b + 1] for a, b in zip(firsts, lasts, strict=True)]
        groups = self._groups(firsts, classes_of(labels, len(firsts), self.options.task))
        return self._file("A step in each row", series, labels, groups, (firsts, lasts))

    def windows(self, size: int, style: NumberFormat) -> SeriesFile:
        """Return the windows that span no gap, no missing value and no change of class."""
        windows, labels = self._labelled_windows(size, style)
        classes = classes_of(labels, len(windows.starts), self.options.task)
        groups = self._groups(windows.starts, classes)
        if groups is None and self.options.training is None:
            groups, is_kept = self._recordings_or_blocks(windows, classes)
            windows, groups = windows[is_kept], groups[is_kept]
            labels = None if labels is None else labels[is_kept]
        if unused := len(self.values) - windows.covered:
            self.notes.append(f"Left out: {unused} of {len(self.values)} rows, in no window")
        if 2 * windows.covered < len(self.values) and windows.stride <= size:
            message = "%s: most rows are in no window. See --window, --max_gap and --missing."
            log.warning(message, self.table.name)
        layout = f"{len(self.firsts)} recording(s), in windows of {size} every {windows.stride}"
        series = windows.cut(self.values, self.table.name)
        ends = windows.starts, windows.starts + size - 1
        return self._file(f"{layout} steps", series, labels, groups, ends)

    def _labelled_windows(
        self, size: int, style: NumberFormat
    ) -> tuple[Windows, NDArray[Any] | None]:
        is_break = self.timeline.is_first | self.timeline.is_after_gap
        if self.timeline.is_after_gap.any():
            self._warn(self.timeline.is_after_gap, "gap(s) in time, which no window spans")
        is_missing = self._missing(is_break)
        if is_missing.any():
            self._warn(is_missing, "row(s) have a missing value, and are in no window")
        codes, found = self._labels(style)
        has_amounts = found is not None and are_amounts(found, self.options.task)
        if found is not None and not has_amounts:
            is_break[1:] |= codes[1:] != codes[:-1]
        if (codes == _UNLABELLED).any():
            self._warn(codes == _UNLABELLED, "row(s) have no label, and are in no window")
        stride = self.options.table.stride or size
        windows = Windows.of(is_break, ~is_missing & (codes != _UNLABELLED), size, stride)
        if not len(windows.starts):
            raise CupressoError(
                f"{self.table.name}: no window of {size} steps fits between its gaps, missing "
                "values and changes of id or class. See --window, --max_gap, --missing and --task."
            )
        if found is None or not has_amounts:
            return windows, None if found is None else found[codes[windows.starts]]
        if not self.options.task and not (found % 1).any():
            raise CupressoError(
                f"{self.table.name}: the labels are {len(found)} different whole numbers, which "
                "could be classes or amounts. Give --task: classification or regression."
            )
        sums = np.append(0, found[codes].cumsum())
        self.notes.append("A window's target is the mean of its rows")
        return windows, (sums[windows.starts + size] - sums[windows.starts]) / size

    def _recordings_or_blocks(self, windows: Windows, classes: Rows) -> tuple[Rows, Flags]:
        """Return each window's group, and whether the window is kept."""
        recordings = self.firsts.searchsorted(windows.starts, "right") - 1
        if can_be_held_out(recordings, classes):
            self.notes.append(f"Groups: the {len(np.unique(recordings))} recordings")
            return recordings, np.ones(len(recordings), bool)
        blocks, is_kept = windows.blocks(classes)
        self.notes.append(
            f"Groups: {blocks[-1] + 1} contiguous blocks that share no sample, since there are too "
            "few recordings to hold any out. New recordings may score lower"
        )
        return blocks, is_kept

    def _labels(self, style: NumberFormat) -> tuple[NDArray[np.int32], NDArray[Any] | None]:
        """Return the number of each row's label, and the different labels if any are needed."""
        if self.roles.label is None or not self.options.needs_labels:
            return np.zeros(len(self.values), np.int32), None
        text = self.cells.texts[self.roles.label]
        is_given = np.array([cell.lower() not in MISSING_LABELS for cell in text.values])
        if not is_given.any():
            raise self.table.error(self.cells.lines[0], "the label is missing, or NaN.")
        counts = np.bincount(text.codes)[is_given]
        given = Counter(dict(zip(text.values[is_given], counts.tolist(), strict=True)))
        labels = labels_of(given, self.table.name, self.options.task, style)
        codes = np.full(len(text.values), _UNLABELLED, np.int32)
        found, codes[is_given] = np.unique(labels, return_inverse=True)
        return codes[text.codes[self.order]], found

    def _series_labels(self, style: NumberFormat) -> NDArray[Any] | None:
        codes, found = self._labels(style)
        if (codes == _UNLABELLED).any():
            message = "the label is missing, or NaN."
            raise self.table.error(self._line(codes == _UNLABELLED), message)
        changes = (np.diff(codes, prepend=codes[:1]) != 0) & ~self.timeline.is_first
        if changes.any():
            row = self.order[changes.argmax()]
            name = " ".join(self.cells.texts[n].at(row) for n in self.roles.ids)
            raise self.table.error(
                self._line(changes),
                f'the series "{name}" changes its label. If it is a continuous recording, give '
                "--window, the steps to cut it into.",
            )
        return None if found is None else found[codes[self.firsts]]

    def _missing(self, is_break: Flags) -> Flags:
        """Interpolate between the breaks, if asked to. Return which rows still lack a value."""
        if self.options.table.missing == "interpolate":
            filled = 0
            for stretch in np.split(self.values, np.flatnonzero(is_break)[1:]):
                is_nan = np.isnan(stretch)
                for channel in np.flatnonzero(is_nan.any(0) & ~is_nan.all(0)):
                    holes = np.flatnonzero(is_nan[:, channel])
                    known = np.flatnonzero(~is_nan[:, channel])
                    stretch[holes, channel] = np.interp(holes, known, stretch[known, channel])
                    filled += len(holes)
            if filled:
                self.notes.append(f"Interpolated: {filled} missing value(s)")
        return np.asarray(np.isnan(self.values).any(1))

    def _groups(self, firsts: Rows, classes: Rows) -> NDArray[Any] | None:
        rows = self.order[firsts]
        groups, notes = named_groups(
            self.table, self.cells, self.roles, self.options, rows, classes
        )
        self.notes += notes
        return groups

    def _file(
        self,
        layout: str,
        series: Any,
        labels: NDArray[Any] | None,
        groups: NDArray[Any] | None,
        ends: tuple[Rows, Rows],
    ) -> SeriesFile:
        """`ends` are the first and the last row of each series."""
        names, roles = self.table.names, self.roles
        first, last = self.order[ends[0]], self.order[ends[1]]
        channels = [names[column] for column in roles.values]
        notes = [layout, f"Channels: {listed(channels)}"]
        for role, columns in (("Ids", roles.ids), ("Time", roles.times)):
            if columns:
                notes.append(f"{role}: {listed([names[column] for column in columns])}")
        times = None
        if self.options.table.window:
            stamps = pd.Series(self.cells.lines) if self.stamps is None else self.stamps
            if stamps.dtype.kind in "mM":
                stamps = stamps.astype(str)
            times = stamps.iloc[first].to_numpy(object), stamps.iloc[last].to_numpy(object)
        return SeriesFile(
            series,
            labels,
            columns=channels if self.table.header else (),
            options=replace(self.options.table, period=self.timeline.period),
            groups=groups,
            ids=tuple((names[n], self.cells.texts[n].at(first)) for n in roles.ids),
            times=times,
            notes=notes + self.notes,
        )

    def _warn_of_times(self) -> None:
        name, period, trained = self.table.name, self.timeline.period, self.options.table.period
        if self.timeline.repeats:
            log.warning("%s: %d row(s) repeat the time of another.", name, self.timeline.repeats)
        if period and trained and not 0.8 < period / trained < 1.25:
            message = "%s: its steps are %.4g apart in time, but those in training were %.4g."
            log.warning(message, name, period, trained)

    def _warn_of_metadata(self) -> None:
        """Warn of a channel that behaves like a time or an id, but is not called so."""
        is_inner = ~self.timeline.is_first[1:]
        for values, column in zip(self.values.T, self.roles.values, strict=True):
            steps = np.diff(values)[is_inner]
            if len(steps) < 100:
                continue
            if np.mean(steps > 0) > 0.99:
                fact = "only rises, as a time does. See --time_column"
            elif np.mean(steps == 0) > 0.99 and (values != values[0]).any():
                fact = "hardly changes, like an id. See --group"
            else:
                continue
            name = self.table.names[column]
            log.warning('%s: the channel "%s" %s and --ignore.', self.table.name, name, fact)

    def _warn(self, is_affected: Flags, fact: str) -> None:
        """Warn of these rows, and note them for the report."""
        count = np.count_nonzero(is_affected)
        where = f"{self.table.row_noun} {self._line(is_affected)}"
        log.warning("%s: %d %s. The first is at %s.", self.table.name, count, fact, where)
        self.notes.append(f"{count} {fact}")

    def _line(self, is_affected: Flags) -> int:
        return int(self.cells.lines[self.order[is_affected.argmax()]])
