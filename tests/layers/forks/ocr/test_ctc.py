"""The CTC losses against a sum over all paths, finite differences and PyTorch."""

from itertools import groupby, product

import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import EVERY_BACKEND, assert_close, layer, normal, run_layers

SCORES = 2 * normal(5, 3, 4)
LABELS = [[1, 1, 2], [2], []]


def by_enumeration(scores, labels, blank, merges=True):
    """The loss of one sequence and its gradient, from every path through the classes."""
    p = np.exp(scores.astype(np.float64))
    p /= p.sum(1, keepdims=True)
    steps, visits, likelihood = np.arange(len(p)), np.zeros_like(p), 0.0
    for path in product(range(p.shape[1]), repeat=len(p)):
        merged = [label for label, _ in groupby(path)] if merges else path
        if [label for label in merged if label != blank] == labels:
            likelihood += (probability := p[steps, path].prod())
            visits[steps, path] += probability
    return -np.log(likelihood), p - visits / likelihood


def assert_enumerated(result, labels, blank, ends=(5, 5, 5), start=0, weight=1, merges=True):
    loss, gradient = 0, np.zeros(SCORES.shape)
    for n, end in enumerate(ends):
        if end:
            own, gradient[start:end, n] = by_enumeration(
                SCORES[start:end, n], labels[n], blank, merges
            )
            loss += own
    assert_close(result.tops["y"], loss / len(ends))
    assert_close(result.gradients["x"], weight * gradient)


def run(kind, settings, *others, scores=SCORES, backend="reference"):
    inputs = {"x": scores} | {f"b{n}": np.array(x) for n, x in enumerate(others)}
    return run_layers(layer(kind, settings, " ".join(inputs)), inputs, backend)


def columns(rows, length=5, padding=-1):
    return np.array([row + [padding] * (length - len(row)) for row in rows]).T


def indicators(ends):
    return columns([[0] + [1] * (end - 1) for end in ends], padding=0)


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("padded", [3, 5], ids=["more classes", "more labels"])
def test_the_loss_is_a_mean_and_the_gradient_is_that_of_the_sum(padded, backend):
    result = run("WarpCTCLoss", "", columns(LABELS, padded, 0).T, backend=backend)
    assert_enumerated(result, LABELS, 0)


def test_a_blank_anywhere_among_the_labels_is_padding():
    labels = np.reshape([[0, 3, 0, 1], [3, 3, 2, 3], [3, 1, 3, 3]], (3, 4, 1, 1))
    result = run("CtcLoss", "ctc_loss_param { blank_label: 3 alphabet_size: 4 }", labels)
    assert_enumerated(result, [[0, 0, 1], [2], [1]], 3)


def test_time_step_leaves_out_the_later_steps():
    result = run("CtcLoss", "ctc_loss_param { time_step: 4 }", columns(LABELS, 3, 0).T)
    assert_enumerated(result, LABELS, 0, ends=(4, 4, 4))


@pytest.mark.parametrize(("kind", "weight"), [("CtcLoss", 0.5), ("WarpCTCLoss", 1)])
def test_loss_weight_reaches_the_gradient_only_where_the_fork_lets_it(kind, weight, caplog):
    result = run(kind, "loss_weight: 0.5", columns(LABELS, 3, 0).T)
    assert_enumerated(result, LABELS, 0, weight=weight)
    assert ("not its gradient" in caplog.text) == (weight == 1)


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_indicators_end_a_sequence_and_the_blank_is_the_last_class(backend):
    labels = [[0, 0, 2], [1, 2], []]
    result = run("CTCLoss", "", indicators([5, 3, 1]), columns(labels), backend=backend)
    assert_enumerated(result, labels, 3, ends=(5, 3, 0))


@pytest.mark.parametrize(
    ("setting", "meant", "options"),
    [
        ("output_delay: 1", [[1, 1, 2], [2], [0]], {"start": 1}),
        ("preprocess_collapse_repeated: true", [[1, 2], [2], [0]], {}),
        ("ctc_merge_repeated: false", [[1, 1, 2], [2], [0]], {"merges": False}),
    ],
)
def test_the_options_of_ctcloss(setting, meant, options):
    given = indicators([5, 4, 2]), columns([[1, 1, 2], [2], [0]])
    result = run("CTCLoss", f"ctc_loss_param {{ {setting} }}", *given)
    assert_enumerated(result, meant, 3, ends=(5, 4, 2), **options)


@pytest.mark.parametrize(
    ("dialect", "setting", "shift"),
    [("caffe", "", 1), ("caffe", "blank_index: 0", 0), ("caffe_ocr", "blank_index: 0", 1)],
)
def test_warp_ctc_with_indicators_makes_room_for_an_unnamed_blank(dialect, setting, shift):
    labels = [[1, 1], [2], [1]]
    inputs = {"x": SCORES, "on": indicators([5, 4, 2]), "labels": columns(labels)}
    text = layer("WarpCTCLoss", f"ctc_loss_param {{ {setting} }}", "x on labels")
    result = run_layers(f'dialect: "{dialect}" {text}', inputs)
    assert_enumerated(result, [[x + shift for x in row] for row in labels], 0, ends=(5, 4, 2))


def test_warp_ctc_takes_explicit_lengths():
    result = run("WarpCTCLoss", "", [5, 2, 3], [3, 1, 0], columns(LABELS, 3, 77))
    assert_enumerated(result, LABELS, 0, ends=(5, 2, 3))


def long_case():
    scores = 3 * normal(120, 4, 50)
    labels = np.random.RandomState(0).randint(1, 6, (4, 40))
    lengths = [40, 1, 17, 30]
    return scores, labels * (np.arange(40) < np.array(lengths)[:, None]), lengths


def test_numbers_recorded_from_pytorch():
    scores, labels, _ = long_case()
    result = run("WarpCTCLoss", "", labels, scores=scores, backend="cpu")
    gradient = result.gradients["x"]
    found = [result.loss, np.linalg.norm(gradient), *gradient[60, :, 0]]
    recorded = [680.29, 22.3354, -0.83123, -0.00813162, -0.50956, -0.94663]
    np.testing.assert_allclose(found, recorded, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_pytorch_agrees():
    torch = pytest.importorskip("torch")
    scores, labels, lengths = long_case()
    x = torch.tensor(scores, dtype=torch.float64, requires_grad=True)
    loss = torch.nn.functional.ctc_loss(
        x.log_softmax(2), torch.tensor(labels), [120] * 4, lengths, reduction="sum"
    )
    loss.backward()
    result = run("WarpCTCLoss", "", labels, scores=scores, backend="float64")
    assert_close(result.loss, loss.item() / 4, 1e-12)
    assert_close(result.gradients["x"], x.grad.numpy(), 1e-10)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_extreme_scores_give_a_finite_loss_and_nan_stays_nan(backend):
    labels, scores = columns(LABELS, 3, 0).T, 1e4 * SCORES
    scores[:, :, 3] = -np.inf
    result = run("WarpCTCLoss", "", labels, scores=scores, backend=backend)
    assert 1e3 < result.loss < 1e6
    assert np.abs(result.gradients["x"]).max() <= 1.001
    scores[2, 1, 1] = np.nan
    assert np.isnan(run("WarpCTCLoss", "", labels, scores=scores, backend=backend).loss)


FINE = [[1, 0, 0, 0]] * 3


@pytest.mark.parametrize(
    ("kind", "setting", "others", "message"),
    [
        ("CtcLoss", "", [[[1, 0], [1, 4], [9, 1]]], "sequence 1 of the batch: label 4 is out of"),
        ("CtcLoss", "", [[[1], [1], [np.nan]]], "sequence 2 of the batch: label nan is out of"),
        ("CtcLoss", "", [[[-1], [1], [1]]], "sequence 0 of the batch: label -1 is out of"),
        ("CtcLoss", "", [[*FINE[:2], [2, 2, 2, 1]]], "sequence 2 .* too long .* need 6 steps"),
        ("CtcLoss", "", [FINE[:2]], "a row of labels for each of the 3 sequences"),
        ("CtcLoss", "alphabet_size: 3", [FINE], "alphabet_size is 3, but the scores have 4"),
        ("CtcLoss", "time_step: 6", [FINE], "time_step is 6, but the scores have only 5"),
        ("CtcLoss", "blank_label: 4", [FINE], "blank_label is 4, but the scores have only 4"),
        ("CtcLoss", "blank_index: 3", [FINE], "calls its blank blank_label, not blank_index"),
        ("CTCLoss", "", [indicators([5] * 3), columns([[1], [3], [1]])], "except for the blank"),
        ("CTCLoss", "", [indicators([5, 1, 5]), columns([[1, 2]] * 3)], "sequence 1 .* too long"),
        ("WarpCTCLoss", "", [[5, 6, 5], [1] * 3, [[1] * 3]], "sequence 1 .* it has 6 steps"),
        ("WarpCTCLoss", "", [[5] * 3, [1, 1, 2], [[1] * 3]], "sequence 2 .* it has 2 labels"),
    ],
)
def test_mistakes_are_explained(kind, setting, others, message):
    with pytest.raises(CupressoError, match=message):
        run(kind, f"ctc_loss_param {{ {setting} }}", *others)
