"""DenseBlock against its definition, written in NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from cupresso.errors import CupressoError

from support.nets import LayerHarness, assert_close, check_gradients, layer, normal, run_layers

X, STEPS = normal(2, 3, 4, 5), 2


def block(settings=""):
    return layer("DenseBlock", f"denseblock_param {{ numTransition: 2 growthRate: 2 {settings} }}")


def prepared(settings, phase, divisor):
    harness = LayerHarness(block(settings), {"x": X}, "float64", phase=phase)
    blobs = harness.parameters["layer"]
    for variance in blobs[4 * STEPS : 5 * STEPS] + blobs[9 * STEPS : 10 * STEPS]:
        variance[...] = abs(variance) + 0.5
    blobs[-1][...] = divisor
    return harness, blobs


def convolve(x, filters):
    """A true convolution, which flips its filters."""
    side = filters.shape[2]
    x = np.pad(x, [(0, 0), (0, 0), *[(side // 2,) * 2] * 2])
    windows = sliding_window_view(x, (side, side), (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, filters[:, :, ::-1, ::-1])


def by_definition(blobs, is_training):
    """The top, and the statistics after the pass by the numbers of their blobs."""
    groups, divisor = len(blobs) // STEPS, blobs[-1].item() or 1
    stages = [(0, 1)] if groups == 5 else [(5, 1), (0, 6)]
    features, moved = X.astype(np.float64), {}
    for step in range(STEPS):
        y = features
        for filters, norm in stages:
            numbers = [(norm + n) * STEPS + step for n in range(4)]
            scale, bias, mean, variance = (blobs[n] for n in numbers)
            mean, variance = mean / divisor, variance / divisor
            if is_training:
                axes = {"axis": (0, 2, 3), "keepdims": True}
                moved[numbers[2]] = 0.9 * mean + 0.1 * y.mean(**axes)
                moved[numbers[3]] = 0.9 * variance + 0.1 * y.var(**axes, ddof=1)
                mean, variance = y.mean(**axes), y.var(**axes)
            y = np.maximum((y - mean) / np.sqrt(variance + 1e-5) * scale + bias, 0)
            y = convolve(y, blobs[filters * STEPS + step])
        features = np.concatenate([features, y], 1)
    return features, moved


@pytest.mark.parametrize("divisor", [0, 1.25])
@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
@pytest.mark.parametrize("settings", ["", "use_BC: true"])
def test_the_top_and_the_statistics_follow_the_definition(settings, phase, divisor):
    harness, blobs = prepared(settings, phase, divisor)
    top, moved = by_definition(blobs, phase == "TRAIN")
    assert_close(harness.run().tops["y"], top, 1e-10)
    stored = [harness.net.backend.read(blob.data) for blob in harness.net.layers[-1].blobs]
    assert_close(dict(enumerate(stored)), moved, 1e-7)
    assert stored[-1] == (0 if phase == "TRAIN" else divisor)


def test_gradients_with_stored_statistics():
    _, blobs = prepared("", "TEST", 0)
    skip = [("layer", n) for n in range(3 * STEPS, len(blobs))]
    check_gradients(block(), {"x": X}, skip, phase="TEST", parameters={"layer": blobs})


def test_the_statistics_are_not_learned():
    blobs = prepared("use_BC: true", "TRAIN", 0)[0].net.layers[-1].blobs
    assert [blob.lr_mult for blob in blobs[::STEPS]] == [1, 1, 1, 0, 0, 1, 1, 1, 0, 0, 0]
    assert all(blob.decay_mult == blob.lr_mult for blob in blobs)


def test_dropout_acts_on_the_new_channels_only():
    plain, dropped = (
        run_layers(block(settings), {"x": X}).tops["y"]
        for settings in ("", "use_dropout: true dropout_amount: 0.5")
    )
    assert_close(dropped[:, :3], X, 0)
    assert set(np.round(dropped[:, 3:5] / plain[:, 3:5], 4).ravel()) == {0, 2}


@pytest.mark.parametrize(
    ("settings", "shape", "message"),
    [
        ("numTransition: 2000000000", X.shape, "from 1 to 1000"),
        ("growthRate: 0", X.shape, "growthRate must be at least 1"),
        ("use_dropout: true dropout_amount: 1", X.shape, "dropout_amount must be"),
        ("", (2, 3), r"expected a bottom of \(N, C, H, W\)"),
    ],
)
def test_mistakes_are_explained(settings, shape, message):
    with pytest.raises(CupressoError, match=message):
        run_layers(layer("DenseBlock", f"denseblock_param {{ {settings} }}"), {"x": normal(*shape)})
