"""bf16 through each interface. It is emulated on a processor with no such instructions."""

from pathlib import Path

import numpy as np
import pytest

import caffe
from cupresso.backends.cpu import CpuBackend
from cupresso.engine.execution import devices
from cupresso.engine.solver.solver import Solver
from cupresso.protos.prototxt import parse_solver
from cupresso.tools.caffe import main

from support.backends import pretend_bfloat16
from support.commands import run_main
from support.nets import input_layers, layer, normal
from support.programs import relative_error
from support.training import (
    XAVIER,
    assert_identical,
    data_layer,
    dense,
    loss_layer,
    solver_text,
    weights_in,
    weights_of,
    write_noise,
)


def convolution(bottom, top, settings):
    return layer("Convolution", f"convolution_param {{ {settings} {XAVIER} }}", bottom, top, top)


BODY = (
    convolution("data", "a", "num_output: 24 kernel_size: 3 stride: 2")
    + layer("ReLU", "", "a", "a", "relu")
    + convolution("a", "b", "num_output: 21 kernel_size: 1")
    + dense("scores", "b")
)


@pytest.fixture(autouse=True)
def files(folder, monkeypatch):
    pretend_bfloat16(monkeypatch)
    write_noise("db")
    Path("net.prototxt").write_text(data_layer() + BODY + loss_layer("scores"))
    Path("deploy.prototxt").write_text(input_layers({"data": (2, 2, 8, 8)}) + BODY)
    caffe.set_mode_cpu()
    yield
    caffe.set_precision("float32")


def trained(*flags, extra=""):
    Path("solver.prototxt").write_text(solver_text(extra, base_lr=0.002, snapshot=3))
    assert run_main(main, "train", "--solver=solver.prototxt", *flags) == 0
    return weights_in("run_iter_6.caffemodel")


def assert_rounded(actual, exact):
    assert 1e-6 < relative_error(actual, exact) < 2e-2


def test_the_flag_the_field_and_the_function_give_one_training_that_is_near_float32s():
    exact, rounded = trained(), trained("--precision", "bf16")
    assert_rounded(rounded["b 0"], exact["b 0"])
    assert np.any(rounded["b 0"].view(np.uint32) & 0xFFFF)  # The weights themselves are float32.
    assert_identical(trained(extra="precision: BF16"), rounded)
    assert_identical(trained("--precision=float32", extra="precision: BF16"), exact)

    Path("plain.prototxt").write_text(solver_text(base_lr=0.002))
    Path("exact.prototxt").write_text(solver_text("precision: FLOAT32", base_lr=0.002))
    caffe.set_precision("bf16")
    for path, expected in (("plain.prototxt", rounded), ("exact.prototxt", exact)):
        solver = caffe.get_solver(path)
        solver.step(6)
        np.testing.assert_array_equal(solver.net.params["b"][0].data, expected["b 0"])


def test_a_resumed_training_and_one_on_other_threads_give_the_same_bits():
    whole = trained("--precision=bf16")
    assert_identical(trained("--precision=bf16", "--snapshot=run_iter_3.solverstate"), whole)
    source = parse_solver(solver_text("precision: BF16", base_lr=0.002), "solver.prototxt")
    solver = Solver(source, CpuBackend(threads=3))
    for _ in range(6):
        solver.step()
    assert_identical(weights_of(solver.net), whole)


def test_a_processor_with_no_bf16_computes_in_float32_and_says_so_once(monkeypatch, capfd):
    pretend_bfloat16(monkeypatch, False)
    devices._warn_of_float32.cache_clear()
    assert_identical(trained("--precision=bf16"), trained())
    log = capfd.readouterr().err
    assert (log.count("Computing in float32"), log.count("Computing in bf16")) == (1, 0)


def test_a_net_and_a_dnn_net_take_the_precision_and_still_show_float32():
    trained()
    files, x = ("deploy.prototxt", "run_iter_6.caffemodel"), normal(2, 2, 8, 8)
    before, dnn = caffe.Net(*files, caffe.TEST), caffe.dnn.readNetFromCaffe(*files)
    dnn.setInput(x)
    exact = dnn.forward()
    dnn.setPrecision("bf16")
    rounded = dnn.forward()
    assert_rounded(rounded, exact)
    dnn.setPrecision("float32")
    np.testing.assert_array_equal(dnn.forward(), exact)

    caffe.set_precision("BF16")
    net = caffe.Net(*files, caffe.TEST)
    np.testing.assert_array_equal(net.forward(data=x)["scores"], rounded)
    np.testing.assert_array_equal(before.forward(data=x)["scores"], exact)
    assert net.blobs["a"].data.dtype == np.float32
    assert_rounded(net.blobs["a"].data, before.blobs["a"].data)


BETWEEN = {
    "BatchNorm": layer("BatchNorm", "", "a", "y"),
    "Concat": layer("Slice", "", "a", "p q", "cut") + layer("Concat", "", "q a p", "y"),
    "Dropout": layer("Dropout", "", "a", "y"),
    "ELU": layer("ELU", "", "a", "y"),
    "Eltwise": layer("Slice", "", "a", "p q r", "cut")
    + layer("Power", "power_param { scale: 1.01 shift: 0.1 }", "p", "p", "shift")
    + layer("Eltwise", "eltwise_param { operation: MAX }", "p q r", "y"),
    "Interp": layer("Interp", "interp_param { zoom_factor: 2 }", "a", "y"),
    "LRN": layer("LRN", "", "a", "y"),
    "MVN": layer("MVN", "", "a", "y"),
    "Maxout": layer("Maxout", "maxout_param { pieces: 3 }", "a", "y"),
    "Normalize": layer("Normalize", "", "a", "y"),
    "PReLU": layer("PReLU", "", "a", "y"),
    "Pooling": layer("Pooling", "pooling_param { kernel_size: 3 stride: 2 }", "a", "y"),
    "Sigmoid": layer("Sigmoid", "", "a", "y"),
    "Softmax": layer("Softmax", "", "a", "y"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", BETWEEN)
def test_a_layer_between_two_products_passes_on_nearly_the_same_gradient(kind):
    """The tolerance leaves room for the maxima and signs that a rounding changes."""
    Path("between.prototxt").write_text(
        input_layers({"data": (4, 20, 9, 9)})
        + convolution("data", "a", "num_output: 48 kernel_size: 1")
        + BETWEEN[kind]
        + convolution("y", "b", "num_output: 30 kernel_size: 1")
        + layer("Reduction", "loss_weight: 1 reduction_param { operation: SUMSQ }", "b", "loss")
    )
    Path("solver.prototxt").write_text(solver_text(net="between.prototxt", base_lr=1e-6))
    gradients = []
    for precision in ("float32", "bf16"):
        caffe.set_precision(precision)
        solver = caffe.get_solver("solver.prototxt")
        solver.net.blobs["data"].data[...] = normal(4, 20, 9, 9)
        solver.step(1)
        gradients.append(solver.net.params["a"][0].diff.copy())
    assert 1e-5 < relative_error(*gradients) < 0.05


def test_an_unknown_precision_is_an_error_that_names_the_known_ones(capfd):
    with pytest.raises(caffe.CupressoError, match='set_precision takes "float32" or "bf16"'):
        caffe.set_precision("fp16")
    assert run_main(main, "time", "--model=net.prototxt", "--precision=fp16") == 1
    assert '--precision takes "float32" or "bf16", not "fp16".' in capfd.readouterr().err
