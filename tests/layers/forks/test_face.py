"""The layers of caffe-face, SphereFace and AMSoftmax."""

from pathlib import Path

import numpy as np
import pytest

import caffe
from cupresso.errors import CupressoError

from support.nets import (
    EVERY_BACKEND,
    LayerHarness,
    assert_close,
    layer,
    normal,
    run_layers,
)
from support.training import (
    XAVIER,
    assert_identical,
    data_layer,
    dense,
    loss_layer,
    solver_text,
    weights_in,
    write_noise,
)

TYPES = ["SINGLE", "DOUBLE", "TRIPLE", "QUADRUPLE"]
SCHEDULE = "base: 10 gamma: 0.5 power: 2 iteration: 3 lambda_min: 0.25"
FIRST_LAMBDA = 10 / 9
# Recorded from SphereFace's own layer, in double precision.
FORKS_GRADIENTS = {
    "DOUBLE": [
        [-3.024634, -2.671255, -2.090528, 0.869027, 1.688697],
        [0.009436, 0.865924, -0.928246, 0.535729, -0.988994],
    ],
    "TRIPLE": [
        [-2.814905, -2.673503, -1.693417, 0.830382, 1.680216],
        [0.084422, 0.869582, 0.885765, 0.549283, -1.016649],
    ],
    "QUADRUPLE": [
        [-2.766906, -2.696955, -2.113173, 0.89241, 1.690596],
        [0.102462, 0.912389, -0.818518, 0.524343, -0.981768],
    ],
}


def margin_product(kind, bottom="x"):
    settings = f"margin_inner_product_param {{ num_output: 3 type: {kind} {SCHEDULE} {XAVIER} }}"
    return layer("MarginInnerProduct", settings, f"{bottom} label", "y lambda")


def unit_rows(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


@pytest.mark.parametrize("kind", TYPES)
def test_the_angle_to_a_samples_own_class_is_multiplied(kind):
    x, labels, m = normal(60, 2).astype(float), np.arange(60) % 3, TYPES.index(kind) + 1
    result = run_layers(margin_product(kind), {"x": x, "label": labels}, "float64")
    scores, lengths = x @ unit_rows(result.parameters["layer"][0]).T, np.linalg.norm(x, axis=1)
    own = np.arange(60), labels
    angles = np.arccos(scores[own] / lengths)
    parts = np.floor(angles * m / np.pi)
    assert set(parts) == set(range(m))
    psi = (-1) ** parts * np.cos(m * angles) - 2 * parts
    scores[own] = (lengths * psi + FIRST_LAMBDA * scores[own]) / (1 + FIRST_LAMBDA)
    assert_close(result.tops, {"y": scores, "lambda": [FIRST_LAMBDA]}, 1e-9)


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("kind", FORKS_GRADIENTS)
def test_the_margins_backward_pass_is_spherefaces(kind, backend):
    inputs = {"x": normal(5, 2), "label": np.arange(5) % 3}
    result = run_layers(margin_product(kind), inputs, backend)
    assert_close(result.gradients["x"].T, FORKS_GRADIENTS[kind])
    assert_close(result.parameter_gradients["layer"][0], result.top_gradients["y"].T @ inputs["x"])


def test_features_of_zeros_give_finite_scores_and_gradients():
    result = run_layers(margin_product("QUADRUPLE"), {"x": np.zeros((2, 3)), "label": [0, 1]})
    assert all(np.isfinite(array).all() for array in result.arrays().values())


def test_lambda_falls_to_its_minimum():
    harness = LayerHarness(margin_product("DOUBLE"), {"x": normal(2, 3), "label": [0, 1]})
    expected = np.maximum(10 * (1 + 0.5 * np.arange(4, 13)) ** -2, 0.25)
    assert_close([harness.run().tops["lambda"][0] for _ in expected], expected)


@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
@pytest.mark.parametrize("transpose", [False, True])
def test_normalised_weights_are_stored_only_in_training(phase, transpose):
    settings = f"num_output: 3 bias_term: false normalize: true transpose: {transpose}"
    text, x = layer("InnerProduct", f"inner_product_param {{ {settings} }}"), normal(2, 5)
    harness = LayerHarness(text, {"x": x}, "cpu", phase=phase)
    result = harness.run()
    stored = harness.net.backend.read(harness.net.layers[-1].blobs[0].data)
    arrays = result.parameters["layer"][0], stored, result.parameter_gradients["layer"][0]
    given, stored, gradient = (array.T if transpose else array for array in arrays)
    assert_close(result.tops["y"], x @ unit_rows(given).T)
    assert_close(stored, unit_rows(given) if phase == "TRAIN" else given)
    assert_close(gradient, result.top_gradients["y"].T @ x)


def test_centres_move_towards_their_samples_whatever_the_loss_weight():
    text = layer("CenterLoss", "loss_weight: 0.1 center_loss_param { num_output: 3 }", "x label")
    inputs = {"x": [[1, 2], [3, 6], [0, 1]], "label": [2, 2, 0]}
    result = run_layers(text, inputs, parameters={"layer": [[[1, 1], [5, 5], [0, 2]]]})
    assert result.loss == pytest.approx(0.1 * (1 + 25 + 1) / 6)
    assert_close(result.parameter_gradients["layer"][0], [[1 / 2, 0], [0, 0], [-4 / 3, -4 / 3]])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("CenterLoss", "center_loss_param { num_output: 3 }"),
        ("MarginInnerProduct", "margin_inner_product_param { num_output: 3 type: DOUBLE }"),
        ("LabelSpecificAdd", ""),
    ],
)
def test_a_label_past_the_classes_is_an_error(kind, settings):
    with pytest.raises(CupressoError, match="3 is out of range"):
        run_layers(layer(kind, settings, "x label"), {"x": normal(2, 3), "label": [0, 3]})


@pytest.mark.parametrize(("phase", "first"), [("TRAIN", 0.65), ("TEST", 0.9)])
def test_the_additive_margin_spares_low_scores_and_the_test_phase(phase, first):
    text = layer("LabelSpecificAdd", "label_specific_add_param { bias: -0.25 }", "x label")
    result = run_layers(text, {"x": [[0.9, 0.8], [0.7, 0.2]], "label": [0, 1]}, phase=phase)
    assert_close(result.tops["y"], [[first, 0.8], [0.7, 0.2]])


def test_the_additive_margin_follows_its_schedule():
    schedule = "bias_base: -1 bias_gamma: 0.25 bias_power: 2 bias_min: -1 bias_max: 2 iteration: 1"
    text = layer("LabelSpecificAdd", f"label_specific_add_param {{ {schedule} }}", "x l", "y bias")
    harness = LayerHarness(text, {"x": [[5, 5]], "l": [1]})
    for bias in (-0.4375, 0.25, 1.0625, 2, 2):
        assert_close(harness.run().tops, {"y": [[5, 5 + bias]], "bias": [bias]})


@pytest.mark.parametrize(
    ("settings", "axes"),
    [("", [3]), ("flip_height: true", [2, 3]), ("flip_height: true flip_width: false", [2])],
)
def test_flip_mirrors(settings, axes):
    x = normal(2, 2, 3, 4)
    result = run_layers(layer("Flip", f"flip_param {{ {settings} }}"), {"x": x})
    assert_close(result.tops["y"], np.flip(x, axes), 0)


@pytest.mark.parametrize("order", [1, 2])
def test_a_normalize_param_means_the_norm_over_the_channels(order):
    x = normal(2, 3, 4)
    text = layer("Normalize", f'normalize_param {{ normalize_type: "L{order}" }}', "x", "y norm")
    norms = np.linalg.norm(x, order, 1, keepdims=True)
    expected = {"y": (x / norms)[..., None], "norm": norms[..., None]}
    assert_close(run_layers(text, {"x": x}).tops, expected)


def test_a_normalize_with_no_settings_follows_the_dialect():
    x = normal(2, 3, 4, 5)
    result = run_layers('dialect: "amsoftmax"' + layer("Normalize"), {"x": x})
    assert_close(result.tops["y"], unit_rows(x))


def test_channel_scale_undoes_the_normalisation():
    x = normal(2, 3, 4, 5)
    text = layer("Normalize", "", "x", "unit norms", "n") + layer("ChannelScale", "", "unit norms")
    assert_close(run_layers(text, {"x": x}).tops["y"], x)


def test_fix_gradient_leaves_out_the_division_by_the_norm():
    x = normal(2, 3)
    plain, fixed = (
        run_layers(layer("Normalize", f"normalize_param {{ fix_gradient: {flag} }}"), {"x": x})
        for flag in ("false", "true")
    )
    norms = np.linalg.norm(x, axis=1, keepdims=True)
    assert_close(fixed.gradients["x"], plain.gradients["x"] * norms)


def test_centres_and_schedules_resume_exactly(folder):
    write_noise("db")
    annealed = "label_specific_add_param { bias_base: -1 bias_gamma: 0.1 bias_min: -1 }"
    Path("net.prototxt").write_text(
        data_layer()
        + dense("features", "data", 4)
        + layer("CenterLoss", "center_loss_param { num_output: 3 }", "features label", "c", "c")
        + margin_product("QUADRUPLE", "features")
        + layer("LabelSpecificAdd", annealed, "y label", "z", "add")
        + loss_layer("z")
    )
    Path("solver.prototxt").write_text(solver_text(base_lr=0.001, snapshot=3, solver_mode="CPU"))
    caffe.get_solver("solver.prototxt").solve()
    expected = weights_in("run_iter_6.caffemodel")
    Path("run_iter_6.caffemodel").unlink()
    Path("run_iter_6.solverstate").unlink()
    caffe.get_solver("solver.prototxt").solve("run_iter_3.solverstate")
    assert_identical(weights_in("run_iter_6.caffemodel"), expected)


@pytest.mark.parametrize(("low", "high"), [(3, 8), (-4, -2)])
def test_insanity_divides_by_uniform_numbers_and_tests_with_their_mean_slope(low, high):
    text, x = layer("Insanity", f"insanity_param {{ lb: {low} ub: {high} }}"), normal(200, 200)
    trained = run_layers(text, {"x": x}).tops["y"]
    np.testing.assert_array_equal(trained[x > 0], x[x > 0])
    marks = np.linspace(0, 1, 11)
    quantiles = np.quantile(x[x < 0] / trained[x < 0], marks)
    np.testing.assert_allclose(quantiles, low + marks * (high - low), atol=0.06)
    slope = np.mean(1 / (low + (np.arange(5000) + 0.5) / 5000 * (high - low)))
    assert_close(run_layers(text, {"x": x}, phase="TEST").tops["y"], np.where(x > 0, x, x * slope))


@pytest.mark.parametrize("bounds", ["lb: 10", "lb: 0", "lb: -1", "ub: inf", "lb: nan"])
def test_insanity_refuses_bounds_that_give_no_slope(bounds):
    with pytest.raises(CupressoError, match="Give lb below ub"):
        run_layers(layer("Insanity", f"insanity_param {{ {bounds} }}"), {"x": normal(2, 3)})
