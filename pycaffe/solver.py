"""`caffe.get_solver` and the solver classes."""

import copy
import logging
import os
from collections.abc import Callable
from typing import ClassVar, cast

from cupresso.engine.solver import solver as engine
from cupresso.engine.solver.update_rules import rule_class
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import Parsed, read_solver

from .attributes import assignable_property
from .execution.executor import ScriptExecutor
from .net import Net, Path
from .runtime import current_backend, current_precision, next_seed

logger = logging.getLogger("cupresso.pycaffe")


class Solver:
    """Trains a net as a solver's prototxt describes. `caffe.get_solver` returns one.

    The subclasses `SGDSolver`, `NesterovSolver`, `AdaGradSolver`, `RMSPropSolver`, `AdaDeltaSolver`
    and `AdamSolver` use their own update rule, whatever `type` the file has. As in Caffe,
    `caffe.set_mode_gpu()` chooses the device, and the file's `solver_mode` does not.

    Args:
        path: The path of the solver's prototxt.

    Raises:
        CupressoError: The solver, one of its nets or their data are missing or wrong.
    """

    _type: ClassVar[str]

    def __init__(self, path: Path) -> None:
        self._start(read_solver(os.fsdecode(path)), path)

    def _start(self, source: Parsed[pb.SolverParameter], path: Path) -> None:
        spec = source.message
        if spec.HasField("type") and spec.type != self._type:
            logger.warning(
                '%s: %sSolver ignores type "%s". Use caffe.get_solver.',
                source.place.child("type"),
                self._type,
                spec.type,
            )
        spec.type = self._type
        if spec.random_seed < 0 and (seed := next_seed()) is not None:
            spec.random_seed = seed
        if not spec.HasField("precision"):
            spec.precision = getattr(spec, current_precision().name)
        self._solver = engine.Solver(
            source, current_backend(), os.fsdecode(path), executor_class=ScriptExecutor
        )
        self._trainer = self._solver.trainer
        executors = cast(list[ScriptExecutor], [self._solver.executor, *self._solver.testers])
        self._executor = executors[0]
        self._net, *self._test_nets = map(Net._of, executors)

    @property
    def net(self) -> Net:
        """The net that is trained."""
        return self._net

    @property
    def test_nets(self) -> list[Net]:
        """The test nets, which share their parameters with `net`."""
        return self._test_nets

    @property
    def iter(self) -> int:
        """The number of iterations that have been completed."""
        return self._solver.iteration

    @property
    def param(self) -> pb.SolverParameter:
        """The solver's settings. A new `base_lr` takes effect at the next update."""
        return self._solver.spec

    @assignable_property
    def lr(self) -> float:
        """The learning rate of the next update."""
        schedule = copy.copy(self._solver.optimiser.schedule)
        schedule.advance(self.iter)
        return schedule.rate(self.iter)

    @assignable_property
    def momentum(self) -> float:
        """The momentum of the next update."""
        return self._solver.optimiser.schedule.momentum(self.iter)

    @assignable_property
    def best(self) -> tuple[int, float] | None:
        """The iteration and the value of the best test so far, if the solver has a `watch`."""
        watch = self._solver.watch
        return (watch.best.iter, watch.best.value) if watch and watch.best else None

    @assignable_property
    def stop_reason(self) -> str | None:
        """The reason for early stopping, or None. `solve` stops on it, but `step` does not."""
        return self._solver.watch.stop_reason if self._solver.watch else None

    def step(self, iterations: int) -> None:
        """Train for some iterations, with the tests, log lines and snapshots that are due.

        Args:
            iterations: The number of updates. `max_iter` does not limit it.

        Raises:
            CupressoError: A label is out of range, a gradient is not finite, or the data cannot be
                read. A step does not wait for a GPU, so there the first two errors come from a
                later step, or from saving. No update is made in the meantime.
        """
        solver = self._entered()
        backend = solver.session.backend
        if backend.has_device_memory and backend.is_idle:
            solver.check()
        if self.param.snapshot or solver.watch:
            solver.prepare_snapshots()
        solver.window.restore([])  # Caffe averages the loss within one call
        if iterations > 1 and not self._trainer.has_callbacks:
            with self._executor.unwatched():
                for _ in range(iterations - 1):
                    solver.step()
            iterations = 1
        for _ in range(iterations):
            solver.step()
        if not backend.has_device_memory:
            solver.check()

    def solve(self, state: Path | None = None) -> None:
        """Train until `max_iter` or an early stop. It raises the same errors as `step`.

        Args:
            state: The path of a `.solverstate` to resume from.
        """
        if state is not None:
            self.restore(state)
        self._entered().solve()

    def apply_update(self) -> None:
        """Update the weights from the current diffs, and advance `iter`."""
        solver = self._entered()
        self._trainer.update(solver.iteration)
        solver.check()
        solver.iteration += 1

    def snapshot(self) -> None:
        """Save the weights and the solver's state under the solver's `snapshot_prefix`."""
        self._solver.prepare_snapshots()
        self._solver.snapshot()

    def restore(self, state: Path) -> None:
        """Load a snapshot, so that training continues from it.

        Args:
            state: The path of a `.solverstate`. Its weights are looked for beside it.

        Raises:
            CupressoError: The snapshot is damaged, or belongs to another net or type of solver.
        """
        self._solver.restore(os.fsdecode(state))

    def add_callback(
        self, on_start: Callable[[], object], on_gradients_ready: Callable[[], object]
    ) -> None:
        """Add two functions, with no arguments, that every iteration calls.

        Args:
            on_start: It is called before the forward pass.
            on_gradients_ready: It is called after the backward pass and before the update.
        """
        self._trainer.on_start.append(on_start)
        self._trainer.on_gradients_ready.append(on_gradients_ready)

    def share_weights(self, net: Net) -> None:
        """Make `net` use the parameters that this solver trains."""
        net.share_with(self.net)

    def _entered(self) -> engine.Solver:
        self._solver.session.move_to(current_backend())
        self._trainer.follow_settings()
        return self._solver


class SGDSolver(Solver):
    _type = "SGD"


class NesterovSolver(SGDSolver):
    _type = "Nesterov"


class AdaGradSolver(SGDSolver):
    _type = "AdaGrad"


class RMSPropSolver(SGDSolver):
    _type = "RMSProp"


class AdaDeltaSolver(SGDSolver):
    _type = "AdaDelta"


class AdamSolver(SGDSolver):
    _type = "Adam"


_CLASSES = (SGDSolver, NesterovSolver, AdaGradSolver, RMSPropSolver, AdaDeltaSolver, AdamSolver)


def get_solver(path: Path) -> Solver:
    """Return a solver with the update rule that the file's `type` names.

    Args:
        path: The path of the solver's prototxt.

    Raises:
        CupressoError: The solver, one of its nets or their data are missing or wrong.
    """
    source = read_solver(os.fsdecode(path))
    kind = next(each for each in _CLASSES if each._type == rule_class(source).__name__)
    solver = kind.__new__(kind)
    solver._start(source, path)
    return solver
