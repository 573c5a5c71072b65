"""Conformance of `reduce` and `matmul`, against NumPy in float64."""

import numpy as np
import pytest

from cupresso.backends.ir.expr import maximum

from support.programs import relative_error, run


def random_case(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 3, 7, 18, 33], 1 + seed % 4)
    order = rng.permutation(len(shape))
    x = rng.standard_normal(shape[order]).astype(np.float32).transpose(np.argsort(order))
    axes = rng.choice(len(shape), rng.integers(1, len(shape) + 1), replace=False)
    return x, tuple(int(axis) for axis in axes)


@pytest.mark.parametrize("seed", range(16))
def test_reductions_over_any_axes_in_any_layout(backend, seed):
    x, axes = random_case(seed)

    def build(ops, x):
        return ops.sum(x * x, axes), ops.max(x, axes), ops.argmax(x, axes[0])

    total, largest, where = run(backend, build, x)
    np.testing.assert_allclose(total, np.square(x, dtype=float).sum(axes, keepdims=True), rtol=2e-6)
    np.testing.assert_array_equal(largest, x.max(axes, keepdims=True))
    np.testing.assert_array_equal(where, x.argmax(axes[0], keepdims=True))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((70001,), (0,)), ((4099, 20), (0,)), ((3, 9001), (1,)), ((9, 900, 5), None)],
)
def test_long_sums_stay_accurate(backend, shape, axes):
    x = np.random.default_rng(0).random(shape, np.float32)
    expected = x.sum(axes, float, keepdims=axes is not None)
    np.testing.assert_allclose(run(backend, lambda ops, x: ops.sum(x, axes), x), expected, 2e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_first_maximum_wins_and_nan_never_does(backend, axis):
    x = np.random.default_rng(0).integers(0, 3, (37, 41)).astype(np.float32)
    x[::3, ::2] = x[5] = x[:, 7] = np.nan
    largest, where = run(backend, lambda ops, x: (ops.max(x, axis), ops.argmax(x, axis)), x)
    numbers = np.where(np.isnan(x), -np.inf, x)
    np.testing.assert_array_equal(largest, numbers.max(axis, keepdims=True))
    np.testing.assert_array_equal(where, numbers.argmax(axis, keepdims=True))


def test_a_scalar_sums_to_itself(backend):
    assert run(backend, lambda ops, x: ops.sum(x), np.float32(3)) == 3


SIZES = [(1, 1, 1), (1, 50, 33), (7, 3, 2), (13, 40, 5), (64, 70, 50), (35, 601, 150), (270, 9, 17)]


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_matmul_with_either_side_transposed(backend, rows, depth, columns, orders):
    rng = np.random.default_rng(0)
    left = rng.standard_normal((rows, depth)).astype(np.float32, orders[0])
    right = rng.standard_normal((depth, columns)).astype(np.float32, orders[1])
    result = run(backend, lambda ops, left, right: ops.matmul(left, right), left, right)
    assert relative_error(result, left.astype(float) @ right) < 1e-6


@pytest.mark.parametrize("order", "CF")
def test_matmul_with_an_epilogue(backend, order):
    rng = np.random.default_rng(0)
    shapes = [(21, 530), (530, 43), (43,), (21, 1), (21, 43)]
    left, right, *others = (rng.standard_normal(shape).astype(np.float32) for shape in shapes)

    def build(ops, left, right, bias, scale, full):
        return maximum(ops.map(ops.matmul(left, right) + bias), 0) * scale + full

    bias, scale, full = others
    expected = np.maximum(left.astype(float) @ right + bias, 0) * scale + full
    assert relative_error(run(backend, build, left, right.copy(order), *others), expected) < 1e-6
