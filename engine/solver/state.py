"""Captures a solver's state in a snapshot, and restores it from one."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from ...backends.ir.expr import Shape
from ...errors import CupressoError
from ...formats.models.states import StoredState
from ...protos import caffe_pb2 as pb
from ..net.net import Net
from ..net.streamed_blob import StreamedBlob
from ..net.weights import copy_layers, layers_without_weights, stored_layers
from .early_stopping import EarlyStopping
from .loss_window import LossWindow
from .optimiser import Optimiser
from .snapshots import Snapshot, read_snapshot

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mark:
    """The data positions, schedule step and all-reduce count at the start of an iteration."""

    sources: list[pb.SourceProgress]
    current_step: int
    sums: int


@dataclass(frozen=True)
class SolverState:
    """All that one iteration leaves for the next. The train net is the first of `nets`."""

    nets: Sequence[Net]
    optimiser: Optimiser
    window: LossWindow
    watch: EarlyStopping | None

    def resume_state(self) -> pb.ResumeState:
        """Return the state that forward passes change. All ranks must call this together."""
        own = self.nets[0].progress().SerializeToString()
        return pb.ResumeState(
            solver_type=self.optimiser.rule.name,
            seed=self.nets[0].context.session.seed,
            losses=self.window.losses(),
            nets=[net.progress() for net in self.nets],
            other_ranks=map(
                pb.NetProgress.FromString, self.optimiser.process_group.gather(own)[1:]
            ),
        )

    def mark(self) -> Mark:
        """Return what `rewind` needs. This runs at each iteration, so it reads no device memory."""
        sources = [source.progress() for source in self.nets[0].sources]
        return Mark(sources, self.optimiser.schedule.current_step, self.optimiser.sums)

    def rewind(self, mark: Mark, passes: int) -> None:
        """Take back an iteration that has failed before its update."""
        self.nets[0].seek(pb.NetProgress(passes=passes, sources=mark.sources))
        self.optimiser.schedule.current_step = mark.current_step
        self.window.take_back()

    def rewind_tests(self, resume_state: pb.ResumeState) -> None:
        for net, progress in zip(self.nets[1:], resume_state.nets[1:], strict=True):
            net.seek(progress)

    def history(self) -> list[StreamedBlob]:
        parts = self.optimiser.arena.history_parts
        return [StreamedBlob(self.nets[0].backend, part) for part in parts]

    def capture(self, iteration: int, resume_state: pb.ResumeState, with_diffs: bool) -> Snapshot:
        net, optimiser = self.nets[0], self.optimiser
        resume = pb.ResumeState(best=self.watch.best if self.watch else None)
        resume.MergeFrom(resume_state)
        state = StoredState(iteration, "", optimiser.schedule.current_step, self.history(), resume)
        return Snapshot(state, stored_layers(net, with_diffs))

    def restore(self, path: str) -> int:
        """Restore the snapshot at `path`, and return its iteration."""
        snapshot, weights_path = read_snapshot(path)
        net, state, history = self.nets[0], snapshot.state, self.optimiser.arena.history_parts
        _check_history(path, state, self.optimiser.rule.name, [part.shape for part in history])
        loaded = copy_layers([net], snapshot.layers, weights_path)
        if missing := layers_without_weights(net, loaded):
            raise CupressoError(
                f"{weights_path}: there are no weights for {', '.join(missing)}. The file is "
                "damaged, or the net has changed; to train a changed net, use --weights."
            )
        for part, stored in zip(history, state.history, strict=True):
            net.backend.write(part, stored.data.reshape(part.shape))
        self.optimiser.schedule.current_step = state.current_step
        if self.watch:
            self.watch.best = self.watch.restore((state.resume or pb.ResumeState()).best)
            self.watch.stop_reason = None
        if state.resume is None:
            log.warning("%s holds no place in the data, so reading starts from the top.", path)
            return state.iteration
        net.context.session.reseed(state.resume.seed)
        self.window.restore(state.resume.losses)
        for each, progress in zip(self.nets, state.resume.nets, strict=False):
            each.seek(progress)
        rank, others = self.optimiser.process_group.rank, state.resume.other_ranks
        if 0 < rank <= len(others):
            net.seek(others[rank - 1])
        return state.iteration


def _check_history(path: str, state: StoredState, kind: str, shapes: Sequence[Shape]) -> None:
    remedy = "To start from its weights alone, use --weights."
    if state.resume is not None and state.resume.solver_type != kind:
        message = f"this is a state of {state.resume.solver_type}, but the solver is {kind}."
        raise CupressoError(f"{path}: {message} {remedy}")
    if len(state.history) != len(shapes):
        message = f"the history has {len(state.history)} entries, but {kind} on this net has"
        raise CupressoError(f"{path}: {message} {len(shapes)}. {remedy}")
    for index, (stored, shape) in enumerate(zip(state.history, shapes, strict=True)):
        if not stored.fits(shape):
            message = f"history {index} has shape {stored.data.shape}, but its parameter has"
            raise CupressoError(f"{path}: {message} {shape}. {remedy}")
