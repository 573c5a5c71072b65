"""The solver types. Each is a few lines of arithmetic on a gradient and its history."""

import logging
from collections.abc import Sequence
from typing import ClassVar

from ..backends.expr import Expr
from ..errors import CupressoError
from ..protos import caffe_pb2 as pb
from ..protos.fields import given_fields
from ..protos.prototxt import Parsed
from ..protos.spelling import did_you_mean

log = logging.getLogger(__name__)

# By the numbers of the older field solver_type.
_OLD_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")
_SETTINGS = ("momentum", "momentum2", "delta", "rms_decay")


class Rule:
    histories: ClassVar[int] = 1
    settings: ClassVar[tuple[str, ...]] = ("momentum",)  # which of _SETTINGS it reads

    def __init__(self, solver: Parsed[pb.SolverParameter]) -> None:
        self.spec = solver.message
        self.name = type(self).__name__
        for name in given_fields(self.spec):
            if name in _SETTINGS and name not in self.settings:
                log.warning("%s: %s ignores %s.", solver.place.child(name), self.name, name)

    def step(self, g: Expr, history: Sequence[Expr], rate: Expr) -> tuple[Expr, Sequence[Expr]]:
        """What to subtract from the weights, and the new history."""
        raise NotImplementedError


class SGD(Rule):
    def step(self, g: Expr, history: Sequence[Expr], rate: Expr) -> tuple[Expr, Sequence[Expr]]:
        # The rate lives inside the history, so a drop takes effect gradually, unlike in PyTorch.
        velocity = self.spec.momentum * history[0] + rate * g
        return velocity, [velocity]


RULES: dict[str, type[Rule]] = {rule.__name__: rule for rule in (SGD,)}


def update_rule(solver: Parsed[pb.SolverParameter]) -> Rule:
    spec = solver.message
    name, place = spec.type, solver.place.child("type")
    if spec.HasField("solver_type"):
        name, place = _OLD_TYPES[spec.solver_type], solver.place.child("solver_type")
        if spec.HasField("type"):
            raise CupressoError(f"{place}: give either type or solver_type, not both.")
    if name not in RULES:
        hint = did_you_mean(name, RULES) or f" Use one of {', '.join(RULES)}."
        raise CupressoError(f'{place}: unknown solver type "{name}".{hint}')
    return RULES[name](solver)
