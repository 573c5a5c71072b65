"""Keeps the plans of a net for the input shapes that it has seen lately."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...backends.plan import Plan, Workspace
from ..net.net import Net, Trace

_MAX_PLANS = 32


@dataclass(frozen=True)
class Output:
    name: str
    loss_weight: float
    values: NDArray[np.floating[Any]]


class Finished(Protocol):
    """A forward pass that has just run."""

    @property
    def net(self) -> Net: ...

    def loss(self) -> float: ...

    def outputs(self) -> list[Output]: ...


@dataclass(frozen=True)
class Pass:
    """A plan of a net. What it has computed can be read until another plan runs."""

    net: Net
    plan: Plan
    loss_tensor: Tensor
    output_tensors: list[Tensor]

    def loss(self) -> float:
        return float(self.net.backend.read(self.loss_tensor))

    def outputs(self) -> list[Output]:
        return [
            Output(value.name, value.loss_weight, self.net.backend.read(tensor).ravel())
            for value, tensor in zip(self.net.outputs, self.output_tensors, strict=True)
        ]


class Replayer:
    """Runs a forward pass on the net's next batch, followed by whatever `then` records."""

    def __init__(
        self,
        net: Net,
        workspace: Workspace,
        then: Callable[[Program, Trace], object] = lambda ops, trace: None,
        split: bool = False,
        tunes: bool = False,
    ) -> None:
        self.net = net
        self._then, self._plan = then, partial(Plan, workspace=workspace, split=split, tunes=tunes)
        self._passes: OrderedDict[Hashable, Pass] = OrderedDict()

    def run(self) -> Pass:
        current = self.next_pass()
        current.plan.run()
        return current

    def next_pass(self) -> Pass:
        """Loads the next batch, and returns the plan for it without running it."""
        key = self.net.load_batch()
        if key not in self._passes:
            self._passes[key] = self._record()
            if len(self._passes) > _MAX_PLANS:
                self._passes.popitem(last=False)
        self._passes.move_to_end(key)
        return self._passes[key]

    def _record(self) -> Pass:
        ops = Program()
        trace = self.net.record_forward(ops)
        outputs = [ops.keep(trace.tensors[value]) for value in self.net.outputs]
        loss = ops.keep(trace.loss)
        self._then(ops, trace)
        return Pass(self.net, self._plan(ops), loss, outputs)
