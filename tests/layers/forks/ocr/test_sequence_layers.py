"""Lstm, and the layers that arrange its input."""

import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import LayerHarness, assert_close, layer, normal, run_layers

X = normal(4, 2, 3)


def lstm(settings="", bottoms="x"):
    return layer("Lstm", f"lstm_param {{ num_output: 2 {settings} }}", bottoms)


def test_lstm_gives_numbers_recorded_from_pytorch():
    result = run_layers(lstm(), {"x": X})
    found = [*result.tops["y"][-1].ravel(), *result.gradients["x"][0, 1]]
    found += [np.linalg.norm(each) for each in result.parameter_gradients["layer"]]
    recorded = [0.0916518, 0.0871608, 0.306066, 0.0641576, -0.0329889, -0.022845]
    recorded += [-0.1289, 0.533861, 0.179202, 0.273204]
    np.testing.assert_allclose(found, recorded, rtol=1e-4)


@pytest.mark.slow
def test_pytorchs_lstm_agrees():
    torch = pytest.importorskip("torch")
    result = run_layers(lstm(), {"x": X}, "float64")
    order = [0, 1, 2, 3, 6, 7, 4, 5]  # PyTorch has the candidate before the output gate.
    peer = torch.nn.LSTM(3, 2).double()
    theirs = peer.weight_ih_l0, peer.weight_hh_l0, peer.bias_ih_l0
    peer.bias_hh_l0.data.zero_()
    for parameter, values in zip(theirs, result.parameters["layer"], strict=True):
        parameter.data = torch.tensor(values[order])
    x = torch.tensor(X, dtype=torch.float64, requires_grad=True)
    y, _ = peer(x)
    y.backward(torch.tensor(result.top_gradients["y"], dtype=torch.float64))
    assert_close(result.tops["y"], y.detach().numpy(), 1e-12)
    assert_close(result.gradients["x"], x.grad.numpy(), 1e-12)
    for parameter, gradient in zip(theirs, result.parameter_gradients["layer"], strict=True):
        assert_close(gradient[order], parameter.grad.numpy(), 1e-12)


def test_without_flags_every_pass_starts_anew():
    harness = LayerHarness(lstm(), {"x": X})
    assert_close(harness.run().tops["y"], harness.run().tops["y"], 0)


def test_with_flags_the_state_carries_over_to_the_next_pass():
    whole = run_layers(lstm(), {"x": np.concatenate([X, X])}).tops["y"]
    harness = LayerHarness(
        lstm("batch_size: 2", "x on"), {"x": X.reshape(8, 3), "on": np.full((8, 1), 5)}
    )
    assert_close(np.concatenate([harness.run().tops["y"] for _ in range(2)]), whole.reshape(16, 2))


@pytest.mark.parametrize(
    ("dialect", "setting", "shape", "expected"),
    [
        ("caffe", "", (4, 3), (4, 2)),
        ("caffe", "", (4, 2, 3, 1), (4, 2, 2)),
        ("caffe", "batch_size: 2", (4, 2, 3), (4, 2)),
        ("caffe-lstm", "", (4, 2, 3, 1), (4, 2)),
        ("caffe_ocr", "batch_size: 2", (4, 2, 3), (4, 2, 2)),
    ],
)
def test_the_layout_follows_the_fields_or_the_dialect(dialect, setting, shape, expected):
    result = run_layers(f'dialect: "{dialect}" {lstm(setting)}', {"x": normal(*shape)})
    assert result.tops["y"].shape == expected


def test_clipping_bounds_the_gradient_of_each_gate():
    inputs, given = {"x": normal(1, 1, 3)}, {"y": [[[30.0, -20.0]]]}
    free, clipped = (
        run_layers(lstm(setting), inputs, top_gradients=given).parameter_gradients["layer"][2]
        for setting in ("", "clipping_threshold: 0.1")
    )
    assert np.abs(free).max() > 0.2
    assert_close(clipped, free.clip(-0.1, 0.1))


def test_transpose_reverse_and_the_continuation_indicator():
    text = layer("Transpose", "transpose_param { dim: [2, 0, 1] }", "x", "a", "a")
    text += layer("Reverse", "reverse_param { axis: 1 }", "a", "b", "b")
    settings = "continuation_indicator_param { time_step: 3 batch_size: 2 }"
    tops = run_layers(text + layer("ContinuationIndicator", settings, ""), {"x": X}).tops
    assert_close(tops["b"], X.transpose(2, 0, 1)[:, ::-1], 0)
    assert tops["y"].tolist() == [[0, 0], [1, 1], [1, 1]]


@pytest.mark.parametrize("copies", [False, True])
def test_reverse_time_turns_each_sequence_within_its_length(copies):
    text = layer("ReverseTime", f"reverse_time_param {{ copy_remaining: {int(copies)} }}", "x n")
    expected = X * copies
    expected[:, 0], expected[:2, 1] = X[::-1, 0], X[1::-1, 1]
    assert_close(run_layers(text, {"x": X, "n": [4, 2]}).tops["y"], expected, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (layer("Lstm"), "set num_output in lstm_param"),
        (lstm("batch_size: 3"), "4 rows do not divide"),
        (lstm("", "x n"), "a flag for each of 4 steps"),
        (layer("Transpose", "transpose_param { dim: [0, 0, 1] }"), "each axis once"),
        (layer("Reverse", "reverse_param { axis: 3 }"), "no axis 3"),
        (layer("ReverseTime", "", "x n"), "sequence 1 of the batch: it has 5 steps"),
        (layer("ContinuationIndicator", "", ""), "set time_step and batch_size"),
    ],
)
def test_mistakes_are_explained(text, message):
    with pytest.raises(CupressoError, match=message):
        run_layers(text, {"x": X, "n": [4, 5]})
