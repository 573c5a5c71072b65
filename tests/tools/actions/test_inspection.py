"""`caffe check`, `caffe draw` and `caffe train --metrics`."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from cupresso.formats.training_log import Curve, read_log
from cupresso.tools.caffe import main

from support.commands import run_main
from support.corpus import corpus_entries
from support.nets import input_layers, layer
from support.training import small_net, solver_text, write_noise

pytestmark = pytest.mark.usefixtures("folder")

INPUT = input_layers({"x": (2, 3, 8, 8), "label": (2,)}) + "\n"
FILLED = 'weight_filler { type: "xavier" }'
CONVOLUTION = f"convolution_param {{ num_output: 4 kernel_size: 3 bias_term: false {FILLED} }}"
SCORES = f"inner_product_param {{ num_output: 5 {FILLED} }}"
NET = layer("Convolution", CONVOLUTION, "x", "a", "conv") + layer("ReLU", "", "a", "a", "relu")
NET += layer("InnerProduct", SCORES, "a", "b", "ip") + layer("SoftmaxWithLoss", "", "b label", "c")
SOLVER = 'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" max_iter: 9 snapshot: 3 '
SOLVER += 'snapshot_prefix: "run" '
DATA = 'data_param { source: "mnist_lmdb" batch_size: 7 backend: LMDB }'
PYTHON = layer("Python", 'python_param { module: "sly" layer: "A" }', "x", "own", "own")


def check(capsys, text, *flags, solver=None):
    """The table's rows by layer, and the warnings."""
    Path("net.prototxt").write_text(text)
    Path("solver.prototxt").write_text(solver or "")
    code = run_main(main, "check", "solver.prototxt" if solver else "net.prototxt", *flags)
    out, err = capsys.readouterr()
    assert code == 0, err
    return {row[0]: row[1:] for row in (re.split(r"  +", x) for x in out.splitlines())}, err


def test_shapes_parameters_and_flops_follow_their_formulas(capsys):
    rows, warnings = check(capsys, INPUT + NET, solver=SOLVER)
    assert rows["conv"][:4] == ["Convolution", "2x4x6x6", "108", f"{2 * 2 * 36 * 108:,}"]
    assert rows["ip"][:4] == ["InnerProduct", "2x5", "725", f"{2 * (2 * 720 + 5):,}"]
    assert (rows["Total"][0], warnings) == ("833", "")


def test_memory_counts_tops_once_and_weights(capsys):
    rows, _ = check(capsys, (INPUT + NET).replace("8, 8", "102, 102"))
    assert [rows[x][-1] for x in ("conv", "relu", "ip")] == ["0.32 MB", "0.00 MB", "0.80 MB"]


def test_missing_data_are_guessed_aloud_or_given(capsys):
    text = layer("Data", DATA, "", "x label", "data") + NET
    rows, warnings = check(capsys, text)
    assert (rows["conv"][1], "taken to be (1, 28, 28)" in warnings) == ("7x4x26x26", True)
    assert check(capsys, text, "--shape=3,9,5")[0]["conv"][1] == "7x4x7x3"
    assert sorted(path.name for path in Path().iterdir()) == ["net.prototxt", "solver.prototxt"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('type: "xavier"', "std: 0.1", 'net.prototxt:2: layer "conv": its weights start at 0'),
        ('"ReLU"', '"AbsVal"', "wrong gradients in Caffe"),
        ('"ReLU"', '"ReLU" pooling_param { kernel_size: 2 }', "pooling_param has no effect"),
        ('name: "ip"', 'name: "conv"', "an earlier layer has this name"),
        ('"SoftmaxWithLoss"', '"Accuracy"', "has no loss"),
        ("snapshot: 3", "", "a crash loses the whole run"),
        ('"run"', '"none/run"', 'there is no folder "none"'),
        ("max_iter", 'type: "Adam" max_iter', "Set momentum: 0.9"),
        ("max_iter", "train_state { level: 1 } max_iter", "resets this level"),
        ("max_iter", "test_interval: 2 max_iter", "nothing is tested"),
    ],
)
def test_traps_draw_a_warning(old, new, words, capsys):
    solver = SOLVER.replace(old, new)
    assert words in check(capsys, (INPUT + NET).replace(old, new), solver=solver)[1]


def test_mirroring_in_a_test_draws_a_warning(capsys):
    text = layer("Data", f"{DATA} transform_param {{ mirror: true }}", "", "x label") + NET
    assert "at random" not in check(capsys, text)[1]
    assert "at random in TEST" in check(capsys, text, "--phase=test")[1]


def test_what_would_stop_a_training_is_an_error(caplog):
    Path("net.prototxt").write_text(INPUT + NET)
    Path("solver.prototxt").write_text(SOLVER.replace("fixed", "step"))
    assert run_main(main, "check", "solver.prototxt") == 1
    assert "stepsize" in caplog.text


@pytest.mark.parametrize("command", ["check", "draw"])
def test_no_python_layer_is_imported(command, folder, monkeypatch, caplog):
    (folder / "sly.py").write_text("raise SystemExit(7)")
    monkeypatch.syspath_prepend(folder)
    Path("net.prototxt").write_text(INPUT + PYTHON + layer("ReLU", "", "own", "z") + NET)
    assert run_main(main, command, "net.prototxt") == 0
    assert "its code is not run here" in caplog.text


def test_a_drawing_has_each_layer_and_link_and_names_stay_text():
    name = "<script>\"a\" & 'é'</script>"
    text = NET.replace("conv", json.dumps(name, ensure_ascii=False)[1:-1] + "\\001", 1)
    Path("net.prototxt").write_text(INPUT + text, "utf-8")
    assert run_main(main, "draw", "net.prototxt") == 0
    svg = ElementTree.parse("net.svg")
    texts = [each.text for each in svg.iterfind(".//{*}text")]
    assert {name + "\\x01", "relu", "2x4x6x6", "725 weights", "kernel 3"} <= set(texts)
    assert [each.text for each in svg.iterfind(".//{*}title")] == ["x", "a", "a", "b", "label"]
    assert svg.find(".//{*}script") is None


@pytest.mark.external
def test_public_nets_are_drawn_or_refused_in_words():
    nets = [x for x in corpus_entries() if x["kind"] != "solver" and x["caffe_parses"] == "yes"]
    codes = [run_main(main, "draw", entry["path"], "net.svg") for entry in nets[::3]]
    assert set(codes) <= {0, 1}
    assert codes.count(0) >= 24


def test_metrics_hold_what_the_log_shows_and_go_on_after_a_resume(capsys):
    write_noise("db")
    Path("net.prototxt").write_text(small_net())
    Path("solver.prototxt").write_text(solver_text(display=2, test_iter=1, test_interval=3))
    flags = "--solver=solver.prototxt", "--metrics=run.jsonl"
    assert run_main(main, "train", *flags) == 0
    Path("run.log").write_text(capsys.readouterr().err)
    curves, first = read_log("run.log").curves, Path("run.jsonl").read_text()
    records = list(map(json.loads, first.splitlines()))
    for curve, phase, value in [
        (Curve("solver", "loss", True), "train", lambda x: x["loss"]),
        (Curve("test", "loss", True), "test", lambda x: x["outputs"]["loss"]),
    ]:
        found = {x["iteration"]: value(x) for x in records if x["phase"] == phase}
        assert found == pytest.approx(curves[curve], rel=1e-5)

    Path("solver.prototxt").write_text(solver_text(display=2, max_iter=9))
    assert run_main(main, "train", *flags, "--snapshot=run_iter_6.solverstate") == 0
    *kept, sixth, eighth = map(json.loads, Path("run.jsonl").read_text().splitlines())
    assert kept == [record for record in records if record["iteration"] < 6]
    assert (sixth["iteration"], eighth["iteration"]) == (6, 8)
