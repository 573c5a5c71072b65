"""Muon's update against its definition through the singular values."""

import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import EVERY_BACKEND, assert_close, layer, normal
from support.training import (
    assert_identical,
    build_solver,
    small_net,
    weights_of,
    write_noise,
)

pytestmark = pytest.mark.usefixtures("folder")


def bowl(name, shape, settings=""):
    """A parameter whose gradient is twice its value."""
    settings += f" parameter_param {{ shape {{ dim: {list(shape)} }} }}"
    loss = "loss_weight: 1 reduction_param { operation: SUMSQ }"
    return layer("Parameter", settings, "", name, name) + layer(
        "Reduction", loss, name, f"{name}_loss", f"{name}_loss"
    )


def orthogonalised(u, steps):
    matrix = u.reshape(len(u), -1)
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(steps):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    gain = np.sqrt(max(1, matrix.shape[0] / matrix.shape[1]))
    return (gain * (left * values) @ right).reshape(u.shape)


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("shape", [(5, 2, 3, 3), (40, 7)])
def test_a_chosen_parameter_follows_muon_and_the_others_the_solvers_type(shape, backend):
    net = bowl("w", shape, "param { muon: true lr_mult: 2 }") + bowl("b", (3, 2))
    solver = build_solver(net, backend, muon_momentum=0.6, muon_steps=3)
    w, b = normal(*shape).astype(float), normal(3, 2).astype(float)
    for blob, values in zip(solver.net.parameters, (w, b), strict=True):
        solver.net.backend.write(blob.data, values)
    h = v = 0
    for _ in range(3):
        solver.step()
        h, v = 0.6 * h + 2 * w, 0.9 * v + 0.05 * 2 * b
        w, b = w - 0.1 * orthogonalised(2 * w + 0.6 * h, 3), b - v
    assert_close(weights_of(solver.net)["w 0"], w)
    assert_close(weights_of(solver.net)["b 0"], b)


def test_a_gradient_of_zeros_changes_nothing():
    solver = build_solver(bowl("w", (3, 4), "param { muon: true }"))
    solver.step()
    assert not weights_of(solver.net)["w 0"].any()


def test_a_run_with_muon_and_whitening_resumes_to_the_same_bits():
    write_noise("db")
    net = small_net(random=True).replace("decay_mult: 2", "muon: true")
    net = net.replace("xavier", "whitening", 1)
    whole = build_solver(net, "cpu", snapshot=3)
    whole.solve()
    resumed = build_solver(net, "cpu", snapshot=3)
    resumed.restore("run_iter_3.solverstate")
    resumed.solve()
    assert_identical(weights_of(resumed.net), weights_of(whole.net))


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((4,), {}, r"muon needs a matrix or filters, not a parameter of shape \(4,\)"),
        ((4, 4), {"muon_momentum": 1}, "muon_momentum is 1, but must be at least 0 and below 1"),
        ((4, 4), {"muon_steps": 0}, "muon_steps is 0, but must be at least 1"),
        ((4, 4), {"muon_steps": 1000}, "muon_steps is 1000, but must be at most 50"),
    ],
)
def test_a_mistake_is_refused(shape, settings, message):
    with pytest.raises(CupressoError, match=message):
        build_solver(bowl("w", shape, "param { muon: true }"), **settings)
