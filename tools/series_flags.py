"""The flags with which `caffe search` and `caffe predict` read a file of series."""

from dataclasses import dataclass

from ..formats.series.options import TableOptions, TextOptions, names_in
from .flags import flag


@dataclass(frozen=True, kw_only=True)
class SeriesFlags:
    label_column: str = flag("", "In a table of series, the labels: a name, first, last or none.")
    id_column: str = flag("", "The column that tells the series or the recordings apart.")
    time_column: str = flag("", "The column of times.")
    channels: str = flag("", "The columns to use as channels, in order, separated by commas.")
    ignore: str = flag("", "The columns to leave out, separated by commas.")
    series_in_rows: bool = flag(False, "Each row is a whole series, though it looks like a step.")
    stride: int | None = flag(None, "The steps from one window of a recording to the next.")
    max_gap: int | None = flag(None, "How many steps the time may skip before that is a gap.")
    missing: str = flag("", "For missing values: drop the series or window, or interpolate.")
    channels_first: bool | None = flag(None, "An .npz holds (series, channels, steps).")
    encoding: str = flag("", "The encoding of a text file, such as cp1251.")
    decimal: str = flag("", "The decimal mark, point or comma. The other separates thousands.")
    time_format: str = flag("", "dayfirst, monthfirst, or a format such as %d/%m/%Y %H:%M.")

    def table_options(self, window: int | None = None, group: str = "") -> TableOptions:
        return TableOptions(
            label_column=self.label_column,
            id_column=self.id_column,
            time_column=self.time_column,
            group=group,
            channels=names_in(self.channels),
            ignore=names_in(self.ignore),
            series_in_rows=self.series_in_rows,
            window=window,
            stride=self.stride,
            max_gap=self.max_gap,
            missing=self.missing,
        )

    def text_options(self) -> TextOptions:
        return TextOptions(self.encoding, self.decimal, self.time_format)
