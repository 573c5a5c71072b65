"""The learning rate at each iteration."""

import logging

import numpy as np

from ..errors import CupressoError
from ..protos import caffe_pb2 as pb
from ..protos.fields import given_fields
from ..protos.prototxt import Parsed
from ..protos.spelling import did_you_mean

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
}


class Schedule:
    """`current_step` counts the drops of the rate so far, and is part of a solver state."""

    def __init__(self, solver: Parsed[pb.SolverParameter]) -> None:
        self._spec = spec = solver.message
        self.current_step = 0
        self.has_dropped = False  # whether the latest iteration reached a stepvalue
        policy, place = spec.lr_policy, solver.place
        if policy not in _SETTINGS:
            fact = f'unknown lr_policy "{policy}".' if policy else "lr_policy is not set."
            hint = did_you_mean(policy, _SETTINGS) or f" Use one of {', '.join(_SETTINGS)}."
            raise CupressoError(f"{place.child('lr_policy')}: {fact}{hint}")
        if "stepsize" in _SETTINGS[policy] and spec.stepsize <= 0:
            message = f'lr_policy "{policy}" needs a stepsize of at least 1.'
            raise CupressoError(f"{place.child('lr_policy')}: {message}")
        if policy in ("step", "multistep", "exp", "inv", "sigmoid") and spec.gamma < 0:
            raise CupressoError(f"{place.child('gamma')}: gamma must not be negative.")
        for name in ("gamma", "power"):
            if name in _SETTINGS[policy] and name not in given_fields(spec):
                message = f'lr_policy "{policy}" reads {name}, which is not set and so is 0.'
                log.warning("%s: %s", place.child("lr_policy"), message)
        unread = {"gamma", "power", "stepsize", "stepvalue"} - set(_SETTINGS[policy])
        for name in sorted(unread.intersection(given_fields(spec))):
            log.warning('%s: lr_policy "%s" ignores %s.', place.child(name), policy, name)

    def advance(self, iteration: int) -> None:
        """Call this once for each iteration, before `rate`."""
        spec, step = self._spec, self.current_step
        if spec.lr_policy == "step":
            self.current_step = iteration // spec.stepsize
        elif spec.lr_policy == "multistep":
            self.has_dropped = step < len(spec.stepvalue) and iteration >= spec.stepvalue[step]
            self.current_step += self.has_dropped

    def rate(self, iteration: int) -> float:
        if self._spec.lr_policy == "fixed":
            return self._spec.base_lr
        with np.errstate(all="ignore"):  # Python's floats would raise where C's give 0 or infinity
            return float(self._spec.base_lr * self._factor(np.float64(iteration)))

    def _factor(self, iteration: np.float64) -> np.float64:
        spec, gamma = self._spec, np.float64(self._spec.gamma)
        match spec.lr_policy:
            case "step" | "multistep":
                return gamma**self.current_step
            case "exp":
                return gamma**iteration
            case "inv":
                return (1 + gamma * iteration) ** -spec.power
            case "poly":
                return np.float64(max(1 - iteration / spec.max_iter, 0.0)) ** spec.power
        return np.float64(1 / (1 + np.exp(-gamma * (iteration - spec.stepsize))))
