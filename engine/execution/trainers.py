"""The two ways to run a solver's passes: as one fused plan, or keeping every blob."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Protocol

from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...backends.plan import Plan, Workspace
from ..net.net import Net, Trace
from ..solver.loss_window import LossWindow
from ..solver.optimiser import Optimiser
from .live import LiveNet
from .replay import Finished, Replayer


class Runner(Protocol):
    def run(self) -> Finished:
        """A forward pass on the net's next batch."""


def runner_for(net: Net, workspace: Workspace) -> Runner:
    return LiveNet(net) if net.has_host_layers else Replayer(net, workspace)


class FusedTrainer:
    """An iteration is one plan for each of its `iter_size` batches, the update included.

    With several ranks the update is a plan of its own, after the gradients have been pooled.
    """

    def __init__(self, nets: Sequence[Net], optimiser: Optimiser, window: LossWindow) -> None:
        self._net, self._optimiser, self._window = nets[0], optimiser, window
        self._workspace = workspace = Workspace(self._net.backend)
        self.testers = [runner_for(net, workspace) for net in nets[1:]]
        self._passes = {
            (first, last): Replayer(
                self._net, workspace, partial(self._record, first, last), tunes=True
            )
            for first in (False, True)
            for last in (False, True)
        }
        self._update: Plan | None = None
        if optimiser.process_group.size > 1:
            optimiser.record(ops := Program())
            self._update = Plan(ops, Workspace(self._net.backend), tunes=True)

    def iterate(self, iteration: int) -> Finished:
        self._optimiser.begin(iteration)
        last = self._optimiser.iter_size - 1
        passes = [self._passes[part == 0, part == last].run() for part in range(last + 1)]
        if self._update:
            self._optimiser.all_reduce_gradients()
            self._update.run()
        return passes[-1]

    def measure(self) -> None:
        """A forward pass alone, whose loss enters the window."""
        window = self._window
        Replayer(
            self._net, self._workspace, lambda ops, t: window.record(ops, t.loss, 1.0, True)
        ).run()

    def _record(self, is_first: bool, is_last: bool, ops: Program, trace: Trace) -> None:
        self._window.record(ops, trace.loss, 1 / self._optimiser.iter_size, is_first)
        self._net.record_backward(ops, trace, accumulate=not is_first)
        if is_last and not self._update:
            self._optimiser.record(ops)


class LiveTrainer:
    def __init__(self, nets: Sequence[Net], optimiser: Optimiser, window: LossWindow) -> None:
        self._optimiser, self._window = optimiser, window
        self.net, *self.testers = map(LiveNet, nets)
        self.on_start: list[Callable[[], object]] = []
        self.on_gradients_ready: list[Callable[[], object]] = []
        self._run = nets[0].context.run
        self._loss = Tensor.dense((), persistent=True)
        self._plans: dict[str, tuple[Hashable, Plan]] = {}

    def iterate(self, iteration: int) -> Finished:
        self._replay("clear", self._optimiser.record_clearing)
        for blob in self.net.net.parameters:
            blob.diff_written(self._run.backend)
        for callback in self.on_start:
            callback()
        loss = 0.0
        for _ in range(self._optimiser.iter_size):
            loss += self.net.run().loss() / self._optimiser.iter_size
            self.net.backward()
        self._note(loss)
        for callback in self.on_gradients_ready:
            callback()
        self.update(iteration)
        return self.net

    def measure(self) -> None:
        self._note(self.net.run().loss())

    def update(self, iteration: int) -> None:
        backend, parameters = self._run.backend, self.net.net.parameters
        self._optimiser.begin(iteration)
        for blob in parameters:
            blob.send(backend)
        self._optimiser.all_reduce_gradients()
        self._replay("update", self._optimiser.record)
        for blob in parameters:
            blob.data_written(backend)
            blob.diff_written(backend)
        self._run.faults.check()

    def _note(self, loss: float) -> None:
        self._run.backend.write(self._loss, loss)
        self._replay("note", lambda ops: self._window.record(ops, self._loss, 1.0, True))

    def _replay(self, name: str, record: Callable[[Program], None]) -> None:
        key = self._optimiser.plan_key()
        if name not in self._plans or self._plans[name][0] != key:
            ops = Program()
            record(ops)
            self._plans[name] = key, Plan(ops, Workspace(self._run.backend))
        self._plans[name][1].run()
