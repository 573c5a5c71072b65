"""Between a run of memory in which several views take turns, and a vector for each view.

Left to itself, LLVM spends several shuffles across the whole vector on each result, and those are
slow. Shuffles within 128 bits and blends are quick, and leave just one.
"""

from collections.abc import Iterator, Sequence

from .llvm_ir import Vector

# A vector's content: for each lane, the place of its element in the run.
Places = tuple[int, ...]


def deinterleave(run: Sequence[Vector]) -> list[Vector]:
    return _through(run, [*_stages(len(run), run[0].lanes)])


def interleave(views: Sequence[Vector]) -> list[Vector]:
    return _through(views, [*_stages(len(views), views[0].lanes)][::-1])


def _stages(count: int, lanes: int) -> Iterator[list[Places]]:
    """The vectors' contents at each step from the run to the views."""
    stage = [tuple(range(n * lanes, (n + 1) * lanes)) for n in range(count)]
    yield stage
    quad, sorts = min(lanes, 4), 1
    while lanes > 1 and count // sorts % 2 == 0:  # Even lanes part from odd ones.
        stage = [
            tuple(
                place
                for start in range(0, lanes, quad)
                for source in pair
                for place in source[start + odd : start + quad : 2]
            )
            for odd in (0, 1)
            for pair in zip(stage[::2], stage[1::2], strict=True)
        ]
        sorts *= 2
        yield stage
    # An odd number of views share each vector now, so each view has one element in each lane.
    columns = list(zip(*stage, strict=True))
    yield [
        tuple(place for column in columns for place in column if place % count == view)
        for view in range(count)
    ]
    yield [tuple(range(view, count * lanes, count)) for view in range(count)]


def _through(vectors: Sequence[Vector], stages: Sequence[Sequence[Places]]) -> list[Vector]:
    held = dict(zip(stages[0], vectors, strict=True))
    for stage in stages[1:]:
        held = {wanted: _gathered(wanted, held) for wanted in stage}
    return list(held.values())


def _gathered(wanted: Places, held: dict[Places, Vector]) -> Vector:
    (places, result), *others = (each for each in held.items() if set(each[0]) & set(wanted))
    for more, vector in others or [(places, result)]:
        both = places + more
        lanes = [both.index(place) if place in both else n for n, place in enumerate(wanted)]
        places, result = tuple(both[lane] for lane in lanes), result.pick(lanes, vector)
    return result
