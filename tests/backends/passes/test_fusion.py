"""The cpu back end fuses and the reference does not, so each is the other's check."""

import numpy as np
import pytest

from cupresso.backends.ir.expr import maximum, where
from cupresso.backends.ir.geometry import ConvGeometry, Window
from cupresso.backends.ir.program import Program
from cupresso.backends.ir.tensor import Tensor, gather, positions_along
from cupresso.backends.passes.fusion import fuse, join_sums, prune

from support.backends import backend_named
from support.nets import assert_close, normal
from support.programs import run

SQUARES = [normal(4, 4, seed=seed) for seed in range(3)]
WINDOW = Window((4, 4), (4, 4), (3, 3), (1, 1), (1, 1), (1, 1))


def fused(ops):
    return fuse(prune(ops.operations, ops.kept), ops.kept)


def assert_fusion_changes_nothing(build, arrays=SQUARES):
    """Compares what `build` returns, and what it leaves in its persistent arguments."""

    def everything(ops, *tensors):
        return [*build(ops, *tensors), *tensors]

    actual, expected = (run(backend_named(x), everything, *arrays) for x in ("cpu", "reference"))
    assert_close(dict(enumerate(actual)), dict(enumerate(expected)))


def test_a_chain_of_maps_goes_into_the_reduction_that_reads_it():
    ops, x = Program(), Tensor.dense((4, 4), persistent=True)
    ops.keep(ops.sum(ops.map(ops.map(x + 1) * 2)))
    assert [type(op).__name__ for op in fused(ops)] == ["Reduce"]


def test_bias_and_relu_go_into_the_convolution_and_dead_work_goes():
    ops = Program()
    x = Tensor.dense((1, 2, 4, 4), order=(0, 2, 3, 1), persistent=True)
    weights, bias = (Tensor.dense(shape, persistent=True) for shape in [(2, 2, 3, 3), (2, 1, 1)])
    y = ops.map(maximum(ops.map(ops.convolve(x, weights, ConvGeometry(WINDOW)) + bias), 0))
    ops.keep(ops.max_pool(y, WINDOW)[0])
    ops.convolve_gradients(x, weights, y, ConvGeometry(WINDOW))
    convolve, pool = fused(ops)
    assert convolve.epilogue.operands == [bias]
    assert pool.argmax_indices is None


def read_then_overwritten(ops, a, b, c):
    early = ops.map(a * 2)
    ops.assign(a, b)
    return [early + 1]


def overwritten_by_its_reader_in_another_order(ops, a, b, c):
    ops.assign(a, ops.copy(a.transpose()) + 1)
    return []


def swapped(ops, a, b, c):
    spare = ops.copy(a)
    ops.assign(a, b)
    ops.assign(b, spare)
    return []


def product_stored_over_its_factor(ops, a, b, c):
    ops.assign(a, ops.matmul(a, b) + c)
    return []


def product_added_to_its_target(ops, a, b, c):
    ops.assign(c, c + ops.matmul(a, b))
    return []


def target_read_before_the_product_is_stored(ops, a, b, c):
    product, old = ops.matmul(a, b), ops.sum(c, 0)
    ops.assign(c, product)
    return [old]


def target_written_before_the_product_is_stored(ops, a, b, c):
    product = ops.matmul(a, b)
    ops.assign(c, a)
    ops.assign(c, product)
    return []


def operand_changed_after_the_product(ops, a, b, c):
    product = ops.matmul(a, b)
    ops.assign(c, c * 3)
    return [product + c]


def operand_and_factor_changed_after_the_product(ops, a, b, c):
    product = ops.matmul(a, b)
    ops.assign_all([(a, a + 1), (c, c * 3)])
    return [product + c]


def two_products_in_one_map(ops, a, b, c):
    return [ops.matmul(a, b) * ops.matmul(b, c)]


def kept_and_also_read(ops, a, b, c):
    product, double = ops.matmul(a, b), ops.map(a * 2)
    return [product, product + 1, double, double + 1]


def read_in_another_order(ops, a, b, c):
    return [ops.map(a * 2).transpose() + b, ops.matmul(a, b)[::-1] + c, ops.map(a + c)[:1] * b]


def written_in_reverse(ops, a, b, c):
    flipped = Tensor.dense((4, 4))
    ops.assign(flipped[::-1], a * 2)
    return [flipped + b]


def written_in_halves(ops, a, b, c):
    joined = Tensor.dense((4, 4))
    ops.assign(joined[:2], a[:2] * 2)
    ops.assign(joined[2:], ops.matmul(b[:2], c))
    return [joined + 1]


def gathered_from(ops, a, b, c):
    return [gather(ops.map(a * 2), 3 - positions_along((4, 4), 1), 1)]


def broadcast_then_summed(ops, a, b, c):
    wide = Tensor.dense((4, 4))
    ops.assign(wide, a[0] + 1)
    return [ops.sum(wide, 0)]


def scaled_for_two_readers_and_then_overwritten(ops, a, b, c):
    total, scaled = ops.sum(a, 0), ops.map(a * b[:1])
    early = ops.sum(scaled, 1)
    ops.assign(b, c)
    return [total, early, scaled + 1]


def summed_before_and_after_a_change(ops, a, b, c):
    sums = [ops.sum(a, 0), ops.sum(a * b, 0)]
    ops.assign(b, c)
    sums += [ops.sum(a * b, 0), ops.sum(a * a, 1)]
    return [*sums, ops.sum(a - sums[2], 0), ops.sum(a * c, 1)]


def test_a_standardised_tensor_is_never_stored_and_its_sums_share_a_pass():
    ops = Program()
    x, dy = (Tensor.dense((4, 4), persistent=True) for _ in range(2))
    plain = ops.map((x - ops.sum(x, 0)) * 0.5)
    sums = ops.sum(dy, 0), ops.sum(dy * plain, 0)
    ops.keep(dy - sums[0] - plain * sums[1])
    assert [type(op).__name__ for op in join_sums(fused(ops))] == ["Reduce", "Sums", "Map"]


@pytest.mark.parametrize(
    "build",
    [
        scaled_for_two_readers_and_then_overwritten,
        summed_before_and_after_a_change,
        read_then_overwritten,
        overwritten_by_its_reader_in_another_order,
        swapped,
        product_stored_over_its_factor,
        product_added_to_its_target,
        target_read_before_the_product_is_stored,
        target_written_before_the_product_is_stored,
        operand_changed_after_the_product,
        operand_and_factor_changed_after_the_product,
        two_products_in_one_map,
        kept_and_also_read,
        read_in_another_order,
        written_in_reverse,
        written_in_halves,
        gathered_from,
        broadcast_then_summed,
    ],
)
def test_fusion_respects_hazards(build):
    assert_fusion_changes_nothing(build)


def random_program(seed, ops, *persistent):
    random, values = np.random.default_rng(seed), list(persistent)

    def view(x):
        return [x, x, x, x, x.transpose(), x[::-1]][random.integers(6)]

    def pick():
        # Mostly a recent value, and mostly for the last time, which is what fusion looks for.
        index = max(0, len(values) - random.geometric(0.4))
        is_spent = index >= len(persistent) and random.random() < 0.7
        return view(values.pop(index) if is_spent else values[index])

    def formula():
        x, y = pick(), pick()
        return [x, x + y, x - y[:1], maximum(x, y), where(x > 0, x, x * 0.5)][random.integers(5)]

    for _ in range(14):
        match random.integers(8):
            case 0 | 1:
                values.append(ops.matmul(pick(), pick()))
            case 2 | 3:
                ops.assign(view(persistent[random.integers(3)]), formula())
            case 4:
                values.append(ops.map(pick() - ops.sum(formula(), int(random.integers(2))) * 0.1))
            case 5:
                fresh = Tensor.dense((4, 4))
                ops.assign(view(fresh), formula())
                values.append(fresh)
            case _:
                values.append(ops.copy(formula()))
    return values[len(persistent) :]


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 200), marks=pytest.mark.slow)])
def test_random_programs_give_the_same_fused_or_not(seeds):
    for seed in seeds:
        print("seed", seed)
        assert_fusion_changes_nothing(lambda *arguments, n=seed: random_program(n, *arguments))
