"""Starts the contenders of a benchmark, and times them in interleaved rounds."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from processes import Command, Contender, ContenderError, Training, Worker
from timer import CPU_TIME_VARIABLE
from workloads import changed, without_tests

from cupresso.protos import caffe_pb2 as pb

Timer = Callable[[], float]  # It runs one round, and returns the seconds of one call.
Key = TypeVar("Key")

OUR_PROGRAMS = Path(sys.executable).parent
# Without these, glibc returns a peer's large arrays to the system and faults them in at each step.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
# A variant whose first round takes more than so many times another's is timed no further.
_SLOWER = 1.1
_LONG_CALL = 0.5  # seconds, from which one call varies so little that only the fastest goes on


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
    compile: bool = True  # Time `torch.compile` on the nets that are in its cache.
    bf16: bool = False
    seed: int = 0  # of the generated nets
    avx2: bool = False


@dataclass(frozen=True)
class Driver:
    settings: Settings
    folder: Path  # for nets and databases, which the cases of a run share
    processes: ExitStack = field(default_factory=ExitStack)  # closed after each case
    _shared: dict[str, Worker] = field(default_factory=dict)
    _known: dict[str, Any] = field(default_factory=dict)

    def close(self) -> None:
        self.processes.close()
        while self._shared:
            self._shared.popitem()[1].close()

    def once(self, name: str, measure: Callable[[], Any]) -> Any:
        """Return something that is measured only once in a run."""
        if name not in self._known:
            self._known[name] = measure()
        return self._known[name]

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
        shared: str | None = None,
        **arguments: Any,
    ) -> Contender:
        """Start a contender, and wait for its first call, which may choose kernels by timing them.

        Args:
            function: "module:name" of the function that returns the callable to time.
            threads: How many it computes on, if not the run's number.
            variables: More environment variables.
            programs: The folder of another Python to run it in, such as real Caffe's.
            shared: The name of a process to run it in, which lasts until `close`, and has the
                settings of its first contender. That saves the time to import a framework.
            arguments: The function's own.
        """
        worker = self._shared.get(shared) if shared else None
        if worker is None or not worker.is_running:
            if worker:
                worker.close()
            python: Command = [programs / "python", "-I"] if programs else [sys.executable]
            command = [*python, Path(__file__).resolve().with_name("worker.py")]
            worker = Worker(command, self.environment(threads) | dict(variables or {}), self.folder)
            if shared:
                self._shared[shared] = worker
            else:
                self.processes.enter_context(worker)
        return self.processes.enter_context(Contender(worker, function, arguments, not shared))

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

    def run(self, *arguments: str, threads: int | None = None) -> str:
        """Run our `caffe` command to its end, and return its log."""
        command = [OUR_PROGRAMS / "caffe", *arguments]
        result = subprocess.run(
            command, env=self.environment(threads), capture_output=True, text=True
        )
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

    def fastest(self, variants: Sequence[Contender], brevity: int = 1) -> list[Contender]:
        """Time one round of a peer's variants. Close the slower ones, and return the others."""
        laps = [each.seconds_per_call(self.settings.round_seconds / brevity) for each in variants]
        limit = min(laps) * (_SLOWER if min(laps) < _LONG_CALL else 1)
        kept = [x for x, lap in zip(variants, laps, strict=True) if lap <= limit]
        for each in set(variants) - set(kept):
            each.close()
        return kept

    def milliseconds(
        self, contenders: Mapping[Key, Contender | Timer], brevity: int = 1
    ) -> dict[Key, float]:
        """Return each contender's median time of a call. `brevity` divides the length of a round.

        The rounds interleave, so that a drift in the machine's speed affects all alike.
        """
        seconds = self.settings.round_seconds / brevity
        laps: dict[Key, list[float]] = {name: [] for name in contenders}
        for finished in range(1, self.settings.rounds + 1):
            for name, contender in contenders.items():
                if isinstance(contender, Contender):
                    laps[name].append(contender.seconds_per_call(seconds))
                else:
                    laps[name].append(contender())
            is_slow = max(map(min, laps.values())) > self.settings.round_seconds
            if is_slow and finished >= self.settings.rounds / 2:
                break
        return {name: 1000 * statistics.median(each) for name, each in laps.items()}

    def milliseconds_of_the_best(
        self, variants: Mapping[str, Sequence[Contender | Timer]], brevity: int = 1
    ) -> dict[str, float]:
        """As `milliseconds`, where each contender counts with the fastest of its variants."""
        everyone = {(name, n): x for name, each in variants.items() for n, x in enumerate(each)}
        times = self.milliseconds(everyone, brevity)
        return {name: min(times[key] for key in times if key[0] == name) for name in variants}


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
