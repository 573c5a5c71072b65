"""How the cost of training cifar10_quick grows with the batch, the data set and the ranks."""

from dataclasses import replace

from driver import OUR_PROGRAMS, CommandTimer, Driver
from results import Row, Rows, figure, table
from workloads import RECIPES, changed, prepare, without_tests

_RECIPE = RECIPES["cifar10_quick"]
_BATCH = 100


def _batch(driver: Driver) -> Row:
    solver, workers = without_tests(prepare(_RECIPE, driver.folder)), {}
    for name, batch in (("small", _BATCH), ("large", 10 * _BATCH)):
        solver.net_param.layer[0].data_param.batch_size = batch
        workers[name] = driver.start("trainers:cupresso_step", solver=driver.write(solver))
    return {"milliseconds": driver.milliseconds(workers)}


def _data_set(driver: Driver) -> Row:
    """Measure one epoch of each size. A mapped database's pages count as the system's cache."""
    seconds, megabytes = {}, {}
    for name, records in (("warm-up", 200), ("small", 2000), ("large", 20_000)):
        (folder := driver.folder / f"{records}_records").mkdir()
        solver = without_tests(prepare(replace(_RECIPE, records=records), folder, noise=True))
        epoch = records // _BATCH
        with driver.train(changed(solver, display=epoch, max_iter=1 << 30)) as training:
            training.wait_for(epoch)
            seconds[name], megabytes[name] = driver.now(training), training.megabytes("RssAnon")
    return {"seconds": seconds, "megabytes": megabytes}


def _ranks(driver: Driver) -> Row:
    """This is always in wall-clock time, so it needs two idle cores."""
    driver = replace(driver, settings=replace(driver.settings, cpu_time=False))
    solver, timers = prepare(_RECIPE, driver.folder), {}
    for name, ranks in (("one", "1"), ("two", "2")):
        launcher = OUR_PROGRAMS / "mpiexec", "-n", ranks
        timers[name] = CommandTimer(driver, solver, 20, threads=1, launcher=launcher)
    return {"milliseconds": driver.milliseconds(timers)}


_CASES = {"batch": _batch, "data_set": _data_set, "ranks": _ranks}
CASES = list(_CASES)


def measure(case: str, driver: Driver) -> Row:
    return _CASES[case](driver)


def _growth(figures: dict[str, float]) -> str:
    return f"{figures['large'] / figures['small']:.1f} times"


def tables(rows: Rows) -> str:
    lines = []
    if row := rows.get("batch"):
        lines.append(["Ten times the batch", f"{_growth(row['milliseconds'])} the time"])
    if row := rows.get("data_set"):
        time, memory = _growth(row["seconds"]), _growth(row["megabytes"])
        growth = f"{time} the time, and {memory} the memory of our own"
        lines.append(["An epoch of ten times the data, start included", growth])
    if row := rows.get("ranks"):
        times = row["milliseconds"]
        one, two = 1000 * _BATCH / times["one"], 2000 * _BATCH / times["two"]
        speeds = f"{figure(one)} and {figure(two)} images a second: **{two / one:.2f}** times"
        lines.append(["One rank and two, of one thread each", speeds])
    return table(["", ""], lines)
