"""Runs a net layer by layer, keeping every blob where Python can read and change it.

This is how pycaffe runs any net, and how the command line runs one with layers on the host.
"""

import threading
from collections.abc import Callable, Sequence

from ...backends.ir.expr import Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...backends.plan import Plan, Workspace
from ...layers.core.blob import Blob
from ...layers.core.host import HostLayer
from ...layers.core.python_blob import NamedBlob
from ...layers.data.dummy_data import DummyData, OverwrittenConstant
from ...layers.data.source import Source
from ..net.graph import Node, Value
from ..net.net import Net
from .live_steps import Slot, Steps
from .replay import Output

Callback = Callable[[int], object]


class LiveNet:
    """Layers are numbered as in `net.nodes`. Callbacks get that number."""

    def __init__(self, net: Net) -> None:
        self.net = net
        self.blobs = net.context.blobs
        self.before_forward: list[Callback] = []
        self.after_forward: list[Callback] = []
        self.before_backward: list[Callback] = []
        self.after_backward: list[Callback] = []
        self._lock = threading.RLock()
        self._checked_shapes: list[Shape] = []
        self._storage = {top: Blob(top.shape) for node in net.nodes for top in node.tops}
        self._newest = {value.name: value for value in self._storage}
        self._loss_tensors: dict[Value, Tensor] = {}
        for node in filter(_is_fed, net.nodes):
            assert isinstance(node.layer, Source)
            for top, blob in zip(node.tops, node.layer.inputs, strict=True):
                self._storage[top] = blob
                if blob.data.buffer.memory is not None:
                    self.blobs[top.name].data_mirror.written(net.backend, blob.data)
        self._constants = {
            top.name: OverwrittenConstant(self.blobs[top.name])
            for node in net.nodes
            if isinstance(node.layer, DummyData)
            for top in node.tops
            if top.name in node.layer.constant_tops and self._newest[top.name] is not top
        }
        self._slots = {value: Slot.within(b, value.shape) for value, b in self._storage.items()}
        self._steps = {
            node: Steps(node, [self._storage[top] for top in node.tops], net.force_backward)
            for node in net.nodes
        }
        for value in self._storage:
            if value.loss_weight:
                self.blobs[value.name].diff[...] = value.loss_weight
        self._start_on_backend()

    def run(self) -> "LiveNet":
        self.forward()
        return self

    def forward(self, start: int = 0, end: int | None = None) -> None:
        """From layer `start` to layer `end`, inclusive."""
        with self._lock:
            self._follow_backend()
            self._loss_tensors = {}
            self._check_room()
            for number in range(start, len(self.net.nodes) if end is None else end + 1):
                _call(self.before_forward, number)
                self._forward(self.net.nodes[number])
                _call(self.after_forward, number)
            self._count_pass.run()
            self.net.context.run.faults.check()

    def backward(self, start: int | None = None, end: int = 0) -> None:
        """From layer `start` down to layer `end`. Parameter diffs add up from call to call."""
        with self._lock:
            self._follow_backend()
            for number in range(len(self.net.nodes) - 1 if start is None else start, end - 1, -1):
                _call(self.before_backward, number)
                if self.net.nodes[number].runs_backward:
                    self._backward(self.net.nodes[number])
                _call(self.after_backward, number)

    def reshape(self) -> None:
        """Brings all shapes in line with those of the inputs, and computes nothing."""
        with self._lock:
            for node in self.net.nodes:
                bottoms, tops = self._named(node.bottoms), self._named(node.tops)
                if isinstance(node.layer, HostLayer):
                    node.layer.reshape(bottoms, tops)
                elif not _is_fed(node):
                    given = [Tensor.dense(bottom.plain_shape) for bottom in bottoms]
                    node.layer.resize_state([tensor.shape for tensor in given])
                    results = node.layer.record(Program(), given or node.layer.input_tensors).tops
                    for top, result in zip(tops, results, strict=True):
                        top.reshape(*result.shape)

    def clear_parameter_diffs(self) -> None:
        backend = self.net.backend
        for blob in self.net.parameters:
            backend.write(blob.diff, 0)
            blob.diff_written(backend)

    def loss(self) -> float:
        """Of the layers that the latest `forward` ran."""
        read = self.net.backend.read
        return sum(v.loss_weight * float(read(t).sum()) for v, t in self._loss_tensors.items())

    def outputs(self) -> list[Output]:
        return [
            Output(value.name, value.loss_weight, self.blobs[value.name].data.flatten())
            for value in self.net.outputs
        ]

    def _check_room(self) -> None:
        """Each layer's plan would fit alone, and yet all blobs are kept."""
        if (shapes := [blob.plain_shape for blob in self.blobs.values()]) != self._checked_shapes:
            own = [node for node in self.net.nodes if not node.layer.shares_bottom]
            floats = sum(blob.count for node in own for blob in self._named(node.tops))
            floats += sum(blob.size for blob in self.net.parameters)
            self.net.backend.check_room(4 * floats, f"{self.net.place}: the net")
            self._checked_shapes = shapes

    def _forward(self, node: Node) -> None:
        layer, backend = node.layer, self.net.backend
        shapes = [blob.plain_shape for blob in self._named(node.tops)]
        if isinstance(layer, HostLayer):
            layer.reshape(self._named(node.bottoms), self._named(node.tops))
            layer.compute(self._named(node.bottoms), self._named(node.tops))
            for top in node.tops:
                self._fetch(top)
        else:
            self._run_forward(node)
        for top, old_shape in zip(node.tops, shapes, strict=True):
            self._newest[top.name] = top
            if node.bottoms and top.name in self._constants:
                self._constants[top.name].note_result()
            if top.loss_weight:
                self._loss_tensors[top] = self._slots[top].data
                if self.blobs[top.name].plain_shape != old_shape or self._slots[top].data.size > 1:
                    backend.write(self._slots[top].diff, top.loss_weight)
                    self.blobs[top.name].diff_mirror.written(backend, self._slots[top].diff)

    def _run_forward(self, node: Node) -> None:
        layer, backend = node.layer, self.net.backend
        for top in node.tops if _is_fed(node) else ():
            if top.name in self._constants:
                self._constants[top.name].restore()
            self._fetch(top)
        if isinstance(layer, Source):
            layer.load()
        bottoms = [self._fetch(bottom) for bottom in node.bottoms]
        for parameter in layer.blobs:
            parameter.send(backend)
        step = self._steps[node].step(bottoms, self._workspace)
        step.forward.run()
        for parameter in layer.blobs if step.changes_parameters else ():
            parameter.data_written(backend)

        source = self.blobs[node.bottoms[0].name].data_mirror if layer.shares_bottom else None
        for top, slot in zip(node.tops, step.tops, strict=True):
            blob, self._slots[top] = self.blobs[top.name], slot
            if blob.plain_shape != slot.data.shape:
                blob.reshape(*slot.data.shape)
            if blob.data_mirror is source:
                blob.data_mirror.copied(slot.data)
            else:
                blob.data_mirror.written(backend, slot.data)

    def _backward(self, node: Node) -> None:
        layer, backend = node.layer, self.net.backend
        if isinstance(layer, HostLayer):
            layer.propagate(self._named(node.tops), node.propagates, self._named(node.bottoms))
            return
        bottoms = [self._slots[bottom] for bottom in node.bottoms]
        step = self._steps[node].step(bottoms, self._workspace)
        assert step.backward is not None
        # What an in-place layer has replaced under its name keeps the values that it had.
        for value, slot in zip(node.bottoms + node.tops, bottoms + step.tops, strict=True):
            blob = self.blobs[value.name]
            if self._newest[value.name] is value and blob.plain_shape == slot.data.shape:
                blob.data_mirror.send(backend, slot.data)
        for blob, slot in zip(self._named(node.tops), step.tops, strict=True):
            blob.diff_mirror.send(backend, slot.diff)
        for parameter in layer.blobs:
            parameter.send(backend)
        step.backward.run()
        for parameter in layer.blobs:
            parameter.diff_written(backend)
        for blob, slot, is_set in zip(
            self._named(node.bottoms), bottoms, node.propagates, strict=True
        ):
            if is_set:
                blob.diff_mirror.written(backend, slot.diff)

    def _fetch(self, value: Value) -> Slot:
        """The value's slot, with the shape and contents that its name has now."""
        blob = self.blobs[value.name]
        if self._slots[value].data.shape != blob.plain_shape:
            self._slots[value] = Slot.within(self._storage[value], blob.plain_shape)
        blob.data_mirror.send(self.net.backend, self._slots[value].data)
        return self._slots[value]

    def _named(self, values: Sequence[Value]) -> list[NamedBlob]:
        return [self.blobs[value.name] for value in values]

    def _follow_backend(self) -> None:
        if self._workspace.backend is not self.net.backend:
            self._start_on_backend()

    def _start_on_backend(self) -> None:
        self._workspace = Workspace(self.net.backend)
        for steps in self._steps.values():
            steps.forget()
        ops, passes = Program(), self.net.context.passes
        ops.assign(passes, passes + 1)
        self._count_pass = Plan(ops, self._workspace)


def _is_fed(node: Node) -> bool:
    return isinstance(node.layer, Source) and node.layer.takes_input


def _call(callbacks: Sequence[Callback], number: int) -> None:
    for callback in callbacks:
        callback(number)
