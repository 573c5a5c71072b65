"""`make bench`: the gain of the sparse product, and of calling nets from two Python threads."""

import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

from workloads import RECIPES, prepare, without_tests

from cupresso.backends.cpu import CpuBackend, sparse
from cupresso.engine.solver import Solver
from cupresso.protos.prototxt import read_solver

_ROUNDS, _STEPS = 30, 10


def main() -> None:
    print(f"\nProcessor: {CpuBackend(1).describe()}")
    with tempfile.TemporaryDirectory() as folder:
        path = _write_solver("paper_mlp", Path(folder))
        with_sparse = _started(path)
        with mock.patch.object(sparse, "beside", return_value=([], {})):
            without_sparse = _started(path)
        gain = _ratio(partial(_train, without_sparse), partial(_train, with_sparse))
        print(f"  The sparse product makes a step of the maxout MLP {gain:.2f} times as fast.")

        path = _write_solver("cifar10_quick", Path(folder))
        solvers = [_started(path), _started(path)]
        with ThreadPoolExecutor(2) as threads:
            gain = _ratio(
                lambda: list(map(_train, solvers)), lambda: list(threads.map(_train, solvers))
            )
        print(f"  Two Python threads train two cifar10_quick {gain:.2f} times as fast as one.")


def _write_solver(name: str, folder: Path) -> Path:
    path = folder / f"{name}.prototxt"
    path.write_text(str(without_tests(prepare(RECIPES[name], folder))))
    return path


def _started(path: Path) -> Solver:
    """Return a solver with one compute thread, whose first step has made its plan."""
    solver = Solver(read_solver(path), CpuBackend(1))
    solver.step()
    return solver


def _train(solver: Solver) -> None:
    for _ in range(_STEPS):
        solver.step()


def _ratio(first: Callable[[], object], second: Callable[[], object]) -> float:
    """Return the median of the first function's time over the second's, as they take turns."""
    return statistics.median(_seconds(first) / _seconds(second) for _ in range(_ROUNDS))


def _seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
