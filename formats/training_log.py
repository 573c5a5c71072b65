"""Parses a training log, ours or Caffe's, into tables and curves."""

import codecs
import io
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from ..files import unreadable

Row = dict[str, float]

# Newer versions of glog put the year before the month.
_PREFIX = re.compile(
    r"[IWEF](?:\d{4})?(0[1-9]|1[0-2])(\d\d) (\d\d):(\d\d):(\d\d\.\d+) +\w+ \S+\] (?P<message>.*)"
)
_NUMBER = r"[-+]?(?:nan|inf|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
_ITERATION = re.compile(r"Iteration (\d+)")
_RATE = re.compile(rf"lr = ({_NUMBER})")
_OUTPUT = re.compile(rf"(Train|Test) net output #(\d+): (.+?) = ({_NUMBER})")
_LOSS = re.compile(rf"Iteration \d+.*, loss = ({_NUMBER})")
_TEST_NET = re.compile(r"Testing net \(#(\d+)\)")
_STOPPED = re.compile(r"NaN or infinite at iteration (\d{1,18}), so training has stopped")
# -log(FLT_MIN), which is what Caffe's SoftmaxWithLoss gives for scores that are NaN.
_SATURATED = 87.3365


@dataclass(frozen=True)
class Curve:
    source: str  # "solver", "train", "test", or "test #1" and so on
    name: str
    is_loss: bool


@dataclass(frozen=True)
class TrainingLog:
    curves: dict[Curve, dict[int, float]]  # each curve's values by iteration
    diverged_at: int | None  # the first iteration that shows a divergence


def read_log(path: str) -> TrainingLog:
    """Return the curves of a log. Only an output's first element is kept."""
    curves = defaultdict[Curve, dict[int, float]](dict)
    iteration, test, diverged = 0, "test", []
    for _, message in _messages(path):
        if found := _ITERATION.search(message):
            iteration = int(found[1][:18])
        if found := _TEST_NET.search(message):
            test = "test" if found[1] == "0" else f"test #{found[1]}"
        elif found := _OUTPUT.search(message):
            curve = Curve(
                "train" if found[1] == "Train" else test, found[3], message.endswith("loss)")
            )
            curves[curve].setdefault(iteration, float(found[4]))
        elif found := _LOSS.search(message):
            curves[Curve("solver", "loss", True)][iteration] = float(found[1])
        elif found := _RATE.search(message):
            curves[Curve("solver", "lr", False)][iteration] = float(found[1])
        elif found := _STOPPED.search(message):
            diverged.append(int(found[1]))
    for curve in (x for x in curves if x.is_loss and not x.source.startswith("test")):
        diverged += [x for x, y in curves[curve].items() if not math.isfinite(y) or y == _SATURATED]
    return TrainingLog(dict(curves), min(diverged, default=None))


def read_tables(path: str) -> dict[str, list[Row]]:
    """Return a table for each phase, with a row for each display or each test of a net."""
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
        with open(path, "rb") as raw, _as_text(raw) as file:
            # The year matters only for the length of February.
            year, last_month = datetime.fromtimestamp(Path(path).stat().st_mtime).year, 0
            for found in filter(None, (_PREFIX.search(line.replace("\xa0", " ")) for line in file)):
                month, day, hours, minutes = map(int, found.groups()[:4])
                if month < last_month:
                    year += 1
                last_month = month
                clock = timedelta(day - 1, float(found[5]), hours=hours, minutes=minutes)
                yield datetime(year, month, 1) + clock, found["message"].rstrip()
    except OSError as error:
        raise unreadable(path, error) from error


def _as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """Decode UTF-8, or the UTF-16 that `2>` writes in Windows PowerShell."""
    is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8", errors="replace")
