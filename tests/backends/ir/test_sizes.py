from itertools import product
from math import ceil

import numpy as np
import pytest

from cupresso.backends.ir.sizes import Guards, SizeTrace, concrete, larger, smaller
from cupresso.backends.ir.tensor import Tensor


def blocks(height, width):
    """Arithmetic and a branch, as the lowering of an operation has them."""
    area = height * width
    block = smaller(64, larger(area // 16, 3))
    if area % 2:
        return ceil(area / block), 1 / area, -(-height // 2)
    return divmod(area - 1, block), abs(3 - width)


def test_where_the_guards_hold_a_trace_gives_what_the_code_gives():
    trace = SizeTrace()
    with trace.guarding() as expected:
        result = blocks(trace.input(9), trace.input(7))
    guards, served = Guards(expected), set()
    for sizes in product(range(1, 40, 3), repeat=2):
        trace.bind(sizes)
        assert guards.hold(trace.values) == trace.test_for(expected)(sizes)
        if guards.hold(trace.values):
            served.add(sizes)
            assert concrete(result) == blocks(*sizes)
    assert served == set(product(range(1, 40, 6), repeat=2))


@pytest.mark.parametrize("use", [range, int, float, np.zeros, np.array, lambda size: [0] * size])
def test_a_use_that_needs_a_real_number_ties_the_trace_to_it(use):
    trace = SizeTrace()
    with trace.guarding() as expected:
        use(trace.input(5) + 1)
    trace.bind([6])
    assert not Guards(expected).hold(trace.values)


def test_a_size_that_outlives_its_recording_cannot_be_used_unnoticed():
    size = SizeTrace().input(5)
    with pytest.raises(RuntimeError, match="outlived"):
        range(size)


def test_slices_of_symbolic_axes_are_pythons():
    ends = [None, -9, -3, 0, 2, 9]
    for part in (slice(*each) for each in product(ends, ends, [None, 2, -1, -3])):
        trace = SizeTrace()
        with trace.guarding() as expected:
            view = Tensor.dense((trace.input(6),))[part]
        for size in range(9):
            trace.bind([size])
            if Guards(expected).hold(trace.values):
                (count,), (step,), first = concrete((view.shape, view.strides, view.offset))
                assert [first + step * n for n in range(count)] == list(range(size)[part])
