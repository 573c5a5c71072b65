"""The worker, the driver, the check of outputs and the tables of `make bench`."""

import json
import sys

import numpy as np
import pytest

from support.training import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The benchmarks read /proc.")

# These contenders move a clock of their own, so no result depends on the machine's speed.
CONTENDERS = """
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

def broken():
    raise ValueError("no such layer")
"""


@pytest.fixture
def driver(module, folder, monkeypatch):
    (folder / "contenders.py").write_text(CONTENDERS)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    driver = module("driver").Driver(module("driver").Settings(threads=1, rounds=5), folder)
    with driver.processes:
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


def test_two_empty_answers_prove_nothing(module):
    nothing = {"boxes": np.zeros((1, 1, 1, 7))}
    (message,) = module("agreement").differences(nothing, nothing, ["boxes"])
    assert "shows nothing" in message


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


def training_row(ours, peer, twin):
    times = {"cupresso": ours, "direct": 2 * ours, "peer": peer, "twin": twin}
    megabytes = {"cupresso": 100, "pytorch": 1234.5}
    return {"batch": 8, "data": "noise", "milliseconds": times, "megabytes": megabytes, "on": "X"}


def test_publishing_rewrites_only_the_tables_that_have_results(module, folder):
    run, page = module("run"), folder / "page.md"
    before = (ROOT / "docs" / "performance.md").read_text("utf-8")
    page.write_text(before, "utf-8")
    rows = {"lenet": (2, 6, 4), "vgg16": (1, 1, 3), "lstm": (1, 32, 40)}
    for case, times in rows.items():
        module("results").store(folder / "training.json", case, training_row(*times))
    run.publish(list(run.PARTS), folder, page)
    after = page.read_text("utf-8")
    assert "Measured on X." in after
    # The faster of the peer and its twin counts.
    assert "| LeNet | 8 | noise | 2.00 | 6.00 | 4.00 | **2.00** | 1.00 | 100 | 1,234 |" in after
    assert "| Geometric mean | | | | | | **4.00** | **2.00** |" in after
    assert "| Median | | | | | | **2.00** | **1.00** |" in after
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
        ("inference", "squeezenet"),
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
    if part == "inference":
        pytest.importorskip("openvino")
    settings = module("driver").Settings(threads=1, rounds=1, round_seconds=0.01)
    assert module("run").run({part: [case]}, settings, folder) == []
    rows = json.loads((folder / f"{part}.json").read_text())
    assert list(rows) == [case]
    assert "only 1 rounds" in rows[case]["on"]
