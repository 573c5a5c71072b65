"""A training step beside PyTorch's, on nets of other kinds and on generated ones.

The generated nets follow from `--seed`, so a new seed gives nets that nothing was tuned to.
"""

from functools import partial

import varied_nets
from driver import KEEP_MEMORY, Driver
from results import Row, Rows, averages, figure, table
from training import fastest_variants, peak_of_two_steps
from workloads import Recipe, prepare, without_tests

_GENERATED = 8
CASES = [*varied_nets.NAMED, *(f"generated/{number}" for number in range(_GENERATED))]


def recipe_of(case: str, seed: int) -> Recipe:
    if case in varied_nets.NAMED:
        title, build, image, batch = varied_nets.NAMED[case]
    else:
        number = int(case.partition("/")[2])
        build, image, batch = varied_nets.generated(seed, number)
        title = f"Generated, seed {seed}, net {number}"
    return Recipe(title, build, image, records=256, steps=1, batch=batch)


def measure(case: str, driver: Driver) -> Row:
    recipe, settings = recipe_of(case, driver.settings.seed), driver.settings
    path = driver.write(without_tests(prepare(recipe, driver.folder)))
    workers = {"cupresso": driver.start("trainers:cupresso_step", solver=path)}
    with driver.start("trainers:cupresso_step", solver=path) as fresh:  # It compiles nothing.
        megabytes = {"cupresso": peak_of_two_steps(fresh)}
    start_peer = partial(driver.start, "trainers:pytorch_step", variables=KEEP_MEMORY, solver=path)
    peers = {f"channels_last={x}": start_peer(channels_last=x) for x in (True, False)}
    megabytes["pytorch"] = min(map(peak_of_two_steps, peers.values()))
    if settings.compile:
        peers["compiled"] = start_peer(channels_last=True, compiled=True)
    peers = fastest_variants(peers, settings.round_seconds)
    times = driver.milliseconds(workers | peers)
    return {
        "title": recipe.title,
        "input": [recipe.batch, *recipe.image],
        "milliseconds": {"cupresso": times["cupresso"], "pytorch": min(times[x] for x in peers)},
        "megabytes": megabytes,
    }


def tables(rows: Rows) -> str:
    header = ["Net", "Input", "ms a step", "PyTorch's", "Speed ratio", "Peak MB", "PyTorch's"]
    lines, ratios = [], []
    for row in rows.values():
        times, megabytes = (
            [row[what][name] for name in ("cupresso", "pytorch")]
            for what in ("milliseconds", "megabytes")
        )
        ratios.append(times[1] / times[0])
        first = row["title"], " x ".join(map(str, row["input"])), *map(figure, times)
        lines.append([*first, f"**{ratios[-1]:.2f}**", *map(figure, megabytes)])
    for name, cell in zip(("Geometric mean", "Median"), averages(ratios), strict=True):
        lines.append([name, "", "", "", cell])
    return table(header, lines)
