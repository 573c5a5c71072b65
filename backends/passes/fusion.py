"""Passes that drop and merge operations, so that layers can be written as their formulas."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress

from ..ir.expr import Apply, Constant, Expr, Kind
from ..ir.formula import gathered, nodes, substitute, tensors
from ..ir.ops import (
    ConvolveGradients,
    Epilogue,
    Fusable,
    Host,
    Map,
    Mark,
    Op,
    Pause,
    Pool,
    Reduce,
    Reduction,
    Sums,
)
from ..ir.tensor import POSITIONS, Buffer, Tensor, channels_last

# Past this a merged expression gains nothing: it spills registers and is slow to compile.
_MAX_NODES = 256
_MAX_SUMS = 4


def optimise(
    ops: Sequence[Op], kept: Collection[Buffer], observed: Collection[Buffer], fuses: bool
) -> list[Op]:
    """Prune `ops`, and fuse them if asked to.

    Merging a map into a sum can change the order of that sum. So all that the program needs without
    its stores to `observed` is merged first, just as if those were not there.
    """
    everything = _pruned(ops, kept)
    if not fuses:
        return list(everything.values())
    if not observed:
        return fuse(list(everything.values()), kept)
    unobserved = _pruned(ops, kept, observed)
    merged = _inline_maps(unobserved, kept)
    settled, combined = set[Op](), list[Op]()
    for index, op in everything.items():
        if index not in merged or not isinstance(op, Map | Reduce):
            combined.append(op)
            continue
        own = merged[index]
        if isinstance(op, Map) and len(op.targets) > len(own.writes):
            combined.append(_with_targets(op, [x not in own.writes for x in op.targets]))
        combined.append(own)
        settled.add(own)
    combined = list(_inline_maps(_pruned(combined, kept), kept, settled).values())
    return _attach_epilogues(combined, kept)


def prune(ops: Sequence[Op], kept: Collection[Buffer]) -> list[Op]:
    """Drop the operations, and the optional outputs, that nothing needs."""
    return list(_pruned(ops, kept).values())


def needed_for(ops: Sequence[Op], results: Iterable[Tensor]) -> list[Op]:
    """Return the operations that lead to `results`, leaving out all side effects."""
    pure = [op for op in ops if op.writes and not op.persistent_writes]
    return prune(pure, {tensor.buffer for tensor in results})


def fuse(ops: Sequence[Op], kept: Collection[Buffer]) -> list[Op]:
    """Inline maps into the map or reduction that reads them, and make epilogues of the rest."""
    return _attach_epilogues(list(_inline_maps(dict(enumerate(ops)), kept).values()), kept)


def _pruned(
    ops: Sequence[Op], kept: Collection[Buffer], ignored: Collection[Buffer] = ()
) -> dict[int, Op]:
    """Return the needed operations by index. Persistent buffers are needed unless `ignored`."""
    needed = set(kept)

    def wanted(tensor: Tensor | None) -> bool:
        if tensor is None:
            return False
        return tensor.buffer in needed or (
            tensor.buffer.persistent and tensor.buffer not in ignored
        )

    live: dict[int, Op] = {}
    for index in reversed(range(len(ops))):
        op = ops[index]
        if op.writes and not any(map(wanted, op.writes)):
            continue
        if isinstance(op, Map) and not all(map(wanted, op.targets)):
            op = _with_targets(op, list(map(wanted, op.targets)))
        elif (
            isinstance(op, Pool) and op.argmax_indices is not None and not wanted(op.argmax_indices)
        ):
            op = replace(op, argmax_indices=None)
        elif isinstance(op, ConvolveGradients) and not wanted(op.target):
            op = replace(op, target=None, epilogue=None)
        elif isinstance(op, ConvolveGradients) and not wanted(op.weight_gradient):
            op = replace(op, weight_gradient=None, x=None)
        needed.update(tensor.buffer for tensor in op.reads)
        live[index] = op
    return dict(reversed(live.items()))


def _with_targets(op: Map, chosen: Sequence[bool]) -> Map:
    return Map(tuple(compress(op.targets, chosen)), tuple(compress(op.values, chosen)))


def join_sums(ops: Sequence[Op]) -> list[Op]:
    """Merge each sum into an earlier one that reads the same tensor, as in BatchNorm."""
    uses, groups = _Uses(dict(enumerate(ops)), ()), dict[int, list[Reduce]]()
    result, latest = dict(enumerate(ops)), dict[Hashable, int]()
    for index, op in enumerate(ops):
        if isinstance(op, Host | Mark):
            latest.clear()
        if not isinstance(op, Reduce) or op.reduction is not Reduction.SUM:
            continue
        whole = [x for x in op.reads if x.shape == op.shape and all(x.strides)]
        # Otherwise they may share a tensor that is broadcast, as over several thresholds.
        whole = whole or [x for x in op.reads if x.size > op.target.size and all(x.strides)][:1]
        keys = [(x, op.shape, op.axes, op.target.strides) for x in whole]
        first = max((latest[key] for key in keys if key in latest), default=index)
        between = range(first, index)
        is_free = not uses.written([*op.reads, op.target], between)
        is_free = is_free and not uses.read(op.target, between)
        if between and is_free and len(groups[first]) < _MAX_SUMS:
            uses.add(first, result.pop(index))
            groups[first].append(op)
            result[first] = Sums(tuple(groups[first]))
        else:
            groups[index] = [op]
            latest |= dict.fromkeys(keys, index)
    return list(result.values())


class _Uses:
    """Which operations, by their index in ascending order, read and write each buffer."""

    def __init__(self, ops: Mapping[int, Op], kept: Collection[Buffer]) -> None:
        self.kept = kept
        self.readers: defaultdict[Buffer, list[int]] = defaultdict(list)
        self.writers: defaultdict[Buffer, list[int]] = defaultdict(list)
        for index, op in ops.items():
            self.add(index, op)

    def add(self, index: int, op: Op) -> None:
        for indices in self._lists(op):
            if not indices or indices[-1] < index:
                indices.append(index)
            elif not _any_within(indices, range(index, index + 1)):
                insort(indices, index)

    def remove(self, index: int, op: Op) -> None:
        for indices in self._lists(op):
            if _any_within(indices, range(index, index + 1)):
                del indices[bisect_left(indices, index)]

    def _lists(self, op: Op) -> list[list[int]]:
        readers = [self.readers[tensor.buffer] for tensor in op.reads]
        return readers + [self.writers[tensor.buffer] for tensor in op.writes]

    def only_reader(self, tensor: Tensor) -> int | None:
        """Return the only reader of `tensor`, if it is a whole temporary with one writer."""
        readers = self.all_readers(tensor)
        return readers[0] if len(readers) == 1 else None

    def all_readers(self, tensor: Tensor) -> list[int]:
        """Return the readers in order, if `tensor` is a whole temporary with one writer."""
        buffer = tensor.buffer
        if buffer.persistent or buffer in self.kept or tensor.size != buffer.size:
            return []
        return list(self.readers[buffer]) if len(self.writers[buffer]) == 1 else []

    def written(self, views: Iterable[Tensor], during: range) -> bool:
        return any(_any_within(self.writers[view.buffer], during) for view in views)

    def read(self, view: Tensor, during: range) -> bool:
        return _any_within(self.readers[view.buffer], during)


def _any_within(ascending: Sequence[int], during: range) -> bool:
    place = bisect_left(ascending, during.start)
    return place < len(ascending) and ascending[place] < during.stop


def _inline_maps(
    ops: Mapping[int, Op], kept: Collection[Buffer], settled: Collection[Op] = ()
) -> dict[int, Op]:
    """Inline maps into their readers, except into the operations that are `settled`."""
    uses = _Uses(ops, kept)
    result = dict(ops)
    for index in ops:
        producer = result[index]
        if not isinstance(producer, Map) or len(producer.targets) > 1:
            continue
        readers = uses.all_readers(producer.targets[0])
        if not readers or (readers[1:] and not _is_worth_repeating(producer, uses)):
            continue
        if uses.written(producer.reads, range(index + 1, readers[-1] + 1)):
            continue
        if any(result[reader] in settled for reader in readers):
            continue
        merged = {n: op for n in readers if (op := inlined(producer, result[n])) is not None}
        if len(merged) == len(readers):
            uses.remove(index, result.pop(index))
            for later, op in merged.items():
                uses.add(later, op)
            result |= merged
    return result


def _is_worth_repeating(producer: Map, uses: _Uses) -> bool:
    """Return whether the map only scales and shifts a tensor that is stored anyway."""
    functions = [node.function for node in nodes(producer.values) if isinstance(node, Apply)]
    if not 0 < len(functions) <= 4 or not set(functions) <= {"add", "subtract", "multiply"}:
        return False
    large = [x for x in producer.reads if x.shape == producer.shape]
    return (
        len(large) == 1
        and large[0].is_dense(producer.targets[0].order)
        and len(uses.readers[large[0].buffer]) > 1
    )


def inlined(producer: Map, consumer: Op) -> Op | None:
    """Return `consumer` with `producer` inlined, or None unless it reads each element once."""
    if not isinstance(consumer, Map | Reduce) or consumer.shape != producer.shape:
        return None
    (target,), (value,) = producer.targets, producer.values
    values = consumer.values if isinstance(consumer, Map) else (consumer.value,)
    if not _reads_in_place(values, target) or len(nodes([value, *values])) > _MAX_NODES:
        return None
    if value.shape != target.shape:
        value = _widened(value, target)
    merged = substitute(values, lambda tensor: value if tensor.buffer is target.buffer else tensor)
    if isinstance(consumer, Map):
        return replace(consumer, values=merged)
    return replace(consumer, value=merged[0])


def _widened(value: Expr, target: Tensor) -> Expr:
    if isinstance(value, Tensor):
        return value.broadcast_to(target.shape)
    assert isinstance(value, Apply | Constant)
    return replace(value, shape=target.shape)


def _reads_in_place(values: Sequence[Expr], target: Tensor) -> bool:
    """Return whether each position of `values` reads only that same position of `target`."""
    if any(view.buffer is target.buffer for view in gathered(values)):
        return False
    return target.is_dense(target.order) and all(
        view.shape == target.shape and view.is_dense(target.order)
        for view in tensors(values)
        if view.buffer is target.buffer
    )


def _attach_epilogues(ops: Sequence[Op], kept: Collection[Buffer]) -> list[Op]:
    result = dict(enumerate(ops))
    uses = _Uses(result, kept)
    cuts = [index for index, op in enumerate(ops) if isinstance(op, Host | Mark)]
    pauses = [index for index in cuts if isinstance(ops[index], Pause)]
    for index, producer in enumerate(ops):
        if not isinstance(producer, Fusable) or (output := producer.target) is None:
            continue
        later = uses.only_reader(output)
        if later is None or not isinstance(consumer := result[later], Map):
            continue
        epilogue = _as_epilogue(consumer, output)
        if epilogue is None:
            continue
        (target,), between = consumer.targets, range(index, later)
        if uses.read(target, range(index, later + 1)) or _any_within(pauses, between):
            continue
        # The map moves up to the producer, unless it needs what is written between them.
        must_wait = uses.written([*epilogue.operands, target], between)
        if must_wait and not _can_wait(producer, cuts, between, uses):
            continue
        is_copy = epilogue.value == output
        uses.remove(index, producer)
        uses.remove(later, consumer)
        place, vacated = (later, index) if must_wait else (index, later)
        result[place] = replace(producer, target=target, epilogue=None if is_copy else epilogue)
        uses.add(place, result[place])
        del result[vacated]
    return list(result.values())


def _can_wait(producer: Op, cuts: Sequence[int], between: range, uses: _Uses) -> bool:
    """Return whether `producer` can move past `between`, and stay under its own mark."""
    if len(producer.writes) > 1 or _any_within(cuts, between):
        return False
    return not uses.written(producer.reads, between)


def _as_epilogue(consumer: Map, output: Tensor) -> Epilogue | None:
    if len(consumer.targets) > 1 or consumer.shape != output.shape:
        return None
    (target,), values = consumer.targets, consumer.values
    if target.kind is not Kind.REAL or not target.is_dense(channels_last(target.rank)):
        return None
    if gathered(values) or not _reads_in_place(values, output):
        return None
    (value,) = substitute(values, lambda view: output if view.buffer is output.buffer else view)
    epilogue = Epilogue(output, value)
    for operand in epilogue.operands:
        if operand.buffer is POSITIONS or operand.kind is not Kind.REAL:
            return None
        rows = operand.broadcast_to(output.shape).as_rows()
        if rows is None or rows.strides[1] not in (0, 1):
            return None
    return epilogue
