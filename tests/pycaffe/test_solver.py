"""pycaffe's solvers, against the command line's fused training and against formulas."""

from pathlib import Path

import numpy as np
import pytest

import caffe

from support.nets import assert_close, input_layers, layer, normal
from support.scripts import python_layer
from support.training import (
    assert_identical,
    build_solver,
    data_layer,
    dense,
    loss_layer,
    small_net,
    solver_text,
    weights_of,
    write_noise,
)

REGRESSION = (
    input_layers({"x": (4, 3), "target": (4, 3)})
    + dense("fc", "x")
    + layer("EuclideanLoss", "", "fc target", "loss", "loss")
)


def make_solver(net, extra="", kind=caffe.get_solver, **settings):
    Path("net.prototxt").write_text(net)
    Path("solver.prototxt").write_text(solver_text(extra, **settings))
    return kind("solver.prototxt")


def parameters(net):
    return {
        f"{n} {i}": b.data.copy() for n, blobs in net.params.items() for i, b in enumerate(blobs)
    }


def regression(**settings):
    solver = make_solver(REGRESSION, **settings)
    solver.net.blobs["x"].data[...] = normal(4, 3)
    solver.net.blobs["target"].data[...] = normal(4, 3, seed=1)
    return solver


def test_steps_match_the_command_lines_and_leave_every_blob_visible(folder, mode):
    images, _ = write_noise("db")
    settings = {"iter_size": 2, "weight_decay": 0.01, "test_iter": 2, "test_interval": 3}
    solver = make_solver(small_net(random=True), **settings)
    held = solver.net.params["conv"][0].data
    solver.step(5)
    fused = build_solver(backend="cpu", **settings)
    for _ in range(5):
        fused.step()
    assert solver.iter == 5
    assert_close(parameters(solver.net), weights_of(fused.net))
    assert_close(held, weights_of(fused.net)["conv 0"])
    assert_identical(parameters(solver.test_nets[0]), parameters(solver.net))
    assert solver.net.blobs["conv"].data.any() and solver.net.blobs["conv"].diff.any()
    assert solver.net.blobs["label"].data.tolist() == [n % len(images) % 3 for n in range(36, 40)]


def test_a_snapshot_resumes_exactly(folder, mode):
    write_noise("db")
    unbroken = make_solver(small_net(random=True), type="Adam", snapshot_prefix="out/run")
    unbroken.step(3)
    unbroken.snapshot()
    unbroken.solve()
    resumed = caffe.get_solver("solver.prototxt")
    assert isinstance(resumed, caffe.AdamSolver)
    resumed.solve("out/run_iter_3.solverstate")
    assert_identical(parameters(resumed.net), parameters(unbroken.net))


def test_an_update_by_hand_uses_the_diffs_and_the_rate_as_they_are(folder, mode):
    solver = regression(momentum=0, lr_policy="step", gamma=0.5, stepsize=1)
    weights = solver.net.params["fc"][0]
    for base, rate in ((0.5, 0.5), (2, 1)):
        solver.param.base_lr = base
        before, weights.diff[...] = weights.data.copy(), 3
        assert solver.lr == rate
        solver.apply_update()
        assert_close(weights.data, before - 3 * rate)
    assert solver.iter == 2


def test_callbacks_can_change_the_gradients(folder, mode):
    solver, seen = regression(), []
    before = parameters(solver.net)
    solver.add_callback(lambda: seen.append(solver.iter), solver.net.clear_param_diffs)
    solver.step(2)
    assert seen == [0, 1]
    assert_identical(parameters(solver.net), before)


def test_two_solvers_train_weights_that_they_share(folder, mode):
    first, second, alone = (regression(momentum=0) for _ in range(3))
    second.net.share_with(first.net)
    for _ in range(2):
        first.step(1)
        second.step(1)
    alone.step(4)
    assert_close(parameters(first.net), parameters(alone.net))
    assert_identical(parameters(second.net), parameters(first.net))


def test_a_solver_class_overrides_the_files_type_and_says_so(folder, messages):
    solver = regression(kind=caffe.SGDSolver, type="Adam")
    assert any('SGDSolver ignores type "Adam"' in message for message in messages())
    plain = regression()
    for each in (solver, plain):
        each.step(2)
    assert_identical(parameters(solver.net), parameters(plain.net))


def test_a_diverged_loss_raises_and_keeps_the_weights(folder):
    solver = regression()
    before = parameters(solver.net)
    solver.net.blobs["target"].data[0] = np.nan
    with pytest.raises(caffe.CupressoError, match="NaN or infinite at iteration 0"):
        solver.step(3)
    assert_identical(parameters(solver.net), before)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_the_command_lines_solver_trains_a_python_layers_parameter(my_layers, backend):
    write_noise("db")
    head, tail = data_layer() + dense("fc", "data"), loss_layer("y")
    scale = layer("Scale", "scale_param { num_axes: 0 filler { value: 2 } }", "fc", "y", "python")
    results = []
    for middle in (python_layer("Gain", "fc", "y", "2"), scale):
        solver = build_solver(
            head + middle + tail, backend, test_iter=1, test_interval=2, display=2
        )
        solver.solve()
        results.append({name: array.ravel() for name, array in weights_of(solver.net).items()})
    assert_close(*results)
