"""The solver types. Each is a few lines of arithmetic on a gradient and its history."""

from collections.abc import Sequence
from typing import ClassVar

from ..backends.expr import Expr
from ..errors import CupressoError
from ..protos import caffe_pb2 as pb
from ..protos.prototxt import Parsed
from ..protos.spelling import did_you_mean


class Rule:
    histories: ClassVar[int] = 1

    def __init__(self, solver: Parsed[pb.SolverParameter]) -> None:
        self.spec = solver.message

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
    name = solver.message.type
    if name not in RULES:
        hint = did_you_mean(name, RULES) or f" Use one of {', '.join(RULES)}."
        raise CupressoError(f'{solver.place.child("type")}: unknown solver type "{name}".{hint}')
    return RULES[name](solver)
