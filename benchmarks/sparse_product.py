"""What the kernels that skip zeros gain in a training step of the Maxout nets."""

from collections.abc import Callable
from typing import Any
from unittest import mock

from driver import Driver
from results import Row, Rows, figure, table
from trainers import cupresso_step
from workloads import RECIPES, kind_of_data, prepare, without_tests

from cupresso.backends.cpu.kernels import conv_sparse, sparse_matmul

CASES = ["paper_mlp", "paper_conv"]


def measure(case: str, driver: Driver) -> Row:
    solver = without_tests(prepare(RECIPES[case], driver.folder))
    workers = {
        "sparse": driver.start("trainers:cupresso_step", solver=driver.write(solver)),
        "dense": driver.start("sparse_product:dense_step", solver=driver.write(solver)),
    }
    data = kind_of_data(solver, driver.folder)
    return {"data": data, "milliseconds": driver.milliseconds(workers)}


def dense_step(solver: str) -> Callable[[], Any]:
    """Return a training step whose plan was made with the dense kernels alone."""
    with (
        mock.patch.object(sparse_matmul, "try_sparse", return_value=([], {})),
        mock.patch.object(conv_sparse, "is_applicable", return_value=False),
    ):
        step = cupresso_step(solver)
        step()
    return step


def tables(rows: Rows) -> str:
    lines = []
    for case, row in rows.items():
        with_it, without = row["milliseconds"]["sparse"], row["milliseconds"]["dense"]
        ratio = f"**{without / with_it:.2f}**"
        lines.append([RECIPES[case].title, row["data"], figure(with_it), figure(without), ratio])
    return table(["Net", "Data", "ms a step", "With dense kernels alone", "Speed ratio"], lines)
