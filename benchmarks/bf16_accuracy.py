"""What bf16 changes: the test accuracy of two recipes, and the answers of the trained models.

The recipes need the databases that examples/mnist and examples/cifar10 create. Nothing is timed.
"""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean

from agreement import Outputs, detections_kept
from deploy_models import trained_models, write_model
from driver import Driver
from predictions import Predictions
from processes import ContenderError
from results import Row, Rows, check, table
from workloads import RECIPES, ROOT, changed, kind_of_data, prepare

from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import read_net, read_solver

_LATER_STAGE = {"cifar10_quick": "examples/cifar10/cifar10_quick_solver_lr1.prototxt"}
_RECIPES = "lenet", "cifar10_quick"
_PRECISIONS = "float32", "bf16"
CASES = [*(f"train/{x}" for x in _RECIPES), *(f"predict/{x}" for x in trained_models())]


def measure(case: str, driver: Driver) -> Row:
    kind, name = case.split("/")
    return _train(name, driver) if kind == "train" else _predict(name, driver)


def _train(name: str, driver: Driver) -> Row:
    """Both precisions start from the same seed, and run side by side on one thread each."""
    solver = prepare(RECIPES[name], driver.folder)
    if kind_of_data(solver, driver.folder) != "real":
        raise ContenderError("It needs real data. Run the example's script that creates it.")
    stages = [changed(solver, test_initialization=False, test_interval=solver.max_iter)]
    if name in _LATER_STAGE:
        later = read_solver(ROOT / _LATER_STAGE[name]).message
        end = {"max_iter": later.max_iter, "test_interval": later.max_iter}
        stages.append(changed(stages[0], base_lr=later.base_lr, **end))
    with ThreadPoolExecutor(driver.settings.threads) as pool:
        exact, rounded = pool.map(partial(final_accuracy, stages, driver), _PRECISIONS)
    what = "Points of accuracy between bf16 and float32"
    return {
        "title": RECIPES[name].title,
        "accuracies": [exact, rounded],
        "checks": [check(what, 100 * abs(rounded - exact), at_most=0.5)],
    }


def final_accuracy(stages: Sequence[pb.SolverParameter], driver: Driver, precision: str) -> float:
    """Run `caffe train` on each solver, from the snapshot of the one before."""
    prefix = driver.folder / f"{stages[0].net_param.name}_{precision}"
    flags = [f"--precision={precision}", f"--metrics={prefix}.jsonl", "--snapshot=auto"]
    for stage in stages:
        solver = changed(stage, snapshot_after_train=True, snapshot_prefix=str(prefix))
        driver.run("train", f"--solver={driver.write(solver)}", *flags, threads=1)
    entries = map(json.loads, prefix.with_suffix(".jsonl").read_text().splitlines())
    return [x for x in entries if x["phase"] == "test"][-1]["outputs"]["accuracy"]


def _predict(name: str, driver: Driver) -> Row:
    folder = write_model(name, driver.folder)
    predictions = Predictions(folder, driver)
    for bf16 in (False, True):
        predictions.start_ours(bf16)
    exact, rounded = map(predictions.outputs, ("cupresso", "cupresso_bf16"))
    kept = _answers_kept(read_net(folder / "deploy.prototxt").message, exact, rounded)
    checks = (
        [check("Share of the answers that bf16 keeps", fmean(kept), at_least=1)] if kept else []
    )
    error = predictions.bf16_error("cupresso")
    return {"title": name, "kept": [sum(kept), len(kept)], "error": error, "checks": checks}


def _answers_kept(net: pb.NetParameter, exact: Outputs, rounded: Outputs) -> list[bool]:
    """Return whether each detection, and the best class at each place of a Softmax, is the same."""
    kept = []
    for layer in (x for x in net.layer if x.top and x.top[0] in exact):
        before, after = exact[layer.top[0]], rounded[layer.top[0]]
        if layer.type == "Softmax":
            axis = layer.softmax_param.axis
            kept += (before.argmax(axis) == after.argmax(axis)).ravel().tolist()
        elif layer.type == "DetectionOutput":
            kept += detections_kept(before, after)
    return kept


def tables(rows: Rows) -> str:
    trained = [
        [row["title"], *(f"{accuracy:.2%}" for accuracy in row["accuracies"])]
        for row in rows.values()
        if "accuracies" in row
    ]
    predicted = [
        [
            row["title"],
            "{} of {}".format(*row["kept"]) if row["checks"] else "",
            f"{row['error']:.2%}",
        ]
        for row in rows.values()
        if "kept" in row
    ]
    parts = (
        (["Recipe", "Test accuracy in float32", "In bf16"], trained),
        (["Model", "Best classes or detections that bf16 keeps", "Outputs' error"], predicted),
    )
    return "\n\n".join(table(header, lines) for header, lines in parts if lines)
