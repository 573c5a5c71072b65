"""Greedy decoding and the accuracies of sequences, against plain Python."""

from functools import cache
from itertools import groupby

import numpy as np
import pytest

from support.nets import EVERY_BACKEND, assert_close, layer, normal, run_layers

SCORES = normal(6, 40, 3)


def decoded(scores, blank):
    return [int(best) for best, _ in groupby(scores.argmax(1)) if best != blank]


@cache
def distance(a, b):
    if not a or not b:
        return len(a) + len(b)
    substituted = distance(a[1:], b[1:]) + (a[0] != b[0])
    return min(substituted, distance(a[1:], b) + 1, distance(a, b[1:]) + 1)


def rates(guesses, labels):
    pairs = zip(guesses, labels, strict=True)
    return np.array([distance(tuple(a), tuple(b)) / max(len(a), len(b), 1) for a, b in pairs])


def padded(rows, padding):
    return np.array([row + [padding] * (6 - len(row)) for row in rows])


def guesses_and_labels(blank):
    """Every third label is the guess itself."""
    guesses = [decoded(SCORES[:, n], blank) for n in range(40)]
    return guesses, [guesses[n if n % 3 == 0 else n - 1] for n in range(40)]


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_repeats_are_merged_before_blanks_are_dropped(backend):
    top = run_layers(layer("CTCGreedyDecoder"), {"x": SCORES}, backend).tops["y"]
    expected = padded(guesses_and_labels(0)[0], -1)[:, :, None, None]
    assert top.tolist() == expected.tolist()


def test_repeats_can_be_kept():
    text = layer("CTCGreedyDecoder", "ctc_decoder_param { ctc_merge_repeated: false }")
    top = run_layers(text, {"x": np.eye(3)[[1, 1, 0, 2]][:, None]}).tops["y"]
    assert top.ravel().tolist() == [1, 1, 2, -1]


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_labels_give_the_accuracy_by_edit_distance_and_by_whole_sequences(backend):
    guesses, labels = guesses_and_labels(0)
    inputs = {"x": SCORES, "labels": padded(labels, 0)[:, :, None, None]}
    top = run_layers(layer("CTCGreedyDecoder", "", "x labels"), inputs, backend).tops["y"]
    expected = rates(guesses, labels)
    assert_close(top, np.reshape([1 - expected.mean(), np.mean(expected == 0)], (1, 2, 1, 1)))


def test_indicators_give_sequences_in_columns_their_scores_and_the_accuracy():
    ends = 1 + np.arange(40) % 6
    steps = np.arange(6)[:, None]
    guesses = [decoded(SCORES[:end, n], 2) for n, end in enumerate(ends)]
    labels = guesses_and_labels(2)[1]
    inputs = {"x": SCORES, "on": (steps > 0) & (steps < ends), "labels": padded(labels, -1).T}
    tops = run_layers(layer("CTCGreedyDecoder", "", "x on labels", "y cost right"), inputs).tops
    assert tops["y"][:, :, 0, 0].T.tolist() == padded(guesses, -1).tolist()
    assert_close(tops["cost"].ravel(), -np.sum(SCORES.max(2) * (steps < ends), 0))
    assert_close(tops["right"].item(), 1 - rates(guesses, labels).mean())


def test_labelsequence_accuracy_takes_the_batch_first_and_never_counts_nan():
    guesses, labels = guesses_and_labels(2)
    text = layer("LabelsequenceAccuracy", "labelsequence_accuracy_param { blank_label: 2 }", "x l")
    inputs = {"x": SCORES.transpose(1, 0, 2).copy(), "l": padded(labels, 2)}
    right = np.sum(rates(guesses, labels) == 0)
    assert_close(run_layers(text, inputs).tops["y"], right / 40)
    inputs["x"][0, 0, inputs["x"][0, 0].argmin()] = np.nan
    assert_close(run_layers(text, inputs).tops["y"], (right - 1) / 40)
