"""Runs the passes and the update of one iteration."""

from collections.abc import Callable, Hashable
from functools import partial

from ...backends.deferred import DeferredPlan
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...backends.lowering import PlanOptions
from ...backends.plan import Plan, Workspace
from ..execution.executor import Executor
from ..execution.stages import Request
from .loss_window import LossWindow
from .optimiser import Optimiser


class Trainer:
    """An iteration is one request for each of its `iter_size` batches, the update included.

    The update is a plan of its own where something comes before it: an all-reduce, callbacks,
    `debug_info`, or copies of weights that another net owns.

    If the executor `recomputes` blobs, the update also waits until the weights are next used. Until
    then the pass can run again, with no copy of the old weights.
    """

    def __init__(self, executor: Executor, optimiser: Optimiser, window: LossWindow) -> None:
        self.executor, self._optimiser, self._window = executor, optimiser, window
        self.on_start: list[Callable[[], object]] = []
        self.on_gradients_ready: list[Callable[[], object]] = []
        self._deferred = DeferredPlan() if executor.recomputes else None
        for blob in executor.net.parameters:
            blob.deferred_update = self._deferred
        self._key: Hashable = None
        self._plans: dict[str, Plan] = {}
        self._requests: dict[bool, list[Request]] = {}  # by whether they include the checks
        self._can_check_in_pass = False

    @property
    def has_callbacks(self) -> bool:
        return bool(self.on_start or self.on_gradients_ready)

    def follow_settings(self) -> None:
        """Call this when the solver's settings, its callbacks or its device may have changed."""
        optimiser, has_callbacks = self._optimiser, self.has_callbacks
        if (key := (optimiser.plan_key(), has_callbacks)) == self._key:
            return
        self._key, self._plans = key, {}
        is_alone = optimiser.process_group.size == 1 and not optimiser.arena.external_parameters()
        self._can_check_in_pass = is_alone and not has_callbacks
        self._requests = {checks: self._make_requests(checks) for checks in (False, True)}

    def iterate(self, iteration: int) -> None:
        if self.has_callbacks or not self._requests:
            self.follow_settings()
        checks_in_pass = self._can_check_in_pass and not self.executor.debug_info
        requests = self._requests[checks_in_pass]
        if requests[0].accumulates:
            self._plan("clear", self._optimiser.record_clearing).run()
        for callback in self.on_start:
            callback()
        if checks_in_pass:
            self._optimiser.begin(iteration)
        for request in requests:
            self.executor.run(request)
        self._check_flag()
        for callback in self.on_gradients_ready:
            callback()
        if not checks_in_pass:
            self.update(iteration)
            self._check_flag()
        elif self._deferred is not None:
            plan = self._plan("apply", self._optimiser.record_update)
            if self.executor.recomputes:
                self._deferred.defer(plan)
            else:
                plan.run()

    def update(self, iteration: int) -> None:
        """Update the weights from the diffs as they are."""
        self.follow_settings()
        self._optimiser.begin(iteration)
        self._optimiser.all_reduce_gradients()
        self._plan("update", self._optimiser.record).run()

    def measure(self) -> None:
        """Run a forward pass alone, whose loss enters the window."""
        then = partial(self._window.record, fraction=1.0, is_first=True)
        self.executor.run(Request(self.executor.layers, then=then))

    def _make_requests(self, checks_in_pass: bool) -> list[Request]:
        optimiser, layers, requests = self._optimiser, self.executor.layers, list[Request]()
        for part in range(optimiser.iter_size):
            is_first, is_last = part == 0, part == optimiser.iter_size - 1
            if not (is_first or is_last or part == 1):
                requests.append(requests[1])
                continue
            ends, updates = is_last and checks_in_pass, self._deferred is None
            then = partial(_after_pass, self._window, optimiser, is_first, ends, updates)
            accumulates = self.has_callbacks or not is_first
            requests.append(Request(layers, layers, accumulates=accumulates, then=then, tunes=True))
        return requests

    def _check_flag(self) -> None:
        """Python code must not go on after an error. Other runs check later, and never wait."""
        net = self.executor.net
        is_script_on_cpu = self._deferred is not None and not net.backend.has_device_memory
        if is_script_on_cpu or net.has_host_layers or self.has_callbacks:
            net.context.session.error_flag.check()

    def _plan(self, name: str, record: Callable[[Program], None]) -> Plan:
        if name not in self._plans:
            record(ops := Program())
            workspace = Workspace(self.executor.net.backend)
            self._plans[name] = Plan(ops, workspace, PlanOptions(tunes=True))
        return self._plans[name]


def _after_pass(
    window: LossWindow,
    optimiser: Optimiser,
    is_first: bool,
    is_last: bool,
    updates: bool,
    ops: Program,
    loss: Tensor,
) -> None:
    window.record(ops, loss, 1 / optimiser.iter_size, is_first)
    if is_last and updates:
        optimiser.record(ops)
    elif is_last:
        optimiser.record_checks(ops)
