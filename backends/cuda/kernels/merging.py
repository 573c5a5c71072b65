"""Merges lowered operations of a training step, to save launches and bytes. No bit changes."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeGuard

from ...ir.expr import Kind
from ...ir.formula import gathered, nodes, substitute
from ...ir.loop import Loop
from ...ir.ops import Epilogue, Host, Map, Mark, Op
from ...ir.tensor import Buffer, DType, Tensor
from ...passes.fusion import inlined
from .convolutions import Pack
from .depthwise import ThinConvolve
from .gemm import SPLITS_FOR_EACH_THREAD, Gemm
from .maps import SummingMap
from .reductions import Reductions, StagedReduce

_SMALL, _MAX_NODES = 4096, 64  # the elements and the formula of maps that are joined
_WINDOW = 4  # how many operations back one looks for a partner


def merged(ops: Sequence[Op], kept: Collection[Buffer]) -> list[Op]:
    result = _pack_once(ops)
    steps = [step for op in result for step in (op.body if isinstance(op, Loop) else [op])]
    uses = Counter(buffer for op in steps for buffer in op.buffers)
    uses.update(x.rows.buffer for op in result if isinstance(op, Loop) for x in op.slices)
    # These temporaries have one writer and one reader, so nothing else misses them.
    private = {x for x, count in uses.items() if count == 2 and not x.persistent and x not in kept}
    result = _join_small_maps(_finish_reductions(_inline_maps(result, private), private))
    return [
        replace(op, body=_finish_in_maps(op.body, private)) if isinstance(op, Loop) else op
        for op in result
    ]


def _pack_once(ops: Sequence[Op]) -> list[Op]:
    """Let the backward pass use the weights that the forward pass has packed."""
    result, packs, earlier = list[Op](), list[Pack](), dict[Buffer, Buffer]()
    for op in ops:
        if isinstance(op, Pack):
            if twin := next((each for each in packs if _is_same_pack(each, op)), None):
                earlier[op.targets[0].buffer] = twin.targets[0].buffer
                continue
            packs.append(op)
        elif isinstance(op, Host | Mark):
            packs.clear()
        elif isinstance(op, Gemm) and op.right.buffer in earlier:
            op = replace(op, right=replace(op.right, buffer=earlier[op.right.buffer]))
        elif isinstance(op, ThinConvolve) and op.filters.buffer in earlier:
            op = replace(op, filters=replace(op.filters, buffer=earlier[op.filters.buffer]))
        packs = [each for each in packs if not _overlaps(each.reads[0], op.writes)]
        result.append(op)
    return result


def _is_same_pack(first: Pack, second: Pack) -> bool:
    (one,), (other,) = first.targets, second.targets
    is_alike = (one.strides, one.buffer.dtype) == (other.strides, other.buffer.dtype)
    return is_alike and first.reads == second.reads


def _inline_maps(ops: Sequence[Op], private: Collection[Buffer]) -> list[Op]:
    """Inline the maps that fusion has left, since another part of an operand's buffer changes.

    All weights lie in one buffer, and so do the statistics that each BatchNorm layer updates.
    """
    result, writers = dict[int, Op](), dict[Buffer, tuple[int, Map]]()
    for index, op in enumerate(ops):
        if isinstance(op, Host | Mark):
            writers.clear()
        for place, producer in [writers[x] for x in op.buffers if x in writers and type(op) is Map]:
            written = [x for each in ops[place + 1 : index + 1] for x in each.writes]
            is_free = not any(_overlaps(x, written) for x in producer.reads)
            if is_free and (joined := inlined(producer, op)):
                op = joined
                del result[place]
        result[index] = op
        if type(op) is Map and len(op.targets) == 1 and not gathered(op.values):
            buffer = op.targets[0].buffer
            if (
                buffer in private
                and buffer.dtype is DType.REAL
                and buffer.size == op.targets[0].size
            ):
                writers[buffer] = index, op
    return list(result.values())


def _finish_reductions(ops: Sequence[Op], private: Collection[Buffer]) -> list[Op]:
    """Make an epilogue of each map that reads nothing but a reduction's result, as a mean does."""
    result, writers = list[Op](), dict[Buffer, tuple[int, int]]()
    for op in ops:
        if isinstance(op, Host | Mark):
            writers.clear()
        elif isinstance(op, Reductions):
            writers |= {part.target.buffer: (len(result), n) for n, part in enumerate(op.parts)}
        elif isinstance(op, Map) and len(op.reads) == 1 and op.reads[0].buffer in private:
            place, number = writers.get(op.reads[0].buffer, (len(result), 0))
            between = (x for each in result[place:] for x in (*each.reads, *each.writes))
            if place < len(result) and not _overlaps(op.targets[0], between):
                producer = result[place]
                assert isinstance(producer, Reductions)
                parts = list(producer.parts)
                if finished := _with_epilogue(parts[number], op):
                    parts[number] = finished
                    result[place] = Reductions(tuple(parts))
                    continue
        result.append(op)
    return result


def _with_epilogue(part: StagedReduce, op: Map) -> StagedReduce | None:
    source, (target, *others), sums = op.reads[0], op.targets, part.target
    is_plain = not others and len(op.formula.operands) == 1 and not gathered(op.values)
    is_whole = source.size == sums.size == sums.buffer.size and source.shape == target.shape
    is_aligned = source.is_dense(source.order) and target.is_dense(source.order)
    if not (is_plain and is_whole and is_aligned and source.kind is target.kind is Kind.REAL):
        return None
    moved = target.view(sums.shape, sums.strides)
    return replace(part, target=moved, epilogue=Epilogue(source, op.values[0]))


def _join_small_maps(ops: Sequence[Op]) -> list[Op]:
    """Compute related small maps in one, as BatchNorm's mean, variance, gain and running sums.

    Their time is all latency, which each would otherwise add to that of the one before.
    """
    result = list[Op]()
    for op in ops:
        if not (_is_small_map(op) and _join_earlier(result, op)):
            result.append(op)
    return result


def _join_earlier(ops: list[Op], op: Map) -> bool:
    """Merge `op` into one of the last small maps, if it can move up to there."""
    for place in reversed(range(max(len(ops) - _WINDOW, 0), len(ops))):
        if not _is_small_map(earlier := ops[place]):
            break
        if joined := _joined(earlier, op):
            ops[place] = joined
            return True
        if _disturbs(op, earlier) or any(_overlaps(x, earlier.writes) for x in op.reads):
            break
    return False


def _is_small_map(op: Op) -> TypeGuard[Map]:
    return type(op) is Map and op.targets[0].size <= _SMALL and not gathered(op.values)


def _disturbs(op: Op, earlier: Op) -> bool:
    return any(_overlaps(x, (*earlier.reads, *earlier.writes)) for x in op.writes)


def _joined(first: Map, second: Map) -> Map | None:
    """Return one map that does both, if they share a tensor and each position stands alone."""
    known = {
        target: value
        for target, value in zip(first.targets, first.values, strict=True)
        if target.buffer.dtype is DType.REAL and value.shape == target.shape
    }
    is_related = any(x in known or x in first.reads for x in second.reads)
    if first.shape != second.shape or not is_related or _disturbs(second, first):
        return None
    if any(_overlaps(x, first.targets) for x in second.reads if x not in known):
        return None
    values = *first.values, *substitute(second.values, lambda view: known.get(view, view))
    return (
        Map((*first.targets, *second.targets), values) if len(nodes(values)) <= _MAX_NODES else None
    )


def _finish_in_maps(body: Sequence[Op], private: Collection[Buffer]) -> tuple[Op, ...]:
    """Let the map after a split GEMM add the partial sums, which saves a launch in each step."""
    result = list(body)
    for index in range(1, len(result)):
        product, op = result[index - 1 : index + 1]
        if not (isinstance(product, Gemm) and type(op) is Map and product.partials is not None):
            continue
        sums = product.target
        is_plain = product.epilogue is None and product.splits <= SPLITS_FOR_EACH_THREAD
        is_whole = sums.is_row_major and sums.size == sums.buffer.size and not gathered(op.values)
        if is_plain and is_whole and sums.buffer in private and _overlaps(sums, op.reads):
            result[index - 1] = replace(product, finishes=False)
            result[index] = _summing(op, sums.buffer, product.partials)
    return tuple(result)


def _summing(op: Map, sums: Buffer, partials: Tensor) -> SummingMap:
    def moved(view: Tensor) -> Tensor:
        return replace(view, buffer=partials.buffer) if view.buffer is sums else view

    return SummingMap(op.targets, substitute(op.values, moved), partials)


def _overlaps(view: Tensor, others: Iterable[Tensor]) -> bool:
    start, stop = view.span.start, view.span.stop
    return any(
        x.buffer is view.buffer and x.span.start < stop and start < x.span.stop for x in others
    )
