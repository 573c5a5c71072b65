"""Stages that run an earlier pass again, from the contents that its buffers had then."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from cupresso.backends.ir.expr import Expr
from cupresso.backends.ir.formula import substitute, tensors
from cupresso.backends.ir.loop import Loop, LoopSlice
from cupresso.backends.ir.ops import Op
from cupresso.backends.ir.program import Program
from cupresso.backends.ir.tensor import POSITIONS, Bounds, Buffer, Tensor, joined_bounds
from cupresso.backends.passes.fusion import needed_for
from cupresso.backends.plan_cache import Shapes
from cupresso.engine.execution.executor import Executor, Notes
from cupresso.engine.execution.recording import Recorder
from cupresso.engine.execution.stages import FusedStage
from cupresso.engine.net.graph import Node, Value


@dataclass(frozen=True)
class ReplayStage(FusedStage):
    """Its forward pass has no side effects, and reads stand-ins for all persistent buffers.

    Attributes:
        edited: Values that a script has changed since. The backward pass reads them as they are.
        replays_backward: The backward pass is an earlier one too, and is treated likewise.
    """

    edited: frozenset[Value] = frozenset()
    replays_backward: bool = False

    __hash__ = FusedStage.__hash__


@dataclass(frozen=True, eq=False)
class Dependencies:
    """The persistent buffers that the values and the gradients of a program follow from.

    Attributes:
        forward: Those of the values, and the storage of the values that are kept.
        both: Those and the ones of the gradients.
        overwritten: Those that the program itself changes, such as a recurrent layer's state.
        stand_ins: What a replay reads in place of them, in its forward and its backward pass.
    """

    forward: Mapping[Buffer, Bounds]
    both: Mapping[Buffer, Bounds]
    overwritten: Sequence[Buffer]
    stand_ins: tuple[Mapping[Buffer, Buffer], Mapping[Buffer, Buffer]] = ({}, {})

    @staticmethod
    def of(recorder: Recorder, kept: Sequence[Tensor]) -> Dependencies:
        ops = recorder.ops.operations
        forward = _persistent_reads(ops, list(recorder.tensors.values()))
        backward = _persistent_reads(ops, tensors(list(recorder.gradients.values())))
        written = {(x.buffer, x.bounds[0]) for op in ops for x in op.persistent_writes}
        overwritten = {x.buffer: None for x in forward if (x.buffer, x.bounds[0]) in written}
        forward += kept
        both = joined_bounds([*forward, *backward])
        return Dependencies(joined_bounds(forward), both, list(overwritten))


def _persistent_reads(ops: Sequence[Op], results: list[Tensor]) -> list[Tensor]:
    reads = [*results, *(x for op in needed_for(ops, results) for x in op.reads)]
    return [x for x in reads if x.buffer.persistent and x.buffer is not POSITIONS]


class Replayer:
    """Records replay stages."""

    def __init__(self) -> None:
        self._stand_ins: tuple[dict[Buffer, Buffer], ...] = {}, {}

    def record(self, executor: Executor, stage: ReplayStage, ops: Program, shapes: Shapes) -> Notes:
        used: tuple[dict[Buffer, Buffer], dict[Buffer, Buffer]] = {}, {}

        def stand_in(phase: int, buffer: Buffer) -> Buffer:
            if buffer in own:
                return buffer
            new = Buffer(0, buffer.dtype, persistent=True)
            used[phase][buffer] = result = self._stand_ins[phase].setdefault(buffer, new)
            own.add(result)
            return result

        own: set[Buffer] = set()
        recorder = Recorder(executor.net, ops)
        executor.record_forward(stage, recorder, shapes, partial(stand_in, 0))
        originals = dict(recorder.tensors)
        edits = {
            x: executor.storage(x, t.shape)
            for x, t in originals.items()
            if x.origin in stage.edited
        }
        # Edits are what they are when the backward pass runs, though some are read forward.
        edits = {x: replace(t, buffer=stand_in(1, t.buffer)) for x, t in edits.items()}
        if stage.backward and edits:
            for node in stage.backward.nodes:
                _reread(recorder, node, edits)
        executor.store(recorder, stage.stored, (), is_diff=False)
        outputs = {executor.storage(value, ()).buffer for value in stage.stored}
        ops.operations[:] = _isolated(ops.operations, partial(stand_in, 0), outputs)

        start = len(ops.operations)
        executor.record_backward(stage, recorder)
        found = Dependencies.of(recorder, [executor.storage(x, t.shape) for x, t in edits.items()])
        if stage.replays_backward:
            assert stage.backward
            outputs = {executor.storage(x, (), is_diff=True).buffer for x in stage.backward.stored}
            ops.operations[start:] = _isolated(
                ops.operations[start:], partial(stand_in, 1), outputs
            )
        executor.record_ending(stage, ops)
        top_shapes = tuple(originals[value].shape for value in stage.tops)
        return Notes(shapes, top_shapes, replace(found, stand_ins=used))


def _reread(recorder: Recorder, node: Node, edits: Mapping[Value, Tensor]) -> None:
    """Give a layer's backward pass the edits that Caffe's version of that layer would see."""
    layer, context = node.layer, recorder.contexts[node]
    bottoms = list(context.bottoms)
    for index in range(len(node.bottoms))[layer.rereads_bottoms]:
        bottoms[index] = edits.get(node.bottoms[index], bottoms[index])
    tops = [edits.get(top, old) for top, old in zip(node.tops, context.tops, strict=True)]
    if layer.rereads_tops:
        context = replace(context, bottoms=bottoms, tops=tops, is_edited=True)
    elif any(new is not old for new, old in zip(bottoms, context.bottoms, strict=True)):
        again = layer.record(recorder.ops, bottoms)
        context = replace(context, bottoms=bottoms, tops=again.tops, saved=again.saved)
    recorder.contexts[node] = context


def _isolated(
    ops: Sequence[Op], stand_in: Callable[[Buffer], Buffer], outputs: Collection[Buffer]
) -> list[Op]:
    """Return `ops` reading stand-ins for persistent buffers, and writing none but `outputs`."""
    pure = (
        op for op in ops if op.writes and all(x.buffer in outputs for x in op.persistent_writes)
    )
    return [_redirected(op, stand_in, outputs) for op in pure]


def _redirected(thing: Any, stand_in: Callable[[Buffer], Buffer], own: Collection[Buffer]) -> Any:
    """Return an operation, or one of its fields, with stand-ins for all but its `own` buffers."""

    def redirect(tensor: Tensor) -> Tensor:
        buffer = tensor.buffer
        if not buffer.persistent or buffer is POSITIONS or buffer in own:
            return tensor
        return replace(tensor, buffer=stand_in(buffer))

    if isinstance(thing, Expr):
        return substitute([thing], redirect)[0]
    if isinstance(thing, tuple) and all(isinstance(item, Expr) for item in thing):
        return substitute(thing, redirect)
    if isinstance(thing, tuple):
        return tuple(_redirected(item, stand_in, own) for item in thing)
    if isinstance(thing, Loop):
        own = {*own, *(each.row.buffer for each in thing.slices)}
    if isinstance(thing, Op | LoopSlice):
        values = {x.name: _redirected(getattr(thing, x.name), stand_in, own) for x in fields(thing)}
        return replace(thing, **values)
    return thing
