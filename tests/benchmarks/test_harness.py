"""The worker, the driver, the check of outputs and the tables of `make bench`."""

import json
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from support.training import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The benchmarks read /proc.")

# These contenders move a clock of their own, so no result depends on the machine's speed.
CONTENDERS = """
import os
import timer
now = [0.0]
timer.clock = lambda: now[0]

def ticking(seconds, excluded=0):
    own = [0.0]
    def call():
        print("A library may print.")
        now[0] += seconds
        own[0] += excluded
    if excluded:
        call.excluded_seconds = lambda: own[0]
    return call

def telling(seconds):
    call = ticking(seconds)
    call.process = os.getpid
    return call

def broken():
    raise ValueError("no such layer")
"""


@pytest.fixture
def driver(module, folder, monkeypatch):
    (folder / "contenders.py").write_text(CONTENDERS)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    driver = module("driver").Driver(module("driver").Settings(threads=1, rounds=5), folder)
    with closing(driver):
        yield driver


def test_a_worker_gives_the_time_of_one_call_less_what_is_excluded(driver):
    workers = {
        "whole": driver.start("contenders:ticking", seconds=0.02),
        "less": driver.start("contenders:ticking", seconds=0.02, excluded=0.005),
    }
    assert driver.milliseconds(workers) == pytest.approx({"whole": 20, "less": 15})


def test_a_worker_that_fails_shows_its_error(driver, module):
    with pytest.raises(module("processes").ContenderError, match="ValueError: no such layer"):
        driver.start("contenders:broken")


def test_a_shared_process_outlasts_its_contenders_and_their_errors(driver, module):
    with driver.start("contenders:telling", shared="peer", seconds=0.02) as first:
        process = first.ask("process")
    with pytest.raises(module("processes").ContenderError, match="no such layer"):
        driver.start("contenders:broken", shared="peer")
    second = driver.start("contenders:telling", shared="peer", seconds=0.03)
    assert second.ask("process") == process
    second.worker.child.kill()
    second.worker.child.wait()
    assert driver.start("contenders:telling", shared="peer", seconds=1).ask("process") != process


def test_the_fastest_variant_counts(driver):
    slow, near, fast = (
        driver.start("contenders:ticking", shared="peer", seconds=x) for x in (0.03, 0.021, 0.02)
    )
    assert driver.fastest([slow, near, fast]) == [near, fast]
    times = driver.milliseconds_of_the_best({"peer": [near, fast], "other": [near]})
    assert times == pytest.approx({"peer": 20, "other": 21})


def test_rounds_interleave_and_the_median_counts(driver):
    order, laps = [], {"a": [0.001, 0.09, 0.002, 0.003, 0.004], "b": [0.005] * 5}

    def timer(name):
        def run_round():
            order.append(name)
            return laps[name].pop()

        return run_round

    assert driver.milliseconds({name: timer(name) for name in laps}) == {"a": 3, "b": 5}
    assert order == ["a", "b"] * 5


def test_a_training_that_fails_shows_its_log(driver, module):
    solver = module("workloads").pb.SolverParameter(net="missing.prototxt", lr_policy="fixed")
    with pytest.raises(module("processes").ContenderError, match=r"missing\.prototxt"):
        module("driver").CommandTimer(driver, solver, 1)()


def test_no_size_of_image_comes_twice(module):
    images = module("image_sizes").images_of_new_sizes((3, 5), (6, 9))
    sizes = sorted(next(images).shape for _ in range(20))
    assert sizes == [(1, 3, height, width) for height in range(3, 7) for width in range(5, 10)]


SCORES = np.linspace(0.1, 1, 12).reshape(1, 12)
BOXES = np.array([[0, 7, 0.9, 0.1, 0.2, 0.3, 0.4], [0, 20, 0.8, 0.5, 0.5, 0.7, 0.9]])
OURS = {"a": SCORES, "b": 2 * SCORES, "boxes": BOXES}


def test_rounding_and_the_order_and_padding_of_detections_are_no_difference(module):
    theirs = {"boxes": np.vstack([BOXES[::-1], np.zeros((3, 7))])[None, None], "b": 2 * SCORES}
    theirs["a"] = SCORES.reshape(1, 12, 1, 1) * (1 + 1e-5)
    assert list(module("agreement").differences(OURS, theirs, ["boxes"])) == []


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"a": SCORES[:, ::-1]}, '"a" differs in 12 of 12'),
        ({"a": 2 * SCORES, "b": SCORES}, '"b" differs'),
        ({"a": np.where(SCORES == 1, np.nan, SCORES)}, '"a" differs in 1 of 12'),
        ({"a": SCORES.reshape(3, 4)}, '"a" has the shape'),
        ({"c": SCORES}, "The outputs are"),
        ({"boxes": BOXES[:1]}, '"boxes" has the shape'),
        ({"boxes": BOXES[[0, 0]]}, '"boxes" differs'),
        ({"boxes": BOXES + np.eye(7)[3] / 1000}, '"boxes" differs in 2 of 14'),
    ],
)
def test_a_wrong_answer_is_named(module, wrong, message):
    assert message in " ".join(module("agreement").differences(OURS, OURS | wrong, ["boxes"]))


@pytest.mark.parametrize(("changed", "is_accepted"), [(2, True), (3, False)])
def test_one_detection_in_500_may_differ(module, changed, is_accepted):
    ours = np.random.default_rng(0).random((1000, 7))
    theirs = ours.copy()
    theirs[:changed, 1] += 5
    found = module("agreement").differences({"boxes": ours}, {"boxes": theirs}, ["boxes"])
    assert (list(found) == []) == is_accepted


def test_two_empty_answers_prove_nothing(module):
    nothing = {"boxes": np.zeros((1, 1, 1, 7))}
    (message,) = module("agreement").differences(nothing, nothing, ["boxes"])
    assert "shows nothing" in message


def test_bf16_may_move_a_result_twice_as_far_as_the_peers(module):
    agreement = module("agreement")
    assert agreement.relative_error([[1, 1], [3, 4]], [[1, 1], [3, 5]]) == pytest.approx(0.2)
    errors = [(0.19, 0.1), (0.21, 0.1), (0.019, 0), (0.021, 0), (np.nan, 0.1)]
    verdicts = [agreement.rounding_check("it", *pair)["is_met"] for pair in errors]
    assert verdicts == [True, False, True, False, False]


@pytest.mark.parametrize(
    ("rounded", "expected"),
    [
        (BOXES[::-1] + np.eye(7)[2] / 100, [True, True]),
        (BOXES[:1], [True, False]),
        (np.vstack([BOXES, BOXES[:1] + np.eye(7)[1]]), [True, True, False]),
        (np.zeros((1, 7)), [False, False]),
    ],
)
def test_a_detection_that_bf16_loses_or_adds_is_counted(module, rounded, expected):
    assert module("agreement").detections_kept(BOXES, rounded) == expected


def test_a_compiled_net_is_known_by_its_layers_and_not_by_its_data(module, monkeypatch):
    workloads, settings = module("workloads"), module("driver").Settings

    def marker(source="a", kind="ReLU", batch=1, bf16=False, threads=2):
        layers = [{"type": "Data", "data_param": {"source": source}}, {"type": kind}]
        net = workloads.pb.NetParameter(layer=layers)
        return module("compile_cache").marker(net, [batch], bf16, settings(threads=threads))

    monkeypatch.setattr(module("compile_cache"), "version", lambda _: "1.0")
    assert marker(source="b") == marker()
    others = marker(kind="TanH"), marker(batch=2), marker(bf16=True), marker(threads=1)
    assert len({marker(), *others}) == 5


def test_cases_are_chosen_after_their_part(module):
    choose = module("run").choose
    chosen = choose(["training", "lenet", "overheads", "threads", "step/lenet", "scaling"])
    assert chosen == {
        "training": ["lenet"],
        "overheads": ["threads/dnn", "threads/net", "threads/solver", "step/lenet"],
        "scaling": ["batch", "data_set", "ranks"],
    }
    with pytest.raises(SystemExit, match='training has no case "lent"'):
        choose(["training", "lent"])


def training_row(title, ours, peer, twin, compiled=None):
    times = {"cupresso": ours, "direct": 2 * ours, "peer": peer, "twin": twin, "compiled": compiled}
    row = {"title": title, "input": [8, 3], "data": "noise", "floor": 0.5, "on": "X"}
    return row | {"milliseconds": times, "megabytes": {"cupresso": 100, "pytorch": 1234.5}}


def test_publishing_rewrites_only_the_tables_that_have_results(module, folder):
    run, page = module("run"), folder / "page.md"
    before = (ROOT / "docs" / "performance.md").read_text("utf-8")
    page.write_text(before, "utf-8")
    rows = {"lenet": (2, 6, 4), "vgg16": (1, 5, 3, 1), "lstm": (1, 32, 40, 50)}
    for case, times in rows.items():
        module("results").store(folder / "training.json", case, training_row(case, *times))
    run.publish(list(run.PARTS), folder, page)
    after = page.read_text("utf-8")
    assert "Measured on X." in after
    # The fastest of the peer, its twin and its compiled form counts.
    line = "| 2.00 | 6.00 | 4.00 | not tried | **2.00** | **1.00** | 4.00 | 100 | 1,234 |"
    assert f"| lenet | 8 | noise {line}" in after
    assert "| vgg16 | 8 | noise | 1.00 | 5.00 | 3.00 | 1.00 | **1.00** |" in after
    assert "| Geometric mean | | | | | | | **4.00** | **2.00** |" in after
    assert "| Median | | | | | | | **2.00** | **1.00** |" in after
    for comment, side in (("<!-- begin training -->", 0), ("<!-- end training -->", 2)):
        assert after.partition(comment)[side] == before.partition(comment)[side]
    for part in run.PARTS:
        assert "new text" in module("results").replace_section(before, part, "new text")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "case"),
    [
        ("training", "paper_mlp"),
        ("varied", "generated/0"),
        ("inference", "squeezenet/1"),
        ("varied_inference", "wide_dense/32"),
        ("overheads", "python_layer/lenet"),
        ("overheads", "new_size_step/small_fcn"),
        ("data_path", "lmdb/packed"),
        ("data_path", "convert_mnist_data"),
        ("maxout", "100x1200"),
        ("sparse_product", "paper_mlp"),
    ],
)
def test_a_case_runs_and_is_stored(module, folder, part, case, monkeypatch):
    monkeypatch.delenv("CAFFE_REFERENCE", raising=False)
    if part in ("training", "varied"):
        pytest.importorskip("torch")
    if part.endswith("inference"):
        pytest.importorskip("openvino")
    settings = module("driver").Settings(threads=1, rounds=1, round_seconds=0.01, compile=False)
    assert module("run").run({part: [case]}, settings, folder) == []
    rows = json.loads((folder / f"{part}.json").read_text())
    assert list(rows) == [case]
    assert "only 1 rounds" in rows[case]["on"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_the_accuracy_is_that_of_the_last_stage(module, driver, folder, precision):
    """The first stage learns nothing, and the second learns its ten images by heart."""
    workloads = module("workloads")
    recipe = replace(workloads.RECIPES["lenet"], records=10)
    solver = workloads.prepare(recipe, folder, noise=True)
    solver.test_iter[0] = 1
    for layer in solver.net_param.layer[:2]:
        layer.data_param.batch_size = 10
    first = workloads.changed(solver, base_lr=0, max_iter=2, test_interval=2)
    second = workloads.changed(solver, max_iter=100, test_interval=100)
    assert module("bf16_accuracy").final_accuracy([first, second], driver, precision) == 1


@pytest.mark.slow
def test_torch_compile_is_timed_once_the_net_is_in_its_cache(module, folder, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
    settings = module("driver").Settings(threads=1, rounds=1, round_seconds=0.01)
    chosen = {"varied": ["wide_dense"]}
    module("run").precompile(chosen, settings)
    graphs = sorted((folder / "inductor" / "fxgraph").rglob("*"))
    assert module("run").run(chosen, settings, folder) == []
    row = json.loads((folder / "varied.json").read_text())["wide_dense"]
    assert row["milliseconds"]["compiled"] > 0
    assert graphs
    assert sorted((folder / "inductor" / "fxgraph").rglob("*")) == graphs
