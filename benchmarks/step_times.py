"""Times whole training steps, data loading included, for all contenders in turn."""

import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from workloads import without_tests

from cupresso.protos import caffe_pb2 as pb

THREADS = 2
_ROUNDS, _LONG_ROUNDS = 7, 3
# Without these, glibc returns PyTorch's large tensors to the system and faults them in each step.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def environment(threads: int = THREADS) -> dict[str, str]:
    return os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))


def measure(
    solver: pb.SolverParameter, steps: int, names: Sequence[str], folder: Path
) -> dict[str, float]:
    """Each contender's median milliseconds. Rounds interleave, so that drift hits all alike."""
    solver = without_tests(solver)
    path = folder / "timed.prototxt"
    path.write_text(str(solver))
    with ExitStack() as stack:
        timers: dict[str, Callable[[], float]] = {}
        for name in names:
            if name.startswith("caffe"):
                threads = 1 if "1 thread" in name else THREADS
                timers[name] = partial(_caffe_round, solver, max(steps // 8, 3), threads, folder)
            else:
                settings = {} if name == "cupresso" else _KEEP_MEMORY
                timers[name] = partial(
                    ask, stack.enter_context(_start(name, path, settings)), steps
                )
            timers[name]()  # Each starts alone, since it may choose its kernels by timing them.
        count = _ROUNDS if steps > 1 else _LONG_ROUNDS
        rounds = [{name: timer() for name, timer in timers.items()} for _ in range(count)]
    return {name: statistics.median(times[name] for times in rounds) for name in names}


def peak_megabytes(solver: pb.SolverParameter, name: str, folder: Path) -> float:
    """Over two steps, with the allocator's own settings."""
    path = folder / "timed.prototxt"
    path.write_text(str(without_tests(solver)))
    with _start(name, path, {}) as process:
        return ask(process, 0)


def _start(name: str, solver: Path, settings: dict[str, str]) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, Path(__file__).with_name("contender.py"), name, solver],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment() | settings,
    )


def ask(process: "subprocess.Popen[str]", amount: int) -> float:
    """Has a contender do so much work, and returns its milliseconds."""
    assert process.stdin and process.stdout
    time.sleep(0.3)  # for the previous contender's threads to stop spinning
    print(amount, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def _caffe_round(solver: pb.SolverParameter, steps: int, threads: int, folder: Path) -> float:
    """Reads the time from Caffe's own log, which leaves its start and first step out."""
    path = folder / "caffe.prototxt"
    solver.display, solver.max_iter = steps, steps + 1
    path.write_text(str(solver))
    program = Path(os.environ["CAFFE_REFERENCE"], "bin", "caffe")
    log = subprocess.run(
        [program, "train", "--solver", path],
        capture_output=True,
        text=True,
        check=True,
        env=environment(threads) | _KEEP_MEMORY | {"GLOG_logtostderr": "1"},
    ).stderr
    return 1000 / float(re.findall(r"\((\S+) iter/s", log)[-1])
