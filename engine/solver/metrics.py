"""Writes the displays and tests of the log as JSON Lines, for other programs."""

import json
import os
import re
import time
from collections.abc import Sequence
from math import isfinite
from typing import IO, Any, Protocol

from ...formats.outputs import has_in_head, refuse_foreign_file
from ..execution.executor import Output

_ITERATION = re.compile(rb'{"phase": "\w+", "iteration": (\d+),')


class MetricsWriter(Protocol):
    def write(self, phase: str, iteration: int, outputs: Sequence[Output], **facts: float) -> None:
        """Record a display ("train", with `loss` and `lr`) or a test (with `loss` and `net`)."""


class Metrics:
    def __init__(self, file: IO[str]) -> None:
        self._file, self._start = file, time.perf_counter()

    def write(self, phase: str, iteration: int, outputs: Sequence[Output], **facts: float) -> None:
        values = {each.name: list(map(_number, each.values.tolist())) for each in outputs}
        record: dict[str, Any] = {"phase": phase, "iteration": iteration}
        record["seconds"] = round(time.perf_counter() - self._start, 3)
        record |= {name: _number(value) for name, value in facts.items()}
        record["outputs"] = {name: x[0] if len(x) == 1 else x for name, x in values.items()}
        print(json.dumps(record), file=self._file, flush=True)


def open_metrics(path: str, resumed_at: int | None) -> IO[str]:
    """Open the file for appending, after removing what the run is about to write again."""
    refuse_foreign_file(path, "a file of metrics", has_in_head(b'{"phase": "'))
    if os.path.isfile(path):
        # In place, so that `tail -f` and any other run that writes there keep the same file.
        with open(path, "r+b") as file:
            if resumed_at is not None:
                kept = b"".join(line for line in file if not _is_outdated(line, resumed_at))
                file.seek(0)
                file.write(kept)
            file.truncate()
    return open(path, "a", encoding="utf-8")


def _is_outdated(line: bytes, resumed_at: int) -> bool:
    if not line.endswith(b"\n"):  # A kill has cut it short.
        return True
    found = _ITERATION.match(line)
    return found is not None and int(found[1]) >= resumed_at


def _number(value: float) -> float | None:
    if isinstance(value, int):
        return value
    return float(f"{value:.7g}") if isfinite(value) else None
