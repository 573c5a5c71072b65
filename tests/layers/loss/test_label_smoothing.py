"""SoftmaxWithLoss's label_smoothing, against the cross-entropy with the smoothed targets."""

import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import EVERY_BACKEND, check_gradients, layer, normal, run_layers

INPUTS = {"x": normal(2, 4, 3), "label": np.array([[0, 3, 9], [2, 2, 1]])}


def loss(smoothing):
    settings = f"loss_param {{ label_smoothing: {smoothing} ignore_label: 9 }}"
    return layer("SoftmaxWithLoss", settings, "x label")


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_the_loss_is_the_cross_entropy_with_the_smoothed_targets(backend):
    x, labels = INPUTS.values()
    logs = x - np.log(np.exp(x).sum(1, keepdims=True))
    targets = 0.8 * (labels[:, None] == np.arange(4)[:, None]) + 0.2 / 4
    expected = -(targets * logs).sum(1)[labels != 9].mean()
    assert run_layers(loss(0.2), INPUTS, backend).loss == pytest.approx(expected, rel=1e-5)


def test_the_gradient_agrees_with_finite_differences():
    check_gradients(loss(0.2), INPUTS, skip=["label"])


@pytest.mark.parametrize("smoothing", [-0.1, 10, "nan"])
def test_a_share_outside_0_to_1_is_refused(smoothing):
    with pytest.raises(CupressoError, match="must lie between 0 and 1"):
        run_layers(loss(smoothing), INPUTS)
