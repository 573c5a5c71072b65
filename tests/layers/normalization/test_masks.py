"""Mask, and the masks of BatchNorm and of global pooling."""

import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import (
    EVERY_BACKEND,
    LayerHarness,
    assert_close,
    check_gradients,
    layer,
    normal,
    run_layers,
)

LENGTHS = [3, 7, 5]
AVERAGE = "pooling_param { pool: AVE global_pooling: true }"
SAME = "convolution_param { num_output: 9 kernel_size: 4 pad: 1 pad_end: 2 bias_term: false }"
NET = (
    layer("Mask", "", "x mask", "clean", "clean")
    + layer("Convolution", SAME, "clean", "conv", "conv")
    + layer("BatchNorm", "", "conv mask", "norm", "norm")
    + layer("TanH", "", "norm", "norm", "tanh")
    + layer("Pooling", AVERAGE, "norm mask", "y", "mean")
)
STATISTICS = {"norm": [np.zeros(9), np.ones(9), np.ones(1)]}


def padded(steps, filling=0.0):
    mask = np.arange(steps) < np.array(LENGTHS)[:, None]
    x = np.pad(normal(3, 2, 7), ((0, 0), (0, 0), (0, steps - 7)))
    return {"x": np.where(mask[:, None], x, filling), "mask": mask}


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
def test_padding_changes_no_result(backend, phase):
    options = {"phase": phase, "parameters": STATISTICS}
    short = run_layers(NET, padded(7), "float64", **options)
    long = run_layers(NET, padded(12, np.nan), backend, **options)
    assert_close(long.tops, short.tops)
    assert_close(long.parameter_gradients["conv"], short.parameter_gradients["conv"])
    assert_close(long.gradients["x"], np.pad(short.gradients["x"], ((0, 0), (0, 0), (0, 5))))


def test_gradients():
    skip = ["mask", *(("norm", index) for index in range(3))]
    check_gradients(NET, padded(9), skip, parameters=STATISTICS)


@pytest.mark.parametrize("mask_shape", [(3, 7), (3, 1, 7), (3, 7, 4)])
def test_batch_norm_measures_the_real_elements_alone(mask_shape):
    x, mask = normal(3, 2, 7, 4), normal(*mask_shape) > 0
    is_real = np.broadcast_to(mask.reshape(3, 7, -1), (3, 7, 4))
    real = x.transpose(1, 0, 2, 3)[:, is_real]
    zeros = {"layer": [np.zeros(2), np.zeros(2), np.zeros(1)]}
    harness = LayerHarness(
        layer("BatchNorm", "", "x mask"), {"x": x, "mask": mask}, parameters=zeros
    )
    y = harness.run().tops["y"].transpose(1, 0, 2, 3)
    assert_close(y[:, is_real].T, (real.T - real.mean(1)) / np.sqrt(real.var(1) + 1e-5))
    assert not y[:, ~is_real].any()
    stored = [harness.net.backend.read(blob.data) for blob in harness.net.layers[-1].blobs[:2]]
    assert_close(stored, [real.mean(1), real.var(1, ddof=1)])


def test_global_pooling_averages_each_sample_over_its_own_length():
    inputs = padded(8, 99)
    expected = [x[:, :n].mean(1, keepdims=True) for x, n in zip(inputs["x"], LENGTHS, strict=True)]
    assert_close(run_layers(layer("Pooling", AVERAGE, "x mask"), inputs).tops["y"], expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (layer("Mask", "", "x x"), "does not fit a bottom of shape"),
        (layer("Pooling", "pooling_param { kernel_size: 2 }", "x mask"), "only global AVE"),
    ],
)
def test_a_mask_that_cannot_apply_is_refused(text, message):
    with pytest.raises(CupressoError, match=message):
        run_layers(text, padded(7))
