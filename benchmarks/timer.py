"""The clock and the timing loop of the CPU benchmarks.

Real Caffe's Python 3.6 imports this module too, so it uses no later syntax.
"""

import os
import time
from collections.abc import Callable

CPU_TIME_VARIABLE = "BENCH_CPU_TIME"

# Wall-clock time, unless the driver has asked this process for processor time.
clock = time.process_time if os.environ.get(CPU_TIME_VARIABLE) else time.perf_counter


def seconds_per_call(call: "Callable[[], object]", seconds: float) -> float:
    """Return the mean time of `call`, repeated for at least `seconds` and at least once."""
    start, calls = clock(), 0
    while True:
        call()
        calls += 1
        spent = clock() - start
        if spent >= seconds:
            return spent / calls
