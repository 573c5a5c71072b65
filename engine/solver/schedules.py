"""The learning rate and the momentum at each iteration."""

import logging
import math

import numpy as np

from ...errors import CupressoError
from ...protos import caffe_pb2 as pb
from ...protos.fields import given_fields
from ...protos.prototxt import Parsed
from ...spelling import did_you_mean

log = logging.getLogger(__name__)

# What each policy reads, beside base_lr.
_SETTINGS = {
    "fixed": (),
    "step": ("gamma", "stepsize"),
    "multistep": ("gamma", "stepvalue"),
    "exp": ("gamma",),
    "inv": ("gamma", "power"),
    "poly": ("power",),
    "sigmoid": ("gamma", "stepsize"),
    "linear": ("min_lr_iter",),
    "cosine": ("min_lr_iter",),
}


class Schedule:
    """`current_step` counts the drops of the rate so far, and is part of a solver state."""

    def __init__(self, solver: Parsed[pb.SolverParameter]) -> None:
        self._spec = spec = solver.message
        self.current_step = 0
        self.has_dropped = False  # whether the latest iteration reached a stepvalue
        policy, place = spec.lr_policy, solver.place
        self._policy_place = place.child("lr_policy")
        # A script may build a solver only for its nets. Caffe needs no policy before a step.
        if not policy and spec.max_iter == 0:
            return
        self._check_policy()
        if policy == "step" and spec.stepsize == 0:
            message = 'lr_policy "step" needs a stepsize of at least 1.'
            raise CupressoError(f"{place.child('lr_policy')}: {message}")
        # Caffe 1.0 takes these too. A sigmoid needs a negative gamma for its rate to fall.
        if policy in ("step", "multistep", "exp", "inv") and spec.gamma < 0:
            log.warning("%s: gamma is negative, so the rate may be too.", place.child("gamma"))
        for name in ("gamma", "power", "stepsize"):
            if name in _SETTINGS[policy] and name not in given_fields(spec):
                message = f'lr_policy "{policy}" reads {name}, which is not set and so is 0.'
                log.warning("%s: %s", place.child("lr_policy"), message)
        unread = {"gamma", "power", "stepsize", "stepvalue", "min_lr_iter"} - set(_SETTINGS[policy])
        for name in sorted(unread.intersection(given_fields(spec))):
            log.warning('%s: lr_policy "%s" ignores %s.', place.child(name), policy, name)
        if spec.min_lr > max(spec.base_lr, 0):
            message = f"min_lr is {spec.min_lr:g}, but must not be above base_lr, {spec.base_lr:g}."
            raise CupressoError(f"{place.child('min_lr')}: {message}")
        if "min_lr_iter" in _SETTINGS[policy] and 0 < spec.warmup_iter >= self._end("min_lr_iter"):
            raise CupressoError(
                f"{place.child('warmup_iter')}: the warm-up must end before the rate reaches "
                f"min_lr, at iteration {self._end('min_lr_iter')}. Lower warmup_iter."
            )
        if spec.HasField("final_momentum_iter") and not self.ramps_momentum:
            message = "final_momentum_iter has no effect without final_momentum."
            log.warning("%s: %s", place.child("final_momentum_iter"), message)

    @property
    def ramps_momentum(self) -> bool:
        return self._spec.HasField("final_momentum")

    def advance(self, iteration: int) -> None:
        """Call this once for each iteration, before `rate`."""
        self._check_policy()
        spec, step = self._spec, self.current_step
        if spec.lr_policy == "step":
            self.current_step = iteration // abs(spec.stepsize)
        elif spec.lr_policy == "multistep":
            self.has_dropped = step < len(spec.stepvalue) and iteration >= spec.stepvalue[step]
            self.current_step += 1 if self.has_dropped else 0

    def rate(self, iteration: int) -> float:
        spec, rate = self._spec, self._policy_rate(iteration)
        if spec.min_lr:
            rate = max(rate, spec.min_lr)
        return rate * (iteration + 1) / spec.warmup_iter if iteration < spec.warmup_iter else rate

    def momentum(self, iteration: int) -> float:
        spec = self._spec
        if not self.ramps_momentum:
            return spec.momentum
        done = _ramp(iteration, 0, self._end("final_momentum_iter"))
        return spec.momentum + (spec.final_momentum - spec.momentum) * done

    def _check_policy(self) -> None:
        if (policy := self._spec.lr_policy) not in _SETTINGS:
            fact = f'unknown lr_policy "{policy}".' if policy else "lr_policy is not set."
            hint = did_you_mean(policy, _SETTINGS) or f" Use one of {', '.join(_SETTINGS)}."
            raise CupressoError(f"{self._policy_place}: {fact}{hint}")

    def _end(self, field: str) -> int:
        return int(getattr(self._spec, field) or self._spec.max_iter)

    def _policy_rate(self, iteration: int) -> float:
        spec = self._spec
        if spec.lr_policy == "fixed":
            return spec.base_lr
        if spec.lr_policy in ("linear", "cosine"):
            done = _ramp(iteration, spec.warmup_iter, self._end("min_lr_iter"))
            left = 1 - done if spec.lr_policy == "linear" else (1 + math.cos(math.pi * done)) / 2
            return spec.min_lr + (spec.base_lr - spec.min_lr) * left
        return spec.base_lr * self._factor(iteration)

    def _factor(self, iteration: int) -> float:
        spec, gamma = self._spec, self._spec.gamma
        match spec.lr_policy:
            case "step" | "multistep":
                is_inverse = spec.lr_policy == "step" and spec.stepsize < 0
                return _power(gamma, -self.current_step if is_inverse else self.current_step)
            case "exp":
                return _power(gamma, iteration)
            case "inv":
                return _power(1 + gamma * iteration, -spec.power)
        with np.errstate(all="ignore"):  # Python's floats would raise where C's give 0 or infinity
            if spec.lr_policy == "poly":
                return _power(max(1 - np.float64(iteration) / spec.max_iter, 0.0), spec.power)
            return float(1 / (1 + np.exp(-gamma * (iteration - spec.stepsize))))


def _power(base: float, exponent: float) -> float:
    """Return C's pow, which gives infinity or NaN where Python's raises."""
    try:
        return math.pow(base, exponent)
    except (OverflowError, ValueError):
        with np.errstate(all="ignore"):
            return float(np.float64(base) ** exponent)


def _ramp(iteration: int, start: int, end: int) -> float:
    """Return a ramp that is 0 up to `start` and rises to 1 at `end`."""
    return 1.0 if iteration >= end else max(iteration - start, 0) / max(end - start, 1)
