"""A training step beside PyTorch's, on nets of other kinds and on generated ones.

The generated nets follow from `--seed`, so a new seed gives nets that nothing was tuned to.
"""

from math import ceil

from driver import CommandTimer, Driver
from results import Row, Rows, figure, ratio_table, shape
from steps import Steps, bf16_tables, compiled_cell, cost_cells, speed_ratio
from varied_nets import NAMES, recipe_of

CASES = NAMES


def steps_of(case: str, driver: Driver) -> Steps:
    return Steps(recipe_of(case, driver.settings.seed), driver)


def measure(case: str, driver: Driver) -> Row:
    steps = steps_of(case, driver)
    count = ceil(driver.settings.round_seconds / steps.warm_up())
    script = driver.start("pycaffe_calls:steps", solver=steps.path)
    return steps.measure(script, {"command": CommandTimer(driver, steps.solver, count)})


def tables(rows: Rows) -> str:
    return "\n\n".join([ratio_table(list(map(_line, rows.values()))), *bf16_tables(rows)])


def _line(row: Row) -> Row:
    times = row["milliseconds"]
    return {
        "Net": row["title"],
        "Input": shape(row["input"]),
        "ms for `solver.step`": figure(times["cupresso"]),
        "In `caffe train`": figure(times["command"]),
        "Eager PyTorch's": figure(times["peer"]),
        "`torch.compile`'s": compiled_cell(row),
        "Speed ratio": speed_ratio(row),
        **cost_cells(row),
    }
