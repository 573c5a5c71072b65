"""Direct convolution as an implicit GEMM, for any rank, stride, dilation and groups.

This module has no kernel. It describes the loops, as strided views, to the contraction kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import gcd, prod

from ...ir.expr import Constant, Shape
from ...ir.geometry import Window, divide_up
from ...ir.ops import Convolve, ConvolveGradients, Epilogue, Matmul
from ...ir.sizes import derived, smaller
from ...ir.tensor import DType, Tensor
from ..codegen.kernel import TASKS, Launch, even_block
from ..codegen.loop_nest import ONCE, Axis, merged
from ..machine import Machine
from .contraction import Blocked, Contraction, column_block, packed_blocks, panel_width, per_word
from .epilogues import epilogue_as_map
from .maps import assign
from .operands import in_panels, in_words, zero_padded
from .reductions import sum_partials

# How many floats can stay in a core's L2 cache beside other data, and in its L1 cache.
_CACHED = 1 << 16
_CLOSE = 1 << 12
_ROW_BLOCK, _DEEP = 96, 256
_WORTH_PACKING = 64
# So few outputs leave a GEMM's vectors nearly empty. A GEMV needs a run of so many inputs instead.
FEW_OUTPUTS, _WORTH_GEMV = 3, 32
_WORTH_SHARING = 1 << 17
# The fewest sums for each pixel of a weight gradient that repay pairing the pixels for bfloat16.
_WORTH_PAIRING = 400


@dataclass(frozen=True)
class _Patches:
    """The patches of a zero-padded input, as a `view` of (batch, channels, *outputs, *taps)."""

    view: Tensor
    groups: int

    @staticmethod
    def of(padded: Tensor, window: Window, groups: int) -> "_Patches":
        spatial = padded.strides[2:]
        shape = (*padded.shape[:2], *window.output, *window.kernel)
        steps = [a * b for a, b in zip(spatial * 2, window.stride + window.dilation, strict=True)]
        return _Patches(padded.view(shape, (*padded.strides[:2], *steps)), groups)

    @property
    def rank(self) -> int:
        return self.view.rank // 2 - 1

    @property
    def channels(self) -> int:
        return self.view.shape[1] // self.groups

    @property
    def kernel(self) -> Shape:
        return self.view.shape[2 + self.rank :]

    def pixel_axes(self, name: str, y: Tensor) -> list[Axis]:
        """Return the loops over batch and outputs, which move "a" here and `name` in `y`."""
        axes = [
            Axis(
                y.shape[a],
                {
                    "a": self.view.strides[a],
                    name: y.strides[a],
                    "pixel": y.strides[a] // y.shape[1],
                },
            )
            for a in (0, *range(2, y.rank))
            if y.shape[a] > 1
        ]
        return merged(axes) or [ONCE]

    def filter_axes(self, name: str, width: int) -> list[Axis]:
        """Return the loops over taps and channels. They move `name` in (*taps, channels, width)."""
        axes = [Axis(self.channels, {"a": 1, name: width})]
        for a in reversed(range(2 + self.rank, self.view.rank)):
            step = axes[0].extent * axes[0][name]
            axes.insert(0, Axis(self.view.shape[a], {"a": self.view.strides[a], name: step}))
        return merged([axis for axis in axes if axis.extent > 1]) or [ONCE]


def lower_convolve(op: Convolve, machine: Machine) -> list[Launch]:
    window, groups = op.geometry.window, op.geometry.groups
    x, padding = _for_correlation(op, op.x, window.pad, window.reach)
    patches, weights = _Patches.of(x, window, groups), _by_group(op.weights, groups)
    return padding + _correlate(op.target, patches, weights, op.epilogue, machine)


def lower_gradients(op: ConvolveGradients, machine: Machine) -> list[Launch]:
    launches: list[Launch] = []
    if op.x is not None and op.weight_gradient is not None:
        window, x, dy = op.geometry.window, op.x, op.dy
        operand_type = DType.BFLOAT16 if pairs_pixels(op) else DType.REAL
        dtype = x.buffer.dtype if pairs_pixels(op) else DType.REAL
        x, launches = zero_padded(x, window.pad, window.reach, dtype)
        if not pairs_pixels(op):
            dy, widening = zero_padded(dy, (0,) * window.rank, window.output, DType.REAL)
            launches += widening
        patches = _Patches.of(x, window, op.geometry.groups)
        launches += _weight_gradient(op.weight_gradient, patches, dy, operand_type, machine)
    if op.target is not None:
        launches += _input_gradient(op, op.target, machine)
    return launches


def pairs_pixels(op: ConvolveGradients) -> bool:
    """Return whether the weight gradient is computed in bfloat16, two pixels at a time."""
    window, (outputs, channels) = op.geometry.window, op.weights.shape[:2]
    is_run = op.geometry.groups == 1 == window.dilation[-1]  # of a row of taps and all channels
    rows = channels * window.kernel[-1] if is_run else channels
    is_large = rows > 1 and rows * outputs // op.geometry.groups >= _WORTH_PAIRING
    return op.operand_type is DType.BFLOAT16 and is_large


def lower_rows(op: Matmul, machine: Machine) -> list[Launch]:
    """Lower a matmul as a 1x1 convolution, which packs the right side. The left is row-major."""
    x, launches = in_words(op.left, op.operand_type)
    patches, weights = _Patches(x[:, :, None, None], 1), op.right.transpose()[None, :, :, None]
    return launches + _correlate(op.target[:, :, None], patches, weights, op.epilogue, machine)


def _by_group(weights: Tensor, groups: int) -> Tensor:
    """View the weights as (groups, outputs, channels, *taps)."""
    outputs = weights.shape[0] // groups
    strides = (outputs * weights.strides[0], *weights.strides)
    return weights.view((groups, outputs, *weights.shape[1:]), strides)


def _for_correlation(
    op: Convolve | ConvolveGradients, images: Tensor, before: Sequence[int], sizes: Sequence[int]
) -> tuple[Tensor, list[Launch]]:
    """Pad the images, and give them the type that they will be multiplied in."""
    channels = images.shape[1] // op.geometry.groups
    # A word must not hold channels of two groups, and with one channel half of it would be wasted.
    fills_words = channels % 2 == 0 or (channels > 1 and op.geometry.groups == 1)
    dtype = op.operand_type if fills_words else DType.REAL
    return zero_padded(images, before, sizes, dtype, per_word(dtype))


def _correlate(
    y: Tensor,
    patches: _Patches,
    weights: Tensor,
    epilogue: Epilogue | None,
    machine: Machine,
    first_pixel: int = 0,
) -> list[Launch]:
    """Lower a correlation, in the type of the patches.

    `weights` is any view of shape (groups, outputs, channels, *taps).
    """
    (groups, outputs), dtype = weights.shape[:2], patches.view.buffer.dtype
    # Large weights are cut into blocks, each of which stays in cache for all images. Deep weights
    # come from L2 for each tile, so they are cut further, into the panels that a tile reads.
    depth = divide_up(prod(weights.shape[2:]), per_word(dtype))
    block = column_block(outputs, _CACHED // depth, machine)
    if y.size * depth > _WORTH_SHARING:
        block = smaller(block, column_block(outputs, y.size // (_ROW_BLOCK * TASKS), machine))
    width = smaller(block, panel_width(outputs, machine)) if depth > _DEEP else block
    run = patches.filter_axes("b", 1)[-1]
    is_gemv = outputs <= FEW_OUTPUTS and run["a"] == 1 and run.extent >= _WORTH_GEMV
    if is_gemv:
        block, width = outputs, 1
    packed, packing = in_panels(weights, width, dtype)
    *pixels, row = patches.pixel_axes("c", y)
    *taps, step = patches.filter_axes("b", width)
    height = even_block(row.extent, _ROW_BLOCK // (1 if taps else 2), 12)
    panels = Axis(packed.shape[1], {"b": packed.strides[1], "c": width, "column": width})
    together = even_block(panels.extent, divide_up(block, width))
    contraction = Contraction(
        a=patches.view,
        b=packed,
        c=y,
        parallel=[
            Axis(
                groups,
                {"a": patches.channels, "b": packed.strides[0], "c": outputs, "group": outputs},
            ),
            panels.blocks(together),
            *pixels,
            row.blocks(height, row=height),
        ],
        serial=[Axis(together, {**panels.strides, "ahead": height * row["a"] // together})],
        pairs=taps,
        row=row,
        step=step,
        rows=Blocked(row.extent, height),
        columns=Blocked(outputs, width),
        depth=Blocked(step.extent, step.extent),
        rows_follow=not taps,
        operand_type=dtype,
        epilogue=epilogue,
        first_pixel=first_pixel,
        is_gemv=is_gemv,
    )
    return [*packing, contraction.launch(machine)]


def _input_gradient(op: ConvolveGradients, dx: Tensor, machine: Machine) -> list[Launch]:
    """Convolve `dy` with the flipped weights, once for each residue of the stride."""
    window, groups = op.geometry.window, op.geometry.groups
    spatial = range(window.rank)
    last = [(window.input[a] - 1 + window.pad[a]) // window.stride[a] for a in spatial]
    firsts = [_first_outputs(window, a) for a in spatial]
    before = [max([0, *(-output for _, output in axis.values())]) for axis in firsts]
    dy, launches = _for_correlation(op, op.dy, before, [before[a] + last[a] + 1 for a in spatial])
    weights = _by_group(op.weights, groups).transpose(0, 2, 1, *range(3, 3 + window.rank))
    common = [gcd(window.stride[a], window.dilation[a]) for a in spatial]
    has_gaps = any(len(firsts[a]) < smaller(window.stride[a], window.input[a]) for a in spatial)
    fused = None if has_gaps else op.epilogue

    if has_gaps:
        launches.append(assign(dx, Constant(0.0)))
    for residue in product(*firsts):
        part = dx[:, :, *(slice(residue[a], None, window.stride[a]) for a in spatial)]
        starts = [firsts[a][residue[a]] for a in spatial]
        taps = [slice(starts[a][0], None, -window.stride[a] // common[a]) for a in spatial]
        flipped = weights[:, :, :, *taps]
        dense = replace(
            window,
            output=part.shape[2:],
            kernel=flipped.shape[3:],
            stride=(1,) * window.rank,
            dilation=tuple(window.dilation[a] // common[a] for a in spatial),
        )
        source = dy[:, :, *(slice(before[a] + starts[a][1], None) for a in spatial)]
        patches, pixel = (
            _Patches.of(source, dense, groups),
            (part.offset - dx.offset) // dx.shape[1],
        )
        launches += _correlate(part, patches, flipped, fused, machine, pixel)
    return launches + ([] if fused else epilogue_as_map(op.epilogue, dx, dx))


def _first_outputs(window: Window, axis: int) -> dict[int, tuple[int, int]]:
    """Map each residue of the stride that a tap meets to its last tap and that tap's output."""
    firsts = {}
    for tap in range(window.kernel[axis]):
        turns, residue = divmod(tap * window.dilation[axis] - window.pad[axis], window.stride[axis])
        if residue < window.input[axis]:
            firsts[residue] = tap, -turns
    return firsts


def _largest_divisor(count: int, limit: int) -> int:
    return max((n for n in range(1, min(count, limit) + 1) if count % n == 0), default=1)


def _weight_gradient(
    dw: Tensor, patches: _Patches, dy: Tensor, operand_type: DType, machine: Machine
) -> list[Launch]:
    groups, outputs = patches.groups, dy.shape[1] // patches.groups
    *taps, row = patches.filter_axes("c", outputs)
    if packs := min(row.extent, outputs) >= _WORTH_PACKING and row["a"] == 1:
        height, width, chunk = packed_blocks(row.extent, outputs, machine)
    else:
        height = even_block(row.extent, _ROW_BLOCK, 12)
        width = column_block(outputs, _CLOSE * 2 // height, machine)
        chunk = max(_CLOSE // width, 64)
    if operand_type is DType.BFLOAT16:
        packs, chunk = True, 2 * chunk
    parts = [
        Axis(groups, {"a": patches.channels, "b": outputs, "c": dw.size // groups}),
        Axis(outputs, {"b": 1, "c": 1, "column": 1}).blocks(width),
        *taps,
        row.blocks(height, row=height),
    ]

    # The pixels come in chunks small enough to be read again for each tile.
    *outer, step = patches.pixel_axes("b", dy)
    depth = step.extent if outer else even_block(step.extent, chunk, per_word(operand_type))
    lines = ONCE
    if outer:
        count = derived(_largest_divisor, outer[-1].extent, divide_up(chunk, depth))
        lines, outer[-1] = Axis(count, outer[-1].strides), outer[-1].blocks(count)
    first, *rest = outer or [step.blocks(depth)]
    first = Axis(first.extent, {**first.strides, "depth": depth})

    # A small gradient is computed whole from each chunk; a large one part by part.
    # If that makes too few tasks, parts of the batch supply more.
    is_small = dw.size <= _CLOSE * 4
    tasks = 1 if is_small else prod(axis.extent for axis in parts)
    per_slot = divide_up(first.extent, divide_up(TASKS, tasks))
    slots = first.blocks(per_slot, c=dw.size)
    rounds = [
        Axis(axis.extent, {**axis.strides, "round": 1})
        for axis in (Axis(per_slot, first.strides), *rest)
    ]
    shape = (slots.extent, groups, outputs, *dw.shape[1:])
    partials = Tensor.dense(shape, order=(0, 1, *range(4, len(shape)), 3, 2))
    contraction = Contraction(
        a=patches.view,
        b=dy,
        c=partials,
        parallel=[slots] if is_small else [slots, *parts],
        serial=[*rounds, *parts] if is_small else rounds,
        pairs=[lines],
        row=row,
        step=step,
        rows=Blocked(row.extent, height),
        columns=Blocked(outputs, width),
        depth=Blocked(first.extent * depth if outer else step.extent, depth),
        operand_type=operand_type,
        packed="ab" if packs else "",
        deepens=not outer and not taps and row["a"] == 1,
    )
    return [contraction.launch(machine), *sum_partials(_by_group(dw, groups), partials)]
