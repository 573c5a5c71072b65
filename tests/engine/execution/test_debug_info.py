"""`debug_info`: the lines and numbers of real Caffe, and no effect on the training."""

import re
from pathlib import Path

import numpy as np
import pytest

import caffe
from cupresso.errors import Diverged
from cupresso.tools.caffe import main

from support.commands import run_main
from support.nets import input_layers, layer
from support.peers import run_real_caffe, run_real_pycaffe
from support.training import (
    XAVIER,
    assert_identical,
    build_solver,
    data_layer,
    dense,
    log_messages,
    loss_layer,
    small_net,
    solver_text,
    weights_of,
    write_noise,
)

pytestmark = pytest.mark.usefixtures("folder")

NUMBER = re.compile(r"(?:(?<=: )|(?<=\()|(?<=, ))-?\d[-+.e\d]*")
CONVOLUTION = f"convolution_param {{ num_output: 4 kernel_size: 3 {XAVIER} }}"
# In-place layers, statistics, a split, shared and frozen parameters, and a second loss.
BRANCHING_NET = (
    data_layer()
    + layer("Convolution", f"param {{}} param {{ lr_mult: 0 }} {CONVOLUTION}", "data", "c", "conv")
    + layer("BatchNorm", "", "c", "c", "norm")
    + layer("ReLU", "", "c", "c", "relu")
    + dense("first", "c", 5)
    + dense("second", "first", 5, 'param { name: "w" }')
    + layer("TanH", "", "second", "bent", "tanh")
    + dense("third", "bent", 5, 'param { name: "w" }')
    + loss_layer("third")
    + loss_layer("first", "early", "loss_weight: 0.3")
    + layer("Accuracy", "include { phase: TEST }", "third label", "accuracy", "accuracy")
)
SQUARE = """
import caffe

class Square(caffe.Layer):
    def setup(self, bottom, top): pass
    def reshape(self, bottom, top): top[0].reshape(*bottom[0].shape)
    def forward(self, bottom, top): top[0].data[...] = bottom[0].data ** 2
    def backward(self, top, down, bottom): bottom[0].diff[...] = 2 * bottom[0].data * top[0].diff
"""
SCRIPT = """
import sys
sys.path.insert(0, ".")
import caffe
net = caffe.Net("net.prototxt", caffe.TRAIN, weights="start.caffemodel")
for _ in range(2):
    net.forward()
    net.backward()
"""


def debug_lines(messages):
    """Return the lines without their numbers, and the numbers."""
    lines = [x for x in messages if x.startswith(("    [Forward]", "    [Backward]"))]
    numbers = [float(number) for line in lines for number in NUMBER.findall(line)]
    return [NUMBER.sub("#", line) for line in lines], numbers


def assert_same_lines(messages, real):
    (lines, numbers), (real_lines, real_numbers) = map(debug_lines, (messages, real))
    assert len(real_lines) > 20
    assert lines == real_lines
    assert numbers == pytest.approx(real_numbers, rel=2e-4, abs=1e-6)


def write_start(net):
    write_noise("db")
    Path("net.prototxt").write_text(net)
    caffe.set_random_seed(1)
    caffe.Net("net.prototxt", caffe.TRAIN).save("start.caffemodel")


@pytest.mark.caffe
@pytest.mark.parametrize("action", ["train", "test"])
def test_commands_log_as_caffe_does(action, folder, capsys):
    write_start("debug_info: true\n" * (action == "test") + BRANCHING_NET)
    settings = {"display": 2, "max_iter": 4, "iter_size": 2, "test_iter": 2, "test_interval": 3}
    Path("solver.prototxt").write_text(solver_text("debug_info: true", **settings))
    flags = {"train": ["--solver=solver.prototxt"], "test": ["--model=net.prototxt"]}[action]
    command = [action, *flags, "--weights=start.caffemodel", "--iterations=2"]
    assert run_main(main, *command) == 0
    real = run_real_caffe("caffe", *command, cwd=folder)
    assert_same_lines(log_messages(capsys.readouterr().err), log_messages(real.stderr))


@pytest.mark.caffe
def test_a_script_with_a_python_layer_logs_as_caffe_does(folder, messages, monkeypatch):
    Path("debugged_square.py").write_text(SQUARE)
    monkeypatch.syspath_prepend(folder)
    python = '"Python" python_param { module: "debugged_square" layer: "Square" }'
    write_start("debug_info: true\n" + BRANCHING_NET.replace('"TanH"', python))
    exec(SCRIPT)
    assert_same_lines(messages(), log_messages(run_real_pycaffe(SCRIPT, folder).stderr))


@pytest.mark.parametrize("backend", ["reference", "cpu", "cuda"])
def test_the_numbers_are_mean_absolute_values(backend, messages):
    net = input_layers({"x": (1, 2)})
    net += layer("Scale", "scale_param { filler { value: 3 } }", "x", "y", "scale")
    net += layer("ReLU", "", "y", "y", "relu") + layer(
        "Reduction", "loss_weight: 2", "y", "z", "sum"
    )
    solver = build_solver(net, backend, "debug_info: true", display=1)
    solver.executor.feed(solver.net.nodes[0].tops[0], np.float32([[1, -4]]))
    solver.step()
    assert [x.strip() for x in messages() if "ward] " in x][1:] == [
        "[Forward] Layer scale, top blob y data: 7.5",
        "[Forward] Layer scale, param blob 0 data: 3",
        "[Forward] Layer relu, top blob y data: 1.5",
        "[Forward] Layer sum, top blob z data: 3",
        "[Backward] Layer sum, bottom blob y diff: 2",
        "[Backward] Layer relu, bottom blob y diff: 1",
        "[Backward] Layer scale, param blob 0 diff: 1",
        "[Backward] All net params (data, diff): L1 norm = (6, 2); L2 norm = (4.24264, 2)",
    ]


def test_it_changes_no_bit_of_a_training():
    write_noise("db")
    results = []
    for extra in ("", "debug_info: true"):
        solver = build_solver(small_net(random=True), "cpu", extra, display=2, clip_gradients=1)
        solver.solve()
        results.append(weights_of(solver.net))
    assert_identical(*results)


def test_every_displayed_step_of_a_script_is_logged(messages):
    write_start(small_net())
    Path("solver.prototxt").write_text(solver_text("debug_info: true", display=1))
    caffe.get_solver("solver.prototxt").step(4)
    norms = [line for line in messages() if "All net params" in line]
    assert len(norms) == len(set(norms)) == 4


def test_the_pass_that_diverges_is_logged_before_the_error(messages):
    write_noise("db")
    solver = build_solver(small_net(), "cpu", "debug_info: true", display=1, base_lr=1e30)
    with pytest.raises(Diverged):
        solver.solve()
    assert re.search("nan|inf", [line for line in messages() if "All net params" in line][-1])


@pytest.mark.parametrize(
    ("in_net", "in_solver", "words"),
    [
        ("debug_info: true\n", "", "set debug_info in the solver"),
        ("", "debug_info: true", "without display"),
    ],
)
def test_a_setting_that_would_log_nothing_gets_a_warning(in_net, in_solver, words, messages):
    write_noise("db")
    build_solver(in_net + small_net(), extra=in_solver).step()
    logged = "\n".join(messages())
    assert words in logged
    assert "[Forward]" not in logged
