"""The whitening filler: the layer's outputs must be uncorrelated, with a mean square of 1."""

import numpy as np
import pytest

from cupresso.engine.execution.inference import Inference
from cupresso.errors import CupressoError

from support.nets import input_layers, layer
from support.training import assert_identical, build_solver, data_layer, weights_of, write_images


@pytest.fixture(autouse=True)
def smooth_images(folder):
    """Their neighbouring pixels and their channels are correlated, as those of photographs are."""
    noise = np.random.RandomState(0).uniform(-8, 8, (200, 2, 7, 7))
    images = (128 + noise.cumsum(1).cumsum(3)).clip(0, 255).astype(np.uint8)
    write_images("db", images, np.arange(200) % 3)


def whitened(settings, kind="Convolution", data=None):
    data = data or data_layer(batch=200, transform="mean_value: 128")
    settings = f'convolution_param {{ {settings} weight_filler {{ type: "whitening" }} }}'
    return data + layer(kind, settings, "data", "y", "whiten")


@pytest.mark.parametrize("window", ["", "stride: 2 pad: 1", "dilation: 2"])
def test_the_outputs_are_white_and_then_their_negatives(window):
    net = build_solver(whitened(f"num_output: 12 kernel_size: 2 {window}")).net
    (y,) = Inference(net).run({}, tuple(net.nodes[-1].tops))
    rows = np.moveaxis(y, 1, -1).reshape(-1, 12)
    np.testing.assert_allclose(rows[:, :8].T @ rows[:, :8] / len(rows), np.eye(8), atol=0.02)
    np.testing.assert_allclose(rows[:, 8:], -rows[:, :4], atol=1e-5)


def test_the_data_stay_at_their_start_and_loaded_weights_stay_as_they_are():
    text = whitened("num_output: 3 kernel_size: 2")
    solver = build_solver(text)
    assert solver.net.progress() == build_solver(text.replace("whitening", "xavier")).net.progress()
    solver.net.backend.write(solver.net.parameters[0].data, 7)
    solver.snapshot()
    tuned = build_solver(text, weights="run_iter_0.caffemodel")
    assert_identical(weights_of(tuned.net), weights_of(solver.net))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["num_output: 17 kernel_size: 2"], "at most 16 outputs here, not 17"),
        (["num_output: 4 kernel_size: 2 group: 2"], "a Convolution of one group"),
        (["num_output: 4 kernel_size: 2", "Deconvolution"], "a Convolution of one group"),
        (
            ["num_output: 4 kernel_size: 2", "Convolution", input_layers({"data": (1, 2, 3, 3)})],
            "needs a data layer",
        ),
    ],
)
def test_a_layer_that_cannot_be_whitened_is_refused(arguments, message):
    with pytest.raises(CupressoError, match=message):
        build_solver(whitened(*arguments))
