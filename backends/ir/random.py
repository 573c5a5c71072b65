"""Counter-based random numbers, as expressions, so that every back end draws the same bits.

The generator is Threefry-2x32 with 20 rounds (Salmon et al., 2011). It needs only 32-bit additions,
shifts and exclusive ors, which every vector unit has. An element's bits depend on its index in
Caffe's order and on the key: on no layout, thread count or earlier draw.
"""

from dataclasses import dataclass

from .expr import Expr, Operand, Shape, as_expr, to_real
from .tensor import positions

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA


@dataclass(frozen=True)
class RandomKey:
    seed: Expr  # the session's seed
    stream: int  # identifies one use of randomness in the session; below 2**31
    counter: Expr  # the number of the pass


def uniform(key: RandomKey, shape: Shape) -> Expr:
    """Return uniform random multiples of 2**-24 in [0, 1)."""
    bits, _ = threefry((key.seed, key.stream), (positions(shape), key.counter))
    return to_real(bits >> 8) * 2.0**-24


def threefry(key: tuple[Operand, Operand], counter: tuple[Operand, Operand]) -> tuple[Expr, Expr]:
    first, second = map(as_expr, key)
    schedule = (first, second, first ^ second ^ _KEY_PARITY)
    x, y = first + counter[0], second + counter[1]
    for turn in range(20):
        bits = _ROTATIONS[turn % 8]
        x = x + y
        y = ((y << bits) | (y >> 32 - bits)) ^ x
        if turn % 4 == 3:
            injection = turn // 4 + 1
            x = x + schedule[injection % 3]
            y = y + (schedule[(injection + 1) % 3] + injection)
    return x, y
