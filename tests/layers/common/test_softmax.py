import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import (
    EVERY_BACKEND,
    FAST_BACKENDS,
    assert_close,
    check_backends_agree,
    check_gradients,
    layer,
    normal,
    run_layers,
)

SCORES = normal(2, 4, 3)
LABELS = np.array([[0, 3, 1], [1, 1, 2]])


def softmax(x, axis):
    powers = np.exp(x.astype(float))
    return powers / powers.sum(axis, keepdims=True)


def loss(settings="", tops="y"):
    return layer("SoftmaxWithLoss", settings, "x label", tops)


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_softmax_normalises_along_its_axis(axis, backend):
    text = layer("Softmax", "" if axis is None else f"softmax_param {{ axis: {axis} }}")
    expected = softmax(SCORES, 1 if axis is None else axis)
    assert_close(check_gradients(text, {"x": SCORES}).tops["y"], expected)
    check_backends_agree(text, {"x": SCORES}, [backend])


def test_softmax_does_not_overflow():
    y = run_layers(layer("Softmax"), {"x": [[1000, 1000, -1000]]}, "cpu").tops["y"]
    assert y.tolist() == [[0.5, 0.5, 0]]


@pytest.mark.parametrize(
    ("settings", "divisor"),
    [
        ("", 6),
        ("ignore_label: 1", 3),
        ("ignore_label: 1 normalization: FULL", 6),
        ("ignore_label: 1 normalization: BATCH_SIZE", 2),
        ("normalization: NONE", 1),
        ("normalize: false", 2),
        ("ignore_label: 1 normalize: true", 3),
        ("normalize: false normalization: FULL", 6),
    ],
)
@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_the_loss_is_the_cross_entropy_over_its_normaliser(settings, divisor, backend):
    text, inputs = (
        loss(f"loss_weight: 2 loss_param {{ {settings} }}"),
        {"x": SCORES, "label": LABELS},
    )
    terms = -np.log(np.take_along_axis(softmax(SCORES, 1), LABELS[:, None], 1))[:, 0]
    expected = terms[(1 if "ignore" in settings else -1) != LABELS].sum() / divisor
    result = check_gradients(text, inputs, skip=["label"])
    assert (result.tops["y"], result.loss) == pytest.approx((expected, 2 * expected))
    check_backends_agree(text, inputs, [backend])


def test_the_loss_takes_its_axis_from_softmax_param():
    inputs = {"x": SCORES.transpose(0, 2, 1), "label": LABELS.reshape(6, 1)}
    moved = check_gradients(loss("softmax_param { axis: -1 }"), inputs, skip=["label"])
    assert moved.loss == pytest.approx(run_layers(loss(), {"x": SCORES, "label": LABELS}).loss)


def test_a_second_top_holds_the_probabilities_and_passes_gradients():
    result = check_gradients(loss(tops="y p"), {"x": SCORES, "label": LABELS}, skip=["label"])
    assert_close(result.tops["p"], softmax(SCORES, 1))


def test_with_every_label_ignored_loss_and_gradient_are_zero():
    inputs = {"x": SCORES, "label": np.full((2, 3), 255)}
    result = run_layers(loss("loss_param { ignore_label: 255 }"), inputs, "cpu")
    assert result.loss == 0
    assert not result.gradients["x"].any()


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_a_hopeless_prediction_costs_what_it_does_in_caffe(backend):
    result = run_layers(loss(), {"x": [[500, 0]], "label": [1]}, backend)
    assert result.loss == pytest.approx(87.3365, abs=1e-4)
    assert result.gradients["x"].tolist() == [[1, -1]]


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("label", [4, -1, 4e9, np.nan])
def test_a_label_out_of_range_is_an_error(backend, label):
    labels = np.where(LABELS == 3, label, LABELS)
    with pytest.raises(CupressoError, match=f"label {label:.10g} is out of range for 4 classes"):
        run_layers(loss(), {"x": SCORES, "label": labels}, backend)


def test_there_must_be_one_label_for_each_prediction():
    with pytest.raises(CupressoError, match=r"need 6 labels.*shape \(2,\)"):
        run_layers(loss(), {"x": SCORES, "label": [0, 1]})


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_class_weights_scale_each_prediction_but_not_the_divisor(backend):
    scores, labels, weights = normal(2, 3, 2), np.array([[0, 2], [7, 1]]), np.array([0.5, 0, 4])
    settings = "loss_param { class_weight: [0.5, 0, 4] ignore_label: 7 }"
    inputs = {"x": scores, "label": labels}
    result = run_layers(layer("SoftmaxWithLoss", settings, "x label"), inputs, backend)
    probabilities = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    wanted = labels[:, None] == np.arange(3)[:, None]
    factors = (wanted * weights[:, None]).sum(1, keepdims=True) / 3
    assert_close(result.loss, -(factors * wanted * np.log(probabilities)).sum())
    assert_close(result.gradients["x"], factors * (probabilities - wanted))


@pytest.mark.parametrize(
    ("kind", "weights", "message"),
    [
        ("SoftmaxWithLoss", [1, 2], "given 2 times, for 3 classes"),
        ("SoftmaxWithLoss", [1, -2, 1], "at least 0"),
        ("HingeLoss", [1, 2, 3], "only SoftmaxWithLoss takes class_weight"),
    ],
)
def test_class_weights_that_cannot_apply_are_refused(kind, weights, message):
    text = layer(kind, f"loss_param {{ class_weight: {weights} }}", "x label")
    with pytest.raises(CupressoError, match=message):
        run_layers(text, {"x": normal(2, 3), "label": np.zeros(2)})
