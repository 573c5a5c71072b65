"""Reads and checks the files of `caffe search`, and says what is in them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...errors import CupressoError
from ...formats.series.names import listed
from ...formats.series.options import PLACES, ReadOptions, TableOptions
from ...formats.series.series import read_series
from ...formats.series.series_file import SeriesFile
from ...search.data.dataset import Examples
from ...search.data.targets import LabelEncoder, encoder_for
from ...search.reading import series_of, training_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Input:
    file: SeriesFile
    examples: Examples


class Inputs:
    """The training file, and how to read others like it. `notes` say what has been read."""

    def __init__(self, path: str, options: ReadOptions, channels_first: bool | None) -> None:
        file = _labelled(path, options)
        self.encoder: LabelEncoder = encoder_for(file.labels, path, options.task or file.task)
        series = series_of(file, path, channels_first)
        layout = series.layout
        self.train = Input(
            file, Examples.of(series, file.labels, self.encoder, layout, (path, path))
        )
        training = training_of(layout, series.source, file.label_place)
        # A later file may lack a column that the flags name, such as one to ignore.
        table = options.table if file.options is None else TableOptions()
        if options.table.label_column.lower() in PLACES:
            table = replace(table, label_column=options.table.label_column)
        self._options = replace(options, table=table, task=self.encoder.task, training=training)
        task = f"{self.encoder.outputs} classes" if self.encoder.labels else "regression"
        steps = f"up to {layout.steps}" if layout.is_masked else layout.steps
        size = f"{len(series)} series of {steps} steps and {layout.channels} channel(s); {task}"
        self.notes: Sequence[str] = [size, *file.notes]
        for note in self.notes:
            log.info("%s", note)

    def read(self, path: str) -> Input:
        """Read a file of validation or test data in the way of the training file."""
        file, first = _labelled(path, self._options), self.train.examples.series
        series = series_of(file, path, None, first.source)
        examples = Examples.of(series, file.labels, self.encoder, first.layout, (path, path))
        if file.notes:
            log.info("%s: %d series. %s", path, len(examples), ". ".join(file.notes))
        ours, theirs = self.train.file.groups, file.groups
        # Numbers stand for recordings or blocks, and mean nothing in another file.
        if ours is not None and theirs is not None and ours.dtype.kind == theirs.dtype.kind == "U":
            shared = np.intersect1d(ours, theirs).tolist()
            if shared:
                message = "%s: the group(s) %s are in training too, which flatters the score."
                log.warning(message, path, listed(shared))
        return Input(file, examples)


def _labelled(path: str, options: ReadOptions) -> SeriesFile:
    file = read_series(path, options)
    if file.labels is None:
        raise CupressoError(f"{path}: there are no labels in it. In a table, give --label_column.")
    return file
