"""The executor as scripts see it: any blob can be read or written after any pass.

Passes run fused, and keep only what the script has been asking for. Any other blob is recomputed
when it is first read.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

from cupresso.backends.ir.expr import Shape
from cupresso.backends.ir.tensor import Buffer
from cupresso.backends.plan import Workspace
from cupresso.engine.execution.executor import Compiled
from cupresso.engine.execution.stages import (
    FusedStage,
    HostStage,
    Request,
    Stage,
    backward_of,
    fused_stage,
)
from cupresso.engine.net.graph import Node
from cupresso.engine.net.net import Net
from cupresso.layers.core.host import HostLayer
from cupresso.layers.core.python_blob import LiveBlob
from cupresso.layers.core.synced_memory import Array
from cupresso.layers.data.dummy_data import DummyData, OverwrittenConstant

from .habits import Habits
from .history import PastPass
from .recomputing import RecomputingExecutor
from .written_diffs import WrittenDiffs

Callback = Callable[[int], object]


class ScriptBlob(LiveBlob):
    """An entry of `net.blobs`."""

    def __init__(self, executor: ScriptExecutor, name: str) -> None:
        self._executor, self._name, self._blob = executor, name, executor.blobs[name]

    @property
    def plain_shape(self) -> Shape:
        return self._blob.plain_shape

    def set_shape(self, shape: Shape) -> None:
        self._blob.set_shape(shape)

    def _array(self, is_diff: bool) -> Array:
        return self._executor.look(self._name, is_diff)


class ScriptExecutor(RecomputingExecutor):
    """Callbacks get the number of each layer.

    Attributes:
        has_constant_weights: No solver trains this net, so its weights may be folded and packed.
    """

    def __init__(self, net: Net, workspace: Workspace | None = None) -> None:
        super().__init__(net, workspace)
        self.before_forward: list[Callback] = []
        self.after_forward: list[Callback] = []
        self.before_backward: list[Callback] = []
        self.after_backward: list[Callback] = []
        self.has_constant_weights = False
        self.debug_info = net.debug_info
        self._unwatched_request: Request | None = None
        self._lock = threading.RLock()
        self._habits, self._written_diffs = Habits(), WrittenDiffs(net)
        self._requests: dict[tuple[object, ...], Request] = {}
        self._whole_request: Request | None = None
        self._is_step = False  # until the first fused stage of a solver's step has run
        fed = [top for node in net.nodes if node.is_fed for top in node.tops]
        self._inputs = frozenset(fed)
        # As in Caffe, an in-place layer on an input leaves its result there for the next pass.
        writes = (self._writes[self.blobs[top.name].data_memory] for top in fed)
        self._always_kept = frozenset(each[-1][1] for each in writes if each)
        self._constants = {
            name: OverwrittenConstant(self.blobs[name])
            for layer in net.layers
            if isinstance(layer, DummyData)
            for name in layer.constant_tops
            if self._writes[self.blobs[name].data_memory]
        }

    def forward(self, layers: range) -> None:
        with self._lock:
            habits, constants = self._habits, None
            self.follow_net()
            self._start_pass()
            if self.has_constant_weights and not habits.backward:
                habits.note_weights(weights := self.weights)
                constants = weights - habits.changing if habits.changing else weights
            key = layers, habits.backward, habits.cuts, constants
            self._run(key, self._forward_request, is_step=False)
            self.net.context.session.error_flag.check()

    def backward(self, layers: range) -> None:
        """Parameters' diffs add up from call to call."""
        with self._lock:
            self.follow_net()
            self._habits.note_backward(layers)
            self._written_diffs.compare()
            request = self._adapted(Request(layers, layers))
            if self.debug_info:
                request = self._debug.keeping_all(request)
            nodes = self.net.nodes[layers.start : layers.stop]
            for past, group in groupby(reversed(nodes), lambda x: self._passes[0][x.number]):
                members = list(group)[::-1]
                is_whole = past is not None and not self._has_callbacks
                for part in [members] if is_whole else [[node] for node in reversed(members)]:
                    self._call(self.before_backward, part)
                    self._backward_of(part, past, request)
                    if self.debug_info:
                        self._log_backward(part)
                    self._call(self.after_backward, part)
            self._end_pass()

    def run(self, request: Request) -> None:
        """Run a solver's request."""
        if not self.recomputes:
            if request is not self._unwatched_request or not self.repeat():
                super().run(request)
                self._unwatched_request = request
            return
        with self._lock:
            self._start_pass()
            self._run((request,), lambda same: same, is_step=bool(request.backward))

    def reshape(self) -> None:
        """Bring all shapes in line with those of the inputs, and compute nothing."""
        with self._lock:
            request = self._whole_request or self._adapted(self._forward_request(self.layers))
            for stage in self.stages(request):
                if isinstance(stage, HostStage):
                    layer = stage.node.layer
                    assert isinstance(layer, HostLayer)
                    self._refresh_all(stage.node.bottoms, is_diff=False)
                    layer.reshape(self._named(stage.node.bottoms), self._named(stage.node.tops))
                else:
                    for blob, shape in self.compile(stage).top_shapes:
                        blob.set_shape(shape)

    def look(self, name: str, is_diff: bool) -> Array:
        """Return a blob's data or diff as a live array, after recomputing it if need be."""
        blob = self.blobs[name]
        memory = blob.diff_memory if is_diff else blob.data_memory
        with self._lock:
            past = None
            if writes := self._writes[memory]:
                past = self._refresh(memory, is_diff)
                value = writes[0 if is_diff else -1][1]
                if is_diff or value.reader is not None:  # Outputs are kept anyway.
                    self._habits.note_look(value, is_diff, memory, past is not None)
            if is_diff and (free := self._written_diffs.unset.get(name)):
                if free.loss_weight and past is None:
                    self.fill_loss_weight(free, blob.plain_shape)
                self._written_diffs.note_look(free)
            return memory.array(blob.plain_shape)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """For steps whose blobs the script cannot see, since another step follows them."""
        self._written_diffs.compare()
        has_code = self._has_callbacks or self.net.has_host_layers
        if has_code or self._written_diffs.values or self._always_kept:
            yield
            return
        self._forget(self.net.nodes, is_step=True)
        self.recomputes, self.latest, self._unwatched_request = False, [], None
        try:
            yield
        except BaseException:  # The script gets to see them after all.
            for compiled in self.latest:
                self._remember(compiled, {})
            raise
        finally:
            self.recomputes = True

    @property
    def _has_callbacks(self) -> bool:
        return bool(
            self.before_forward or self.after_forward or self.before_backward or self.after_backward
        )

    def _start_pass(self) -> None:
        self._habits.start_pass()
        self._written_diffs.compare()

    def _run(self, key: tuple[object, ...], make: Callable[..., Request], is_step: bool) -> None:
        habits = self._habits
        whole = (
            *key,
            habits.keep,
            habits.keep_gradients,
            self._written_diffs.values,
            self._has_callbacks,
        )
        if (request := self._requests.get(whole)) is None:
            if len(self._requests) > 64:
                self._requests.clear()
            request = self._requests[whole] = self._adapted(make(*key))
        if request.layers == self.layers:
            self._whole_request = request
        self._is_step = is_step and not self._has_callbacks
        super().run(request)
        self._end_pass()

    def _forward_request(
        self,
        layers: range,
        backward: range = range(0),
        cuts: frozenset[int] = frozenset(),
        constants: frozenset[Buffer] | None = None,
    ) -> Request:
        return Request(
            layers, backward, constants=constants, accumulates=True, defers_backward=True, cuts=cuts
        )

    def _adapted(self, request: Request) -> Request:
        habits, is_scripts_own = self._habits, request.then is None
        return replace(
            request,
            keep=habits.keep | self._always_kept,
            keep_gradients=habits.keep_gradients | (self._inputs if is_scripts_own else set()),
            given_gradients=self._written_diffs.values,
            cuts=self.layers if self._has_callbacks else request.cuts,
            pauses=self._has_callbacks,
        )

    def _end_pass(self) -> None:
        for value, is_diff in self._habits.held:
            self._refresh_all([value], is_diff)
        self._written_diffs.copy_again()

    def _call(self, callbacks: Sequence[Callback], nodes: Sequence[Node]) -> None:
        for callback in callbacks:
            callback(nodes[0].number)
        if callbacks:
            self._written_diffs.compare()

    def _stage_forward(self, stage: Stage) -> Compiled | HostStage:
        if not self.recomputes:
            return super()._stage_forward(stage)
        self._call(self.before_forward, stage.nodes)
        done: Compiled | HostStage
        if isinstance(stage, HostStage):
            done = super()._stage_forward(stage)
        else:
            done = self._fused_forward(stage, self._is_step)
            self._is_step = False
        for name, constant in self._constants.items():
            if any(top.name == name for node in stage.nodes if node.bottoms for top in node.tops):
                constant.note_result()
        if self._has_callbacks:
            self._end_pass()
            self._call(self.after_forward, stage.nodes)
        return done

    def _generate(self, node: Node, compiled: Compiled) -> None:
        for top in node.tops:
            if top.name in self._constants:
                self._constants[top.name].restore()
            self.blobs[top.name].data_memory.send(self.net.backend, compiled.data[top])
        super()._generate(node, compiled)

    def _stage_backward(self, done: Compiled | HostStage) -> None:
        if not self.recomputes:
            return super()._stage_backward(done)
        stage = done if isinstance(done, HostStage) else done.stage
        self._call(self.before_backward, stage.nodes)
        if isinstance(stage, HostStage):
            self._host_backward(stage)
        elif stage.backward and stage.pauses:
            past = self._passes[0][stage.nodes[0].number]
            assert past
            self._fused_backward(past, stage.backward, stage)
        if self._has_callbacks:
            self._end_pass()
            self._call(self.after_backward, stage.nodes)

    def _backward_of(self, nodes: Sequence[Node], past: PastPass | None, request: Request) -> None:
        if isinstance(nodes[0].layer, HostLayer):
            self._host_backward(HostStage(nodes[0], nodes[0].runs_backward))
            return
        request = replace(request, given_gradients=self._written_diffs.values)
        if (backward := backward_of(self.net, nodes, request, overwrites=False)) is None:
            return
        past = past or self._pass_from_blobs(fused_stage(self.net, nodes, (), request))
        self._fused_backward(past, backward, FusedStage(()))
