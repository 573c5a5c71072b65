"""A plan that is bound to new sizes must be the very plan that recording at those sizes gives."""

from unittest import mock

import numpy as np
import pytest

from cupresso.backends import plan_cache
from cupresso.backends.ir.precision import Precision
from cupresso.engine.execution.executor import Executor
from cupresso.engine.execution.recording import Recorder
from cupresso.engine.execution.stages import Request
from cupresso.errors import CupressoError

from support.backends import pretend_bfloat16
from support.nets import build_net, input_layers, layer, normal
from support.programs import relative_error
from support.random_nets.comparison import prototxt
from support.random_nets.generator import random_net


def convolution(bottom, top, settings, kind="Convolution"):
    filler = 'weight_filler { type: "xavier" }'
    return layer(kind, f"convolution_param {{ {settings} {filler} }}", bottom, top, top)


IMAGES = (
    convolution("x", "a", "num_output: 16 kernel_size: 3 pad: 1 stride: 2")
    + layer("BatchNorm", "", "a", "a", "norm")
    + layer("Scale", "scale_param { bias_term: true }", "a", "a", "scale")
    + layer("ReLU", "", "a", "a", "relu")
    + convolution("a", "b", "num_output: 16 kernel_size: 3 pad: 1")
    + convolution("b", "c", "num_output: 16 group: 16 kernel_size: 3 pad: 1")
    + layer("Eltwise", "", "a c", "d", "sum")
    + layer("Pooling", "pooling_param { kernel_size: 3 stride: 2 }", "d", "e", "pool")
    + convolution("e", "f", "num_output: 4 kernel_size: 8 stride: 4", "Deconvolution")
    + layer("Crop", "crop_param { offset: 1 }", "f x", "g", "crop")
    + layer("Softmax", "", "g", "y", "softmax")
    + layer("PriorBox", "prior_box_param { min_size: 4 }", "e x", "priors", "priors")
    + layer("Pooling", "pooling_param { pool: AVE global_pooling: true }", "y", "mean", "mean")
    + layer("Reduction", "loss_weight: 1 reduction_param { operation: SUMSQ }", "mean", "loss")
)
# Its kernels depend on the size: taps miss the image, a window spans it, a gradient becomes sparse.
SMALL_IMAGES = (
    convolution("x", "a", "num_output: 32 kernel_size: 3 pad: 6 dilation: 6")
    + convolution("a", "b", "num_output: 2 kernel_size: 3 pad: 1")
    + convolution("a", "c", "num_output: 6 kernel_size: 4")
    + layer("Pooling", "pooling_param { pool: MAX global_pooling: true }", "c", "d", "pool")
    + layer("Reduction", "loss_weight: 1 reduction_param { operation: SUMSQ }", "b", "e", "e")
    + layer("Reduction", "loss_weight: 1 reduction_param { operation: SUMSQ }", "d", "f", "f")
)
SEQUENCES = layer(
    "LSTM",
    'recurrent_param { num_output: 5 weight_filler { type: "xavier" } }',
    "x cont",
    "y",
    "lstm",
) + layer("Reduction", "loss_weight: 1 reduction_param { operation: MEAN }", "y", "loss")


class Runner:
    def __init__(self, text, phase, is_training, precision=Precision.FLOAT32, backend="cpu"):
        self.net = build_net(text, backend, phase)
        self.net.context.session.precision = precision
        self.net.fill()
        self.executor = executor = Executor(self.net)
        backward, constants = (
            (executor.layers, None) if is_training else (range(0), executor.weights)
        )
        self.request = Request(executor.layers, backward, constants=constants)

    def results(self, arrays):
        tops = [top for node in self.net.nodes if node.is_fed for top in node.tops]
        for top, array in zip(tops, arrays, strict=True):
            self.executor.feed(top, array)
        self.executor.run(self.request)
        self.net.context.session.error_flag.check()
        diffs = [self.net.backend.read(blob.diff) for blob in self.net.parameters]
        return [*map(self.executor.read, self.net.outputs), *diffs]


def unbound(runner, arrays):
    """The results of a plan that is recorded at these very sizes."""
    runner.executor._forget_plans()
    return runner.results(arrays)


@pytest.fixture
def recordings():
    with mock.patch.object(Recorder, "forward", autospec=True, side_effect=Recorder.forward) as spy:
        yield spy


@pytest.mark.parametrize("is_training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("precision", Precision)
def test_new_image_sizes_bind_an_old_plan_and_change_no_bit(
    is_training, precision, recordings, monkeypatch
):
    pretend_bfloat16(monkeypatch)
    text, phase = input_layers({"x": (1, 3, 24, 24)}) + IMAGES, "TRAIN" if is_training else "TEST"
    bound, fresh = (Runner(text, phase, is_training, precision) for _ in range(2))
    sizes = np.random.default_rng(0).integers(20, 70, (12, 2)).tolist()
    inputs = [[normal(1, 3, *size)] for size in sizes + sizes[:2]]
    actual = [bound.results(arrays) for arrays in inputs]
    assert recordings.call_count <= 3
    np.testing.assert_equal(actual, [unbound(fresh, arrays) for arrays in inputs])


def test_sizes_that_take_other_kernels_give_the_results_of_the_reference():
    text = input_layers({"x": (2, 3, 9, 9)}) + SMALL_IMAGES
    bound, exact = Runner(text, "TRAIN", True), Runner(text, "TRAIN", True, backend="float64")
    for size in [(9, 9), (14, 11), (5, 12), (4, 4), (6, 5), (13, 4), (7, 8), (30, 25), (5, 6)]:
        arrays = [normal(2, 3, *size)]
        assert max(map(relative_error, bound.results(arrays), unbound(exact, arrays))) < 2e-5


def test_new_lengths_and_streams_bind_an_old_plan_and_change_no_bit(recordings):
    text = input_layers({"x": (4, 2, 3), "cont": (4, 2)}) + SEQUENCES
    bound, fresh = Runner(text, "TRAIN", True), Runner(text, "TRAIN", True)
    sizes = [(4, 2), (9, 3), (12, 3), (10, 2), (11, 5), (13, 4)]
    inputs = [[normal(*size, 3), np.ones(size)] for size in sizes]
    actual = [bound.results(arrays) for arrays in inputs]
    assert recordings.call_count <= 3
    np.testing.assert_equal(actual, [unbound(fresh, arrays) for arrays in inputs])


def test_the_cache_stays_within_its_bytes(monkeypatch):
    monkeypatch.setitem(plan_cache.SPARE_BYTES, True, 0)
    text = input_layers({"x": (1, 3)}) + layer("TanH")
    runner, sizes = Runner(text, "TEST", False), []
    for rows in range(2, 300):
        x = normal(rows, 3)
        np.testing.assert_allclose(runner.results([x])[0], np.tanh(x), atol=1e-6)
        sizes.append(runner.executor._plans.bytes)
    assert 0 < max(sizes[150:]) <= max(sizes[:150])


def resized(arrays, axis, size, new_size):
    """Each array that has `size` on `axis`, with its slices there repeated up to `new_size`."""
    picks = np.arange(new_size) % max(size, 1)
    return [x.take(picks, axis) if x.shape[axis : axis + 1] == (size,) else x for x in arrays]


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except CupressoError as error:
        return str(error)


@pytest.mark.slow
def test_every_layer_gives_the_same_bits_with_symbolic_sizes(folder, caplog):
    caplog.set_level("ERROR", "cupresso")
    compared = 0
    for seed in range(150):
        net = random_net(seed, folder)
        bound, fresh = (Runner(prototxt(net, net.layers), net.phase, True) for _ in range(2))
        arrays = list(net.inputs.values())
        trials = [arrays]
        # A net that starts from a Parameter layer may have no input.
        for axis, size in enumerate(arrays[0].shape if arrays else ()):
            if size and axis != 1:
                trials += [resized(arrays, axis, size, size + more) for more in (2, 4)]
        for trial in [*trials, arrays]:
            expected = outcome(unbound, fresh, trial)
            np.testing.assert_equal(outcome(bound.results, trial), expected, f"seed {seed}")
            compared += not isinstance(expected, str)
        assert not isinstance(expected, str), f"seed {seed} fails at its own sizes: {expected}"
    assert compared > 500
