"""In a forward pass by Winograd's algorithm, a value reaches only the windows that hold it."""

from dataclasses import replace

import numpy as np
import pytest

from cupresso.backends.cpu.winograd.forward import WinogradForward
from cupresso.backends.cpu.winograd.staged import WinogradOutputTransform
from cupresso.backends.ir.geometry import ConvGeometry, Window
from cupresso.backends.ir.program import Program
from cupresso.backends.lowering import PlanOptions
from cupresso.backends.plan import Plan, Workspace

from support.backends import CPU_WIDTHS, backend_named
from support.nets import layer, normal, run_layers
from support.programs import run, variable

# Batch, channels, image size, kernel, pad, groups, and the kernel that must store the result.
LAYERS = {
    "3x3": (8, 17, 14, 3, 1, 1, WinogradForward),
    "3x3 with empty windows": (8, 16, 9, 3, 4, 1, WinogradForward),
    "4x4": (8, 16, 18, 4, 0, 1, WinogradForward),
    "5x5 in groups": (8, 36, 15, 5, 2, 2, WinogradForward),
    "7x7 in ragged parts": (4, 16, 20, 7, 3, 1, WinogradForward),
    "3x3 in stages": (4, 90, 10, 3, 1, 1, WinogradOutputTransform),
    "6x6 in stages": (4, 48, 15, 6, 2, 1, WinogradOutputTransform),
    "dilated": (4, 16, 15, 3, 2, 1, WinogradForward),
}


class Convolution:
    """One layer with a bias and constant weights, planned as for inference."""

    def __init__(self, name, backend, is_transposed):
        batch, channels, size, side, pad, groups, self._kernel = LAYERS[name]
        dilation = 2 if name == "dilated" else 1
        output = size + 2 * pad - dilation * (side - 1)
        window = Window(*((n, n) for n in (size, output, side, 1, pad, dilation)))
        self._geometry = ConvGeometry(window, groups, is_deconvolution=is_transposed)
        self._backend, self._is_transposed = backend, is_transposed
        self.shape = (batch, channels, *(window.output if is_transposed else window.input))
        self.weights = normal(channels, channels // groups, side, side)
        self.weights /= np.sqrt(self.weights[0].size)
        self.bias = normal(channels, 1, 1) / 1e6

    def __call__(self, x):
        ops, backend = Program(), self._backend
        x, weights, bias = (variable(backend, a) for a in (x, self.weights, self.bias))
        y = ops.keep(self._record(ops, x, weights, self._geometry) + bias)
        plan = Plan(ops, Workspace(backend), PlanOptions(constants=[weights.buffer]))
        assert any(isinstance(op.kernel, self._kernel) for op in plan.ops)
        plan.run()
        return backend.read(y)

    def exact(self, x, weights):
        """Without the bias."""
        geometry = replace(self._geometry, direct=True)
        return run(backend_named("float64"), lambda *a: self._record(*a, geometry), x, weights)

    def sees(self, mask):
        """Which outputs have a true element of `mask` in their window."""
        return self.exact(mask.astype(float), np.ones_like(self.weights)) > 0

    def _record(self, ops, x, weights, geometry):
        return (ops.deconvolve if self._is_transposed else ops.convolve)(x, weights, geometry)


@pytest.fixture(params=CPU_WIDTHS)
def backend(request):
    return backend_named(request.param)


@pytest.fixture(params=[(name, turned) for name in LAYERS for turned in (False, True)], ids=str)
def convolution(request, backend):
    name, is_transposed = request.param
    return Convolution(name, backend, is_transposed)


def scattered(shape, share):
    """Single pixels and, in every other image, a region with a slanting edge."""
    rows, columns = np.indices(shape[2:])
    mask = np.random.default_rng(0).random((shape[0], 1, *shape[2:])) < share
    mask[::2] = rows + 2 * columns < shape[2]
    return np.broadcast_to(mask, shape)


def test_no_value_moves_an_output_outside_its_windows(convolution):
    x, mask = normal(*convolution.shape), scattered(convolution.shape, 0.01)
    expected = convolution.exact(x, convolution.weights) + convolution.bias
    is_near = convolution.sees(mask)
    assert is_near.any() and not is_near.all()
    for value in (60, 100, 200, 400, -999, 65535, 1e20, -3e38, np.inf, np.nan):
        y = convolution(np.where(mask, np.float32(value), x))
        assert np.abs(y - expected)[~is_near].max() < 1e-3, value
        if not np.isfinite(value):
            assert not np.isfinite(y[is_near]).any()


def test_a_window_of_zeros_gives_exactly_the_bias(convolution):
    mask = scattered(convolution.shape, 0.02)
    x, is_near = normal(*convolution.shape) * mask, convolution.sees(mask)
    y = convolution(x)
    np.testing.assert_array_equal(y[~is_near], np.broadcast_to(convolution.bias, y.shape)[~is_near])
    np.testing.assert_allclose(y, convolution.exact(x, convolution.weights), atol=2e-4)


@pytest.mark.parametrize("share_of_ones", [1, 0.05])
def test_a_sum_of_zeros_and_ones_is_never_negative(convolution, share_of_ones):
    """A filter of few ones sums zeros even where its window holds other values."""
    generator = np.random.default_rng(0)
    convolution.weights[...] = generator.random(convolution.weights.shape) < share_of_ones
    convolution.bias[...] = 0
    x = (generator.random(convolution.shape) < 0.005 / share_of_ones**0.5).astype(np.float32)
    y, expected = convolution(x), convolution.exact(x, convolution.weights)
    np.testing.assert_allclose(y, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", ["3x3", "4x4", "3x3 in stages"])
def test_a_loud_channel_does_not_hide_an_outlier_in_a_quiet_one(backend, name):
    convolution = Convolution(name, backend, False)
    x, mask = normal(*convolution.shape), np.zeros(convolution.shape, bool)
    x[:, 0] *= 1e6
    convolution.weights[:, 0] /= 1e6
    mask[:, 1] = scattered(x.shape, 0.02)[:, 1]
    expected, is_near = convolution.exact(x, convolution.weights), convolution.sees(mask)
    for value in (1e3, 1e4, 1e5, 1e6):
        y = convolution(np.where(mask, np.float32(value), x))
        assert np.abs(y - expected)[~is_near].max() < 1e-3, value


@pytest.mark.parametrize("name", ["3x3", "4x4", "3x3 in stages"])
def test_a_filter_of_one_channel_keeps_that_channels_outlier_in_its_windows(backend, name):
    convolution = Convolution(name, backend, False)
    channels = convolution.shape[1]
    convolution.weights *= np.eye(channels)[:, :, None, None] * np.sqrt(channels)
    x, mask = normal(*convolution.shape), np.zeros(convolution.shape, bool)
    x[:, 0] *= 1e6
    mask[:, 1] = scattered(x.shape, 0.02)[:, 1]
    expected, is_near = convolution.exact(x, convolution.weights), convolution.sees(mask)
    for value in (300, 1e3, 3e3, 1e4, 1e5):
        errors = np.abs(convolution(np.where(mask, np.float32(value), x)) - expected)
        assert errors[:, 1][~is_near[:, 1]].max() < 1e-3, value


def test_an_outlier_that_the_filters_cancel_stays_in_its_windows(backend):
    convolution = Convolution("3x3", backend, False)
    convolution.weights[:, 1] = -convolution.weights[:, 0]
    x = normal(*convolution.shape)
    mask = scattered(x.shape, 0.01) & (np.arange(x.shape[1]) < 2)[:, None, None]
    errors = convolution(np.where(mask, np.float32(1e9), x)) - convolution(x)
    assert np.abs(errors)[~convolution.sees(mask)].max() < 1e-3


@pytest.mark.parametrize("kind", ["Convolution", "Deconvolution"])
def test_both_layers_keep_a_nan_in_its_windows(kind):
    x = normal(1, 16, 12, 12)
    x[0, 3, 6, 5] = np.nan
    text = layer(kind, "convolution_param { num_output: 16 kernel_size: 3 pad: 1 }")
    expected = np.zeros(x.shape, bool)
    expected[:, :, 5:8, 4:7] = True
    np.testing.assert_array_equal(np.isnan(run_layers(text, {"x": x}, "cpu").tops["y"]), expected)


def test_a_3d_convolution_takes_winograds_algorithm_and_keeps_a_nan_in_its_windows():
    backend, ops = backend_named("cpu"), Program()
    geometry = ConvGeometry(Window(*((n,) * 3 for n in (8, 8, 3, 1, 1, 1))))
    x = normal(1, 16, 8, 8, 8)
    x[0, 5, 3, 4, 0] = np.nan
    inputs = (variable(backend, each) for each in (x, normal(16, 16, 3, 3, 3)))
    y = ops.keep(ops.convolve(*inputs, geometry))
    plan = Plan(ops, Workspace(backend))
    assert any(isinstance(op.kernel, WinogradForward) for op in plan.ops)
    plan.run()
    expected = np.zeros(y.shape, bool)
    expected[:, :, 2:5, 3:6, :2] = True
    np.testing.assert_array_equal(np.isnan(backend.read(y)), expected)
