"""Runs one contender in a process of its own, so that contenders share no threads or memory.

Usage: worker.py MODULE:FUNCTION ARGUMENTS, with the function's keyword arguments as a JSON object.
The function sets the contender up and returns the callable to time. The worker calls that once.
Then, for each number on standard input, it repeats the call for so many seconds. Each time it
prints the mean seconds of one call. If the callable has an attribute `excluded_seconds`, a function
that returns a running total, that time is left out.

Real Caffe's Python 3.6 runs this file too, so it uses no later syntax.
"""

import importlib
import json
import os
import sys

sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))  # `python -I` leaves it out.

from timer import seconds_per_call


def main() -> None:
    # Whatever a library prints goes to the log, and not among the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module, function = sys.argv[1].split(":")
    call = getattr(importlib.import_module(module), function)(**json.loads(sys.argv[2]))
    excluded_seconds = getattr(call, "excluded_seconds", None)

    def measure(seconds: float) -> float:
        if excluded_seconds is None:
            return seconds_per_call(call, seconds)
        totals = [excluded_seconds()]

        def call_and_note() -> None:
            call()
            totals.append(excluded_seconds())

        mean = seconds_per_call(call_and_note, seconds)
        return mean - (totals[-1] - totals[0]) / (len(totals) - 1)

    latest = measure(0)
    print(latest, file=replies, flush=True)
    for seconds in map(float, sys.stdin):
        if latest < seconds / 4:  # Refill the processor's caches. A long call does that itself.
            measure(seconds / 8)
        latest = measure(seconds)
        print(latest, file=replies, flush=True)


if __name__ == "__main__":
    main()
