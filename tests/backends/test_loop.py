import numpy as np
import pytest

from cupresso.backends.ir.expr import tanh
from cupresso.backends.ir.tensor import Tensor

from support.programs import relative_error, run


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("turns", [1, 2, 7])
def test_each_turn_sees_its_own_rows_and_what_the_last_turn_wrote(backend, turns, backwards):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((3, turns, 10)), rng.standard_normal((10, 10)) / 3
    expected, state = np.empty((turns, 3, 10)), np.zeros((3, 10))
    for t in range(turns)[:: -1 if backwards else 1]:
        state = expected[t] = np.tanh(x[:, t, ::-1] + state @ w)

    def build(ops, x, w):
        states = Tensor.dense((turns + 1, 3, 10))
        old, new = (states[1:], states[:-1]) if backwards else (states[:-1], states[1:])
        ops.assign(old[-1 if backwards else 0], 0)
        doubled = ops.map(x * 2).transpose(1, 0, 2)[:, :, ::-1]
        with ops.loop(turns, backwards) as at:
            ops.assign(at(new), tanh(at(doubled) / 2 + ops.matmul(at(old), w)))
        return [new + 0]

    (actual,) = run(backend, build, x.astype(np.float32), w.astype(np.float32))
    assert relative_error(actual, expected) < 1e-5
