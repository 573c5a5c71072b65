"""`make bench`: how a step's cost grows with the batch, the data set and the number of ranks."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import step_times
from verdicts import report
from workloads import RECIPES, prepare, without_tests

from cupresso.protos import caffe_pb2 as pb

_BIN = Path(sys.executable).parent
_ALL_REDUCE = """
import numpy, time
from mpi4py import MPI
for size in (1, 145578, 25_000_000):
    values, laps = numpy.zeros(size, "f"), []
    for _ in range(9):
        MPI.COMM_WORLD.Barrier()
        start = time.perf_counter()
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values)
        laps.append(time.perf_counter() - start)
    if MPI.COMM_WORLD.rank == 0:
        print(f"  {f'all-reduce of {size:,} floats':34}{1000 * sorted(laps)[4]:8.3f} ms")
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        solver = without_tests(prepare(RECIPES["cifar10_quick"], folder))
        print("\ncifar10_quick, with ten times as much")
        _batches(solver, folder)
        _data_sets(folder)
        print("\ncifar10_quick, on ranks of one thread each")
        _ranks(solver, folder)


def _batches(solver: pb.SolverParameter, folder: Path) -> None:
    times = []
    for batch in (1000, 100):
        solver.net_param.layer[0].data_param.batch_size = batch
        times += step_times.measure(solver, 6000 // batch, ["cupresso"], folder).values()
    report("time for the batch", times[0] / times[1], "x", 10, times[0] <= 10 * times[1])


def _data_sets(folder: Path) -> None:
    """An epoch each. The pages of a mapped database belong to the system's cache, and not to us."""
    costs = []
    for records in (2000, 20_000):
        (place := folder / str(records)).mkdir()
        recipe = replace(RECIPES["cifar10_quick"], records=records)
        solver = without_tests(prepare(recipe, place, noise=True))
        solver.max_iter, peak, start = records // 100, 0, time.perf_counter()
        with subprocess.Popen(
            _training(solver, place), stderr=subprocess.DEVNULL, env=step_times.environment()
        ) as process:
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max([peak, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
                time.sleep(0.05)
        costs.append((time.perf_counter() - start, peak))
    seconds, memory = (large / small for small, large in zip(*costs, strict=True))
    report("time for the data set", seconds, "x", 10, seconds <= 10)
    report("own memory for the data set", memory, "x", 1, round(memory, 1) <= 1)


def _ranks(solver: pb.SolverParameter, folder: Path) -> None:
    solver.max_iter, solver.display = 61, 20
    laps: dict[int, list[float]] = {1: [], 2: []}
    for ranks in (1, 2) * 3:
        command = _BIN / "mpiexec", "-n", str(ranks), *_training(solver, folder)
        settings = step_times.environment(threads=1)
        log = subprocess.run(command, env=settings, capture_output=True, text=True, check=True)
        laps[ranks] += map(float, re.findall(r"\((\S+) iter/s", log.stderr)[1:])
    one, two = (100 * ranks * statistics.median(laps[ranks]) for ranks in laps)
    print(
        f"  {'one rank':34}{one:8.0f} images a second\n  {'two ranks':34}{two:8.0f} images a second"
    )
    report("speed of two over one", two / one, "x", 1.7, two / one >= 1.7)
    command = _BIN / "mpiexec", "-n", "2", sys.executable, "-c", _ALL_REDUCE
    subprocess.run(command, env=os.environ, check=True)


def _training(solver: pb.SolverParameter, folder: Path) -> list[str]:
    (folder / "scaled.prototxt").write_text(str(solver))
    return [str(_BIN / "caffe"), "train", f"--solver={folder}/scaled.prototxt"]


if __name__ == "__main__":
    main()
