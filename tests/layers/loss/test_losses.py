from pathlib import Path

import numpy as np
import pytest

from cupresso.errors import CupressoError
from cupresso.formats.models.blobs import write_mean

from support.nets import (
    FAST_BACKENDS,
    LayerHarness,
    assert_close,
    check_backends_agree,
    check_gradients,
    layer,
    normal,
    run_layers,
)
from support.real_caffe import check_with_caffe

SCORES, LABELS = normal(3, 4), np.array([0, 3, 1])
MAPS, LABEL_MAPS = normal(2, 4, 3), np.array([[0, 3, 1], [1, 1, 2]])
GAINS = abs(normal(4, 4))
TARGETS = np.array([[0, 1, 0.25, -1], [1, -1, -1.5, 0], [0.75, 0, 1, 1]])
# A similar pair, one within the margin of 3, one beyond it, and one that is not 1 but similar.
PAIRS = {"a": normal(4, 3), "b": normal(4, 3) + normal(4, 3, seed=1) * [[1], [0.3], [9], [1]]}
PAIRS["label"] = np.array([1, 0, 0.5, -2])


def loss(kind, settings="", bottoms="x label", tops="y"):
    return layer(f"{kind}Loss", settings, bottoms, tops, name=tops.split()[0])


def checked_loss(kind, settings, inputs, **options):
    """The loss, once its gradients under a weight other than 1 have been checked."""
    text = loss(kind, f"loss_weight: 1.5 {settings}", " ".join(inputs))
    return check_gradients(text, inputs, ["label", "gains"], **options).tops["y"]


def log_softmax(x, axis):
    return x - np.log(np.exp(x.astype(float)).sum(axis, keepdims=True))


@pytest.mark.parametrize("shape", [(2, 4, 3), (2, 12), (2, 3, 2, 2)])
def test_euclidean_loss_halves_the_mean_over_samples_of_any_shape(shape):
    b = normal(*shape, seed=1)
    expected = np.sum((MAPS.ravel() - b.ravel()) ** 2) / 4
    assert_close(checked_loss("Euclidean", "", {"a": MAPS, "b": b}), expected)


@pytest.mark.parametrize(("norm", "power"), [("", 1), ("norm: L1", 1), ("norm: L2", 2)])
def test_hinge_loss_is_one_against_all(norm, power):
    inputs = {"x": SCORES.reshape(3, 2, 2), "label": LABELS}
    margins = np.maximum(0, 1 - SCORES * (2 * np.eye(4)[LABELS] - 1))
    assert 0 in margins
    actual = checked_loss("Hinge", f"hinge_loss_param {{ {norm} }}", inputs)
    assert_close(actual, np.sum(margins**power) / 3)


def test_multinomial_loss_is_the_mean_negative_logarithm():
    p = np.exp(log_softmax(SCORES, 1))
    actual = checked_loss("MultinomialLogistic", "", {"x": p.reshape(3, 4, 1, 1), "label": LABELS})
    assert_close(actual, -np.log(p[range(3), LABELS]).mean())


def test_multinomial_loss_stays_finite_at_probability_zero():
    result = run_layers(loss("MultinomialLogistic"), {"x": [[0, 1]], "label": [0]})
    assert_close(result.loss, 20 * np.log(10))
    assert_close(result.gradients["x"], [[-1e20, 0]])


@pytest.mark.parametrize(
    ("settings", "divisor"),
    [
        ("", 3),
        ("normalization: VALID", 9),
        ("normalization: FULL", 12),
        ("normalization: NONE", 1),
        ("normalize: true", 9),
        ("normalize: false", 3),
    ],
)
def test_sigmoid_cross_entropy_ignores_a_label_and_divides_as_told(settings, divisor):
    p = 1 / (1 + np.exp(-SCORES.astype(float)))
    losses = -TARGETS * np.log(p) - (1 - TARGETS) * np.log(1 - p)
    inputs = {"x": SCORES, "label": TARGETS.reshape(3, 2, 2)}
    settings = f"loss_param {{ ignore_label: -1 {settings} }}"
    actual = checked_loss("SigmoidCrossEntropy", settings, inputs)
    assert_close(actual, losses[TARGETS >= 0].sum() / divisor)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_sigmoid_cross_entropy_does_not_overflow(backend):
    inputs = {"x": [[-500, 500, -500, 500]], "label": [[0, 0, 1, 1]]}
    result = run_layers(loss("SigmoidCrossEntropy"), inputs, backend)
    assert_close(result.loss, 1000)
    assert_close(result.gradients["x"], [[0, 1, -1, 0]])


@pytest.mark.parametrize("legacy", [False, True])
def test_contrastive_loss_pulls_and_pushes(legacy):
    d = np.linalg.norm(PAIRS["a"] - PAIRS["b"], axis=1)
    assert d[1] ** 2 < 3 < d[2]
    settings = f"contrastive_loss_param {{ margin: 3 legacy_version: {str(legacy).lower()} }}"
    # The gradient is off by the 1e-4 that Caffe adds to the distance.
    actual = checked_loss("Contrastive", settings, PAIRS, tolerance=1e-6 if legacy else 1e-3)
    pushed = 3 - d[1] ** 2 if legacy else (3 - d[1]) ** 2
    assert_close(actual, (d[0] ** 2 + pushed + d[3] ** 2) / 8)


def test_contrastive_loss_has_a_finite_gradient_for_equal_features():
    inputs = {"a": SCORES, "b": SCORES, "label": np.zeros(3)}
    result = run_layers(loss("Contrastive", bottoms="a b label"), inputs)
    assert result.loss == 0.5
    assert not result.gradients["a"].any()


@pytest.mark.parametrize(
    ("settings", "divisor"),
    [("", 3), ("normalization: FULL", 6), ("normalize: false", 2), ("normalization: NONE", 1)],
)
def test_infogain_loss_weighs_the_log_softmax_by_the_labels_row(settings, divisor):
    inputs = {"x": MAPS, "label": LABEL_MAPS, "gains": GAINS}
    losses = -np.einsum("npk,nkp->np", GAINS[LABEL_MAPS], log_softmax(MAPS, 1))
    actual = checked_loss("Infogain", f"loss_param {{ ignore_label: 1 {settings} }}", inputs)
    assert_close(actual, losses[LABEL_MAPS != 1].sum() / divisor)


def test_infogain_loss_reads_a_file_and_takes_any_axis(folder):
    write_mean("gains", GAINS[None])
    x = MAPS.transpose(0, 2, 1)
    text = loss("Infogain", 'infogain_loss_param { source: "gains" axis: -1 }', tops="y p")
    result = check_gradients(text, {"x": x, "label": LABEL_MAPS}, ["label"])
    assert_close(result.loss, -np.sum(GAINS[LABEL_MAPS] * log_softmax(x, 2)) / 6)
    assert_close(result.tops["p"], np.exp(log_softmax(x, 2)))


def test_infogain_loss_warns_of_a_source_beside_a_third_bottom(messages):
    text = loss("Infogain", 'infogain_loss_param { source: "unread" }', "x label gains")
    run_layers(text, {"x": SCORES, "label": LABELS, "gains": GAINS})
    assert any("source has no effect" in message for message in messages())


def every_loss():
    """Each loss on bottoms of its own, with the corner cases of each."""
    write_mean("gains", GAINS[None])
    labelled, maps = {"x": SCORES, "label": LABELS}, {"x": MAPS, "label": LABEL_MAPS}
    infogain = 'infogain_loss_param { source: "gains" }'
    cases = [
        ("Euclidean", "loss_weight: 2", {"a": MAPS, "b": normal(2, 12)}),
        ("Hinge", "", {"x": np.round(SCORES).reshape(3, 2, 2), "label": LABELS}),
        ("Hinge", "hinge_loss_param { norm: L2 }", labelled),
        ("MultinomialLogistic", "", {"x": abs(SCORES), "label": LABELS}),
        ("SigmoidCrossEntropy", "loss_param { ignore_label: -1 }", {"x": SCORES, "t": TARGETS}),
        ("SigmoidCrossEntropy", "loss_param { normalize: true }", {"x": SCORES, "t": TARGETS}),
        ("Contrastive", "contrastive_loss_param { margin: 3 }", PAIRS),
        ("Contrastive", "contrastive_loss_param { margin: 3 legacy_version: true }", PAIRS),
        ("Infogain", f"{infogain} loss_param {{ ignore_label: 1 }}", maps),
        ("Infogain", f"{infogain} loss_param {{ normalization: BATCH_SIZE }}", maps),
    ]
    text, inputs = "", {}
    for number, (kind, settings, bottoms) in enumerate(cases):
        own = {f"{name}{number}": array for name, array in bottoms.items()}
        text += loss(kind, settings, " ".join(own), f"y{number}")
        inputs |= own
    return text, inputs


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_the_back_ends_agree(backend, folder):
    check_backends_agree(*every_loss(), [backend])


@pytest.mark.caffe
def test_caffe_agrees(folder):
    check_with_caffe([LayerHarness(*every_loss())], folder)


@pytest.mark.parametrize("kind", ["Hinge", "MultinomialLogistic", "Infogain"])
@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_out_of_range_is_an_error(kind, label):
    inputs = {"x": abs(SCORES), "label": [0, label, 1]} | (
        {"H": GAINS} if kind == "Infogain" else {}
    )
    with pytest.raises(CupressoError, match=f"label {label} is out of range for 4 classes"):
        run_layers(loss(kind, bottoms=" ".join(inputs)), inputs, "cpu")


@pytest.mark.parametrize(
    ("kind", "settings", "shapes", "message"),
    [
        ("Euclidean", "", [(2, 6), (3, 4)], r"shapes are \(2, 6\) and \(3, 4\)"),
        ("Euclidean", "", [(2, 6), (2, 1)], "same number of samples, and of values"),
        ("Euclidean", "", [(), ()], "no axes"),
        ("SigmoidCrossEntropy", "", [(2, 6), (2,)], "same number of samples, and of values"),
        ("Hinge", "", [(2, 6), (2, 6)], "need 2 labels"),
        ("MultinomialLogistic", "", [(2, 6), (3,)], "need 2 labels"),
        ("Contrastive", "", [(2, 6), (2, 5), (2,)], "same number of samples"),
        ("Contrastive", "", [(2, 6), (2, 6), (3,)], "2 pairs need one label each"),
        ("Infogain", "", [(2, 6), (2,)], "third bottom, or as source"),
        ("Infogain", "", [(2, 6), (2,), (5, 5)], "matrix H of 6 by 6"),
        ("Infogain", 'infogain_loss_param { source: "missing" }', [(2, 6), (2,)], "missing"),
        ("Infogain", 'infogain_loss_param { source: "text" }', [(2, 6), (2,)], "infogain matrix"),
    ],
)
def test_mistakes_are_refused(kind, settings, shapes, message, folder):
    Path("text").write_text("1 0\n0 1\n")
    inputs = {f"x{number}": np.zeros(shape) for number, shape in enumerate(shapes)}
    with pytest.raises(CupressoError, match=f'^net.prototxt:1: layer "y": .*{message}'):
        run_layers(loss(kind, settings, " ".join(inputs)), inputs)
