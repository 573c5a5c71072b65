"""Averages a net's outputs over batches, and writes outputs as Caffe's log has them."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...errors import CupressoError
from .executor import Executor, Output


class Scores:
    def __init__(self) -> None:
        self._batches = 0
        self._loss = 0.0
        self._sums: list[Output] = []

    def add(self, executor: Executor) -> list[Output]:
        """Add the executor's latest pass, and return its outputs."""
        executor.net.context.run.faults.check()
        outputs = executor.outputs()
        self._sums = self._sums or [o._replace(values=np.zeros(o.values.size)) for o in outputs]
        for total, output in zip(self._sums, outputs, strict=True):
            if total.values.size != output.values.size:
                raise CupressoError(
                    f'{executor.net.place}: the output "{output.name}" changes its size from one '
                    "batch to the next, so it has no mean. Give it to a Silence layer."
                )
            total.values[:] += output.values
        self._loss += executor.loss()
        self._batches += 1
        return outputs

    @property
    def loss(self) -> float:
        return self._loss / max(self._batches, 1)

    @property
    def means(self) -> list[Output]:
        return [total._replace(values=total.values / self._batches) for total in self._sums]


def describe(outputs: Sequence[Output]) -> Iterator[str]:
    """A line for each element of each output."""
    for output in outputs:
        for value in output.values.tolist():
            weight = output.loss_weight
            share = f" (* {weight:g} = {weight * value:g} loss)" if weight else ""
            yield f"{output.name} = {value:g}{share}"
