"""parse_log: the outputs in a training log, ours or Caffe's, as two tables."""

import argparse
import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

from ..errors import CupressoError
from ..formats.atomic import write_file
from ..protos.files import unreadable
from .entry import run_tool

Row = dict[str, float]

# Newer versions of glog put the year before the month.
_PREFIX = re.compile(
    r"[IWEF](?:\d{4})?(0[1-9]|1[0-2])(\d\d) (\d\d):(\d\d):(\d\d\.\d+) +\w+ \S+\] (?P<message>.*)"
)
_NUMBER = r"[-+]?(?:nan|inf|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
_ITERATION = re.compile(r"Iteration (\d+)")
_RATE = re.compile(rf"lr = ({_NUMBER})")
_OUTPUT = re.compile(rf"(Train|Test) net output #(\d+): (.+?) = ({_NUMBER})")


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
    tables = _read_tables(flags.logfile_path)
    if not any(tables.values()):
        raise CupressoError(
            f"{flags.logfile_path}: found no train or test outputs. Expected a log in UTF-8, "
            "as `caffe train ... 2> train.log` writes it for a solver that sets display."
        )
    for phase, rows in tables.items():
        path = Path(flags.output_dir, f"{Path(flags.logfile_path).name}.{phase.lower()}")
        if rows:
            write_file(path, _as_csv(rows, flags.delimiter).encode())
        if flags.verbose:
            print(f"Wrote {path}" if rows else f"Not writing {path}; no lines to write")


def _read_tables(path: str) -> dict[str, list[Row]]:
    """By phase. A row is one display of the train net, or one test of one test net."""
    tables: dict[str, list[Row]] = {"Train": [], "Test": []}
    start: datetime | None = None
    iteration, rate, first_rate = None, math.nan, math.nan
    elements: Counter[str] = Counter()
    for time, message in _messages(path):
        if found := _ITERATION.search(message):
            iteration = float(found[1])
        if start is None and (found or "Solving" in message):
            start = time
        if start is None or iteration is None:
            continue
        if found := _RATE.search(message):
            rate = float(found[1])
            first_rate = rate if math.isnan(first_rate) else first_rate
        if found := _OUTPUT.search(message):
            phase, number, name, value = found.groups()
            rows = tables[phase]
            if number == "0" or not rows or rows[-1]["NumIters"] != iteration:
                seconds = (time - start).total_seconds()
                rows.append({"NumIters": iteration, "Seconds": seconds, "LearningRate": rate})
                elements.clear()
            rows[-1][f"{name}[{elements[name]}]" if elements[name] else name] = float(value)
            elements[name] += 1
    for rows in tables.values():
        # A rate is logged after the outputs of its iteration, so the first row has seen none.
        if rows:
            rows[0]["LearningRate"] = rows[1]["LearningRate"] if rows[1:] else first_rate
    return tables


def _messages(path: str) -> Iterator[tuple[datetime, str]]:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            # The year matters only for the length of February.
            year, last_month = datetime.fromtimestamp(Path(path).stat().st_mtime).year, 0
            for found in filter(None, map(_PREFIX.search, file)):
                month, day, hours, minutes = map(int, found.groups()[:4])
                year, last_month = year + (month < last_month), month
                clock = timedelta(day - 1, float(found[5]), hours=hours, minutes=minutes)
                yield datetime(year, month, 1) + clock, found["message"]
    except OSError as error:
        raise unreadable(path, error) from error


def _as_csv(rows: list[Row], delimiter: str) -> str:
    text = io.StringIO()
    columns = dict.fromkeys(name for row in rows for name in row)
    writer = csv.DictWriter(text, columns, delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
