"""A constant top of DummyData under layers that work in place."""

import numpy as np
import pytest

import caffe

from support.nets import layer
from support.scripts import python_layer
from support.training import dense, solver_text

ONES = layer(
    "DummyData", "dummy_data_param { shape { dim: [1, 64] } data_filler { value: 1 } }", "", "x"
)
DOUBLE = layer("Power", "power_param { scale: 2 }", "x", "x", "double")


@pytest.mark.parametrize(
    ("in_place", "values"),
    [
        (layer("Dropout", "", "x", "x", "dropout"), [0, 2]),
        (DOUBLE + layer("Power", "power_param { shift: 1 }", "x", "x", "shift"), [3]),
        (python_layer("Gain", "x", "x", "5"), [5]),
    ],
    ids=["Dropout", "two layers", "Python"],
)
@pytest.mark.parametrize("holds_array", [False, True])
def test_every_pass_starts_from_the_constant(
    make_net, my_layers, mode, in_place, values, holds_array
):
    caffe.set_random_seed(0)
    net = make_net(ONES + in_place + dense("fc", "x"), caffe.TRAIN)
    held = net.blobs["x"].data if holds_array else None
    for _ in range(3):
        net.forward()
        assert np.unique(held if holds_array else net.blobs["x"].data).tolist() == values


def test_what_a_script_writes_becomes_the_constant(make_net, mode):
    net = make_net(ONES + DOUBLE)
    for value in (3, 5):
        net.blobs["x"].data[...] = value
        for _ in range(2):
            assert (net.forward()["x"] == 2 * value).all()


def test_a_pass_that_skips_the_source_does_not_wear_the_constant(make_net):
    net = make_net(ONES + DOUBLE)
    net.forward()
    assert (net.forward(start="double")["x"] == 4).all()
    assert (net.forward(end="layer")["x"] == 1).all()
    assert (net.forward()["x"] == 2).all()


def test_solver_steps_do_not_wear_the_constant(folder):
    (folder / "net.prototxt").write_text(ONES + DOUBLE + dense("fc", "x", 1, "loss_weight: 1"))
    (folder / "solver.prototxt").write_text(solver_text(base_lr=1, momentum=0))
    solver = caffe.get_solver("solver.prototxt")
    weights = solver.net.params["fc"][0].data
    weights[...] = 0
    solver.step(3)
    assert (weights == -6).all()
