"""Reductions. A team of threads shares each output, and several blocks share a long one.

The partition depends only on the shapes, so a sum has the same order on every GPU. See reduce.cuh.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...ir.formula import Formula
from ...ir.geometry import divide_up
from ...ir.ops import WRITTEN, Epilogue, Reduce, Reduction, Sums
from ...ir.speed import cached_property
from ...ir.tensor import POSITIONS, Tensor
from ..codegen.formulas import for_each_lane, indented, print_formula
from ..codegen.index_space import IndexSpace, divisor, power_of_two
from ..codegen.kernel import THREADS, Kernel, Launch, Pointer, Struct
from ..codegen.walks import Traversal, Walk, lanes_for

_WARP = 32
_WANTED_BLOCKS = 1024
_MIN_ROUNDS_IN_SPLIT = 16  # With fewer, the set-up and the tree cost more than the loop.
# Where memory runs along the outputs, at least this many neighbouring threads take different ones.
# Partial results are few and in the cache, so there it is better to spread over many blocks.
_MIN_TEAMS, _MIN_TEAMS_FOR_PARTIALS = 16, 2
_ACCUMULATORS = {Reduction.SUM: "Sum", Reduction.MAX: "Max", Reduction.ARGMAX: "ArgMax"}


@dataclass(frozen=True, eq=False)
class StagedReduce(Reduce):
    """`partials`, if the reduction is split, is (splits, *target.shape).

    `epilogue` has no operands but the result.
    """

    partials: Tensor | None = field(default=None, metadata=WRITTEN)
    epilogue: Epilogue | None = None


@dataclass(frozen=True, eq=False)
class Reductions(Sums):
    """Reductions of one kind and shape over the same axes, in one pass."""

    parts: tuple[StagedReduce, ...]

    @cached_property
    def formula(self) -> Formula:
        return Formula.of([part.value for part in self.parts], self.parts[0].shape)


@dataclass(frozen=True)
class Layout:
    kept: Walk
    reduced: Walk
    members: int  # the threads of a block that share an output: a power of two
    adjacent: bool  # whether those are neighbours

    @property
    def blocks(self) -> int:
        """Return the number of blocks for one split."""
        return divide_up(self.kept.threads.count, THREADS // self.members)

    @property
    def traversal(self) -> Traversal:
        walks = {"outer": self.kept, "inner": self.reduced}
        return Traversal(walks, across="inner" if self.adjacent else "outer", along="inner")


def lower(ops: Sequence[Reduce]) -> Reductions:
    parts = [StagedReduce(op.target, op.reduction, op.value, op.axes) for op in ops]
    layout = _partition(Reductions(tuple(parts)), _MIN_TEAMS)
    longest = layout.reduced.threads.count // (layout.members * _MIN_ROUNDS_IN_SPLIT)
    splits = min(_WANTED_BLOCKS // layout.blocks, longest)
    # An argmax runs along a single axis, which is seldom long.
    if splits > 1 and ops[0].reduction is not Reduction.ARGMAX:
        shape, order = ops[0].target.shape, (0, *(axis + 1 for axis in ops[0].target.order))
        parts = [replace(x, partials=Tensor.dense((splits, *shape), order=order)) for x in parts]
    return Reductions(tuple(parts))


def launches(op: Reductions) -> list[Launch]:
    first = _launch(op, layout_of(op))
    if op.parts[0].reduction is Reduction.ARGMAX:
        return [first]
    second = _launch(*second_stage(op))
    return [first, replace(second, blocks=0) if op.parts[0].partials is None else second]


def second_stage(op: Reductions) -> tuple[Reductions, Layout]:
    """Return the reduction of the partial results."""
    finishing = Reductions(
        tuple(
            StagedReduce(x.target[None], x.reduction, _outputs(x), (0,), epilogue=x.epilogue)
            for x in op.parts
        )
    )
    return finishing, layout_of(finishing, _MIN_TEAMS_FOR_PARTIALS)


def layout_of(op: Reductions, min_teams: int = _MIN_TEAMS) -> Layout:
    """Give each thread as many rounds as the operands allow."""
    layout = _partition(op, min_teams)
    walk, workers = layout.reduced, layout.members * _outputs(op.parts[0]).shape[0]
    walks = []
    for axis in (1, 0):
        if layout.traversal.can_move(op.formula, axis):
            others = walk.threads.count // walk.extent(axis)
            least = min(layout.members, _WARP) if layout.adjacent and axis == 0 else 1
            walks.append(walk.moving(axis, max(workers // others, least)))
    return replace(layout, reduced=max(walks, key=lambda each: each.rounds, default=walk))


def _outputs(part: StagedReduce) -> Tensor:
    """Return where the first launch stores, as (splits, *target.shape)."""
    return part.target[None] if part.partials is None else part.partials


def _partition(op: Reductions, min_teams: int) -> Layout:
    first, operands = op.parts[0], op.formula.operands
    targets = [part.target.broadcast_to(first.shape) for part in op.parts]
    # The operand with the most memory behind it decides the order, so that its loads coalesce.
    loaded = [operand for operand in operands if operand.buffer is not POSITIONS]
    leader = max(loaded, key=lambda operand: len(operand.span), default=targets[0])
    order = [axis for axis in leader.order if first.shape[axis] > 1]
    order.sort(key=lambda axis: leader.strides[axis] != 0)
    # Partial results are dense, whatever gaps their target has.
    dense = Tensor.dense(first.target.shape, order=first.target.order).broadcast_to(first.shape)
    views = [dense, *targets, *operands]
    kept = IndexSpace.over((axis for axis in order if axis not in first.axes), views)
    reduced = IndexSpace.over((axis for axis in order if axis in first.axes), views)

    lanes = 1 if first.reduction is Reduction.ARGMAX else lanes_for(op.formula)
    adjacent = not order or order[-1] in first.axes
    if adjacent:
        walks, most = (Walk(kept), Walk.over(reduced, lanes, [leader], kept)), THREADS
    else:
        walks = Walk.over(kept, lanes, [leader], reduced), Walk(reduced)
        most = THREADS // min(power_of_two(walks[0].threads.count), min_teams)
    members = min(power_of_two(divide_up(walks[1].threads.count, 4)), most)
    return Layout(*walks, members, adjacent)


def _launch(op: Reductions, layout: Layout) -> Launch:
    kernel = Kernel("reduce_axes", "walk.cuh", "tree.cuh", "reduce.cuh")
    traversal, splits = layout.traversal, _outputs(op.parts[0]).shape[0]
    lanes = traversal.walks[traversal.across].lanes
    kernel.declare("kept", layout.kept.struct())
    kernel.declare("reduced", layout.reduced.struct())
    partition = Struct(
        "Partition",
        members=layout.members,
        teams=THREADS // layout.members,
        adjacent=layout.adjacent,
        splits=divisor(splits),
    )
    kernel.declare("partition", partition)
    code = traversal.print_formula(kernel, op.formula)
    accumulator = _ACCUMULATORS[op.parts[0].reduction]
    merges = [
        f"mine{number}.at[lane].merge({accumulator}::of({output}, cursor));"
        for number, output in enumerate(code.outputs)
    ]
    one_lane = [*code.statements, "if (lane < lanes.count) {", *indented(merges), "}"]
    one_start = [
        "const auto inner = reduced.start(index);",
        f"const Lanes<{lanes}> lanes(min(outer.lanes, inner.lanes));",
        *code.setup,
        "unsigned cursor = inner.cursor;",
        "[[maybe_unused]] int round = 0;",
        "#pragma unroll 1",
        "do {",
        *indented([*code.loads, *for_each_lane(lanes, one_lane), "++round;"]),
        "} while ((cursor += reduced.jump) < reduced.limit);",
    ]
    kernel.write(
        "const Role role(block, partition);",
        "const bool exists = role.team < kept.threads.count;",
        "const auto outer = kept.start(exists ? role.team : 0);",
        "const int outputs = !exists ? 0 : partition.adjacent ? 1 : outer.lanes;",
        *(f"Vector<{accumulator}, {lanes}> mine{n} = {{}};" for n in range(len(op.parts))),
        "#pragma unroll 1",
        "for (int index = role.split * partition.members + role.member;",
        "     exists && index < reduced.threads.count;",
        "     index += partition.splits.value * partition.members) {",
        *indented(one_start),
        "}",
    )
    for number, part in enumerate(op.parts):
        _write_finish(kernel, number, part, layout.kept)
    return kernel.launch(layout.blocks * splits)


def _write_finish(kernel: Kernel, number: int, part: StagedReduce, kept: Walk) -> None:
    outputs, lines = _outputs(part), ["return result;"]
    name = kernel.declare(f"target{number}", Pointer(outputs, writable=True))
    split_stride = kernel.declare(f"{name}_split_stride", outputs.strides[0])
    lane_stride = kernel.declare(f"{name}_lane_stride", kept.lane_step(outputs[0]))
    offset = f"role.split * {split_stride} + {kept.offset(kernel, name, outputs[0], 'outer')}"
    if part.epilogue is not None and part.partials is None:
        formula = part.epilogue.formula
        lines, (output,) = print_formula(kernel, formula, lambda *_: "result", f"{name}_")
        lines.append(f"return {output};")
    kernel.define(f"finish{number}", "auto result", lines)
    kernel.write(
        f"finish_reduction(mine{number}, partition, role, outputs, {name} + ({offset}),",
        f"                 {lane_stride}, finish{number});",
    )
