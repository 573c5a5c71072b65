"""parse_log: the outputs in a training log, ours or Caffe's, as two tables."""

import argparse
import csv
import io
from pathlib import Path

from ..errors import CupressoError
from ..files import StrPath, read_head
from ..formats.atomic import write_file
from ..formats.outputs import refuse_foreign_file
from ..formats.training_log import Row, read_tables
from .entry import run_tool


def main() -> int:
    return run_tool(_write_tables)


def _write_tables(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("parse_log", description="Make CSV files of a training log.")
    parser.add_argument("logfile_path", help="The log of `caffe train`.")
    parser.add_argument("output_dir", help="The folder for <log's name>.train and .test.")
    parser.add_argument("--verbose", action="store_true", help="Name the files written.")
    parser.add_argument("--delimiter", default=",", help="Between columns (default: a comma).")
    flags = parser.parse_args(argv)
    if len(flags.delimiter) != 1 or flags.delimiter in '"\r\n':
        raise CupressoError(
            f"--delimiter takes one character other than a quote or a line end, "
            f"got {flags.delimiter!r}. For a tab, write $'\\t'."
        )
    tables = read_tables(flags.logfile_path)
    if not any(tables.values()):
        raise CupressoError(
            f"{flags.logfile_path}: found no train or test outputs. Expected a log in UTF-8, "
            "as `caffe train ... 2> train.log` writes it for a solver that sets display."
        )
    name = Path(flags.logfile_path).name
    paths = {phase: Path(flags.output_dir, f"{name}.{phase.lower()}") for phase in tables}
    for phase, rows in tables.items():
        if rows:
            refuse_foreign_file(paths[phase], "a table by parse_log", _is_table)
    for phase, rows in tables.items():
        path = paths[phase]
        if rows:
            write_file(path, _as_csv(rows, flags.delimiter).encode())
        if flags.verbose:
            print(f"Wrote {path}" if rows else f"Not writing {path}; no lines to write")


def _is_table(path: StrPath) -> bool:
    return read_head(path, 8) == b"NumIters"


def _as_csv(rows: list[Row], delimiter: str) -> str:
    text = io.StringIO()
    columns = dict.fromkeys(name for row in rows for name in row)
    writer = csv.DictWriter(text, columns, delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
