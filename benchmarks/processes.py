"""The processes that the benchmarks measure: workers, and runs of `caffe train`. Linux only."""

import re
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Self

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
    """A run of worker.py. It has made its first call when the constructor returns."""

    def __init__(self, command: Command, environment: Mapping[str, str], folder: Path) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        super().__init__(command, environment, folder, self._log)
        try:
            self.latest = self._reply()  # the seconds of a call in its latest round
        except BaseException:
            self.close()
            raise
        self.start_seconds = time.perf_counter() - self.launched

    def close(self) -> None:
        super().close()
        self._log.close()

    def seconds_per_call(self, seconds: float) -> float:
        print(seconds, file=self.child.stdin, flush=True)
        self.latest = self._reply()
        self._wait_until_idle()
        return self.latest

    def _reply(self) -> float:
        assert self.child.stdout
        if line := self.child.stdout.readline():
            return float(line)
        self._log.seek(0)
        raise self._error(deque(self._log, _LOG_LINES))

    def _wait_until_idle(self) -> None:
        """Thread pools spin after their work, which would slow the next contender."""
        for _ in range(50):
            before = self.cpu_seconds()
            time.sleep(0.01)
            if self.cpu_seconds() - before < 0.001:
                return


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
