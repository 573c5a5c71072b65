"""Conformance of convolution and pooling, against the reference back end in float64.

The reference itself is checked here against the definitions, written out as loops.
"""

import numpy as np
import pytest

from cupresso.backends.ir.expr import maximum, where

from support.backends import backend_named
from support.convolutions import (
    CONVOLUTIONS,
    convolution_arrays,
    random_window,
    window,
)
from support.programs import relative_error, run

EXACT = backend_named("float64")


def assert_conforms(backend, build, *arrays):
    pairs = zip(run(backend, build, *arrays), run(EXACT, build, *arrays), strict=True)
    for actual, expected in pairs:
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
        assert relative_error(np.nan_to_num(actual), np.nan_to_num(expected)) < 2e-5


def inputs_of(window, output):
    """Each tap of one output that meets the input, with the place where it does."""
    for tap in np.ndindex(window.kernel):
        place = np.multiply(output, window.stride) - window.pad + np.multiply(tap, window.dilation)
        if (place >= 0).all() and (place < window.input).all():
            yield tap, tuple(place)


@pytest.mark.parametrize(
    "name",
    [
        *(f"random {seed}" for seed in range(10)),
        "7x7 with one output",
        "3x3 on one pixel",
        "dilated past the input",
        "as wide as the input",
        "as tall as the input",
        "3-D, over two whole axes",
    ],
)
def test_the_reference_convolves_by_the_definition_and_its_gradients_are_adjoint(name):
    *sizes, geometry = CONVOLUTIONS[name]
    x, w, dy = (array.astype(float) for array in convolution_arrays(*sizes, geometry))
    expected = np.zeros(dy.shape)
    groups = np.kron(np.eye(geometry.groups), np.ones((len(w) // geometry.groups, w.shape[1])))
    for output in np.ndindex(geometry.window.output):
        for tap, place in inputs_of(geometry.window, output):
            expected[..., *output] += (
                x[..., *place] @ (np.tile(w[..., *tap], geometry.groups) * groups).T
            )

    def build(ops, x, w, dy):
        return ops.convolve(x, w, geometry), *ops.convolve_gradients(x, w, dy, geometry)

    y, dx, dw = run(EXACT, build, x, w, dy)
    np.testing.assert_allclose(y, expected, atol=1e-12)
    np.testing.assert_allclose([np.vdot(dx, x), np.vdot(dw, w)], np.vdot(dy, y))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_and_both_gradients(backend, name):
    geometry = CONVOLUTIONS[name][-1]

    def build(ops, x, w, dy):
        return ops.convolve(x, w, geometry), *ops.convolve_gradients(x, w, dy, geometry)

    assert_conforms(backend, build, *convolution_arrays(*CONVOLUTIONS[name]))


@pytest.mark.parametrize(
    "name",
    [
        "3x3 wide",
        "5x5 ragged",
        "3x3 grouped",
        "8x8 in parts",
        "1x1 strided",
        "depthwise",
        "1x1 to three outputs",
        "three inputs, strided",
        "dilated past the input",
        "random 3",
    ],
)
def test_convolution_with_epilogues_and_each_gradient_alone(backend, name):
    geometry = CONVOLUTIONS[name][-1]
    x, w, dy = convolution_arrays(*CONVOLUTIONS[name])
    bias = np.linspace(-1, 1, len(w), dtype=np.float32).reshape(-1, *[1] * geometry.window.rank)

    def build(ops, x, w, dy, bias):
        x, dy = ops.channels_last(x), ops.channels_last(dy)
        y = maximum(ops.convolve(x, w, geometry) + bias, 0) + dy
        dx, _ = ops.convolve_gradients(x, w, dy, geometry)
        _, dw = ops.convolve_gradients(x, w, dy, geometry)
        return y, where(x > 0, dx + 1, 0), dw

    assert_conforms(backend, build, x, w, dy, bias)


POOLINGS = {
    "2x2": (20, window((8, 8), 2, stride=2)),
    "3x3 overhanging": (32, window((8, 10), 3, stride=2, overhang=1)),
    "padded": (75, window((5, 4), 3, pad=1)),
    "global": (9, window((7, 7), 7)),
    "empty windows": (3, window((4, 4), 1, stride=2, overhang=1)),
    **{
        f"random {seed}": (
            [1, 2, 5, 17][seed % 4],
            random_window(np.random.default_rng(seed), False),
        )
        for seed in range(8)
    },
}


def pooling_arrays(channels, window):
    rng = np.random.default_rng(0)
    x = rng.integers(-4, 4, (3, channels, *window.input))  # few values, so many ties
    return x.astype(np.float32), rng.standard_normal((3, channels, *window.output), np.float32)


def both_poolings(window):
    def build(ops, x, dy):
        largest, argmax_indices = ops.max_pool(x, window)
        gradients = (
            ops.pool_gradient(dy, window, argmax_indices),
            ops.pool_gradient(dy, window, None),
        )
        return maximum(largest, -9), argmax_indices, ops.average_pool(x, window), *gradients

    return build


@pytest.mark.parametrize("name", ["2x2", "3x3 overhanging", "padded"])
def test_the_reference_pools_by_the_definition_and_its_gradients_are_adjoint(name):
    channels, window = POOLINGS[name]
    x, dy = (array.astype(float) for array in pooling_arrays(channels, window))
    largest, argmax_indices, mean, *gradients = run(EXACT, both_poolings(window), x, dy)
    for output in np.ndindex(window.output):
        places = np.array([place for _, place in inputs_of(window, output)])
        values = x[:, :, places[:, 0], places[:, 1]]
        first = places[values.argmax(-1)] @ (window.input[1], 1)
        area = window.taps if any(window.pad) else len(places)
        np.testing.assert_array_equal(largest[..., *output], values.max(-1))
        np.testing.assert_array_equal(argmax_indices[..., *output], first)
        np.testing.assert_allclose(mean[..., *output], values.sum(-1) / area)
    for y, dx in zip((largest, mean), gradients, strict=True):
        np.testing.assert_allclose(np.vdot(dx, x), np.vdot(dy, y))


@pytest.mark.parametrize("name", POOLINGS)
def test_pooling_and_its_gradient(backend, name):
    channels, window = POOLINGS[name]
    assert_conforms(backend, both_poolings(window), *pooling_arrays(channels, window))


def test_max_pooling_ignores_nan_and_takes_epilogues(backend):
    channels, window = POOLINGS["2x2"]
    x, dy = pooling_arrays(channels, window)
    x[:, ::2, ::2] = np.nan

    def build(ops, x, dy):
        x = ops.channels_last(x)
        alone, _ = ops.max_pool(x, window)
        _, argmax_indices = ops.max_pool(x, window)
        return alone + 1, where(x > 0, ops.pool_gradient(dy, window, argmax_indices) + 1, 0)

    assert_conforms(backend, build, x, dy)
