"""Starts the contenders of a benchmark, and times them in interleaved rounds."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from processes import Command, ContenderError, Training, Worker
from timer import CPU_TIME_VARIABLE
from workloads import changed, without_tests

from cupresso.protos import caffe_pb2 as pb

Timer = Callable[[], float]  # It runs one round, and returns the seconds of one call.

OUR_PROGRAMS = Path(sys.executable).parent
# Without these, glibc returns a peer's large arrays to the system and faults them in at each step.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def caffe_programs() -> Path | None:
    """Return the folder of real Caffe's programs, if CAFFE_REFERENCE names its prefix."""
    prefix = os.environ.get("CAFFE_REFERENCE")
    return Path(prefix, "bin").resolve() if prefix else None


@dataclass(frozen=True)
class Settings:
    threads: int = 2
    rounds: int = 5  # Calls of more than `round_seconds` get half as many, rounded up.
    round_seconds: float = 0.2
    cpu_time: bool = False  # Processor time in place of wall-clock time, for a busy machine
    compile: bool = False
    seed: int = 0  # of the generated nets
    avx2: bool = False


@dataclass(frozen=True)
class Driver:
    settings: Settings
    folder: Path  # for nets and databases, which the cases of a run share
    processes: ExitStack = field(default_factory=ExitStack)  # closed after each case

    def environment(self, threads: int | None = None) -> dict[str, str]:
        count = str(threads or self.settings.threads)
        return os.environ | {
            "OMP_NUM_THREADS": count,
            "OPENBLAS_NUM_THREADS": count,
            "GLOG_logtostderr": "1",
            "GLOG_minloglevel": "0",
            CPU_TIME_VARIABLE: "1" if self.settings.cpu_time else "",
        }

    def start(
        self,
        function: str,
        *,
        threads: int | None = None,
        variables: Mapping[str, str] | None = None,
        programs: Path | None = None,
        **arguments: Any,
    ) -> Worker:
        """Start a worker, and wait for its first call, since it may choose kernels by timing them.

        Args:
            function: "module:name" of the function that returns the callable to time.
            threads: How many it computes on, if not the run's number.
            variables: More environment variables.
            programs: The folder of another Python to run it in, such as real Caffe's.
            arguments: The function's own.
        """
        python: Command = [programs / "python", "-I"] if programs else [sys.executable]
        script = Path(__file__).resolve().with_name("worker.py")
        command = [*python, script, function, json.dumps(arguments, default=str)]
        environment = self.environment(threads) | dict(variables or {})
        return self.processes.enter_context(Worker(command, environment, self.folder))

    def train(
        self,
        solver: pb.SolverParameter,
        *,
        threads: int | None = None,
        variables: Mapping[str, str] | None = None,
        programs: Path = OUR_PROGRAMS,
        launcher: Command = (),
    ) -> Training:
        """Start `caffe train`, from the folder `programs`. Use the result in a `with` block."""
        command = [*launcher, programs / "caffe", "train", "--solver", self.write(solver)]
        return Training(command, self.environment(threads) | dict(variables or {}), self.folder)

    def run(self, *arguments: str) -> str:
        """Run our `caffe` command to its end, and return its log."""
        command = [OUR_PROGRAMS / "caffe", *arguments]
        result = subprocess.run(command, env=self.environment(), capture_output=True, text=True)
        if result.returncode:
            raise ContenderError(f"caffe {arguments[0]} failed:\n{result.stderr[-2000:]}")
        return result.stderr

    def write(self, message: pb.SolverParameter | pb.NetParameter) -> Path:
        """Write a new prototxt file, and return its path."""
        with tempfile.NamedTemporaryFile(
            "w", suffix=".prototxt", dir=self.folder, delete=False
        ) as file:
            file.write(str(message))
        return Path(file.name)

    def now(self, training: Training) -> float:
        """Return the seconds since its launch, by the run's clock."""
        if self.settings.cpu_time:
            return training.cpu_seconds()
        return time.perf_counter() - training.launched

    def milliseconds(self, contenders: Mapping[str, Worker | Timer]) -> dict[str, float]:
        """Return each contender's median time of a call.

        The rounds interleave, so that a drift in the machine's speed affects all alike.
        """
        laps: dict[str, list[float]] = {name: [] for name in contenders}
        for finished in range(1, self.settings.rounds + 1):
            for name, contender in contenders.items():
                if isinstance(contender, Worker):
                    laps[name].append(contender.seconds_per_call(self.settings.round_seconds))
                else:
                    laps[name].append(contender())
            is_slow = max(map(min, laps.values())) > self.settings.round_seconds
            if is_slow and finished >= self.settings.rounds / 2:
                break
        return {name: 1000 * statistics.median(seconds) for name, seconds in laps.items()}


class CommandTimer:
    """A timer of the steps of `caffe train`. Each round is a new run, whose start is left out."""

    def __init__(self, driver: Driver, solver: pb.SolverParameter, steps: int, **options: Any):
        """A round times `steps` iterations, after as many. `options` go to `Driver.train`."""
        self._driver, self._steps, self._options = driver, steps, options
        self._solver = changed(without_tests(solver), display=steps, max_iter=1 << 30)
        self.megabytes = 0.0  # the peak of the latest round

    def __call__(self) -> float:
        with self._driver.train(self._solver, **self._options) as training:
            training.wait_for(self._steps)
            start = self._driver.now(training)
            training.wait_for(2 * self._steps)
            seconds = self._driver.now(training) - start
            self.megabytes = training.megabytes()
        return seconds / self._steps


def cold_and_warm(start_seconds: Callable[[dict[str, str]], float]) -> dict[str, float]:
    """Time a start with an empty kernel cache, and then with the cache that it has filled.

    `start_seconds` takes the environment variables that name the cache.
    """
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (start_seconds({"CUPRESSO_CACHE_DIR": cache}) for _ in range(4))
    return {"cold": cold, "warm": statistics.median(warm)}
