"""MultiBoxLoss against the fork's recorded results, and against finite differences."""

import numpy as np
import pytest

import caffe
from cupresso.errors import CupressoError

from support.nets import (
    FAST_BACKENDS,
    assert_close,
    check_backends_agree,
    check_gradients,
    input_layers,
    run_layers,
)
from support.ssd import CLASSES, LOSS_CASES, PRIORS, loss_case, recorded


@pytest.mark.parametrize(("number", "case"), list(enumerate(LOSS_CASES)))
def test_loss_and_gradients_are_the_forks(number, case):
    result = run_layers(*loss_case(case))
    assert_close(result.tops["loss"], recorded(f"loss {number}"))
    for name in ("offsets", "scores"):
        assert_close(result.gradients[name], recorded(f"{name} {number}"), label=name)


@pytest.mark.parametrize("case", [*LOSS_CASES, "conf_loss_type: LOGISTIC mining_type: NONE"])
def test_gradients_match_finite_differences(case):
    # With this setting the fork scales the offsets' gradient, which the test above checks.
    scaled = ["offsets"] if "encode_variance_in_target" in case else []
    check_gradients(*loss_case(case, seed=5), skip=["priors", "label", *scaled])


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("number", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (4, 14))])
def test_back_ends_agree(number, backend):
    check_backends_agree(*loss_case(LOSS_CASES[number]), [backend])


@pytest.mark.parametrize(
    ("settings", "divisor"),
    [
        ("normalization: FULL", 3 * PRIORS),
        ("normalization: VALID", "matches"),
        ("normalization: BATCH_SIZE", 3),
        ("normalization: NONE ignore_label: 1", 1),
        ("normalize: true", "matches"),
        ("normalize: false", 3),
    ],
)
def test_the_multibox_loss_is_divided_as_loss_param_says(settings, divisor, caplog):
    summed = run_layers(*loss_case("| loss_param { normalization: NONE }"))
    if divisor == "matches":  # Only the priors that match a box get a gradient for their offsets.
        divisor = summed.gradients["offsets"].reshape(-1, 4).any(1).sum()
    loss = run_layers(*loss_case(f"| loss_param {{ {settings} }}")).loss
    assert loss == pytest.approx(summed.loss / divisor)
    assert ("ignore_label has no effect" in caplog.text) == ("ignore_label" in settings)


def test_a_batch_without_boxes_has_no_loss_and_no_gradient():
    text, inputs = loss_case("")
    result = run_layers(text, inputs | {"label": np.full((1, 1, 1, 8), -1)})
    assert result.loss == 0
    assert not any(gradient.any() for gradient in result.gradients.values())


def test_rows_of_padding_change_nothing():
    text, inputs = loss_case("")
    padded = np.concatenate([inputs["label"], np.full((1, 1, 9, 8), -1)], 2)
    expected = run_layers(text, inputs).arrays()
    assert_close(run_layers(text, inputs | {"label": padded}).arrays(), expected, 0)


def test_two_boxes_with_one_best_prior_get_a_prior_each():
    text, inputs = loss_case("match_type: BIPARTITE")
    label = inputs["label"][:, :, [0, 0]]
    gradient = run_layers(text, inputs | {"label": label}).gradients["offsets"]
    assert gradient.reshape(-1, 4).any(1).sum() == 2


def test_a_term_that_does_not_propagate_is_left_out():
    losses = [
        run_layers(*loss_case(f"| propagate_down: [{terms}, false, false]")).loss
        for terms in ("true, false", "false, true", "true, true")
    ]
    assert min(losses) > 0
    assert losses[0] + losses[1] == pytest.approx(losses[2])


def test_the_older_switch_turns_mining_off():
    expected = run_layers(*loss_case("mining_type: NONE")).loss
    assert run_layers(*loss_case("do_neg_mining: false")).loss == expected


def test_mining_does_not_hide_a_score_that_is_not_a_number():
    text, inputs = loss_case("conf_loss_type: LOGISTIC")
    inputs["scores"][1, 0] = np.nan
    assert np.isnan(run_layers(text, inputs).loss)


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (
            CLASSES,
            "image 2 of the batch has a box with label 4, which is out of range for 4 classes",
        ),
        (-2, "label -2, which is out of range"),
        (np.nan, "label nan, which is out of range"),
        (0, "label 0, which is the background_label_id"),
    ],
)
def test_a_label_that_is_no_class_is_refused(label, message):
    text, inputs = loss_case("")
    inputs["label"][0, 0, -1, 1] = label
    with pytest.raises(CupressoError, match=message):
        run_layers(text, inputs)


@pytest.mark.parametrize(
    ("case", "shapes", "message"),
    [
        ("share_location: false", {}, "needs mining_type: NONE"),
        ("do_neg_mining: true mining_type: NONE", {}, "contradicts"),
        ("background_label_id: 4", {}, "must be below num_classes"),
        ("mining_type: HARD_EXAMPLE sample_size: 0", {}, "sample_size must be"),
        ("", {"label": (3,)}, "labels of AnnotatedData"),
        ("", {"scores": (3, PRIORS * 5)}, "60 prior boxes and 4 classes do not fit"),
    ],
)
def test_mistakes_are_named(case, shapes, message):
    text, inputs = loss_case(case)
    with pytest.raises(CupressoError, match=message):
        run_layers(text, inputs | {name: np.zeros(shape) for name, shape in shapes.items()})


def test_one_net_follows_new_numbers_of_images_priors_and_boxes(folder):
    text, inputs = loss_case(LOSS_CASES[0])
    shapes = {name: array.shape for name, array in inputs.items()}
    (folder / "net.prototxt").write_text(f"force_backward: true {input_layers(shapes)}{text}")
    net = caffe.Net("net.prototxt", caffe.TRAIN)
    for images, priors, boxes in [(3, 60, 7), (2, 50, 3), (3, 33, 5), (2, 41, 2)]:
        given = {
            "offsets": inputs["offsets"][:images, : 4 * priors],
            "scores": inputs["scores"][:images, : CLASSES * priors],
            "priors": inputs["priors"][:, :, : 4 * priors],
            "label": inputs["label"][:, :, :boxes],
        }
        for name, array in given.items():
            net.blobs[name].reshape(*array.shape)
            net.blobs[name].data[...] = array
        expected = run_layers(text, given)
        assert_close(net.forward()["loss"], expected.tops["loss"])
        assert_close(net.backward()["scores"], expected.gradients["scores"])
