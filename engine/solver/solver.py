"""The training loop, in Caffe's order and with its log."""

import secrets
import time
from typing import NoReturn

from ...backends.backend import Backend
from ...backends.ir.precision import Precision
from ...backends.plan import Workspace
from ...errors import CupressoError, Diverged
from ...layers.core.context import Session, Shard
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import Parsed
from ..distributed.process_group import ProcessGroup, RankFailed
from ..execution.devices import usable_precision
from ..execution.evaluation import Scores, describe
from ..execution.executor import Executor
from ..log import get_logger, progress_bar
from ..net.net import Net
from ..net.weights import load_weights, share_weights, stored_layers
from ..signals import Requests
from .divergence import check_weights
from .early_stopping import EarlyStopping
from .loss_window import LossWindow
from .mean_precision import detection_summaries
from .metrics import MetricsWriter
from .nets import build_test_nets, build_train_net
from .optimiser import Optimiser
from .settings import check_settings
from .snapshots import Snapshot, SnapshotWriter
from .state import Mark, SolverState
from .trainer import Trainer
from .whitening import whiten

log = get_logger(__name__)

# The error flag is checked this often. On a GPU that would mean waiting, so there the check is left
# to the displays, if there are any.
_ERROR_CHECK_INTERVAL = 50


class Solver:
    """`executor_class` runs its nets. pycaffe gives one that lets a script see every blob."""

    def __init__(
        self,
        source: Parsed[pb.SolverParameter],
        backend: Backend,
        path: str | None = None,
        process_group: ProcessGroup | None = None,
        executor_class: type[Executor] = Executor,
    ) -> None:
        self.spec = spec = source.message
        check_settings(source)
        self.process_group = process_group = process_group or ProcessGroup()
        seed = process_group.broadcast(
            spec.random_seed if spec.random_seed >= 0 else secrets.randbits(32)
        )
        precision = Precision[spec.ComputePrecision.Name(spec.precision)]
        self.session = Session(backend, seed, process_group.rank, precision)
        if usable_precision(backend, precision) is Precision.BF16:
            log.info("Computing in bf16. Weights, sums and snapshots stay float32.")
        self.net = build_train_net(
            source, self.session, Shard(process_group.rank, process_group.size)
        )
        self.test_nets = build_test_nets(source, self.session)
        for net in self.test_nets:
            share_weights(net, self.net)
        self.optimiser = Optimiser(source, self.net, process_group)
        self.iteration = 0
        self.requests = Requests()
        self._is_stopping = False  # as all ranks have agreed
        self.metrics: list[MetricsWriter] = []
        self.scores: list[Scores] = []  # of the latest test, for each test net
        self.window = LossWindow(self.session, spec.average_loss)
        self.watch = EarlyStopping(source, self.test_nets) if spec.HasField("watch") else None
        self._state = SolverState(self._nets, self.optimiser, self.window, self.watch)
        self._snapshots = SnapshotWriter(source, path)
        self._saved_at: int | None = None
        self._is_prepared = False
        self._best_on_disk: pb.WatchedValue | None = None

        for net in self._nets:
            net.fill()
        if paths := ",".join(spec.weights):
            log.info("Finetuning from %s", paths)
        loaded = load_weights(self._nets, paths) if paths else set()
        whiten(self.net, loaded, lambda: build_train_net(source, Session(backend, seed)))
        process_group.connect(backend)
        if process_group.size > 1:
            for blob in self.net.host_parameters:  # A Python layer may have drawn its own.
                backend.write(blob.data, process_group.broadcast(backend.read(blob.data)))
        workspace = Workspace(backend)
        self.executor, *self.testers = (executor_class(net, workspace) for net in self._nets)
        for tester in self.testers:
            tester.debug_info = spec.debug_info
        if self.net.debug_info and not spec.debug_info:
            place = self.net.place.child("debug_info")
            log.warning("%s: for a training, set debug_info in the solver.", place)
        self.trainer = Trainer(self.executor, self.optimiser, self.window)
        self._lap = (time.perf_counter(), 0)
        self._start = (0, 0)  # the iteration and the train net's pass at which `solve` started
        log.info("Solver scaffolding done.")

    def solve(self) -> None:
        spec = self.spec
        if self._takes_snapshots:
            self.prepare_snapshots()
            check_weights(self.net, self.iteration)
        log.info("Solving %s", self.net.name)
        log.info("Learning Rate Policy: %s", spec.lr_policy)
        self._lap = (time.perf_counter(), self.iteration)
        self._is_stopping = self.process_group.sync_signals(self.requests).stop
        self._start = self.iteration, self.net.progress().passes
        with progress_bar(spec.max_iter, min(self.iteration, spec.max_iter)) as bar:
            while self.iteration < spec.max_iter and not self._is_stopping:
                if not self._test_if_due(is_solving=True):
                    break
                self._iterate(is_solving=True)
                bar.update(1)
        self.check()
        check_weights(self.net, self.iteration)
        if spec.snapshot_after_train and self._saved_at != self.iteration:
            self.snapshot()
        if self.process_group.sync_signals(self.requests).stop:
            log.info("Optimization stopped early.")
            return
        if self.iteration >= spec.max_iter:
            self._report_the_end()
        log.info("Optimization Done.")

    def step(self) -> None:
        """Run one iteration, with any test before it and any snapshot after it.

        Neither `max_iter` nor `watch` stops it.
        """
        if self._test_if_due(is_solving=False):
            self._iterate(is_solving=False)

    def check(self) -> None:
        """Raise or log what the kernels have found since the last call. This waits for a GPU."""
        self.session.error_flag.check()
        self.window.warn_if_not_finite()

    def prepare_snapshots(self) -> None:
        """Create the snapshots' folder, and raise an error if they could not be written."""
        if self.process_group.rank == 0 and not self._is_prepared:
            layers = stored_layers(self.net, self.spec.snapshot_diff)
            self._snapshots.check_writable(layers, self._state.history(), self.spec.max_iter)
            self._is_prepared = True

    def snapshot(self) -> str:
        """Write a snapshot. On rank 0, return the path of the solver state."""
        self.check()
        # This waits until every rank has passed its check.
        resume_state = self._state.resume_state()
        path = (
            ""
            if self.process_group.rank
            else self._snapshots.write(self.net.name, self._capture(resume_state))
        )
        self._saved_at = self.iteration
        return path

    def close(self) -> None:
        """Close the data layers' files, which Windows cannot remove while they are open."""
        for net in self._nets:
            for source in net.sources:
                source.close()

    def newest_state(self) -> str | None:
        return self.process_group.broadcast(
            None if self.process_group.rank else self._snapshots.newest_state()
        )

    def restore(self, path: str) -> None:
        self.iteration = self._state.restore(path)
        # Saving this state again would only push the one that was just read aside.
        is_saved = self._snapshots.would_write(self.iteration, path)
        self._saved_at = self.iteration if self.process_group.broadcast(is_saved) else None
        if self.watch and self.process_group.rank == 0:
            self._take_over_best(self.watch)

    @property
    def _nets(self) -> list[Net]:
        return [self.net, *self.test_nets]

    @property
    def _takes_snapshots(self) -> bool:
        return bool(self.spec.snapshot or self.spec.snapshot_after_train or self.watch)

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.iteration % interval == 0

    def _iterate(self, is_solving: bool) -> None:
        spec = self.spec
        mark = self._state.mark() if is_solving else None
        self.window.begin(self.iteration)
        is_displayed = self._is_due(spec.display)
        self.executor.debug_info = is_displayed and spec.debug_info
        try:
            self.trainer.iterate(self.iteration)
        except CupressoError as error:
            # After the all-reduce, the other ranks have gone on to their update.
            if mark is None or mark.sums != self.optimiser.sums:
                raise
            self._end_failed_iteration(error, mark)
        if is_displayed:
            self._display()
        elif self._is_due(_ERROR_CHECK_INTERVAL) and not (
            spec.display and self.session.backend.has_device_memory
        ):
            self.check()
        self.optimiser.log_update(self.iteration, is_displayed)
        self.iteration += 1
        asked = self.process_group.sync_signals(self.requests)
        self._is_stopping = asked.stop
        if self._is_due(spec.snapshot) or asked.snapshot:
            self.requests.snapshot = False
            self.snapshot()

    def _test_if_due(self, is_solving: bool) -> bool:
        """Run the tests if they are due, and return whether training continues."""
        spec = self.spec
        if not (self._is_due(spec.test_interval) and (self.iteration or spec.test_initialization)):
            return True
        self.check()
        resume_state = self._state.resume_state()
        try:
            goes_on = self.process_group.rank == 0 and self._test(resume_state)
        except CupressoError as error:
            if is_solving and not isinstance(error, Diverged):
                self._save_progress(resume_state)
            raise
        if goes_on and is_solving and self.watch and self.watch.stop_reason:
            log.info("Stopping: %s.", self.watch.stop_reason)
            goes_on = False
        if self.process_group.broadcast(goes_on):
            return True
        # A resumed run repeats this test, and must find the same batches.
        self._state.rewind_tests(resume_state)
        return False

    def _end_failed_iteration(self, error: CupressoError, mark: Mark) -> NoReturn:
        """Save the run as it was before this iteration. All ranks arrive here together."""
        self.check()  # After an earlier error, the weights are not this iteration's.
        is_own = not isinstance(error, RankFailed)
        if is_own:
            self.process_group.any_failed(True)
        iteration, passes = self._start
        self._state.rewind(mark, passes + (self.iteration - iteration) * self.spec.iter_size)
        self._save_progress(self._state.resume_state())
        # The first rank to raise ends them all, so they wait here, and each tells the cause.
        causes = self.process_group.gather(str(error) if is_own else "")
        raise error if is_own else CupressoError(max(causes))

    def _save_progress(self, resume_state: pb.ResumeState) -> None:
        """Take a snapshot before an error ends the run, unless nothing has been learnt since."""
        is_new = self.iteration not in (self._start[0], self._saved_at)
        if is_new and self._takes_snapshots and self.process_group.rank == 0:
            try:
                self._snapshots.write(self.net.name, self._capture(resume_state))
            except CupressoError as error:
                log.warning("No snapshot could be taken: %s", error)

    def _report_the_end(self) -> None:
        resume_state = self._state.resume_state()
        if self._is_due(self.spec.display):
            self.window.begin(self.iteration)
            self.trainer.measure()
            self.check()
            log.info("Iteration %d, loss = %g", self.iteration, self.window.mean())
            for writer in self.metrics:
                writer.write("train", self.iteration, (), loss=self.window.mean())
        if self._is_due(self.spec.test_interval) and self.process_group.rank == 0:
            self._test(resume_state)

    def _test(self, resume_state: pb.ResumeState) -> bool:
        """Run the tests, and return whether they finished before any request to stop.

        A best snapshot resumes from `resume_state`, the start of this iteration.
        """
        self.check()
        check_weights(self.net, self.iteration)
        self.scores = []
        for number, tester in enumerate(self.testers):
            log.info("Iteration %d, Testing net (#%d)", self.iteration, number)
            scores = Scores(detection_summaries(tester.net, self.spec))
            for _ in range(self.spec.test_iter[number]):
                if self.requests.stop:
                    log.info("Test interrupted.")
                    return False
                tester.run(tester.forward_pass)
                scores.add(tester)
            if self.spec.test_compute_loss:
                log.info("Test loss: %g", scores.loss)
            for index, line in enumerate(describe(scores.means)):
                log.info("    Test net output #%d: %s", index, line)
            self.scores.append(scores)
            for writer in self.metrics:
                writer.write("test", self.iteration, scores.means, net=number, loss=scores.loss)
        if self.watch:
            seen = self.watch.update(self.iteration, self.scores)
            if self.watch.beats(seen, self._best_on_disk):
                resume_state.own.CopyFrom(seen)
                self._snapshots.write_best(self.net.name, self._capture(resume_state))
                self._best_on_disk = seen
        return True

    def _take_over_best(self, watch: EarlyStopping) -> None:
        """Adopt the best snapshot on disk, which may be later and better than the resumed state."""
        resume = self._snapshots.read_best()
        is_same_run = resume is not None and resume.seed == self.session.seed
        self._best_on_disk = watch.restore(resume.own) if resume and is_same_run else None
        self._snapshots.own_best(self._best_on_disk is not None)
        if watch.best and watch.beats(watch.best, self._best_on_disk):
            log.warning(
                "The best snapshot, of step %d, is not under snapshot_prefix. "
                "The best from here on is kept.",
                watch.best.iter,
            )

    def _capture(self, resume_state: pb.ResumeState) -> Snapshot:
        check_weights(self.net, self.iteration)
        return self._state.capture(self.iteration, resume_state, self.spec.snapshot_diff)

    def _display(self) -> None:
        self.check()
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
        for index, line in enumerate(describe(outputs := self.executor.outputs())):
            log.info("    Train net output #%d: %s", index, line)
        for writer in self.metrics:
            facts = {"loss": self.window.mean(), "lr": self.optimiser.rate}
            writer.write("train", self.iteration, outputs, **facts)
