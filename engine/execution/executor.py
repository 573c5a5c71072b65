"""The one way to run a net: training, testing, timing, pycaffe and inference all come here."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Buffer, DType, Tensor, dense_strides
from ...backends.lowering import PlanOptions
from ...backends.plan import Plan, Segment, Workspace
from ...backends.plan_cache import PlanCache, Shapes
from ...layers.core.blob import Blob
from ...layers.core.host import HostLayer
from ...layers.core.layer import Layer
from ...layers.core.python_blob import NamedBlob
from ...layers.core.synced_memory import SyncedMemory
from ...layers.data.source import Source
from ..net.graph import Node, Value
from ..net.net import Net
from .debug_info import DebugInfo
from .devices import usable_precision
from .recording import Recorder
from .stages import FusedStage, HostStage, Request, Stage, compile_request

_MAX_REQUESTS = 256
Transfer = list[tuple[SyncedMemory, Tensor]]


class Output(NamedTuple):
    name: str
    loss_weight: float
    values: NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Notes:
    """What the recording of a stage has found."""

    given_shapes: Shapes  # of its inputs, and then of what its data layers read
    top_shapes: Shapes
    extra: Any = None  # for a subclass


class Compiled:
    """A fused stage's plan for some shapes, and what passes between that plan and the blobs."""

    def __init__(self, executor: Executor, stage: FusedStage, plan: Plan, notes: Notes) -> None:
        self.stage, self.plan, self.extra = stage, plan, notes.extra
        self.given_shapes = notes.given_shapes
        self.shapes = dict(zip(stage.inputs, notes.given_shapes, strict=False))
        self.shapes.update(zip(stage.tops, notes.top_shapes, strict=True))
        blobs, backward = executor.blobs, stage.backward
        self.top_shapes = [(blobs[x.name], self.shapes[x]) for x in stage.tops]
        values = *stage.inputs, *stage.stored, *stage.observed
        self.data = {x: executor.storage(x, self.shapes[x]) for x in values}
        self.inputs = [(blobs[x.name].data_memory, self.data[x]) for x in stage.inputs]
        results = sorted((*stage.stored, *stage.observed), key=lambda x: x.writer)
        self.results = [(blobs[x.name].data_memory, self.data[x]) for x in results]

        def diffs(values: Iterable[Value]) -> Transfer:
            pairs = ((x, executor.storage(x, self.shapes[x], is_diff=True)) for x in values)
            return [(blobs[x.name].diff_memory, tensor) for x, tensor in pairs]

        self.loss_weights = diffs(stage.weighted_by_diff)
        self.given = diffs(backward.given if backward else ())
        found = (*backward.stored, *backward.observed) if backward else ()
        self.gradients = diffs(sorted(found, key=lambda x: -x.writer))


class Executor:
    """Compiles requests into stages, and keeps their plans. Executors may share a `workspace`.

    A value that enters or leaves a stage has storage of its own, which its blob keeps in step
    with NumPy. All other values are temporaries of a plan, if they are stored at all.
    """

    recomputes = False  # whether it may run its next pass again, for what it has not kept

    def __init__(self, net: Net, workspace: Workspace | None = None) -> None:
        self.net, self.blobs = net, net.context.blobs
        self.layers = range(len(net.nodes))
        self.forward_pass = Request(self.layers)
        self.workspace = workspace or Workspace(net.backend)
        self.latest: list[Compiled] = []  # the fused stages of the latest forward pass
        self.on_segment: Callable[[str], None] | None = None  # gets each label, for timing
        self.debug_info = False  # whether each pass logs the magnitudes of its blobs
        self._debug = DebugInfo(net)
        self._stages: dict[Request, list[Stage]] = {}
        self._buffers: dict[tuple[Value, bool], Buffer] = {}
        self._fed: dict[Value, Tensor] = {}  # where `feed` has last put each value
        self._weighted: dict[Value, Shape] = {}  # the shape at which a diff got its loss weight
        self._loss = Tensor.dense((), persistent=True)
        self.weights = frozenset[Buffer]()  # the buffers of the parameters
        self._parameters: list[Tensor] = []
        self._rebindings = -1
        self._sized: Compiled | None = None  # the plan that the storage was last sized for
        for node in net.nodes:
            if isinstance(node.layer, Source) and node.is_fed:
                for top, blob in zip(node.tops, node.layer.inputs, strict=True):
                    self._buffers[top, False] = blob.data.buffer
                    if blob.data.buffer.memory is not None:
                        self.blobs[top.name].data_memory.written(net.backend, blob.data)
        self._forget_plans()
        self.follow_net()

    def run(self, request: Request) -> None:
        stages = self.stages(self._debug.keeping_all(request) if self.debug_info else request)
        self.latest, done = [], []
        for stage in stages:
            if stage.nodes:
                done.append(self._stage_forward(stage))
                if self.debug_info:
                    self._debug.log_forward(stage.nodes, self.read)
        if request.backward and not request.defers_backward:
            if self.net.has_host_layers and not request.accumulates:
                for blob in self.net.host_parameters:
                    self.net.backend.write(blob.diff, 0)
            for each in reversed(done):
                self._stage_backward(each)
                if self.debug_info:
                    self._log_backward(
                        each.stage.nodes if isinstance(each, Compiled) else each.nodes
                    )
            if self.debug_info:
                self._debug.log_norms()
        if isinstance(ending := stages[-1], FusedStage) and not ending.nodes:
            self._launch(self.compile(ending).plan.before_pause())
        self._plans.trim()

    def repeat(self) -> bool:
        """Run the latest request again at the least cost, if it was one stage with no data layer.

        The caller promises that nothing has touched the blobs since, except `feed` with the same
        shapes. Return whether it has run.
        """
        self.follow_net()
        if self.latest != [self._sized] or self.net.has_host_layers or self.debug_info:
            return False
        stage, plan = self.latest[0].stage, self.latest[0].plan
        if stage.batch_sources or stage.generators or stage.pauses:
            return False
        plan.run()
        self._written(self.latest[0].results)
        return True

    def stages(self, request: Request) -> list[Stage]:
        self.follow_net()
        if (stages := self._stages.get(request)) is None:
            if len(self._stages) == _MAX_REQUESTS:
                self._stages.clear()
            stages = self._stages[request] = compile_request(self.net, request)
        return stages

    def compile(self, stage: FusedStage, shapes: Shapes | None = None) -> Compiled:
        """Return the plan for the present shapes. Its kernels are compiled when it first runs."""
        key: Hashable = stage
        found = [self.blobs[value.name].plain_shape for value in stage.inputs]
        for source in stage.batch_sources:
            for tensor in source.input_tensors:
                key = key, tensor.buffer
                found.append(tensor.shape)
        shapes = tuple(found) if shapes is None else shapes
        compiled: Compiled | None = self._plans.get(key, shapes)
        if compiled is None:
            # Nothing else may run in the workspace of a plan that has paused.
            workspace = self._own_workspace(stage) if stage.pauses else self.workspace
            precision = usable_precision(self.net.backend, self.net.context.session.precision)
            options = PlanOptions(stage.split, stage.tunes, stage.constants, precision)
            record, wrap = partial(self._record, stage), partial(Compiled, self, stage)
            compiled = self._plans.add(key, shapes, record, wrap, workspace, options)
        return compiled

    def program(self, compiled: Compiled) -> Program:
        """Record the stage again, for people to look at."""
        self._record(compiled.stage, ops := Program(), compiled.given_shapes)
        return ops

    def feed(self, value: Value, array: NDArray[Any]) -> None:
        """Give a value, such as a net's input, contents of any shape."""
        blob, tensor = self.blobs[value.name], self._fed.get(value)
        if tensor is None or tensor.shape != array.shape:
            shape = self.net.layers[value.writer].checked_shape(array.shape)
            tensor = self._fed[value] = self.storage(value, shape)
            tensor.buffer.reserve(tensor.size)
        blob.set_shape(tensor.shape)
        self.net.backend.write(tensor, array)
        blob.data_memory.written(self.net.backend, tensor)

    def read(self, value: Value) -> NDArray[Any]:
        """Return a copy of a value that the latest pass has kept."""
        for compiled in self.latest:
            if value.origin in compiled.data and value in compiled.shapes:
                array = self.net.backend.read(compiled.data[value.origin])
                return array.reshape(compiled.shapes[value])
        blob = self.blobs[value.name]
        return blob.data_memory.copy(blob.plain_shape)

    def loss(self) -> float:
        """Return the loss of the layers that the latest forward pass ran."""
        return float(self.net.backend.read(self._loss)) if self.net.has_loss else 0.0

    def outputs(self) -> list[Output]:
        return [Output(x.name, x.loss_weight, self.read(x).ravel()) for x in self.net.outputs]

    def storage(self, value: Value, shape: Shape, is_diff: bool = False) -> Tensor:
        """Return a view of a value's own memory, which may still be too small for it."""
        key = (value, True) if is_diff else (value.origin, False)
        if (buffer := self._buffers.get(key)) is None:
            buffer = self._buffers[key] = Buffer(0, DType.REAL, persistent=True)
        return _row_major(buffer, shape)

    def fill_loss_weight(self, top: Value, shape: Shape) -> None:
        """The diff of a top with a loss weight holds that weight, until someone writes to it."""
        if self._weighted.get(top) != shape:
            self._weighted[top] = shape
            self.blobs[top.name].diff_memory.array(shape)[...] = top.loss_weight

    def _stage_forward(self, stage: Stage) -> Compiled | HostStage:
        if isinstance(stage, HostStage):
            self._host_forward(stage)
            return stage
        compiled = self._load(stage)
        self._launch(compiled.plan.before_pause())
        self._publish(compiled)
        return compiled

    def _stage_backward(self, done: Compiled | HostStage) -> None:
        if isinstance(done, HostStage):
            self._host_backward(done)
        elif done.stage.pauses:
            self._backward(done)

    def _log_backward(self, nodes: Sequence[Node]) -> None:
        """Log `debug_info` for the layers of one stage, straight after its backward pass."""

        def read_gradient(value: Value) -> NDArray[Any]:
            blob = self.blobs[value.name]
            if isinstance(nodes[0].layer, HostLayer):
                return blob.diff_memory.copy(blob.plain_shape)
            return self.net.backend.read(self.storage(value, blob.plain_shape, is_diff=True))

        self._debug.log_backward(reversed(nodes), read_gradient)

    def _load(self, stage: FusedStage) -> Compiled:
        """Take the next batches, and bring all that the stage reads to the device."""
        for source in stage.batch_sources:
            source.load()
        if self.on_segment and stage.batch_sources:
            self.on_segment(f"forward {stage.nodes[0].number}")
        compiled = self.compile(stage)
        self._make_room(compiled)
        for node in stage.generators:
            self._generate(node, compiled)
        self._send(compiled.inputs)
        for top in stage.weighted_by_diff:
            self.fill_loss_weight(top, compiled.shapes[top])
            self._send(compiled.loss_weights)
        if compiled.given and not stage.pauses:
            self._send(compiled.given)
        return compiled

    def _generate(self, node: Node, compiled: Compiled) -> None:
        """Run a DummyData layer, which draws into the very blobs that a script may fill."""
        assert isinstance(node.layer, Source)
        for top, blob in zip(node.tops, node.layer.inputs, strict=True):
            blob.reshape(compiled.shapes[top])
        node.layer.load()
        for top in node.tops:
            self.blobs[top.name].data_memory.written(self.net.backend, compiled.data[top])

    def _make_room(self, compiled: Compiled) -> None:
        """Size the storage and the layers' states, which only grow, for this plan."""
        if compiled is not self._sized:
            for _, tensor in (*compiled.inputs, *compiled.results, *compiled.loss_weights):
                tensor.buffer.reserve(tensor.size)
            for _, tensor in (*compiled.given, *compiled.gradients):
                tensor.buffer.reserve(tensor.size)
            for node in compiled.stage.nodes:
                if node.layer.state:
                    node.layer.resize_state([compiled.shapes[x] for x in node.bottoms])
            self._sized = compiled

    def _publish(self, compiled: Compiled) -> None:
        self.latest.append(compiled)
        for blob, shape in compiled.top_shapes:
            blob.set_shape(shape)
        self._written(compiled.results)
        if compiled.gradients and not compiled.stage.pauses:
            self._written(compiled.gradients)

    def _backward(self, compiled: Compiled) -> None:
        self._send(compiled.given)
        self._launch(compiled.plan.after_pause())
        self._written(compiled.gradients)

    def _send(self, transfer: Transfer) -> None:
        for memory, tensor in transfer:
            memory.send(self.net.backend, tensor)

    def _written(self, transfer: Transfer) -> None:
        for memory, tensor in transfer:
            memory.written(self.net.backend, tensor)

    def _launch(self, segments: Sequence[Segment]) -> None:
        for segment in segments:
            segment.run()
            if self.on_segment:
                self.on_segment(segment.label)

    def _host_forward(self, stage: HostStage) -> None:
        node, layer = stage.node, stage.node.layer
        assert isinstance(layer, HostLayer)
        bottoms, tops = self._named(node.bottoms), self._named(node.tops)
        layer.reshape(bottoms, tops)
        layer.compute(bottoms, tops)
        weighted = [top for top in node.tops if top.loss_weight]
        if weighted or (stage.is_first and self.net.has_loss):
            loss = 0.0 if stage.is_first else self.loss()
            for top in weighted:
                self.fill_loss_weight(top, self.blobs[top.name].plain_shape)
                loss += float(np.vdot(self.blobs[top.name].data, self.blobs[top.name].diff))
            self.net.backend.write(self._loss, loss)
        if self.on_segment:
            self.on_segment(f"forward {node.number}")

    def _host_backward(self, stage: HostStage) -> None:
        node, layer = stage.node, stage.node.layer
        assert isinstance(layer, HostLayer)
        if stage.runs_backward:
            layer.propagate(self._named(node.tops), node.propagates, self._named(node.bottoms))
            if self.on_segment:
                self.on_segment(f"backward {node.number}")

    def _named(self, values: Sequence[Value]) -> list[NamedBlob]:
        return [self.blobs[value.name] for value in values]

    def _record(self, stage: FusedStage, ops: Program, shapes: Shapes) -> Notes:
        recorder = Recorder(self.net, ops)
        self.record_forward(stage, recorder, shapes)
        self.store(recorder, stage.stored, stage.observed, is_diff=False)
        if self.net.has_loss and stage.nodes:
            weights = {x: self.storage_of(recorder, x, True) for x in stage.weighted_by_diff}
            own = recorder.loss(stage.nodes, weights)
            ops.assign(self._loss, own if stage.is_first else self._loss + own)
        if stage.ends_at_pause:
            self.record_ending(stage, ops)
        if stage.pauses:
            ops.pause()
        self.record_backward(stage, recorder)
        if not stage.ends_at_pause:
            self.record_ending(stage, ops)
        return self._notes(stage, recorder, shapes)

    def record_forward(
        self,
        stage: FusedStage,
        recorder: Recorder,
        shapes: Shapes,
        redirect: Callable[[Buffer], Buffer] = lambda same: same,
    ) -> None:
        """`redirect` may give other buffers to read the inputs from."""
        given = iter(shapes)

        def next_input(buffer: Buffer) -> Tensor:
            return _row_major(redirect(buffer), next(given))

        recorder.tensors = {x: next_input(self.storage(x, ()).buffer) for x in stage.inputs}
        batches: dict[Layer, list[Tensor]] = {
            source: [next_input(tensor.buffer) for tensor in source.input_tensors]
            for source in stage.batch_sources
        }
        recorder.forward(stage.nodes, batches, stage.constants or (), stage.kept)

    def record_ending(self, stage: FusedStage, ops: Program) -> None:
        if stage.is_last:
            ops.assign(self.net.context.passes, self.net.context.passes + 1)
        if stage.then:
            stage.then(ops, self._loss)

    def record_backward(self, stage: FusedStage, recorder: Recorder) -> None:
        if backward := stage.backward:
            recorder.gradients = {x: self.storage_of(recorder, x, True) for x in backward.given}
            recorder.backward(backward.nodes, backward.overwrites)
            self.store(recorder, backward.stored, backward.observed, is_diff=True)

    def store(
        self, recorder: Recorder, stored: Sequence[Value], observed: Sequence[Value], is_diff: bool
    ) -> None:
        for values, store in ((stored, recorder.ops.assign), (observed, recorder.ops.observe)):
            for value in values:
                tensor = recorder.gradient(value) if is_diff else recorder.tensors[value]
                store(self.storage_of(recorder, value, is_diff), tensor)

    def storage_of(self, recorder: Recorder, value: Value, is_diff: bool) -> Tensor:
        return self.storage(value, recorder.tensors[value].shape, is_diff)

    def _notes(self, stage: FusedStage, recorder: Recorder, shapes: Shapes) -> Notes:
        return Notes(shapes, tuple(recorder.tensors[value].shape for value in stage.tops))

    def _own_workspace(self, stage: FusedStage) -> Workspace:
        if stage.nodes[0] not in self._workspaces:
            self._workspaces[stage.nodes[0]] = Workspace(self.net.backend)
        return self._workspaces[stage.nodes[0]]

    def follow_net(self) -> None:
        """Drop the plans if the net has moved to another device, or has other parameters."""
        if self._rebindings == Blob.rebindings and self.workspace.backend is self.net.backend:
            return
        self._rebindings = Blob.rebindings
        parameters = [blob.data for layer in self.net.layers for blob in layer.blobs]
        if self.workspace.backend is not self.net.backend:
            self.workspace = Workspace(self.net.backend)
        elif parameters == self._parameters:
            return
        self._parameters, self.weights = parameters, frozenset(x.buffer for x in parameters)
        self._forget_plans()

    def _forget_plans(self) -> None:
        self._plans = PlanCache[Compiled]()
        self._workspaces: dict[Node, Workspace] = {}
        self._sized = None


def _row_major(buffer: Buffer, shape: Shape) -> Tensor:
    return Tensor(buffer, shape, dense_strides(shape))
