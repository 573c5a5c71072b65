"""`caffe train` on the two classic recipes: its speed beside Caffe's, its start and its memory."""

from functools import partial

import numpy as np
from driver import KEEP_MEMORY, CommandTimer, Driver, caffe_programs, cold_and_warm
from results import Row, Rows, check, figure, table
from workloads import RECIPES, changed, kind_of_data, prepare, solver_for

from cupresso.backends.cpu import CpuBackend
from cupresso.engine.log import quiet
from cupresso.engine.solver.solver import Solver
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import parse_solver

CASES = ["lenet", "cifar10_quick"]


def measure(case: str, driver: Driver) -> Row:
    recipe = RECIPES[case]
    solver = prepare(recipe, driver.folder)
    kernels = _kernels_for_new_sizes(solver, recipe.image[0])
    return {
        "data": kind_of_data(solver, driver.folder),
        "milliseconds": _step_times(driver, solver, recipe.steps),
        "start": cold_and_warm(partial(_start_seconds, driver, solver)),
        "megabytes": _peak_over_an_epoch(driver, solver, recipe.records),
        "kernels": kernels,
        "checks": [check("Kernels compiled for fifty more sizes", kernels, at_most=0)],
    }


def _step_times(driver: Driver, solver: pb.SolverParameter, steps: int) -> dict[str, float]:
    timers = {"cupresso": CommandTimer(driver, solver, steps)}
    if programs := caffe_programs():
        for threads in {1, driver.settings.threads}:
            options = {"programs": programs, "threads": threads, "variables": KEEP_MEMORY}
            timers[f"caffe, {threads}"] = CommandTimer(driver, solver, steps // 16, **options)
    return driver.milliseconds(timers)


def _start_seconds(driver: Driver, solver: pb.SolverParameter, cache: dict[str, str]) -> float:
    """Time the start. The test net is built, but the test before iteration 0 is skipped."""
    with driver.train(changed(solver, test_initialization=False), variables=cache) as training:
        training.wait_for(0)
        return driver.now(training)


def _peak_over_an_epoch(driver: Driver, solver: pb.SolverParameter, records: int) -> float:
    """Return the peak memory in MB, including the mapped databases and the recipe's tests."""
    epoch = records // solver.net_param.layer[0].data_param.batch_size + 1
    with driver.train(changed(solver, display=epoch, max_iter=1 << 30)) as training:
        training.wait_for(epoch)
        return training.megabytes()


def _kernels_for_new_sizes(solver: pb.SolverParameter, channels: int) -> int:
    """Return how many kernels fifty random batch and image sizes need, after five others."""
    backend, generator, counts = CpuBackend(1), np.random.default_rng(0), []
    others = [layer for layer in solver.net_param.layer if layer.type != "Data"]
    for _ in range(55):
        batch, height, width = generator.integers((1, 20, 20), (130, 65, 65)).tolist()
        shapes = [{"dim": [batch, channels, height, width]}, {"dim": [batch]}]
        source = pb.LayerParameter(
            type="Input", top=["data", "label"], input_param={"shape": shapes}
        )
        text = str(solver_for(pb.NetParameter(layer=[source, *others])))
        with quiet():
            Solver(parse_solver(text, "solver"), backend).step()
        counts.append(backend.compiler.kernel_count)
    return counts[-1] - counts[4]


def _column(row: Row) -> list[str]:
    times = dict(row["milliseconds"])
    ours = times.pop("cupresso")
    return [
        row["data"],
        f"{min(times.values()) / ours:.1f}" if times else "not run",
        "{cold:.1f} s, {warm:.1f} s".format(**row["start"]),
        f"{figure(row['megabytes'])} MB",
        str(row["kernels"]),
    ]


def tables(rows: Rows) -> str:
    labels = [
        "Data",
        "Speed ratio to Caffe 1.0, at the better of one thread and two",
        "Launch to the first iteration, with a cold and a warm kernel cache",
        "Peak memory over an epoch, mapped databases included",
        "Kernels compiled for fifty new batch and image sizes, after five others",
    ]
    header = ["", *(RECIPES[case].title for case in rows)]
    return table(header, zip(labels, *map(_column, rows.values()), strict=True))
