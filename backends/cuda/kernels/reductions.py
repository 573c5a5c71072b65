"""Reductions. A block's threads share each output, and several blocks share a long one.

The partition depends only on the shapes, so a sum has the same order on every GPU.
"""

from dataclasses import dataclass, field

from ...ir.geometry import divide_up
from ...ir.ops import WRITTEN, Reduce, Reduction
from ...ir.tensor import POSITIONS, Tensor
from ..codegen.formulas import print_formula
from ..codegen.index_space import IndexSpace
from ..codegen.kernel import THREADS, Kernel, Launch, Pointer, Struct

_WARP = 32
_WANTED_BLOCKS = 512
_MIN_VALUES_PER_THREAD = 16  # in a split; with fewer, the second launch costs more than it saves
_ACCUMULATORS = {Reduction.SUM: "Sum", Reduction.MAX: "Max", Reduction.ARGMAX: "ArgMax"}


@dataclass(frozen=True, eq=False)
class StagedReduce(Reduce):
    """`partials`, if the reduction is split, is (splits, *target.shape)."""

    partials: Tensor | None = field(metadata=WRITTEN)


@dataclass(frozen=True)
class _Layout:
    kept: IndexSpace
    reduced: IndexSpace
    lanes: int  # the threads that share an output: a power of two
    adjacent: bool  # whether those threads are neighbours

    @property
    def blocks(self) -> int:
        return divide_up(self.kept.count, THREADS // self.lanes)


def staged(op: Reduce) -> StagedReduce:
    layout = _layout(op)
    longest = layout.reduced.count // (layout.lanes * _MIN_VALUES_PER_THREAD)
    splits = min(_WANTED_BLOCKS // layout.blocks, longest)
    partials = None
    # An argmax runs along a single axis, which is seldom long.
    if splits > 1 and op.reduction is not Reduction.ARGMAX:
        order = (0, *(axis + 1 for axis in op.target.order))
        partials = Tensor.dense((splits, *op.target.shape), order=order)
    return StagedReduce(op.target, op.reduction, op.value, op.axes, partials)


def launches(op: StagedReduce) -> list[Launch]:
    if op.reduction is Reduction.ARGMAX:
        return [_launch(op, op.target[None])]
    partials = op.target[None] if op.partials is None else op.partials
    second = Reduce(op.target[None], op.reduction, partials, (0,))
    return [_launch(op, partials), _launch(second, second.target[None], op.partials is not None)]


def _layout(op: Reduce) -> _Layout:
    operands = op.formula.operands
    target = op.target.broadcast_to(op.shape)
    # The operand with the most memory behind it decides the order, so that its loads coalesce.
    loaded = [operand for operand in operands if operand.buffer is not POSITIONS]
    leader = max(loaded, key=lambda operand: len(operand.span), default=target)
    order = [axis for axis in leader.order if op.shape[axis] > 1]
    order.sort(key=lambda axis: leader.strides[axis] != 0)
    kept = IndexSpace.over((axis for axis in order if axis not in op.axes), [target, *operands])
    reduced = IndexSpace.over((axis for axis in order if axis in op.axes), [target, *operands])

    adjacent = not order or order[-1] in op.axes
    # Where memory runs along the outputs, a warp takes neighbouring outputs.
    most = THREADS if adjacent else THREADS // min(_power_of_two(kept.count), _WARP)
    lanes = min(_power_of_two(divide_up(reduced.count, 4)), most)
    return _Layout(kept, reduced, lanes, adjacent)


def _launch(op: Reduce, outputs: Tensor, needed: bool = True) -> Launch:
    """Reduce each split into its entry of `outputs`, which is (splits, *op.target.shape)."""
    kernel = Kernel("reduce_axes", "reduce.cuh")
    layout, splits = _layout(op), outputs.shape[0]
    kept, reduced = layout.kept, layout.reduced
    kernel.declare("kept", kept.struct())
    kernel.declare("reduced", reduced.struct())
    kernel.declare(
        "partition",
        Struct("Partition", lanes=layout.lanes, adjacent=layout.adjacent, splits=splits),
    )

    def locate(name: str, view: Tensor) -> str:
        outer = kernel.declare(f"{name}_outer", kept.strides(view))
        inner = kernel.declare(f"{name}_inner", reduced.strides(view))
        return f"{outer}.offset(outer) + {inner}.offset(inner)"

    statements, (output,) = print_formula(kernel, op.formula, locate)
    parameters = f"{kept.coordinates_type} outer, {reduced.coordinates_type} inner"
    kernel.define("load", parameters, [*statements, f"return {output};"])

    kernel.declare("target", Pointer(outputs, writable=True))
    kernel.declare("target_strides", kept.strides(outputs[0]))
    kernel.declare("split_stride", outputs.strides[0])
    kernel.define(
        "store",
        f"{kept.coordinates_type} outer, int split, auto result",
        ["target[split * split_stride + target_strides.offset(outer)] = result;"],
    )
    accumulator = _ACCUMULATORS[op.reduction]
    kernel.write(f"reduce<{accumulator}, {THREADS}>(block, kept, reduced, partition, load, store);")
    return kernel.launch(layout.blocks * splits if needed else 0)


def _power_of_two(count: int) -> int:
    """Round `count` up to a power of two."""
    return 1 << (count - 1).bit_length()
