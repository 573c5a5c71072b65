"""What the log shows, as JSON Lines for other programs."""

import json
import time
from collections.abc import Sequence
from math import isfinite
from typing import IO, Any

from .replay import Output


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


def _number(value: float) -> float | None:
    if isinstance(value, int):
        return value
    return float(f"{value:.7g}") if isfinite(value) else None
