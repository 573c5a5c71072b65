import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import (
    FAST_BACKENDS,
    assert_close,
    check_backends_agree,
    layer,
    normal,
    run_layers,
)


def accuracy(settings="", tops="y"):
    return layer("Accuracy", f"accuracy_param {{ {settings} }}", "x label", tops)


@pytest.mark.parametrize("ignored", [None, 2])
@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_accuracy_is_the_share_of_labels_among_the_best_scores(top_k, ignored, backend):
    x, labels = normal(8, 5, 6), np.arange(48).reshape(8, 6) % 4
    hits = (np.argsort(-x, 1)[:, :top_k] == labels[:, None]).any(1)
    text = accuracy(f"top_k: {top_k}" + " ignore_label: 2" * bool(ignored), "y classes")
    tops = check_backends_agree(text, {"x": x, "label": labels}, [backend]).tops
    assert tops["y"] == pytest.approx(hits[labels != ignored].mean())
    absent = (4, ignored)
    assert_close(
        tops["classes"], [0 if n in absent else hits[labels == n].mean() for n in range(5)]
    )


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("scores", "settings", "expected"),
    [
        ([2, 1, 0], "", 1),
        ([2, 2, 0], "", 0),
        ([2, 2, 0], "top_k: 2", 1),
        ([np.nan, 1, 0], "top_k: 3", 0),
        ([2, np.nan, 0], "", 0),
        ([2, 1, 0], "ignore_label: 0", 0),
    ],
)
def test_ties_and_nan_count_against_the_true_class(backend, scores, settings, expected):
    result = run_layers(accuracy(settings), {"x": [scores], "label": [0]}, backend)
    assert result.tops["y"] == expected


def test_the_classes_may_lie_on_another_axis():
    x = normal(4, 3, 5)
    assert run_layers(accuracy("axis: -1"), {"x": x, "label": x.argmax(2)}).tops["y"] == 1


@pytest.mark.parametrize(
    ("settings", "label", "message"),
    [("top_k: 4", 0, "only 3 classes"), ("", 3, "label 3 is out of range")],
)
def test_more_classes_than_there_are_is_an_error(settings, label, message):
    with pytest.raises(CupressoError, match=message):
        run_layers(accuracy(settings), {"x": normal(1, 3), "label": [label]})
