"""The training loop, in Caffe's order and with its log."""

import logging
import math
import time
from collections.abc import Sequence

from ..backends.backend import Backend
from ..backends.expr import Shape
from ..errors import CupressoError
from ..formats.blobs import StoredBlob
from ..formats.states import StoredState
from ..layers.context import Run
from ..protos import caffe_pb2 as pb
from ..protos.fields import given_fields
from ..protos.prototxt import Parsed
from .evaluation import Scores, describe
from .log import progress_bar
from .loss_window import LossWindow
from .net import Net
from .optimiser import Optimiser
from .replay import Finished
from .signals import Requests
from .snapshots import Snapshot, SnapshotWriter, read_snapshot
from .solver_nets import build_test_nets, build_train_net
from .trainers import FusedTrainer, LiveTrainer
from .weights import copy_layers, layers_without_weights, load_weights, share_weights, stored_layers

log = logging.getLogger(__name__)

# With no display to wait for, a run that has gone wrong still ends this many iterations later.
_FAULT_INTERVAL = 50
_LEAST = {"iter_size": 1, "average_loss": 1, "max_iter": 0, "display": 0, "snapshot": 0}


class Solver:
    def __init__(
        self,
        source: Parsed[pb.SolverParameter],
        backend: Backend,
        path: str | None = None,
        keeps_blobs: bool = False,
    ) -> None:
        self.spec = spec = source.message
        _check_settings(source)
        self.run = Run(backend, spec.random_seed if spec.random_seed >= 0 else None)
        self.net = build_train_net(source, self.run)
        self.test_nets = build_test_nets(source, self.run)
        for net in self.test_nets:
            share_weights(net, self.net)
        self.optimiser = Optimiser(source, self.net)
        self.iteration = 0
        self.requests = Requests()
        self.scores: list[Scores] = []  # of the latest test, for each test net
        self.window = LossWindow(self.run, spec.average_loss)
        self._snapshots = SnapshotWriter(source, path)
        self._saved_at: int | None = None

        for net in self._nets:
            net.fill()
        if paths := ",".join(spec.weights):
            log.info("Finetuning from %s", paths)
            load_weights(self._nets, paths)
        kind = LiveTrainer if keeps_blobs or self.net.has_host_layers else FusedTrainer
        self.trainer = kind(self._nets, self.optimiser, self.window)
        self._lap = (time.perf_counter(), 0)
        log.info("Solver scaffolding done.")

    def solve(self) -> None:
        spec = self.spec
        if spec.snapshot or spec.snapshot_after_train:
            self.prepare_snapshots()
        log.info("Solving %s", self.net.name)
        log.info("Learning Rate Policy: %s", spec.lr_policy)
        self._lap = (time.perf_counter(), self.iteration)
        with progress_bar(spec.max_iter, min(self.iteration, spec.max_iter)) as bar:
            while self.iteration < spec.max_iter and not self.requests.stop:
                self.step()
                bar.update(1)
        self.run.faults.check()
        if spec.snapshot_after_train and self._saved_at != self.iteration:
            self.snapshot()
        if self.requests.stop:
            log.info("Optimization stopped early.")
            return
        if self._is_due(spec.display):
            self.window.begin(self.iteration)
            self.trainer.measure()
            self.run.faults.check()
            log.info("Iteration %d, loss = %g", self.iteration, self.window.mean())
        if self._is_due(spec.test_interval):
            self.test_all()
        log.info("Optimization Done.")

    def step(self) -> None:
        """One iteration, with any test before it and any snapshot after it."""
        spec = self.spec
        tests = self._is_due(spec.test_interval) and (self.iteration or spec.test_initialization)
        if tests and not self.test_all():
            return
        self.window.begin(self.iteration)
        finished = self.trainer.iterate(self.iteration)
        if self._is_due(spec.display):
            self._display(finished)
        elif self._is_due(_FAULT_INTERVAL):
            self.run.faults.check()
        self.optimiser.log_update(self.iteration, self._is_due(spec.display))
        self.iteration += 1
        if self._is_due(spec.snapshot) or self.requests.snapshot:
            self.requests.snapshot = False
            self.snapshot()

    def test_all(self) -> bool:
        """Returns whether it finished, which a request to stop prevents."""
        self.run.faults.check()
        before = [net.progress() for net in self.test_nets]
        self.scores = []
        for number, tester in enumerate(self.trainer.testers):
            log.info("Iteration %d, Testing net (#%d)", self.iteration, number)
            scores = Scores()
            for _ in range(self.spec.test_iter[number]):
                if self.requests.stop:
                    log.info("Test interrupted.")
                    # A resumed run repeats this test, and must find the same batches.
                    for net, progress in zip(self.test_nets, before, strict=True):
                        net.seek(progress)
                    return False
                scores.add(tester.run())
            if self.spec.test_compute_loss:
                log.info("Test loss: %g", scores.loss)
            for index, line in enumerate(describe(scores.means)):
                log.info("    Test net output #%d: %s", index, line)
            self.scores.append(scores)
        return True

    def prepare_snapshots(self) -> None:
        """Makes their folder, and raises if they could not be written."""
        names = [layer.name for layer in self.net.layers if layer.blobs]
        self._snapshots.try_out(names, self.spec.max_iter)

    def snapshot(self) -> str:
        """Returns the path of the solver state."""
        self.run.faults.check()
        resume = pb.ResumeState(
            solver_type=self.optimiser.rule.name,
            seed=self.run.seed,
            losses=self.window.losses(),
            nets=[net.progress() for net in self._nets],
        )
        history = [StoredBlob(self.run.backend.read(t)) for t in self.optimiser.arena.history_parts]
        state = StoredState(
            self.iteration, "", self.optimiser.schedule.current_step, history, resume
        )
        layers = stored_layers(self.net, self.spec.snapshot_diff)
        path = self._snapshots.write(self.net.name, Snapshot(state, layers))
        self._saved_at = self.iteration
        return path

    def restore(self, path: str) -> None:
        snapshot, weights_path = read_snapshot(path)
        state, history = snapshot.state, self.optimiser.arena.history_parts
        _check_history(path, state, self.optimiser.rule.name, [part.shape for part in history])
        loaded = copy_layers([self.net], snapshot.layers, weights_path)
        if missing := layers_without_weights(self.net, loaded):
            raise CupressoError(
                f"{weights_path}: there are no weights for {', '.join(missing)}. The file is "
                "damaged, or the net has changed; to train a changed net, use --weights."
            )
        for part, stored in zip(history, state.history, strict=True):
            self.run.backend.write(part, stored.data.reshape(part.shape))
        self.iteration, self.optimiser.schedule.current_step = state.iteration, state.current_step
        # Saving this state again would only push the one that was just read aside.
        self._saved_at = (
            self.iteration if self._snapshots.would_write(self.iteration, path) else None
        )
        if state.resume is None:
            log.warning("%s holds no place in the data, so reading starts from the top.", path)
            return
        self.run.reseed(state.resume.seed)
        self.window.restore(state.resume.losses)
        for net, progress in zip(self._nets, state.resume.nets, strict=False):
            net.seek(progress)

    @property
    def _nets(self) -> list[Net]:
        return [self.net, *self.test_nets]

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.iteration % interval == 0

    def _display(self, finished: Finished) -> None:
        self.run.faults.check()
        (then, since), now = self._lap, time.perf_counter()
        self._lap = (now, self.iteration)
        log.info(
            "Iteration %d (%g iter/s, %gs/%d iters), loss = %g",
            self.iteration,
            (self.iteration - since) / (now - then),
            now - then,
            self.spec.display,
            self.window.mean(),
        )
        for index, line in enumerate(describe(finished.outputs())):
            log.info("    Train net output #%d: %s", index, line)


def _check_settings(source: Parsed[pb.SolverParameter]) -> None:
    for name, least in _LEAST.items():
        if (value := getattr(source.message, name)) < least:
            message = f"{name} is {value}, but must be at least {least}."
            raise CupressoError(f"{source.place.child(name)}: {message}")
    for name, value in given_fields(source.message).items():
        # An infinite limit is a common way to turn clipping off.
        if isinstance(value, float) and not math.isfinite(value) and name != "clip_gradients":
            raise CupressoError(
                f"{source.place.child(name)}: {name} is {value}, but must be finite."
            )
    for index, batches in enumerate(source.message.test_iter):
        if batches < 0:
            message = f"test_iter is {batches}, but must be at least 0."
            raise CupressoError(f"{source.place.child('test_iter', index)}: {message}")
    for name in ("base_lr", "max_iter"):
        if name not in given_fields(source.message):
            log.warning("%s: %s is not set, so nothing is learnt.", source.place, name)
    if source.message.debug_info:
        log.warning("%s: debug_info has no effect.", source.place.child("debug_info"))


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
