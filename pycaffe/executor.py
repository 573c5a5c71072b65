"""The executor as scripts see it: any blob can be read or written after any pass.

Passes run fused, and keep only what the script has been asking for. Any other blob is recomputed
when it is first read, from what its pass read at the time. Python layers and data layers never run
again, since what they gave is the input of a fused stage.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, groupby

import numpy as np

from cupresso.backends.ir.expr import Shape
from cupresso.backends.ir.program import Program
from cupresso.backends.ir.tensor import EVERYWHERE, Buffer
from cupresso.backends.plan import Workspace
from cupresso.backends.plan_cache import Shapes
from cupresso.engine.execution.executor import Compiled, Executor, Notes
from cupresso.engine.execution.recording import Recorder
from cupresso.engine.execution.stages import (
    Backward,
    FusedStage,
    HostStage,
    Request,
    Stage,
    backward_of,
    fused_stage,
)
from cupresso.engine.net.graph import Node, Value
from cupresso.engine.net.net import Net
from cupresso.layers.core.host import HostLayer
from cupresso.layers.core.python_blob import LiveBlob
from cupresso.layers.core.synced_memory import Array, SyncedMemory
from cupresso.layers.data.dummy_data import DummyData, OverwrittenConstant

from .habits import Habits
from .history import Backup, History, PastPass
from .replay import Dependencies, Replayer, ReplayStage

Callback = Callable[[int], object]

_NOW = PastPass(0)  # It has no backups, and so sees each buffer as it is.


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


class ScriptExecutor(Executor):
    """Callbacks get the number of each layer.

    Attributes:
        has_constant_weights: No solver trains this net, so its weights may be folded and packed.
    """

    recomputes = True

    def __init__(self, net: Net, workspace: Workspace | None = None) -> None:
        super().__init__(net, workspace)
        self.before_forward: list[Callback] = []
        self.after_forward: list[Callback] = []
        self.before_backward: list[Callback] = []
        self.after_backward: list[Callback] = []
        self.has_constant_weights = False
        self._unwatched_request: Request | None = None
        self._lock = threading.RLock()
        self._habits, self._history, self._replayer = Habits(), History(), Replayer()
        self._serials = count()
        # For data and for diffs: each layer's latest pass, and what layers write to each memory.
        self._passes: tuple[list[PastPass | None], ...] = tuple(
            [None] * len(net.nodes) for _ in range(2)
        )
        self._writes = defaultdict[SyncedMemory, list[tuple[int, Value]]](list)
        self._paused: dict[Node, PastPass] = {}  # whose workspace still holds its forward pass
        self._free_diffs: dict[str, Value] = {}  # which no backward pass sets before it reads them
        self._seen_diffs: dict[Value, Array] = {}
        self._given_gradients = frozenset[Value]()
        self._requests: dict[tuple[object, ...], Request] = {}
        self._whole_request: Request | None = None
        self._is_step = False
        for node in net.nodes:
            for top in node.tops:
                blob = self.blobs[top.name]
                if not node.is_fed and top.origin is top:
                    self._writes[blob.data_memory].append((node.number, top))
                if top.gets_gradient and top.reader is not None:
                    self._writes[blob.diff_memory].append((top.reader, top))
                elif node.runs_backward or top.loss_weight:
                    self._free_diffs[top.name] = top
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
            self._note_written_diffs()
            request = self._adapted(Request(layers, layers))
            nodes = self.net.nodes[layers.start : layers.stop]
            for past, group in groupby(reversed(nodes), lambda x: self._passes[0][x.number]):
                members = list(group)[::-1]
                is_whole = past is not None and not self._has_callbacks
                for part in [members] if is_whole else [[node] for node in reversed(members)]:
                    self._call(self.before_backward, part)
                    self._backward_of(part, past, request)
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
            if is_diff and (free := self._free_diffs.get(name)):
                if free.loss_weight and past is None:
                    self.fill_loss_weight(free, blob.plain_shape)
                if free not in self._given_gradients and free not in self._seen_diffs:
                    self._seen_diffs[free] = memory.copy(blob.plain_shape)
            return memory.array(blob.plain_shape)

    def recompute_all(self) -> None:
        """Call this before the layers get other parameters, which no earlier pass has read."""
        for blob in self.blobs.values():
            self._refresh(blob.data_memory, is_diff=False)
            self._refresh(blob.diff_memory, is_diff=True)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """For steps whose blobs the script cannot see, since another step follows them."""
        self._note_written_diffs()
        has_code = self._has_callbacks or self.net.has_host_layers
        if has_code or self._given_gradients or self._always_kept:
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
        if self._seen_diffs:
            self._note_written_diffs()

    def _run(self, key: tuple[object, ...], make: Callable[..., Request], is_step: bool) -> None:
        habits = self._habits
        whole = *key, habits.keep, habits.keep_gradients, self._given_gradients, self._has_callbacks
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
            given_gradients=self._given_gradients,
            cuts=self.layers if self._has_callbacks else request.cuts,
            pauses=self._has_callbacks,
        )

    def _end_pass(self) -> None:
        for value, is_diff in self._habits.held:
            self._refresh_all([value], is_diff)
        for value in self._seen_diffs:
            blob = self.blobs[value.name]
            self._seen_diffs[value] = blob.diff_memory.copy(blob.plain_shape)

    def _note_written_diffs(self) -> None:
        for value, seen in list(self._seen_diffs.items()):
            memory = self.blobs[value.name].diff_memory
            shape = self.blobs[value.name].plain_shape
            is_same = np.array_equal(memory.copy(seen.shape), seen, equal_nan=True)
            if not is_same or (shape != seen.shape and not value.loss_weight):
                self._given_gradients |= {value}
            if value in self._given_gradients or not memory.is_held:
                del self._seen_diffs[value]

    def _call(self, callbacks: Sequence[Callback], nodes: Sequence[Node]) -> None:
        for callback in callbacks:
            callback(nodes[0].number)
        if callbacks:
            self._note_written_diffs()

    def _stage_forward(self, stage: Stage) -> Compiled | HostStage:
        if not self.recomputes:
            return super()._stage_forward(stage)
        self._call(self.before_forward, stage.nodes)
        done: Compiled | HostStage
        if isinstance(stage, HostStage):
            self._refresh_all(stage.node.bottoms, is_diff=False)
            done = super()._stage_forward(stage)
            self._passes[0][stage.node.number] = PastPass(next(self._serials))
        else:
            done = self._fused_forward(stage)
        for name, constant in self._constants.items():
            if any(top.name == name for node in stage.nodes if node.bottoms for top in node.tops):
                constant.note_result()
        if self._has_callbacks:
            self._end_pass()
            self._call(self.after_forward, stage.nodes)
        return done

    def _fused_forward(self, stage: FusedStage) -> Compiled:
        self._refresh_all(stage.inputs, is_diff=False)
        # A step overwrites every blob, and what remembers the old ones would need a backup.
        self._forget(self.net.nodes if self._is_step else stage.nodes, self._is_step)
        self._is_step = False
        compiled = self._load(stage)
        segments = compiled.plan.before_pause()
        backups = {x: self._history.back_up(x) for x in compiled.extra.overwritten}
        self._launch(segments)
        self._publish(compiled)
        self._remember(compiled, backups)
        return compiled

    def _generate(self, node: Node, compiled: Compiled) -> None:
        for top in node.tops:
            if top.name in self._constants:
                self._constants[top.name].restore()
            self.blobs[top.name].data_memory.send(self.net.backend, compiled.data[top])
        super()._generate(node, compiled)

    def _forget(self, nodes: Sequence[Node], is_step: bool) -> None:
        start, stop = nodes[0].number, nodes[-1].number + 1
        if is_step:
            self._passes[1][:] = [None] * len(nodes)
            # What a Python data layer has just given stays.
            self._passes[0][:] = [x if x and not x.compiled else None for x in self._passes[0]]
            self._paused.clear()
        else:
            self._passes[0][start:stop] = [None] * len(nodes)
            self._paused.pop(nodes[0], None)

    def _remember(self, compiled: Compiled, backups: dict[Buffer, Backup]) -> None:
        stage, found = compiled.stage, compiled.extra
        watched = found.forward if stage.pauses else found.both
        past = PastPass(next(self._serials), compiled, watched, stage.kept, None, backups)
        self._enter(past)
        self._passes[0][stage.nodes[0].number : stage.nodes[-1].number + 1] = [past] * len(
            stage.nodes
        )
        if stage.pauses:
            self._paused[stage.nodes[0]] = past
        elif stage.backward:
            self._remember_backward(PastPass(past.serial, compiled, {}, (), past, backups))

    def _remember_backward(self, past: PastPass) -> None:
        assert past.compiled and past.compiled.stage.backward
        backward = past.compiled.stage.backward
        past.kept = backward.kept
        for node in backward.nodes:
            self._passes[1][node.number] = past

    def _enter(self, past: PastPass) -> None:
        assert past.compiled
        self._history.add(past)
        # A script may write to the arrays that it holds at any time, so those are backed up now.
        for buffer in past.watched:
            if buffer.guests:
                buffer.before_use()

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
        request = replace(request, given_gradients=self._given_gradients)
        if (backward := backward_of(self.net, nodes, request, overwrites=False)) is None:
            return
        if past is None:  # With no forward pass before it, a layer reads its bottoms as they are.
            compiled = self.compile(fused_stage(self.net, nodes, (), request))
            self._make_room(compiled)
            self._refresh_all(compiled.stage.inputs, is_diff=False)
            self._send(compiled.inputs)
            past = PastPass(next(self._serials), compiled, compiled.extra.forward)
            self._enter(past)
        self._fused_backward(past, backward, FusedStage(()))

    def _host_backward(self, stage: HostStage) -> None:
        if stage.runs_backward:
            self._refresh_all([*stage.node.bottoms, *stage.node.tops], is_diff=False)
            self._refresh_all(stage.node.tops, is_diff=True)
            super()._host_backward(stage)
            self._passes[1][stage.node.number] = PastPass(next(self._serials))

    def _fused_backward(self, past: PastPass, backward: Backward, ending: FusedStage) -> None:
        """Resume the paused plan if that is still right. Else run the forward pass again first."""
        compiled = past.compiled
        assert compiled
        stage, planned = compiled.stage, compiled.stage.backward
        edited = self._edited(past, backward.nodes)
        self._refresh_all(backward.given, is_diff=True)
        for node in backward.nodes:
            self._passes[1][node.number] = None
        can_resume = (
            self._paused.get(stage.nodes[0]) is past
            and not edited
            and planned is not None
            and replace(planned, observed=backward.observed) == backward
            and (stage.then is ending.then)
            and compiled.plan.backend is self.net.backend
            and not past.has_changed(compiled.plan.read_after_pause, self.net.backend)
        )
        if can_resume:
            self._backward(compiled)
        else:
            replay = _replay_of(stage, backward, edited, is_last=ending.is_last, then=ending.then)
            compiled = self._replay(replay, past, None)
        again = PastPass(next(self._serials), compiled, compiled.extra.both, (), past)
        self._enter(again)
        self._remember_backward(again)

    def _edited(self, past: PastPass, nodes: Iterable[Node]) -> frozenset[Value]:
        """Return the values of these layers that are no longer as the pass has left them."""
        compiled = past.compiled
        assert compiled
        stage, backend = compiled.stage, self.net.backend
        known, edited = {*past.kept, *(value.origin for value in stage.inputs)}, set()
        for value in (x for node in nodes for x in (*node.bottoms, *node.tops)):
            origin = value.origin
            is_own = origin in compiled.shapes and origin not in known
            if origin not in known and (
                not is_own or self._passes[0][origin.writer] in (past, None)
            ):
                continue
            blob, tensor = self.blobs[value.name], self.storage(value, compiled.shapes[value])
            if blob.plain_shape != tensor.shape:
                continue
            latest = self._latest(blob.data_memory, is_diff=False)
            if latest is None or latest[1] is origin:
                self._refresh(blob.data_memory, is_diff=False)
                tensor.buffer.reserve(tensor.size)
                blob.data_memory.send(backend, tensor)
            if is_own or past.has_changed([tensor.buffer], backend):
                edited.add(origin)
        return frozenset(edited)

    def _latest(self, memory: SyncedMemory, is_diff: bool) -> tuple[PastPass, Value] | None:
        """Return the pass that has written to `memory` last, and the value that it wrote."""
        passes, latest = self._passes[is_diff], None
        for number, value in reversed(self._writes[memory]) if is_diff else self._writes[memory]:
            past = passes[number]
            if past is not None and (latest is None or past.serial >= latest[0].serial):
                latest = past, value
        return latest

    def _refresh_all(self, values: Iterable[Value], is_diff: bool) -> None:
        for value in values:
            blob = self.blobs[value.name]
            self._refresh(blob.diff_memory if is_diff else blob.data_memory, is_diff)

    def _refresh(self, memory: SyncedMemory, is_diff: bool) -> PastPass | None:
        """Recompute `memory` if the pass that wrote it last has not kept it. Return that pass."""
        if (latest := self._latest(memory, is_diff)) is None:
            return None
        past, value = latest
        if past.compiled is None or value in past.kept:
            return past
        stage, wanted = past.compiled.stage, [value]
        if past.was_replayed:  # A script that reads a second blob is likely to read them all.
            wanted = self._not_kept(past, is_diff)
        if is_diff:
            assert stage.backward and past.forward
            backward = replace(stage.backward, stored=tuple(wanted), observed=(), overwrites=False)
            edited = stage.edited if isinstance(stage, ReplayStage) else frozenset()
            self._replay(
                _replay_of(stage, backward, edited, replays_backward=True), past.forward, past
            )
        else:
            compiled = self._replay(_replay_of(stage, None, stored=tuple(wanted)), past, None)
            past.watched = {**past.watched, **{x.buffer: EVERYWHERE for _, x in compiled.results}}
            self._history.add(past)
        past.kept, past.was_replayed = {*past.kept, *wanted}, True
        return past

    def _not_kept(self, past: PastPass, is_diff: bool) -> list[Value]:
        blobs = self.blobs.values()
        memories = dict.fromkeys(x.diff_memory if is_diff else x.data_memory for x in blobs)
        found = filter(None, (self._latest(memory, is_diff) for memory in memories))
        return [value for writer, value in found if writer is past and value not in past.kept]

    def _replay(self, stage: ReplayStage, past: PastPass, backward: PastPass | None) -> Compiled:
        assert past.compiled
        self.follow_net()
        compiled = self.compile(stage, past.compiled.given_shapes)
        self._make_room(compiled)
        if backward is None:
            self._send(compiled.given)
        for each, stand_ins in zip((past, backward), compiled.extra.stand_ins, strict=True):
            for buffer, stand_in in stand_ins.items():
                memory = (each or _NOW).memory_then(buffer, self.net.backend)
                stand_in.size = memory.size
                stand_in.set_memory(memory, self.net.backend)
        self._launch(compiled.plan.segments())
        self._written(compiled.results)
        self._written(compiled.gradients)
        return compiled

    def _record(self, stage: FusedStage, ops: Program, shapes: Shapes) -> Notes:
        if isinstance(stage, ReplayStage):
            return self._replayer.record(self, stage, ops, shapes)
        return super()._record(stage, ops, shapes)

    def _notes(self, stage: FusedStage, recorder: Recorder, shapes: Shapes) -> Notes:
        kept = [self.storage_of(recorder, value, is_diff=False) for value in stage.kept]
        return replace(
            super()._notes(stage, recorder, shapes), extra=Dependencies.of(recorder, kept)
        )


def _replay_of(
    stage: FusedStage,
    backward: Backward | None,
    edited: frozenset[Value] = frozenset(),
    **options: object,
) -> ReplayStage:
    return ReplayStage(stage.nodes, stage.inputs, backward=backward, edited=edited, **options)  # type: ignore[arg-type]
