"""The processes that the benchmarks measure: workers, and runs of `caffe train`. Linux only."""

import json
import re
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import IO, Any, Self

Command = Sequence[str | Path]
_LOG_LINES = 30  # that an error shows


class ContenderError(Exception):
    """A contender has ended early, or has computed something else than the others."""


class Process:
    """A child process that is killed at the end of a `with` block."""

    def __init__(
        self,
        command: Command,
        environment: Mapping[str, str],
        folder: Path,
        log: IO[str] | int,
    ) -> None:
        self.launched = time.perf_counter()
        self.child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            errors="replace",
            env=environment,
            cwd=folder,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.child.kill()
        self.child.__exit__(None, None, None)

    def cpu_seconds(self) -> float:
        """Return the processor time of all its threads."""
        # This is the clock that clock_getcpuclockid returns, which Python does not wrap.
        return time.clock_gettime(~self.child.pid << 3 | 2)

    def megabytes(self, field: str = "VmHWM") -> float:
        """Return a field of /proc/PID/status, by default the peak of resident memory.

        getrusage would not do, because a child's peak starts from its parent's.
        """
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6

    def _error(self, log: Sequence[str]) -> ContenderError:
        ending = "".join(log).strip()
        return ContenderError(f"It ended with status {self.child.wait()}:\n{ending}")


class Worker(Process):
    """A run of worker.py."""

    def __init__(self, command: Command, environment: Mapping[str, str], folder: Path) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        super().__init__(command, environment, folder, self._log)

    def close(self) -> None:
        super().close()
        self._log.close()

    @property
    def is_running(self) -> bool:
        return self.child.poll() is None

    def request(self, *request: Any) -> Any:
        assert self.child.stdout
        if self.is_running:
            print(json.dumps(request, default=str), file=self.child.stdin, flush=True)
        if not (line := self.child.stdout.readline()):
            self._log.seek(0)
            raise self._error(deque(self._log, _LOG_LINES))
        reply = json.loads(line)
        if "error" in reply:
            raise ContenderError(reply["error"])
        return reply["result"]

    def wait_until_idle(self) -> None:
        """Thread pools spin after their work, which would slow the next contender."""
        for _ in range(100):
            before = self.cpu_seconds()
            time.sleep(0.005)
            if self.cpu_seconds() - before < 0.0005:
                return


class Contender:
    """A callable in a worker. It has made its first call when the constructor returns."""

    _numbers = count()

    def __init__(
        self, worker: Worker, function: str, arguments: Mapping[str, Any], is_alone: bool
    ) -> None:
        """If it `is_alone`, closing it ends the worker."""
        self.worker, self._number, self._is_alone = worker, next(self._numbers), is_alone
        worker.request("start", self._number, function, arguments)
        self.start_seconds = time.perf_counter() - worker.launched
        self._is_open = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._is_alone:
            self.worker.close()
        elif self._is_open and self.worker.is_running:
            self.worker.request("drop", self._number)
        self._is_open = False

    def seconds_per_call(self, seconds: float) -> float:
        mean = self.worker.request("time", self._number, seconds)
        self.worker.wait_until_idle()
        return mean

    def ask(self, name: str, **arguments: Any) -> Any:
        """Return the result of the function that is the callable's attribute `name`."""
        return self.worker.request("ask", self._number, name, arguments)

    def megabytes(self) -> float:
        assert self._is_alone
        return self.worker.megabytes()


class Training(Process):
    """A run of `caffe train`, ours or Caffe's, which is followed through its log."""

    def __init__(self, command: Command, environment: Mapping[str, str], folder: Path) -> None:
        super().__init__(command, environment, folder, subprocess.STDOUT)

    def wait_for(self, iteration: int) -> None:
        """Return when it has displayed that iteration."""
        assert self.child.stdout
        log: deque[str] = deque(maxlen=_LOG_LINES)
        for line in self.child.stdout:
            if re.search(rf"Iteration {iteration} \(", line):
                return
            log.append(line)
        raise self._error(log)
