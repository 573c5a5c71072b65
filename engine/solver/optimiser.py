"""Turns the gradients in the arena into an update: clip, average, decay, step, limit."""

from collections.abc import Hashable
from operator import attrgetter
from typing import NamedTuple

from ...backends.ir.expr import Constant, Expr, Kind, sign, sqrt, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...errors import CupressoError
from ...layers.core.blob import Blob
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import Parsed
from ..distributed.process_group import ProcessGroup, RankFailed
from ..log import get_logger
from ..net.net import Net
from .arena import Arena
from .divergence import GradientGuard
from .max_norm import NormLimits
from .muon import Muon
from .schedules import Schedule
from .update_rules import SETTINGS, rule_class

log = get_logger(__name__)


_settings = attrgetter(
    "weight_decay",
    "decoupled_weight_decay",
    "clip_gradients",
    "muon_momentum",
    "muon_steps",
    *SETTINGS,
)


class _Controls(NamedTuple):
    """The scalars that steer one update."""

    corrected_rate: Expr
    rate: Expr
    momentum: Expr
    clipping: Expr  # the factor of the gradients
    no_error: Expr  # If not, nothing changes.


class Optimiser:
    def __init__(
        self, solver: Parsed[pb.SolverParameter], net: Net, process_group: ProcessGroup
    ) -> None:
        self._spec, self.process_group = solver.message, process_group
        if (kind := self._spec.regularization_type) not in ("L1", "L2"):
            place = solver.place.child("regularization_type")
            message = f'{place}: unknown regularization_type "{kind}". Use L1 or L2.'
            if self._spec.weight_decay:
                raise CupressoError(message)
            log.warning("%s", message)
        self._session, self._net = net.context.session, net
        self.iter_size = self._spec.iter_size
        self.schedule = Schedule(solver)
        self.rule = rule_class(solver)(solver)
        net.check_room(copies=2 + self.rule.histories)
        self.arena = Arena(net.backend, net.parameters, self.rule.histories)
        self.rate = 0.0
        self.sums = 0  # the number of all-reduces so far
        self._limits = NormLimits(net)
        self._muon = Muon(self._spec, net, self.arena)
        self._guard = GradientGuard(net, self.arena)
        # One tensor, since each write is a transfer to the GPU.
        self._scheduled = Tensor.dense((4,), persistent=True)
        self._controls = Tensor.dense((len(_Controls._fields),), persistent=True)
        self._rebindings, self._external = -1, self.arena.external_parameters()
        self._norm = Tensor.dense((), persistent=True)
        if self._spec.decoupled_weight_decay and not self._spec.weight_decay:
            place = solver.place.child("decoupled_weight_decay")
            log.warning("%s: decoupled_weight_decay has no effect without weight_decay.", place)

    def begin(self, iteration: int) -> None:
        self.schedule.advance(iteration)
        self.rate = self.schedule.rate(iteration)
        momentum = self.schedule.momentum(iteration)
        corrected = self.rate * self.rule.correction(iteration, momentum)
        self._session.backend.write(self._scheduled, (corrected, self.rate, momentum, iteration))

    def plan_key(self) -> Hashable:
        """Return all that `record` depends on and that Python can change."""
        if self._rebindings != Blob.rebindings:
            self._rebindings, self._external = Blob.rebindings, self.arena.external_parameters()
        settings = self.schedule.ramps_momentum, _settings(self._spec)
        return self._session.backend, *settings, *self._external

    def all_reduce_gradients(self) -> None:
        """Sum the gradients over the ranks. The update then takes the mean."""
        if self.process_group.any_failed(False):
            raise RankFailed("Another rank has failed.")
        self.sums += 1
        self.process_group.all_reduce(self._session.backend, self.arena.gradients)

    def record_clearing(self, ops: Program) -> None:
        ops.assign(self.arena.gradients, 0)
        for blob in self._net.parameters:
            if blob.diff.buffer is not self.arena.gradients.buffer:
                ops.assign(blob.diff, 0)

    def record(self, ops: Program) -> None:
        self._record_update(ops, self._record_checks(ops))

    def record_checks(self, ops: Program) -> None:
        """Record the first half of `record`. It stores all that the second needs to know."""
        controls = self._record_checks(ops)
        ops.assign_all([(self._controls[n], control) for n, control in enumerate(controls)])

    def record_update(self, ops: Program) -> None:
        """Record the second half, which depends on nothing that a later iteration sets."""
        self._record_update(
            ops, _Controls(*(self._controls[n] for n in range(len(_Controls._fields))))
        )

    @property
    def _gradient(self) -> Expr:
        """Return the mean gradient over the ranks."""
        size = self.process_group.size
        return self.arena.gradients * (1 / size) if size > 1 else self.arena.gradients

    def _record_checks(self, ops: Program) -> _Controls:
        for external, part in self.arena.external_parameters():
            ops.assign(part, external)
        self._guard.record(ops, iteration=self._scheduled[3])
        clipping: Expr = Constant(1.0)
        if (limit := self._spec.clip_gradients) >= 0:
            # Caffe clips the sum over iter_size, before it divides and before decay.
            gradient = self._gradient
            ops.assign(self._norm, sqrt(ops.sum(gradient * gradient)))
            clipping = ops.map(where(self._norm > limit, limit / self._norm, 1))
        corrected_rate, rate, momentum = (self._scheduled[index] for index in range(3))
        return _Controls(
            corrected_rate, rate, momentum, clipping, self._session.error_flag.is_clear
        )

    def _record_update(self, ops: Program, controls: _Controls) -> None:
        spec, arena, gradient = self._spec, self.arena, self._gradient
        if spec.clip_gradients >= 0:
            gradient = gradient * controls.clipping
        if spec.iter_size > 1:
            gradient = gradient * (1 / spec.iter_size)
        pull = sign(arena.weights) if spec.regularization_type == "L1" else arena.weights
        decay = spec.weight_decay * arena.decay_mult * pull
        if spec.weight_decay and not spec.decoupled_weight_decay:
            gradient = gradient + decay
        # A constant keeps Caffe's bits: 1 + momentum, say, is then rounded only once.
        momentum = controls.momentum if self.schedule.ramps_momentum else spec.momentum
        usual = self.rule.step(
            gradient, arena.history, controls.corrected_rate * arena.lr_mult, momentum
        )
        step, history = self._muon.override(ops, gradient, controls.rate * arena.lr_mult, usual)
        if spec.weight_decay and spec.decoupled_weight_decay:
            step = step + controls.rate * arena.lr_mult * decay

        # As in Caffe, the diffs end up holding the step.
        changes = [(arena.weights, arena.weights - step), (arena.gradients, step)]
        changes += zip(arena.history, history, strict=True)
        no_error = controls.no_error
        if no_error.kind is not Kind.BOOL:
            no_error = no_error > 0
        ops.assign_all([(array, where(no_error, new, array)) for array, new in changes])
        for external, part in arena.external_parameters():
            ops.assign(external, part)
        self._limits.record(ops, no_error)

    def log_update(self, iteration: int, is_displayed: bool) -> None:
        if self.schedule.has_dropped:
            step = self.schedule.current_step
            log.info("MultiStep Status: Iteration %d, step = %d", iteration, step)
        if is_displayed:
            log.info("Iteration %d, lr = %g", iteration, self.rate)
            if self.schedule.ramps_momentum:
                log.info("    Momentum: %g", self.schedule.momentum(iteration))
            # Caffe logs this at every iteration, which would mean waiting for the GPU.
            self._log_clipping()

    def _log_clipping(self) -> None:
        limit = self._spec.clip_gradients
        if limit >= 0 and (norm := float(self._session.backend.read(self._norm))) > limit:
            log.info(
                "Gradient clipping: scaling down gradients (L2 norm %g > %g) by scale factor %g",
                norm,
                limit,
                limit / norm,
            )
