"""The stage that times our training step on the card, and the launches within it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpu_stage import Findings, Note

from cupresso.backends.cuda import CudaBackend
from cupresso.backends.cuda.kernels import primitives
from cupresso.backends.ir.ops import Op
from cupresso.engine.solver.solver import Solver
from cupresso.protos.prototxt import read_solver

_SLOWEST = 15
_MAX_COPIES = 20


@dataclass(frozen=True)
class Stopwatch:
    wait: Callable[[], object]  # until the device has done all that it was given
    steps: int
    rounds: int

    def milliseconds(self, step: Callable[[], object]) -> float:
        """Return the time of one step in the median round, after a round of warm-up."""
        laps = []
        for _ in range(1 + self.rounds):
            self.wait()
            start = time.perf_counter()
            for _ in range(self.steps):
                step()
            self.wait()
            laps.append(1000 * (time.perf_counter() - start) / self.steps)
        return statistics.median(laps[1:])


def measure(note: Note, path: str, steps: int, rounds: int, tf32: bool) -> None:
    backend = CudaBackend(uses_tf32=tf32)
    solver = Solver(read_solver(path), backend)
    solver.step()
    note(first_loss=solver.window.mean())

    stopwatch = Stopwatch(backend.synchronize, steps, rounds)
    times = {"whole step": stopwatch.milliseconds(solver.step)}
    solver.session.error_flag.check()
    note(milliseconds=times)
    (compiled,) = solver.executor.latest
    times["without data loading"] = stopwatch.milliseconds(compiled.plan.run)
    note(milliseconds=times, summary=summarise(times))

    # Last of all, since operations that run out of order leave nonsense in the weights.
    timed = [_time_alone(backend, op, min(steps, _MAX_COPIES), rounds) for op in compiled.plan.ops]
    timed.sort(key=lambda entry: -entry["microseconds"])
    note(launches=sum(len(entry["kernels"]) for entry in timed), slowest=timed[:_SLOWEST])


def summarise(times: dict[str, float]) -> str:
    return "; ".join(f"{name} {milliseconds:.3f} ms" for name, milliseconds in times.items())


def _time_alone(backend: CudaBackend, op: Op, copies: int, rounds: int) -> Findings:
    """Time one operation. Its copies fill one graph, which keeps the launch overhead small."""
    graph = backend.prepare([op] * copies)
    seconds = statistics.median(backend.seconds(graph, 1 + rounds)[1:]) / copies
    launches = [launch for launch in primitives.launches(op) if launch.blocks]
    return {
        "microseconds": round(1e6 * seconds, 2),
        "kernels": [f"{each.name}<<<{each.blocks}, {each.threads}>>>" for each in launches],
        "reads": [tensor.size for tensor in op.reads],
        "writes": [tensor.size for tensor in op.writes],
    }
