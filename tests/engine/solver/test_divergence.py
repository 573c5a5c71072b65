from pathlib import Path

import numpy as np
import pytest

from cupresso.engine.solver.snapshots import SnapshotWriter, read_snapshot
from cupresso.errors import Diverged
from cupresso.protos.prototxt import parse_solver

from support.nets import layer
from support.training import assert_identical, build_solver, dense, solver_text, weights_of

pytestmark = pytest.mark.usefixtures("folder")

BACKENDS = ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.slow)]


def source(*names):
    return layer("Input", "input_param { shape { dim: [2, 300] } }", "", " ".join(names), "in")


def feed(solver, *values):
    for blob, value in zip(solver.net.sources[0].inputs, values, strict=True):
        solver.session.backend.write(blob.data, value)


def summed(name, bottom):
    """The gradient of its weights is the sum of its inputs."""
    return dense(name, bottom, 3, "loss_weight: 1")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("culprit", "value", "iter_size"), [(0, np.nan, 1), (1, -np.inf, 2)])
def test_one_bad_gradient_blocks_the_whole_update_and_its_layer_is_named(
    backend, culprit, value, iter_size
):
    net = source("x", "y") + summed("l0", "x") + summed("l1", "y")
    solver = build_solver(net, backend, iter_size=iter_size, type="Adam")
    feed(solver, 1, 1)
    solver.step()

    def state():
        history = map(solver.session.backend.read, solver.optimiser.arena.history)
        return weights_of(solver.net) | dict(enumerate(history))

    sound, inputs = state(), np.ones((2, 2, 300))
    inputs[culprit, 1, 299] = value
    feed(solver, *inputs)
    solver.step()
    feed(solver, *inputs[::-1])  # The first fault is the one to report.
    with pytest.raises(Diverged, match=f'layer "l{culprit}": its gradient .* at iteration 1,'):
        solver.solve()
    assert_identical(state(), sound)
    assert not list(Path().glob("run*"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_loss_with_finite_gradients_warns_once_and_trains_on(messages, backend):
    net = source("x", "y") + summed("ip", "x")
    net += layer("Reduction", "loss_weight: 1", "y", "penalty")
    solver = build_solver(net, backend, momentum=0, display=1)
    feed(solver, 1, 1)
    solver.step()
    feed(solver, 1, np.nan)
    solver.solve()
    (warning,) = (line for line in messages() if "NaN" in line)
    assert "at iteration 1." in warning
    assert weights_of(solver.net)["ip 1"] == pytest.approx([-6 * 2 * 0.05] * 3)


def test_an_update_that_overflows_is_not_saved():
    solver = build_solver(source("x") + summed("ip", "x"), base_lr=1e38, momentum=0, snapshot=1)
    feed(solver, 1)
    with pytest.raises(Diverged, match=r'layer "ip": its parameters .* at iteration 2,'):
        solver.solve()
    assert [path.name for path in Path().glob("*.caffemodel")] == ["run_iter_1.caffemodel"]


def test_statistics_that_overflow_are_not_saved():
    solver = build_solver(source("x") + layer("BatchNorm", "", "x", "n", "bn") + summed("ip", "n"))
    feed(solver, [[1e30], [-1e30]])
    with pytest.raises(Diverged, match='layer "bn": its parameters'):
        solver.solve()
    assert not list(Path().glob("run*"))


def test_the_newest_state_with_finite_weights_is_resumed(messages):
    solver = build_solver(source("x") + summed("ip", "x"), snapshot=3)
    solver.solve()
    snapshot, _ = read_snapshot("run_iter_6.solverstate")
    snapshot.layers[-1].blobs[0].data[0, 0] = np.nan
    SnapshotWriter(parse_solver(solver_text(), "solver.prototxt"), None).write("", snapshot)
    assert solver.newest_state() == "run_iter_3.solverstate"
    assert 'layer "ip" are NaN' in messages()[-1]
