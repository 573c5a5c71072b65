"""Runs contenders in a process apart, so that frameworks share no threads or memory.

Each line of standard input is a request as JSON: a method of `Contenders`, then its arguments.
Each reply is a line of JSON too, with a "result" or an "error".

Real Caffe's Python 3.6 runs this file too, so it uses no later syntax.
"""

import gc
import importlib
import json
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))  # `python -I` leaves it out.

from timer import seconds_per_call


class Contenders:
    """Callables to time, by the numbers that the driver gives them."""

    def __init__(self) -> None:
        self._calls: dict[int, Any] = {}
        self._latest: dict[int, float] = {}

    def start(self, number: int, function: str, arguments: "dict[str, Any]") -> float:
        """Get the callable from "module:function", and return the seconds of its first call."""
        module, name = function.split(":")
        self._calls[number] = getattr(importlib.import_module(module), name)(**arguments)
        self._latest[number] = _measure(self._calls[number], 0)
        return self._latest[number]

    def time(self, number: int, seconds: float) -> float:
        """Repeat the call for so many seconds, and return the mean seconds of one."""
        # This refills the processor's caches. A long call does that itself.
        if self._latest[number] < seconds / 4:
            _measure(self._calls[number], seconds / 8)
        self._latest[number] = _measure(self._calls[number], seconds)
        return self._latest[number]

    def ask(self, number: int, name: str, arguments: "dict[str, Any]") -> Any:
        """Call a function that is an attribute of the callable."""
        return getattr(self._calls[number], name)(**arguments)

    def drop(self, number: int) -> None:
        del self._calls[number]
        gc.collect()


def _measure(call: "Callable[[], object]", seconds: float) -> float:
    """The call's attribute `excluded_seconds` may give a running total of time to leave out."""
    excluded_seconds = getattr(call, "excluded_seconds", None)
    if excluded_seconds is None:
        return seconds_per_call(call, seconds)
    totals = [excluded_seconds()]

    def call_and_note() -> None:
        call()
        totals.append(excluded_seconds())

    mean = seconds_per_call(call_and_note, seconds)
    return mean - (totals[-1] - totals[0]) / (len(totals) - 1)


def main() -> None:
    # Whatever a library prints goes to the log, and not among the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    contenders = Contenders()
    for method, *arguments in map(json.loads, sys.stdin):
        try:
            reply = {"result": getattr(contenders, method)(*arguments)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
