"""A detector's tests report mAP, with the values that the SSD fork computes for the same rows."""

import re
from pathlib import Path

import pytest

from cupresso.errors import CupressoError
from cupresso.layers.forks.ssd.average_precision import AP_VERSIONS
from cupresso.tools.caffe import main

from support.commands import run_main
from support.nets import layer
from support.ssd import evaluation_case, recorded
from support.training import build_solver

pytestmark = pytest.mark.usefixtures("folder")


def constant(name, array):
    shape = f"shape {{ dim: {list(array.shape)} }}"
    settings = f"parameter_param {{ {shape} }} blobs {{ {shape} data: {array.ravel().tolist()} }}"
    return layer("Parameter", settings, "", name, name)


def detector(classes=4):
    text, inputs = evaluation_case("")
    text = text.replace("num_classes: 4", f"num_classes: {classes} ")
    return "".join(constant(*each) for each in inputs.items()) + text


def solve(net, extra):
    build_solver(net, extra=extra, max_iter=0, test_iter=1, test_interval=1).solve()


def logged(pattern, lines):
    return [float(x[1]) for line in lines if (x := re.search(rf"{pattern}([\d.]+)", line))]


@pytest.mark.parametrize(("row", "version"), list(enumerate(AP_VERSIONS)))
def test_a_test_logs_each_class_and_their_mean(row, version, messages):
    solve(detector(), f'eval_type: "detection" ap_version: "{version}" show_per_class_result: true')
    expected, lines = recorded("precisions 0")[row], messages()
    assert logged(r"^class\d: ", lines) == pytest.approx(expected, abs=1e-5)
    assert logged("    Test net output #0: y = ", lines) == pytest.approx([expected.mean()], 1e-5)


def test_a_class_that_is_never_detected_counts_as_zero(messages):
    solve(detector(classes=5), "")
    lines = messages()
    assert lines.count("Missing true_pos for label: 4") == 1
    assert logged("#0: y = ", lines) == pytest.approx([recorded("precisions 0")[0].sum() / 4], 1e-5)


def test_eval_type_reads_the_same_rows_from_any_layer(messages):
    solve(constant("y", recorded("evaluation 0")[None, None]), 'eval_type: "detection"')
    expected = recorded("precisions 0")[0].mean()
    assert logged("#0: y = ", messages()) == pytest.approx([expected], 1e-5)


def test_watch_follows_the_mean(messages):
    solver = build_solver(
        detector(), extra='watch { maximize: "y" target: 0.1 }', test_iter=1, test_interval=1
    )
    solver.solve()
    assert solver.watch.best.value == pytest.approx(recorded("precisions 0")[0].mean(), 1e-5)
    assert "Stopping: y has reached its target of 0.1." in messages()


def test_the_command_reports_the_mean(capfd):
    solver = build_solver(detector(), max_iter=0, snapshot_prefix="net")
    solver.snapshot()
    Path("net.prototxt").write_text(detector())
    flags = "--model=net.prototxt", "--weights=net_iter_0.caffemodel", "--iterations=1"
    assert not run_main(main, "test", *flags, "--ap_version=11point")
    expected = recorded("precisions 0")[2].mean()
    assert logged("y = ", capfd.readouterr().err.splitlines()) == pytest.approx([expected], 1e-5)
    assert run_main(main, "test", *flags, "--ap_version=12point") == 1


@pytest.mark.parametrize("setting", ["eval_type", "ap_version"])
def test_an_unknown_choice_is_refused_before_training(setting):
    with pytest.raises(CupressoError, match=f'{setting} is "voc", but must be one of'):
        build_solver(detector(), extra=f'{setting}: "voc"')
