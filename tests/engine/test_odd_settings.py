"""Settings that look like mistakes, but that Caffe 1.0 runs."""

from math import exp

import pytest

from cupresso.errors import CupressoError

from support.nets import assert_close, layer, normal, run_layers
from support.training import build_solver

NET = layer("Parameter", "loss_weight: 1 parameter_param { shape { dim: 1 } }", "", "w")

pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.parametrize(
    ("policy", "gamma", "stepsize", "factor"),
    [
        ("sigmoid", -0.5, 2, lambda i: 1 / (1 + exp(0.5 * (i - 2)))),
        ("sigmoid", -0.5, None, lambda i: 1 / (1 + exp(0.5 * i))),
        ("step", 2, -2, lambda i: 2 ** int(i / -2)),
        ("exp", -0.5, None, lambda i: (-0.5) ** i),
    ],
)
def test_gamma_and_stepsize_may_be_negative(policy, gamma, stepsize, factor):
    solver = build_solver(NET, base_lr=0.1, lr_policy=policy, gamma=gamma, stepsize=stepsize)
    for iteration in range(5):
        solver.step()
        assert solver.optimiser.rate == pytest.approx(0.1 * factor(iteration))


def test_negative_counts_run_nothing_and_an_unused_regulariser_is_not_refused():
    solver = build_solver(NET, max_iter=-1, test_iter=-1, test_interval=1, regularization_type="l1")
    solver.solve()
    assert solver.iteration == 0


def test_a_solver_needs_no_policy_until_it_steps():
    solver = build_solver(NET, lr_policy=None, max_iter=None)
    with pytest.raises(CupressoError, match="lr_policy is not set"):
        solver.step()


@pytest.mark.parametrize(
    ("kind", "odd", "plain"),
    [
        ("Dropout", "dropout_param { dropout_ratio: 1 }", ""),
        (
            "Pooling",
            "pooling_param { kernel_size: 2 kernel_h: 1 }",
            "pooling_param { kernel_size: 2 }",
        ),
    ],
)
def test_a_layer_overlooks_a_setting_that_it_does_not_use(kind, odd, plain):
    inputs = {"x": normal(1, 2, 4, 4)}
    ours, expected = (run_layers(layer(kind, text), inputs, phase="TEST") for text in (odd, plain))
    assert_close(ours.tops["y"], expected.tops["y"])
