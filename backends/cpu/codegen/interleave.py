"""Interleaves, deinterleaves and transposes SIMD vectors.

LLVM's own lowering spends several slow cross-lane shuffles on each result. This uses blends and
shuffles within 128 bits, which are fast, and needs only one cross-lane shuffle.
"""

from collections.abc import Iterator, Sequence

from .llvm_ir import Vector

# Describes a vector: for each lane, the index of its element in the interleaved data.
Layout = tuple[int, ...]


def deinterleave(run: Sequence[Vector]) -> list[Vector]:
    return _through(run, [*_stages(len(run), run[0].lanes)])


def interleave(views: Sequence[Vector]) -> list[Vector]:
    return _through(views, [*_stages(len(views), views[0].lanes)][::-1])


def transposed(rows: Sequence[Vector]) -> list[Vector]:
    """Transpose a square matrix. Each round swaps one bit of the row with one of the lane."""
    rows, lanes = list(rows), len(rows)
    for bit in (1 << n for n in range(lanes.bit_length() - 1)):
        for low in (n for n in range(lanes) if not n & bit):
            first, second = rows[low], rows[low + bit]
            for row, shift in ((low, 0), (low + bit, bit)):
                picks = [(n & ~bit) + shift + (lanes if n & bit else 0) for n in range(lanes)]
                rows[row] = first.pick(picks, second)
    return rows


def _stages(count: int, lanes: int) -> Iterator[list[Layout]]:
    """Yield the vectors' contents at each stage, from interleaved to deinterleaved."""
    stage = [tuple(range(n * lanes, (n + 1) * lanes)) for n in range(count)]
    yield stage
    quad, sorts = min(lanes, 4), 1
    while lanes > 1 and count // sorts % 2 == 0:  # Separate the even lanes from the odd ones.
        stage = [
            tuple(
                index
                for start in range(0, lanes, quad)
                for source in pair
                for index in source[start + odd : start + quad : 2]
            )
            for odd in (0, 1)
            for pair in zip(stage[::2], stage[1::2], strict=True)
        ]
        sorts *= 2
        yield stage
    # An odd number of views share each vector now, so each view has one element in each lane.
    columns = list(zip(*stage, strict=True))
    yield [
        tuple(index for column in columns for index in column if index % count == view)
        for view in range(count)
    ]
    yield [tuple(range(view, count * lanes, count)) for view in range(count)]


def _through(vectors: Sequence[Vector], stages: Sequence[Sequence[Layout]]) -> list[Vector]:
    held = dict(zip(stages[0], vectors, strict=True))
    for stage in stages[1:]:
        held = {wanted: _gathered(wanted, held) for wanted in stage}
    return list(held.values())


def _gathered(wanted: Layout, held: dict[Layout, Vector]) -> Vector:
    (indices, result), *others = (each for each in held.items() if set(each[0]) & set(wanted))
    for more, vector in others or [(indices, result)]:
        both = indices + more
        lanes = [both.index(index) if index in both else n for n, index in enumerate(wanted)]
        indices, result = tuple(both[lane] for lane in lanes), result.pick(lanes, vector)
    return result
