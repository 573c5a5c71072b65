"""Conformance of `map`, `gather`, `scatter_add`, `random` and `host`, against NumPy."""

import numpy as np
import pytest

from cupresso.backends.ir import expr
from cupresso.backends.ir.random import RandomKey, threefry, uniform
from cupresso.backends.ir.tensor import Tensor, gather, positions, positions_along

from support.backends import backend_named
from support.programs import run

SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-30, 1e-4, 88.5, -87.0, 100.0, -200.0]


def normal(rng, shape):
    return rng.standard_normal(shape).astype(np.float32)


def shuffled_layout(rng, array):
    order = rng.permutation(array.ndim)
    return array.transpose(order).copy().transpose(np.argsort(order))


def test_functions_match_numpy_over_their_range_and_at_special_values(backend):
    rng = np.random.default_rng(0)
    scales = 10 ** rng.uniform(-6, 1.5, 500)
    x = np.concatenate([SPECIAL, rng.standard_normal(500) * scales]).astype(np.float32)
    x = x[~((x < -87) & (x > -110))]  # results there are subnormal, and may be flushed to zero

    def build(ops, x):
        functions = [expr.exp, expr.log, expr.tanh, expr.sqrt, abs, expr.sign]
        return [*(f(x) for f in functions), x**2, x**-0.75, 1 / x, -x, expr.is_finite(x)]

    with np.errstate(all="ignore"):
        x64 = x.astype(np.float64)
        expected = [f(x64) for f in (np.exp, np.log, np.tanh, np.sqrt, np.abs)]
        expected += [np.nan_to_num(np.sign(x)), x64**2, x64**-0.75, 1 / x64, -x, np.isfinite(x)]
        for actual, wanted in zip(run(backend, build, x), expected, strict=True):
            np.testing.assert_allclose(actual, wanted.astype(np.float32), rtol=1e-6)


def test_comparisons_are_false_for_nan(backend):
    x, y = (a.astype(np.float32).ravel() for a in np.meshgrid(SPECIAL, SPECIAL))

    def build(ops, x, y):
        both, either = (x > 0) & (y > 0), (x > 0) | (y > 0)
        return x < y, x >= y, expr.equal(x, y), ~(x < y), both, either, expr.maximum(x, y)

    expected = [x < y, x >= y, x == y, ~(x < y), (x > 0) & (y > 0), (x > 0) | (y > 0)]
    expected.append(np.where(x < y, y, x))
    for actual, wanted in zip(run(backend, build, x, y), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_to_int_truncates_and_saturates(backend):
    x = np.float32([2.9, -2.9, 1e20, -1e20, np.nan, 0.5] * 4)
    result = run(backend, lambda ops, x: expr.to_int(x), x)
    assert result.tolist() == [2, -2, 2**31 - 128, -(2**31), -(2**31), 0] * 4


def test_bytes_are_read_as_unsigned(backend):
    pixels = np.arange(250, dtype=np.uint8).reshape(2, 5, 25)
    result = run(backend, lambda ops, x: ops.channels_last((x - 3.0) * 0.5), pixels)
    np.testing.assert_array_equal(result, (pixels - 3.0) * 0.5)


@pytest.mark.parametrize("seed", range(12))
def test_operands_broadcast_in_any_layout(backend, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(int(n) for n in rng.choice([1, 2, 3, 5, 17, 36], seed % 5))
    thin = tuple(n if rng.random() < 0.5 else 1 for n in shape)[seed % 2 :]
    x, y, z = (shuffled_layout(rng, normal(rng, s)) for s in (shape, shape, thin))
    order = [int(axis) for axis in rng.permutation(len(shape))]
    result = run(backend, lambda ops, x, y, z: ops.copy(x * z - y, order), x, y, z)
    np.testing.assert_allclose(result, x * z - y, atol=1e-6)


def test_large_maps_cover_every_element(backend):
    x = normal(np.random.default_rng(0), (131, 517))
    flat, turned = run(backend, lambda ops, x: (x + 1, ops.copy(x.transpose() + 1)), x)
    np.testing.assert_array_equal(flat, x + 1)
    np.testing.assert_array_equal(turned, x.T + 1)


def test_slices_can_be_read_and_written(backend):
    x = normal(np.random.default_rng(0), (3, 40, 5))

    def build(ops, x):
        joined = Tensor.dense((3, 60, 5))
        ops.assign(joined[:, :40], x[::-1])
        ops.assign(joined[:, 40:], x[:, ::-2])
        return joined

    np.testing.assert_array_equal(run(backend, build, x), np.hstack([x[::-1], x[:, ::-2]]))


@pytest.mark.parametrize("count", range(2, 10))
def test_views_that_take_turns_in_memory(backend, count):
    x = normal(np.random.default_rng(0), (37, count))

    def build(ops, x):
        turned = Tensor.dense(x.shape)
        ops.assign_all([(turned[:, n], x[:, n - 1]) for n in range(count)])
        return turned

    np.testing.assert_array_equal(run(backend, build, x), np.roll(x, 1, axis=1))


def test_an_update_in_place_sees_the_old_values(backend):
    x, y = normal(np.random.default_rng(0), (2, 37))

    def build(ops, x, y):
        ops.assign_all([(x, x + y), (y, x - y)])
        ops.assign(y, y[::-1])
        return x, y

    new_x, new_y = run(backend, build, x, y)
    np.testing.assert_array_equal(new_x, x + y)
    np.testing.assert_array_equal(new_y, (x - y)[::-1])


def test_positions_keep_caffes_order_in_any_layout(backend):
    shape = (2, 19, 3, 4)
    build = lambda ops: [  # noqa: E731
        ops.channels_last(index) for index in (positions(shape), positions_along(shape, 2))
    ]
    flat, rows = run(backend, build)
    np.testing.assert_array_equal(flat, np.arange(456).reshape(shape))
    np.testing.assert_array_equal(rows, np.indices(shape)[2])


@pytest.mark.parametrize("axis", range(3))
def test_gather_clamps_its_index(backend, axis):
    rng = np.random.default_rng(axis)
    source = shuffled_layout(rng, normal(rng, (4, 7, 21)))
    shape = [18 if a == axis else n for a, n in enumerate(source.shape)]
    index = rng.integers(-3, source.shape[axis] + 3, shape).astype(np.float32)
    result = run(backend, lambda ops, source, index: gather(source, index, axis), source, index)
    clamped = index.astype(int).clip(0, source.shape[axis] - 1)
    np.testing.assert_array_equal(result, np.take_along_axis(source, clamped, axis))


@pytest.mark.parametrize("width", [1, 19, 300])
def test_scatter_add_sums_rows_and_skips_strays(backend, width):
    rng = np.random.default_rng(width)
    rows, index = normal(rng, (40, width)), rng.integers(-2, 9, 40)
    result = run(backend, lambda ops, rows, index: ops.scatter_add(rows, index, 7), rows, index)
    np.testing.assert_allclose(result, (index == np.arange(7)[:, None]) @ rows, atol=1e-5)


def test_threefry_gives_the_published_answers(backend):
    words = [[0, 0, 0, 0], [2**32 - 1] * 4, [0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3]]
    inputs = np.array(words, np.uint32).view(np.int32).T.copy()
    x, y = run(backend, lambda ops, a, b, c, d: threefry((a, b), (c, d)), *inputs)
    assert x.view(np.uint32).tolist() == [0x6B200159, 0x1CB996FC, 0xC4923A9C]
    assert y.view(np.uint32).tolist() == [0x99BA4EFE, 0xBB002BE7, 0x483DF7A0]


def test_random_numbers_are_uniform_and_the_same_bits_in_any_layout(backend):
    def draw(ops, seed, counter):
        return uniform(RandomKey(seed, 3, counter), (4, 21, 9, 9))

    expected = run(backend_named("reference"), draw, 7, 11)
    result = run(backend, lambda ops, *key: ops.channels_last(draw(ops, *key)), 7, 11)
    np.testing.assert_array_equal(result, expected)
    counts, _ = np.histogram(result, 10, (0, 1))
    assert np.abs(counts - result.size / 10).max() < 4 * np.sqrt(result.size / 10)


def test_a_host_step_sits_between_kernels(backend):
    x = normal(np.random.default_rng(0), (3, 10))

    def build(ops, x):
        (ordered,) = ops.host(lambda array: [np.sort(array)], [x * 2], [x.shape])
        return ordered + 1

    np.testing.assert_array_equal(run(backend, build, x), np.sort(x * 2) + 1)


def test_empty_tensors_give_empty_results_and_sums_of_nothing(backend):
    def build(ops, x):
        return x + 1, ops.sum(x, 0), ops.matmul(x.transpose(), x)

    mapped, summed, product = run(backend, build, np.zeros((0, 3), np.float32))
    assert mapped.shape == (0, 3)
    assert summed.tolist() == [[0, 0, 0]]
    assert product.tolist() == [[0, 0, 0]] * 3
