"""The solver types. Each is a few lines of arithmetic on a gradient and its history."""

import logging
import math
from collections.abc import Sequence
from typing import ClassVar

from ...backends.ir.expr import Expr, Operand, sqrt
from ...errors import CupressoError
from ...protos import caffe_pb2 as pb
from ...protos.fields import given_fields
from ...protos.prototxt import Parsed
from ...spelling import did_you_mean

log = logging.getLogger(__name__)

SETTINGS = ("momentum", "momentum2", "delta", "rms_decay")

Update = tuple[Expr, Sequence[Expr]]


class Rule:
    histories: ClassVar[int] = 1
    settings: ClassVar[tuple[str, ...]] = ("momentum",)  # which of SETTINGS it reads
    decays: ClassVar[tuple[str, ...]] = ()  # those that are the weights of running means

    def __init__(self, solver: Parsed[pb.SolverParameter]) -> None:
        self.spec = solver.message
        self.name = type(self).__name__
        for name in ("momentum", "final_momentum"):
            if "momentum" not in self.settings and getattr(self.spec, name):
                message = f"{self.name} takes no {name}. Remove it, or set it to 0."
                raise CupressoError(f"{solver.place.child(name)}: {message}")
        for name in self.decays:
            if not 0 <= (value := getattr(self.spec, name)) < 1:
                message = f"{name} is {value:g}, but must be at least 0 and below 1."
                raise CupressoError(f"{solver.place.child(name)}: {message}")
        for name in given_fields(self.spec).keys() - {"momentum"}:
            if name in SETTINGS and name not in self.settings:
                log.warning("%s: %s ignores %s.", solver.place.child(name), self.name, name)

    def step(self, g: Expr, history: Sequence[Expr], rate: Expr, momentum: Operand) -> Update:
        """Return the update to subtract from the weights, and the new history."""
        raise NotImplementedError

    def correction(self, iteration: int, momentum: float) -> float:
        """Return a factor of the rate that depends only on the iteration."""
        return 1.0


class SGD(Rule):
    def step(self, g: Expr, history: Sequence[Expr], rate: Expr, momentum: Operand) -> Update:
        # The rate lives inside the history, so a drop takes effect gradually, unlike in PyTorch.
        velocity = momentum * history[0] + rate * g
        return velocity, [velocity]


class Nesterov(Rule):
    def step(self, g: Expr, history: Sequence[Expr], rate: Expr, momentum: Operand) -> Update:
        velocity = momentum * history[0] + rate * g
        return (1 + momentum) * velocity - momentum * history[0], [velocity]


class AdaGrad(Rule):
    settings = ("delta",)

    def step(self, g: Expr, history: Sequence[Expr], rate: Expr, momentum: Operand) -> Update:
        squares = history[0] + g * g
        return rate * (g / (sqrt(squares) + self.spec.delta)), [squares]


class RMSProp(Rule):
    settings = ("delta", "rms_decay")
    decays = ("rms_decay",)

    def step(self, g: Expr, history: Sequence[Expr], rate: Expr, momentum: Operand) -> Update:
        squares = _running_mean(history[0], g * g, self.spec.rms_decay)
        return rate * (g / (sqrt(squares) + self.spec.delta)), [squares]


class AdaDelta(Rule):
    histories = 2
    settings = ("momentum", "delta")
    decays = ("momentum", "final_momentum")

    def step(self, g: Expr, history: Sequence[Expr], rate: Expr, momentum: Operand) -> Update:
        decay, delta = momentum, self.spec.delta
        squares = _running_mean(history[0], g * g, decay)
        move = g * sqrt((history[1] + delta) / (squares + delta))
        return rate * move, [squares, _running_mean(history[1], move * move, decay)]


class Adam(Rule):
    histories = 2
    settings = ("momentum", "momentum2", "delta")
    decays = ("momentum", "final_momentum", "momentum2")

    def step(self, g: Expr, history: Sequence[Expr], rate: Expr, momentum: Operand) -> Update:
        mean = _running_mean(history[0], g, momentum)
        squares = _running_mean(history[1], g * g, self.spec.momentum2)
        # Unlike in the paper's first form, delta is not corrected for the bias.
        return rate * (mean / (sqrt(squares) + self.spec.delta)), [mean, squares]

    def correction(self, iteration: int, momentum: float) -> float:
        steps = iteration + 1
        return math.sqrt(1 - self.spec.momentum2**steps) / (1 - momentum**steps)


def _running_mean(mean: Expr, new: Expr, decay: Operand) -> Expr:
    return decay * mean + (1 - decay) * new


RULES: dict[str, type[Rule]] = {
    rule.__name__: rule for rule in (SGD, Nesterov, AdaGrad, RMSProp, AdaDelta, Adam)
}


def rule_class(solver: Parsed[pb.SolverParameter]) -> type[Rule]:
    spec = solver.message
    name, place = spec.type, solver.place.child("type")
    if name not in RULES:
        hint = did_you_mean(name, RULES) or f" Use one of {', '.join(RULES)}."
        raise CupressoError(f'{place}: unknown solver type "{name}".{hint}')
    return RULES[name]
