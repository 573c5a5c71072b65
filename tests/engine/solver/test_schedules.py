"""The floor, linear and cosine decay, warm-up, the momentum ramp and decoupled decay."""

from math import cos, pi

import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import assert_close, layer
from support.training import build_solver, weights_of

# The loss is the sum of the squares of the weights, so the gradient is twice the weights.
BOWL = layer(
    "Parameter",
    "param { lr_mult: 2 decay_mult: 3 } parameter_param { shape { dim: 3 } }",
    "",
    "w",
    "w",
) + layer("Reduction", "loss_weight: 1 reduction_param { operation: SUMSQ }", "w", "loss")
START = np.array([-2, 0.5, 3])

pytestmark = pytest.mark.usefixtures("folder")


def trained(backend, steps, **settings):
    solver = build_solver(BOWL, backend, **settings)
    solver.net.backend.write(solver.net.parameters[0].data, START)
    for _ in range(steps):
        solver.step()
    return weights_of(solver.net)["w 0"]


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"lr_policy": "exp", "gamma": 0.5, "min_lr": 0.02}, [1, 0.5, 0.25, 0.2, 0.2]),
        ({"lr_policy": "linear"}, [1, 0.75, 0.5, 0.25, 0, 0]),
        ({"lr_policy": "linear", "min_lr": 0.02, "min_lr_iter": 2}, [1, 0.6, 0.2, 0.2]),
        ({"lr_policy": "cosine"}, [1, cos(pi / 8) ** 2, 0.5, cos(3 * pi / 8) ** 2, 0, 0]),
        ({"lr_policy": "cosine", "min_lr": 0.05, "warmup_iter": 2}, [0.5, 1, 1, 0.75, 0.5]),
        ({"lr_policy": "exp", "gamma": 0.5, "warmup_iter": 4}, [1 / 4, 1 / 4, 3 / 16, 1 / 8]),
    ],
)
def test_the_rate_at_each_iteration(settings, shares):
    for steps in range(1, len(shares) + 1):
        weights = trained("reference", steps, base_lr=0.1, momentum=0, max_iter=4, **settings)
        assert_close(weights, START * np.prod(1 - 0.4 * np.array(shares[:steps])))


@pytest.mark.parametrize("backend", ["reference", "cpu", "cuda"])
def test_the_momentum_moves_in_a_line_and_then_stays(backend):
    w, velocity = START, 0
    for momentum in (0.5, 0.6, 0.7, 0.8, 0.8, 0.8):
        velocity = momentum * velocity + 0.05 * 2 * 2 * w
        w = w - velocity
    assert_close(trained(backend, 6, momentum=0.5, final_momentum=0.8, final_momentum_iter=3), w)


@pytest.mark.parametrize("backend", ["reference", "cpu", "cuda"])
def test_adam_with_decoupled_decay_is_adamw(backend):
    w, mean, squares = START, 0, 0
    for t in range(1, 6):
        mean, squares = 0.9 * mean + 0.1 * 2 * w, 0.999 * squares + 0.001 * (2 * w) ** 2
        direction = mean / (1 - 0.9**t) / np.sqrt(squares / (1 - 0.999**t))
        w = w - 0.1 * (direction + 0.2 * 3 * w)
    assert_close(trained(backend, 5, type="Adam", weight_decay=0.2, decoupled_weight_decay=True), w)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_lr": 0.1}, "min_lr is 0.1, but must not be above base_lr"),
        ({"warmup_iter": -1}, "warmup_iter is -1, but must be at least 0"),
        ({"lr_policy": "cosine", "warmup_iter": 6}, "the warm-up must end before"),
        ({"type": "Adam", "final_momentum": 1}, "final_momentum is 1, but must be"),
        ({"type": "AdaGrad", "momentum": 0, "final_momentum": 0.5}, "takes no final_momentum"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(CupressoError, match=rf"solver.prototxt:\d+: .*{message}"):
        build_solver(BOWL, **settings)


@pytest.mark.parametrize(
    "setting", ["min_lr_iter: 3", "final_momentum_iter: 3", "decoupled_weight_decay: true"]
)
def test_a_setting_with_no_effect_draws_a_warning(caplog, setting):
    build_solver(BOWL, extra=setting)
    (warning,) = (record for record in caplog.records if record.levelname == "WARNING")
    assert setting.split(":")[0] in warning.message
