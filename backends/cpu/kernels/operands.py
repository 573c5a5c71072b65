"""Copies whole operands of a GEMM into the padding, the type and the layout that it reads."""

from collections.abc import Sequence

import numpy as np

from ...ir.expr import Constant
from ...ir.geometry import divide_up
from ...ir.ops import Map
from ...ir.sizes import larger
from ...ir.tensor import DType, Tensor, channels_last
from ..codegen.kernel import Launch, round_up
from .contraction import per_word
from .maps import assign, lower_map


def zero_padded(
    x: Tensor,
    before: Sequence[int],
    sizes: Sequence[int],
    dtype: DType | None = None,
    multiple: int = 1,
) -> tuple[Tensor, list[Launch]]:
    """Pad each spatial axis with `before` zeros in front, and behind up to at least `sizes`.

    The result has `dtype`, if that is given, and is padded to a `multiple` of channels.
    """
    dtype = dtype or x.buffer.dtype
    shape = [
        larger(size, lead + n) for size, lead, n in zip(sizes, before, x.shape[2:], strict=True)
    ]
    is_whole = multiple == 1 or x.shape[1] % multiple == 0
    if tuple(shape) == x.shape[2:] and dtype is x.buffer.dtype and is_whole:
        return x, []
    # An axis with zeros before it always gets some after it, so that odd and even sizes are alike.
    for axis, lead in enumerate(before):
        if lead:
            shape[axis] = larger(shape[axis], lead + x.shape[2 + axis] + 1)
    return _copied(x, before, shape, dtype, multiple)


def _copied(
    x: Tensor, before: Sequence[int], sizes: Sequence[int], dtype: DType, multiple: int
) -> tuple[Tensor, list[Launch]]:
    shape = (x.shape[0], round_up(x.shape[1], multiple), *sizes)
    inside = padded = Tensor.dense(shape, dtype, channels_last(x.rank))
    launches = []
    for axis, lead in enumerate((0, *before), 1):
        end = lead + x.shape[axis]
        for border in (inside.narrow(axis, 0, lead), inside.narrow(axis, end, padded.shape[axis])):
            if border.size:
                launches.append(assign(border, Constant(0.0)))
        inside = inside.narrow(axis, lead, x.shape[axis])
    return padded, [*launches, assign(inside, x)]


def in_words(rows: Tensor, dtype: DType) -> tuple[Tensor, list[Launch]]:
    """Return a matrix in `dtype`. In bfloat16 its rows are contiguous and fill whole words."""
    if dtype is DType.BFLOAT16 and rows.strides[1] != 1:
        return _copied(rows, (), (), dtype, per_word(dtype))
    return zero_padded(rows, (), (), dtype, per_word(dtype))


def in_panels(weights: Tensor, width: int, dtype: DType) -> tuple[Tensor, list[Launch]]:
    """Pack the weights in the order (groups, panels, *taps, words of channels, width, word)."""
    (groups, outputs, channels, *taps), word = weights.shape, per_word(dtype)
    count, rank = divide_up(outputs, width), 4 + len(taps)
    shape = (groups, count, width, divide_up(channels, word), *taps, word)
    packed = Tensor.dense(shape, dtype, (0, 1, *range(4, rank), 3, 2, rank))
    group_stride, output_stride, *filter_strides = weights.strides
    panels = weights.view(
        (groups, count, width, channels, *taps),
        (group_stride, width * output_stride, output_stride, *filter_strides),
    )
    (whole, rest), filled = divmod(outputs, width), channels // word
    launches = []
    for part in (np.s_[:, :whole], np.s_[:, whole:, :rest]):
        source, target = panels[part], packed[part]
        places = [target.view(target.shape[:-1], target.strides[:-1], n) for n in range(word)]
        if source.size and filled:
            targets = tuple(place.narrow(3, 0, filled) for place in places)
            values = tuple(source[:, :, :, n::word].narrow(3, 0, filled) for n in range(word))
            launches.append(lower_map(Map(targets, values)))
        if source.size and channels % word:
            targets = tuple(place[:, :, :, -1] for place in places)
            launches.append(lower_map(Map(targets, (source[:, :, :, -1], Constant(0.0)))))
    return packed, launches
