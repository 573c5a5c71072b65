"""An executor that remembers its passes, and so can recompute whatever they have not kept.

Python layers and data layers never run again, since what they gave is the input of a fused stage.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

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
)
from cupresso.engine.net.graph import Node, Value
from cupresso.engine.net.net import Net
from cupresso.layers.core.synced_memory import SyncedMemory

from .history import Backup, History, PastPass
from .replay import Dependencies, Replayer, ReplayStage

_NOW = PastPass(0)  # It has no backups, and so sees each buffer as it is.


class RecomputingExecutor(Executor):
    recomputes = True

    def __init__(self, net: Net, workspace: Workspace | None = None) -> None:
        super().__init__(net, workspace)
        self._history, self._replayer = History(), Replayer()
        self._serials = count()
        # Each layer's latest forward pass, and its latest backward pass.
        self._passes: list[list[PastPass | None]] = [[None] * len(net.nodes) for _ in range(2)]
        self._paused: dict[Node, PastPass] = {}  # whose workspace still holds its forward pass
        # For each blob's data and diff, the layers that write to it and what they write.
        self._writes = defaultdict[SyncedMemory, list[tuple[int, Value]]](list)
        for node in net.nodes:
            for top in node.tops:
                blob = self.blobs[top.name]
                if not node.is_fed and top.origin is top:
                    self._writes[blob.data_memory].append((node.number, top))
                if top.gets_gradient and top.reader is not None:
                    self._writes[blob.diff_memory].append((top.reader, top))

    def recompute_all(self) -> None:
        """Call this before the layers get other parameters, which no earlier pass has read."""
        for blob in self.blobs.values():
            self._refresh(blob.data_memory, is_diff=False)
            self._refresh(blob.diff_memory, is_diff=True)

    def _host_forward(self, stage: HostStage) -> None:
        self._refresh_all(stage.node.bottoms, is_diff=False)
        super()._host_forward(stage)
        self._passes[0][stage.node.number] = PastPass(next(self._serials))

    def _fused_forward(self, stage: FusedStage, is_step: bool) -> Compiled:
        self._refresh_all(stage.inputs, is_diff=False)
        # A step overwrites every blob, and what remembers the old ones would need a backup.
        self._forget(self.net.nodes if is_step else stage.nodes, is_step)
        compiled = self._load(stage)
        segments = compiled.plan.before_pause()
        backups = {x: self._history.back_up(x) for x in compiled.extra.overwritten}
        self._launch(segments)
        self._publish(compiled)
        self._remember(compiled, backups)
        return compiled

    def _pass_from_blobs(self, stage: FusedStage) -> PastPass:
        """Return a stand-in for a forward pass that never ran. It reads the bottoms as they are."""
        compiled = self.compile(stage)
        self._make_room(compiled)
        self._refresh_all(stage.inputs, is_diff=False)
        self._send(compiled.inputs)
        past = PastPass(next(self._serials), compiled, compiled.extra.forward)
        self._enter(past)
        return past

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
