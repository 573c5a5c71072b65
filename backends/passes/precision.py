"""Assigns element types for computing in bf16, so that no layer needs to know of it.

Products may round their operands, and the activations and gradients that flow from one product to
another are stored in bfloat16. All else stays float32: sums, weights and their gradients, whatever
can be read after a run, and whatever lies between the last product and a loss or an output.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ..ir.expr import Kind
from ..ir.formula import Formula
from ..ir.loop import Loop
from ..ir.ops import Fusable, Map, Matmul, Op, Pool, PoolGradient, Product, Reduce, Reduction
from ..ir.tensor import Buffer, DType, Tensor

# A shallower matmul gains nothing, and may well be a transform of coordinates.
_MIN_DEPTH = 16


def assign_bfloat16(
    ops: Sequence[Op], kept: Collection[Buffer], float32_tensors: Callable[[Op], Iterable[Tensor]]
) -> list[Op]:
    """Return the fused `ops` with their products marked, and change their temporaries' types.

    Args:
        float32_tensors: Gives the tensors of an operation that the back end takes in float32 only.
    """
    marked = list(map(_marked, ops))
    later, earlier = (
        defaultdict[Buffer, list[Buffer]](list),
        defaultdict[Buffer, list[Buffer]](list),
    )
    for op in marked:
        for source, target in _flows(op):
            later[source.buffer].append(target.buffer)
            earlier[target.buffer].append(source.buffer)
    products = [op for op in marked if isinstance(op, Product)]
    sensitive = {x.buffer for op in marked for x in _sensitive(op)}
    results = _reachable([op.target for op in products if op.target is not None], later, sensitive)
    operands = _reachable([x for op in products for x in op.activations], earlier, sensitive)
    unsupported = {x.buffer for op in marked for x in float32_tensors(op)}
    for buffer in (results & operands).difference(kept, unsupported):
        buffer.dtype = DType.BFLOAT16
    return marked


def _marked(op: Op) -> Op:
    if isinstance(op, Loop):
        return replace(op, body=tuple(map(_marked, op.body)))
    if not isinstance(op, Product) or (isinstance(op, Matmul) and op.left.shape[1] < _MIN_DEPTH):
        return op
    return replace(op, operand_type=DType.BFLOAT16)


def _flows(op: Op) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the pairs of tensors between which values pass with no product and no reduction."""
    if isinstance(op, Map):
        sources = [x for x in op.reads if x.shape == op.shape]
        yield from ((source, target) for source in sources for target in op.targets)
    elif isinstance(op, Fusable) and op.target is not None:
        operands = op.epilogue.operands if op.epilogue else []
        yield from ((x, op.target) for x in operands if x.shape == op.target.shape)
        if isinstance(op, Pool | PoolGradient):
            yield op.x if isinstance(op, Pool) else op.dy, op.target


def _sensitive(op: Op) -> list[Tensor]:
    """Return the operands whose rounding would do more than add a little noise."""
    if isinstance(op, Reduce) and (op.reduction is not Reduction.SUM or 1 in op.axes):
        return op.reads  # This is a softmax, a norm or a loss, and not a sum for each channel.
    if isinstance(op, Fusable):
        return op.epilogue.operands if op.epilogue and _is_exact(op.epilogue.formula) else []
    if isinstance(op, Map | Reduce):
        return op.reads if _is_exact(op.formula) else []
    return [*op.reads, *op.writes]


def _is_exact(formula: Formula) -> bool:
    """Return whether the formula computes indices, or tests two computed values for equality."""
    steps = formula.instructions
    return any(
        step.function in ("gather", "truncate")
        or (
            step.function == "equal"
            and all(
                steps[n].kind is Kind.REAL and steps[n].function != "constant"
                for n in step.arguments
            )
        )
        for step in steps
    )


def _reachable(
    starts: Iterable[Tensor], edges: Mapping[Buffer, list[Buffer]], barriers: Collection[Buffer]
) -> set[Buffer]:
    """Return the float32 temporaries that can be reached without passing any other buffer."""
    found, pending = set[Buffer](), [x.buffer for x in starts]
    while pending:
        buffer = pending.pop()
        is_candidate = buffer.dtype is DType.REAL and not buffer.persistent
        if is_candidate and buffer not in found and buffer not in barriers:
            found.add(buffer)
            pending += edges.get(buffer, ())
    return found
