"""The plans of one layer of a net that keeps every blob."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ...backends.ir.expr import Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Buffer, Tensor, dense_strides
from ...backends.passes.fusion import prune
from ...backends.plan import Plan, Workspace
from ...layers.core.blob import Blob
from ...layers.core.layer import BackwardContext
from ...layers.data.source import Source
from ..net.graph import Node

_MAX_STEPS = 32


@dataclass(frozen=True)
class Slot:
    """Where a value and its gradient lie."""

    data: Tensor
    diff: Tensor

    @staticmethod
    def within(storage: Blob, shape: Shape, order: Shape | None = None) -> Slot:
        storage.reshape(shape)
        strides = dense_strides(shape, order)
        return Slot(storage.data.view(shape, strides), storage.diff.view(shape, strides))


@dataclass(frozen=True)
class Step:
    """A layer's passes over given bottoms."""

    tops: list[Slot]
    forward: Plan
    backward: Plan | None
    changes_parameters: bool  # in its forward pass, as BatchNorm does


class Steps:
    """A node's steps for the shapes that it has seen lately. They share memory that only grows."""

    def __init__(self, node: Node, storage: Sequence[Blob], force_backward: bool) -> None:
        self._node, self._storage, self._force_backward = node, storage, force_backward
        self._steps: OrderedDict[Hashable, Step] = OrderedDict()
        self._saved: list[Any] = []  # the memory of what forward leaves for backward

    def forget(self) -> None:
        self._steps.clear()
        self._saved.clear()

    def step(self, bottoms: Sequence[Slot], workspace: Workspace) -> Step:
        layer = self._node.layer
        others = [blob.data for blob in layer.blobs + layer.state]
        if isinstance(layer, Source):
            others += [blob.data for blob in layer.inputs]
        # A net that shares these may have taken them to another device, and so to other memory.
        key = (*bottoms, *others, *(id(layer.backend.memory(t.buffer)) for t in others))
        if key not in self._steps:
            capacity = self._capacity()
            step = self._record(bottoms, workspace)
            if self._capacity() != capacity:  # the older steps would keep outgrown memory alive
                self._steps.clear()
            self._steps[key] = step
            if len(self._steps) > _MAX_STEPS:
                self._steps.popitem(last=False)
        self._steps.move_to_end(key)
        return self._steps[key]

    def _capacity(self) -> list[int]:
        return [blob.data.buffer.size for blob in self._storage] + [m.size for m in self._saved]

    def _record(self, bottoms: Sequence[Slot], workspace: Workspace) -> Step:
        node, forward = self._node, Program()
        given = [bottom.data for bottom in bottoms] or node.layer.input_tensors
        node.layer.resize_state([tensor.shape for tensor in given])
        recorded = node.layer.record(forward, given)
        tops = [self._top(forward, index, top, bottoms) for index, top in enumerate(recorded.tops)]
        written = {tensor.buffer for op in forward.ops for tensor in op.writes}
        changes_parameters = any(blob.data.buffer in written for blob in node.layer.blobs)
        if not node.runs_backward:
            return Step(tops, Plan(forward, workspace), None, changes_parameters)
        backward = self._record_backward(bottoms, tops, recorded.saved)
        read = (tensor.buffer for op in prune(backward.ops, ()) for tensor in op.reads)
        self._save([b for b in dict.fromkeys(read) if b in written and not b.persistent])
        return Step(tops, Plan(forward, workspace), Plan(backward, workspace), changes_parameters)

    def _top(self, ops: Program, index: int, tensor: Tensor, bottoms: Sequence[Slot]) -> Slot:
        layer = self._node.layer
        slot = Slot.within(self._storage[index], tensor.shape, tensor.order)
        # Other views are copied, or writing to one blob would change another.
        is_in_place = layer.spec.bottom[index : index + 1] == layer.spec.top[index : index + 1]
        may_share = bool(bottoms) and (layer.shares_bottom or is_in_place)
        if tensor == slot.data or (may_share and tensor.buffer is bottoms[0].data.buffer):
            return Slot(tensor, slot.diff)
        ops.assign(slot.data, tensor)
        return slot

    def _record_backward(
        self, bottoms: Sequence[Slot], tops: Sequence[Slot], saved: Any
    ) -> Program:
        node, ops = self._node, Program()
        context = BackwardContext(
            [b.data for b in bottoms], [t.data for t in tops], [t.diff for t in tops], saved
        )
        results = [*node.layer.backward(ops, context), *[None] * len(bottoms)]
        for index, bottom in enumerate(bottoms):
            result, weight = results[index], node.bottoms[index].loss_weight
            if node.propagates[index]:
                gradient = weight if result is None else result + weight if weight else result
                ops.assign(bottom.diff, gradient)
        for blob, result in zip(node.layer.blobs, results[len(bottoms) :], strict=False):
            if result is not None and (blob.lr_mult or self._force_backward):
                ops.assign(blob.diff, blob.diff + result)
        return ops

    def _save(self, buffers: Sequence[Buffer]) -> None:
        """Makes temporaries of the forward plan last until the backward plan runs."""
        backend = self._node.layer.backend
        for index, buffer in enumerate(buffers):
            size = backend.size_of(buffer)
            if index == len(self._saved) or self._saved[index].size < size:
                self._saved[index : index + 1] = [backend.allocate(size)]
            buffer.persistent, buffer.home = True, backend
            buffer.memory = self._saved[index][:size].view(backend.dtype(buffer))
