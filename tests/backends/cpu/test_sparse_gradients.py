"""The convolution gradients that skip zeros, against the reference back end in float64."""

import numpy as np
import pytest

from cupresso.backends.cpu import CpuBackend
from cupresso.backends.cpu.kernels import conv_sparse
from cupresso.backends.ir.expr import where
from cupresso.backends.ir.geometry import ConvGeometry
from cupresso.backends.ir.precision import Precision

from support.backends import CPU_WIDTHS, backend_named
from support.convolutions import CONVOLUTIONS, convolution_arrays, random_convolution, window
from support.programs import relative_error, run

EXACT = backend_named("float64")
CANDIDATES = {
    **CONVOLUTIONS,
    **{f"random {seed}": random_convolution(seed) for seed in range(10, 60)},
    "several bands and blocks": (2, 5, 70, ConvGeometry(window((90, 41), 3, pad=1))),
    "several bands, strided": (1, 3, 130, ConvGeometry(window((150, 60), (5, 2), (3, 2), (4, 0)))),
    "a long sequence": (2, 6, 33, ConvGeometry(window((4500,), 5, pad=2))),
    "many small images": (70, 4, 9, ConvGeometry(window((2, 3), 2))),
}
CASES = {
    name: case
    for name, case in CANDIDATES.items()
    if case[-1].groups == 1 and case[-1].window.rank <= 2 and max(case[-1].window.dilation) == 1
}


@pytest.fixture(autouse=True)
def any_density(monkeypatch):
    monkeypatch.setattr(conv_sparse, "is_applicable", lambda op, dense_speed: True)


def arrays_of(name, density):
    x, w, dy = convolution_arrays(*CASES[name])
    return x, w, dy * (np.random.default_rng(1).random(dy.shape) < density)


def gradients(backend, name, *arrays, precision=Precision.FLOAT32):
    def build(ops, x, w, dy):
        x = ops.channels_last(x)
        dx, dw = ops.convolve_gradients(x, w, dy, CASES[name][-1])
        return where(x < -1, 0, dx + 1), dw

    with np.errstate(invalid="ignore"):
        return run(backend, build, *arrays, precision=precision)


@pytest.mark.parametrize("width", CPU_WIDTHS)
@pytest.mark.parametrize("name", CASES)
def test_both_gradients_are_right_at_any_density(name, width):
    for density in (0, 0.1, 1):
        arrays = arrays_of(name, density)
        actual, expected = (gradients(x, name, *arrays) for x in (backend_named(width), EXACT))
        assert max(map(relative_error, actual, expected)) < 2e-5


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(3))
def test_zero_times_a_number_that_is_not_finite_is_nan(operand, poison):
    arrays = arrays_of("5x5 ragged", 0.02)
    arrays[operand][1, 2, 3, 4] = poison
    actual, expected = (gradients(x, "5x5 ragged", *arrays) for x in (backend_named("cpu"), EXACT))
    assert not all(np.isfinite(each).all() for each in expected)
    for ours, exact in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, exact, atol=1e-4)


def test_the_number_of_threads_changes_no_bit():
    name = "several bands and blocks"
    one, three = (gradients(CpuBackend(n), name, *arrays_of(name, 0.1)) for n in (1, 3))
    for first, second in zip(one, three, strict=True):
        np.testing.assert_array_equal(first, second)


def test_activations_and_their_gradients_may_be_bfloat16():
    geometry = ConvGeometry(window((9, 10), 3, pad=1))
    x, w, dy = convolution_arrays(3, 20, 20, geometry)

    def build(ops, x, w, dy):
        hidden = ops.convolve(x, w, geometry)
        for _ in range(3):
            dy, dw = ops.convolve_gradients(hidden, w, dy, geometry)
        return dy, dw

    actual = run(backend_named("cpu"), build, x, w, dy, precision=Precision.BF16)
    assert 1e-4 < max(map(relative_error, actual, run(EXACT, build, x, w, dy))) < 1e-2
