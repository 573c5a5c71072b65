import itertools

import numpy as np

from cupresso.backends.ir.expr import total
from cupresso.backends.ir.program import Program
from cupresso.backends.ir.tensor import Tensor
from cupresso.backends.passes.memory_planning import ALIGNMENT, place


def placed(ops):
    return place(ops.operations, ops.kept, lambda buffer: 4 * buffer.size)


def test_a_chain_needs_two_buffers_and_none_for_what_persists():
    ops, x = Program(), Tensor.dense((1024,), persistent=True)
    for _ in range(9):
        x = ops.map(x + 1)
    assert placed(ops).size == 2 * 4096


def test_buffers_that_live_at_the_same_time_never_overlap():
    for seed in range(50):
        random, ops = np.random.default_rng(seed), Program()
        tensors, deaths = [], []
        for step in range(30):
            sources = random.integers(step, size=2).tolist() if step else []
            tensors.append(Tensor.dense((int(random.integers(1, 500)),)))
            ops.assign(tensors[-1], total(tensors[source][0] for source in sources))
            deaths.append(step)
            for source in sources:
                deaths[source] = max(deaths[source], step)
            if random.random() < 0.1:
                ops.keep(tensors[-1])
                deaths[-1] = 30
        placement = placed(ops)
        starts = [placement.offsets[tensor.buffer] for tensor in tensors]
        stops = [start + 4 * tensor.size for start, tensor in zip(starts, tensors, strict=True)]
        assert all(start % ALIGNMENT == 0 for start in starts)
        assert max(stops) <= placement.size < sum(4 * tensor.size for tensor in tensors)
        for old, new in itertools.combinations(range(30), 2):
            assert deaths[old] < new or stops[old] <= starts[new] or stops[new] <= starts[old]
