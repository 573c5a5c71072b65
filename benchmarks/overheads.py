"""What the way of calling costs: pycaffe, new input sizes, very deep and tiny nets, and threads.

Every case uses public interfaces only, and compares one of them with another, or with a peer.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from threading import Timer as Alarm

import classic_nets
import ssd_training
from deploy_models import write_model, write_random
from driver import CommandTimer, Driver, caffe_programs
from processes import ContenderError
from results import Row, Rows, check, figure, table
from timer import CPU_TIME_VARIABLE
from workloads import RECIPES, changed, prepare, solver_for, without_tests

from caffe import NetSpec, layers
from cupresso.protos import caffe_pb2 as pb

_START_LIMIT = 60  # seconds, after which the start of a deep net is given up
_SERVED_SIZES = 90


def _ratio(what: str, values: tuple[float, float], unit: str, **target: float) -> Row:
    """Return the check of one figure over another."""
    return check(what, values[0] / values[1], **target) | {"of": values, "unit": unit}


def _step(name: str, driver: Driver) -> list[Row]:
    solver = without_tests(prepare(RECIPES[name], driver.folder))
    command = CommandTimer(driver, solver, RECIPES[name].steps)
    worker = driver.start("pycaffe_calls:steps", solver=driver.write(solver))
    loop, train = driver.milliseconds({"loop": worker, "train": command}).values()
    worker.close()
    # A mapped database counts as far as it has been read, so both make the same number of steps.
    count = 2 * RECIPES[name].steps + 1
    worker = driver.start("pycaffe_calls:loop_of_steps", solver=driver.write(solver), count=count)
    memory = worker.megabytes(), command.megabytes
    return [
        _ratio(f"`step(1)` over `caffe train`, {name}", (loop, train), "ms", at_most=1.08),
        _ratio(f"Their peak memory, {name}", memory, "MB", at_most=1.2),
    ]


def _python_layer(name: str, driver: Driver) -> list[Row]:
    solver = without_tests(prepare(RECIPES[name], driver.folder))
    command = CommandTimer(driver, solver, RECIPES[name].steps)
    source = solver.net_param.layer[0]
    shape = " ".join(map(str, (source.data_param.batch_size, *RECIPES[name].image)))
    settings = {"module": "pycaffe_calls", "layer": "BatchesInMemory", "param_str": shape}
    source.CopyFrom(
        pb.LayerParameter(name="batches", type="Python", top=source.top, python_param=settings)
    )
    worker = driver.start("pycaffe_calls:step_less_python_layer", solver=driver.write(solver))
    loop, train = driver.milliseconds({"loop": worker, "train": command}).values()
    what = f"`step(1)` with a Python data layer, less its time, over `caffe train`, {name}"
    return [_ratio(what, (loop, train), "ms", at_most=1.1)]


def _forward(name: str, driver: Driver) -> list[Row]:
    folder = write_model(name, driver.folder)
    workers = {
        "net": driver.start("pycaffe_calls:forward", folder=folder),
        "dnn": driver.start("predictors:through_dnn", folder=folder, engine="cupresso"),
    }
    net, dnn = driver.milliseconds(workers).values()
    return [_ratio(f"`Net.forward` over `caffe.dnn`, {name}", (net, dnn), "ms", at_most=1.15)]


def _new_size_step(name: str, driver: Driver) -> list[Row]:
    """Time steps of one image each, 120 to 200 pixels a side, and of their mean area."""
    spec = NetSpec()
    spec["data"] = layers.Input(shape={"dim": [1, 3, 160, 160]})
    scores = getattr(classic_nets, name)(spec["data"])
    spec["loss"] = layers.Reduction(scores, operation="SUMSQ", loss_weight=1e-4)
    solver = driver.write(solver_for(spec.to_proto()))
    start = partial(driver.start, "pycaffe_calls:step_at_sizes", threads=1, solver=solver)
    sizes = {"least": (120, 120), "most": (200, 200)}
    workers = {"new": start(**sizes), "known": start(least=(160, 160), most=(160, 160))}
    if programs := caffe_programs():
        workers["caffe"] = start(programs=programs, **sizes)
    times = driver.milliseconds(workers)
    what = f"A step at a new size over one at a known size, {name}"
    checks = [_ratio(what, (times["new"], times["known"]), "ms", at_most=2)]
    if programs:
        what = f"A step at a new size over Caffe's, {name}"
        checks.append(_ratio(what, (times["new"], times["caffe"]), "ms", at_most=1))
    return checks


def _new_size_dnn(driver: Driver) -> list[Row]:
    """A MobileNet-SSD of a quarter of the width, as small face detectors are."""
    build = partial(classic_nets.mobilenet_ssd, thinning=4)
    folder = write_random(build, (1, 3, 300, 300), driver.folder / "thin_ssd")
    start = partial(driver.start, "predictors:dnn_at_sizes", threads=1, folder=folder)
    sizes = {"least": (160, 160), "most": (416, 448), "first": _SERVED_SIZES}
    workers = {engine: start(engine=engine, **sizes) for engine in ("cupresso", "opencv")}
    # The first worker may have compiled kernels, so the memory is that of another.
    memory = start(engine="cupresso", **sizes).megabytes(), workers["opencv"].megabytes()
    ours, theirs = driver.milliseconds(workers).values()
    return [
        _ratio("`caffe.dnn` at a new size over OpenCV", (ours, theirs), "ms", at_most=1),
        _ratio(f"Their peak memory over {_SERVED_SIZES} sizes", memory, "MB", at_most=2),
    ]


def _blob_from_image(driver: Driver) -> list[Row]:
    start = partial(driver.start, "predictors:blob_from_frame")
    workers = {engine: start(engine=engine) for engine in ("cupresso", "opencv")}
    ours, theirs = driver.milliseconds(workers).values()
    return [_ratio("`blobFromImage` from 1080p over OpenCV's", (ours, theirs), "ms", at_most=2)]


def _first_detection(driver: Driver) -> list[Row]:
    """The first start fills the caches of kernels and of bytecode, as an install by pip has."""
    folder = write_model("mobilenet_ssd", driver.folder)
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}

    def seconds(engine: str) -> float:
        options = {"folder": folder, "engine": engine, "variables": bytecode}
        with driver.start("predictors:detect", **options) as run:
            return run.worker.cpu_seconds() if driver.settings.cpu_time else run.start_seconds

    _, *laps = ([seconds("cupresso"), seconds("opencv")] for _ in range(driver.settings.rounds + 1))
    ours, theirs = map(statistics.median, zip(*laps, strict=True))
    what = "Seconds from launch to MobileNet-SSD's first detection"
    return [check(what, ours, at_most=0.3), _ratio("That start over OpenCV's", (ours, theirs), "s")]


def _deep_net(driver: Driver) -> list[Row]:
    """Time `caffe train` from launch to its second iteration, with the kernels in the cache."""

    def seconds(blocks: int) -> float:
        solver = solver_for(classic_nets.deep_resnet((2, 16, 8, 8), blocks))
        solver = changed(solver, display=1, max_iter=1 << 30, base_lr=1e-9)
        with driver.train(solver, threads=1) as training:
            alarm = Alarm(_START_LIMIT, training.child.kill)
            alarm.start()
            try:
                training.wait_for(1)
                return driver.now(training)
            except ContenderError:
                if time.perf_counter() - training.launched < _START_LIMIT:
                    raise
                return float("inf")
            finally:
                alarm.cancel()

    seconds(3)
    quarter, whole = seconds(250), seconds(1000)
    return [
        check("Seconds to start a net of 13,000 layers", whole, at_most=15),
        # Linear growth gives at most 4. A tenth more allows for noise.
        _ratio("That start over one of a quarter of the depth", (whole, quarter), "s", at_most=4.4),
    ]


def _tiny_net(driver: Driver) -> list[Row]:
    if not (programs := caffe_programs()):
        return []
    spec = NetSpec()
    spec["data"], spec["label"] = layers.Input(shape=[{"dim": [10, 4]}, {"dim": [10]}], ntop=2)
    spec["loss"] = layers.SoftmaxWithLoss(classic_nets.small_mlp(spec["data"]), spec["label"])
    solver = driver.write(solver_for(spec.to_proto()))
    start = partial(driver.start, "pycaffe_calls:steps", threads=1, solver=solver, count=1000)
    times = driver.milliseconds({"ours": start(), "caffe": start(programs=programs)})
    what = "`step(1000)` of a 4-40-2 net over Caffe's"
    return [_ratio(what, (times["ours"], times["caffe"]), "ms", at_most=5)]


def _augmentation(driver: Driver) -> list[Row]:
    """The difference includes the cores that the augmentation takes from the step."""
    net = ssd_training.training_net(driver.folder / "scenes_lmdb")
    augmented, repeated = (
        driver.write(solver_for(each)) for each in (net, ssd_training.with_input_layer(net))
    )
    workers = {
        "augmented": driver.start("pycaffe_calls:steps", solver=augmented, count=4),
        "repeated": driver.start(
            "ssd_training:steps_on_one_batch", solver=repeated, source=augmented, count=4
        ),
    }
    with_it, without = (total / 4 for total in driver.milliseconds(workers).values())
    what = "The time that augmentation adds to a step over the whole step, MobileNet-SSD at batch 8"
    return [_ratio(what, (with_it - without, with_it), "ms", at_most=0.2)]


def _threads(interface: str, driver: Driver) -> list[Row]:
    """This is always in wall-clock time, so it needs two idle cores."""
    if interface == "solver":
        net, path = "lenet", driver.write(without_tests(prepare(RECIPES["lenet"], driver.folder)))
    else:
        net, path = "squeezenet", write_model("squeezenet", driver.folder)
    calls = 10
    options = {"path": path, "interface": interface, "calls": calls}
    options |= {"threads": 1, "variables": {CPU_TIME_VARIABLE: ""}}
    workers = {str(n): driver.start("pycaffe_calls:in_threads", count=n, **options) for n in (1, 2)}
    one, two = driver.milliseconds(workers).values()
    rates = 2000 * calls / two, 1000 * calls / one
    name = {"dnn": "caffe.dnn", "net": "Net.forward", "solver": "step(1)"}[interface]
    what = f"Two Python threads with a net each over one, `{name}`, {net}"
    return [_ratio(what, rates, "calls/s", at_least=1.8)]


def _for_each(
    row: str, function: Callable[[str, Driver], list[Row]], *names: str
) -> dict[str, Callable[[Driver], list[Row]]]:
    return {f"{row}/{name}": partial(function, name) for name in names}


_CASES = {
    **_for_each("step", _step, "lenet", "cifar10_quick", "resnet20", "resnet50"),
    **_for_each("python_layer", _python_layer, "lenet", "resnet20"),
    **_for_each("forward", _forward, "squeezenet", "mobilenet_ssd", "resnet50"),
    **_for_each("new_size_step", _new_size_step, "resnet20", "small_fcn"),
    "new_size_dnn": _new_size_dnn,
    "blob_from_image": _blob_from_image,
    "first_detection": _first_detection,
    "deep_net": _deep_net,
    "tiny_net": _tiny_net,
    "augmentation": _augmentation,
    **_for_each("threads", _threads, "dnn", "net", "solver"),
}
CASES = list(_CASES)


def measure(case: str, driver: Driver) -> Row:
    return {"checks": _CASES[case](driver)}


def tables(rows: Rows) -> str:
    lines = []
    for entry in (entry for row in rows.values() for entry in row["checks"]):
        if "of" in entry:
            figures = f"{' and '.join(map(figure, entry['of']))} {entry['unit']}"
            lines.append([entry["what"], figures, f"**{entry['value']:.2f}**"])
        else:
            lines.append([entry["what"], figure(entry["value"]), ""])
    return table(["", "Measured", "Ratio"], lines)
