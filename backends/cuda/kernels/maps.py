"""The map kernel. It goes in the first target's order, so that stores coalesce. See walk.cuh."""

from dataclasses import dataclass

from ...ir.geometry import divide_up
from ...ir.ops import Map
from ...ir.tensor import Tensor
from ..codegen.formulas import for_each_lane, indented, operands_of
from ..codegen.index_space import IndexSpace
from ..codegen.kernel import Kernel, Launch, Pointer
from ..codegen.walks import Traversal, Walk, lanes_for

_WANTED_THREADS = 2**16  # With far fewer, a large card cannot keep its memory busy.
_MAX_ROUNDS = 24
_LINE = 8  # the threads whose vectors fill a line of the cache


@dataclass(frozen=True, eq=False)
class SummingMap(Map):
    """A map that also finishes a split GEMM. An operand in `partials[0]` stands for all splits."""

    partials: Tensor


def walk_of(op: Map) -> Walk:
    space = IndexSpace.over(op.targets[0].order, [*op.targets, *op.formula.operands])
    walk = Walk.over(space, lanes_for(op.formula) if op.shape else 1, op.targets)
    rounds = min(divide_up(walk.threads.count, _WANTED_THREADS), _MAX_ROUNDS)
    if rounds < 2 or isinstance(op, SummingMap):
        return walk
    # Along the second axis, values for each channel stay in registers. So that wins a tie.
    jumps = {
        1: divide_up(walk.extent(1), rounds),
        0: divide_up(walk.extent(0), rounds * _LINE) * _LINE,
    }
    movable = [axis for axis in jumps if _traversal(walk).can_move(op.formula, axis)]
    walks = [walk.moving(axis, jumps[axis]) for axis in movable]
    return max(walks, key=lambda each: each.rounds, default=walk)


def launch(op: Map) -> Launch:
    kernel, walk = Kernel("map_elements", "walk.cuh"), walk_of(op)
    traversal, lanes = _traversal(walk), walk.lanes
    partials = op.partials if isinstance(op, SummingMap) else None
    kernel.declare("walk", walk.struct())
    code = traversal.print_formula(kernel, op.formula, whole=partials)
    setup, loads, statements = code.setup, code.loads, code.statements
    if partials is not None:
        kernel.declare("splits", partials.shape[0])
        kernel.declare("split_stride", partials.strides[0])
        loads += [
            f"reader{number}.add_splits(splits, split_stride, operand{number}_steps, lanes);"
            for number in operands_of(op.formula, "load")
            if op.formula.operands[number].buffer is partials.buffer
        ]

    together, apart = list[str](), list[str]()
    for number, (target, output) in enumerate(zip(op.targets, code.outputs, strict=True)):
        pointer = Pointer(target, writable=True, lanes=lanes if walk.is_wide else 1)
        name, results = kernel.declare(f"target{number}", pointer), f"results{number}"
        steps = traversal.steps(kernel, name, target)
        setup += [
            f"auto next{number} = {name} + {traversal.offset(kernel, name, target)};",
            f"Vector<decltype(widen(*{name})), {lanes}> {results};",
        ]
        statements.append(f"{results}.at[lane] = {output};")
        together += [f"store(next{number}, {results});", f"next{number} += {steps}.round;"]
        apart.append(f"store_apart(next{number}, {steps}.lane, lanes.count, {results});")
    one_round = [
        *loads,
        *for_each_lane(lanes, statements),
        "if (walk.is_wide) {",
        *indented(together),
        "}",
        "++round;",
    ]
    kernel.write(
        "if (thread_number(block) >= walk.threads.count) {",
        "  return;",
        "}",
        "const auto start = walk.start(thread_number(block));",
        f"const Lanes<{lanes}> lanes(start.lanes);",
        *setup,
        "unsigned cursor = start.cursor;",
        "[[maybe_unused]] int round = 0;",
        "#pragma unroll 1",
        "do {",
        *indented(one_round),
        "} while ((cursor += walk.jump) < walk.limit);",
        "if (!walk.is_wide) {",  # There has been only one round.
        *indented(apart),
        "}",
    )
    return kernel.launch_for_each(walk.threads.count)


def _traversal(walk: Walk) -> Traversal:
    return Traversal({"start": walk}, across="start", along="start")
