"""Which tensors the pass stores in bfloat16, and which it must leave exact."""

import numpy as np
import pytest

from cupresso.backends.ir.expr import equal, exp, maximum, where
from cupresso.backends.ir.geometry import ConvGeometry
from cupresso.backends.ir.precision import Precision
from cupresso.backends.ir.tensor import DType, gather

from support.backends import backend_named
from support.convolutions import window
from support.nets import normal
from support.programs import run

GEOMETRY = ConvGeometry(window((4, 4), 1))


def types_of(build):
    """`build` gets the result of a product, and returns tensors that all lead to another one."""
    seen = []

    def program(ops, x, w):
        seen.extend(build(ops, ops.convolve(x, w, GEOMETRY)))
        return ops.convolve(seen[-1], w, GEOMETRY)

    arrays = normal(2, 6, 4, 4), normal(6, 6, 1, 1)
    run(backend_named("reference"), program, *arrays, precision=Precision.BF16)
    return [tensor.buffer.dtype is DType.BFLOAT16 for tensor in seen]


def test_activations_between_products_are_rounded_but_their_statistics_are_not():
    def build(ops, y):
        mean = ops.map(ops.sum(y, (0, 2, 3)) / 32)
        return y, mean, ops.map(maximum(y - mean, 0))

    assert types_of(build) == [True, False, True]


def test_a_softmax_and_what_follows_it_stay_exact():
    def build(ops, y):
        powers = ops.map(exp(y - ops.max(y, 1)))
        return y, powers, ops.map(powers / ops.sum(powers, 1))

    assert types_of(build) == [False, False, False]


def test_a_kept_tensor_and_one_that_leads_to_no_product_stay_exact():
    def build(ops, y):
        head = ops.map(y * 2)
        ops.keep(head + 1)
        return head, ops.keep(y + 1), y

    assert types_of(build) == [False, False, True]


@pytest.mark.parametrize(
    "use",
    [lambda y, z: where(equal(y, z), y, 0), lambda y, z: gather(y, z, 3)],
    ids=["==", "index"],
)
def test_values_that_are_compared_or_used_as_indices_stay_exact(use):
    def build(ops, y):
        z = ops.map(y * 1.001)
        return y, z, ops.map(use(y, z))

    assert not any(types_of(build))


def test_a_shallow_matmul_such_as_a_transform_of_coordinates_is_not_rounded():
    points, transform = 300 * normal(100, 3), normal(3, 2)
    backend, precision = backend_named("reference"), Precision.BF16
    moved = run(backend, lambda ops, a, b: ops.matmul(a, b), points, transform, precision=precision)
    np.testing.assert_allclose(moved, points @ transform, atol=1e-3)
