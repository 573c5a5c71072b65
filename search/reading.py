"""Reads a file or a DataFrame into series, labels and groups, as `caffe search` does."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from numpy.typing import NDArray

from ..errors import CupressoError
from ..formats.series import series as files
from ..formats.series.options import ReadOptions, TableOptions, TextOptions, Training, names_in
from ..formats.series.series_file import SeriesFile
from .data.arguments import check_keywords
from .data.frames import is_frame
from .data.series import Layout, Series, Source, as_series
from .data.targets import as_task
from .model import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SeriesData:
    """The result of `read_series`. Each array has one entry for each series.

    Attributes:
        X: The series, which `tune` and `Model` accept. `X.values` is their array of shape (series,
            steps, channels).
        y: The labels or targets, if they were read.
        groups: The groups that validation should keep together, such as subjects.
        ids: The values of each id column, by the column's name.
        start: The time of each window's first step, or its line if the table has no times.
        end: The same for each window's last step.
        notes: Sentences that say which columns were read and what was left out.
    """

    X: Series
    y: NDArray[Any] | None
    groups: NDArray[Any] | None
    ids: dict[str, NDArray[Any]]
    start: NDArray[Any] | None
    end: NDArray[Any] | None
    notes: Sequence[str]


def read_series(
    source: Any,
    *,
    model: Model | None = None,
    labelled: bool | None = None,
    task: str | None = None,
    channels_first: bool | None = None,
    **keywords: Any,
) -> SeriesData:
    """Read series, labels and groups from a file or a DataFrame, as `caffe search` does.

    Args:
        source: A DataFrame, or the path of a `.ts`, an `.npz` or a table.
        model: A trained model. The source is then read in the same way as its training data.
        labelled: Whether to read labels, and to cut windows where they change. By default this is
            done only when there is no `model`.
        task: "classification" or "regression". By default it is inferred from the labels.
        channels_first: Whether an `.npz` holds (series, channels, steps).
        **keywords: The flags of `caffe search` for files: `window`, `stride`, `max_gap`, `missing`,
            `group`, `label_column`, `id_column`, `time_column`, `channels`, `ignore`,
            `series_in_rows`, `encoding`, `decimal` and `time_format`.

    Raises:
        CupressoError: The source cannot be read, is ambiguous, or lacks a column of `model`.
    """
    text = {field.name for field in fields(TextOptions)}
    check_keywords(keywords, text | {field.name for field in fields(TableOptions)} - {"period"})
    table: dict[str, Any] = {name: x for name, x in keywords.items() if name not in text}
    for name in {"channels", "ignore"} & set(table):
        table[name] = names_in(table[name])
    options = ReadOptions(
        TableOptions(**{name: x for name, x in table.items() if x is not None}),
        TextOptions(**{name: x for name, x in keywords.items() if name in text and x}),
        task and as_task(task),
        needs_labels=model is None if labelled is None else labelled,
    )
    if model is not None:
        training = training_of(model.design.layout, model.source)
        options = replace(options, training=training, task=model.task)
    if is_frame(source):
        name, file = "The DataFrame", files.read_frame(source, options)
    elif isinstance(source, str | os.PathLike):
        name, file = os.fspath(source), files.read_series(source, options)
    else:
        raise CupressoError(f"Expected a file's name or a DataFrame, not {type(source).__name__}.")
    for note in file.notes:
        log.info("%s: %s", name, note)
    series = series_of(file, name, channels_first, None if model is None else model.source)
    start, end = file.times or (None, None)
    labels = file.labels if options.needs_labels else None
    return SeriesData(series, labels, file.groups, dict(file.ids), start, end, file.notes)


def series_of(
    file: SeriesFile, name: str, channels_first: bool | None, trained: Source | None = None
) -> Series:
    """Convert the file's series. `trained` is the source of the training data, if this is not."""
    if channels_first and not file.has_free_axes:
        raise CupressoError(f"{name}: channels_first is for arrays, and this is no .npz.")
    if channels_first is None and (trained or not file.has_free_axes):
        channels_first = bool(trained and trained.channels_first and file.has_free_axes)
    series = as_series(file.series, name, channels_first)
    if trained:  # The reader has matched the columns.
        return replace(series, source=trained)
    return replace(series, source=Source(tuple(file.columns), bool(channels_first), file.options))


def training_of(layout: Layout, source: Source, label_place: str = "") -> Training:
    options = source.table or TableOptions()
    return Training(layout.steps, layout.channels, source.columns, options, label_place)
