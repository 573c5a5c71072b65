"""Averages a net's outputs over batches, and writes outputs as Caffe's log has them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from .executor import Executor, Output

Values = NDArray[np.floating[Any]]
Summary = Callable[[Values], float]
"""Makes one number of all the values that an output has had, where their mean says nothing."""


class Scores:
    def __init__(self, summaries: Mapping[str, Summary] | None = None) -> None:
        self._summaries = summaries or {}
        self._kept: dict[str, list[Values]] = {name: [] for name in self._summaries}
        self._means: list[Output] | None = None
        self._batches = 0
        self._loss = 0.0
        self._sums: list[Output] = []

    def add(self, executor: Executor) -> list[Output]:
        """Add the executor's latest pass, and return those of its outputs that are averaged."""
        executor.net.context.session.error_flag.check()
        outputs = executor.outputs()
        self._sums = self._sums or [o._replace(values=np.zeros(o.values.size)) for o in outputs]
        for total, output in zip(self._sums, outputs, strict=True):
            if output.name in self._kept:
                self._kept[output.name].append(output.values)
                continue
            if total.values.size != output.values.size:
                raise CupressoError(
                    f'{executor.net.place}: the output "{output.name}" changes its size from one '
                    "batch to the next, so it has no mean. Give it to a Silence layer."
                )
            total.values[:] += output.values
        self._loss += executor.loss()
        self._batches += 1
        self._means = None
        return [output for output in outputs if output.name not in self._kept]

    @property
    def loss(self) -> float:
        return self._loss / max(self._batches, 1)

    @property
    def means(self) -> list[Output]:
        if self._means is None:  # A summary may log, and must do so only once.
            self._means = [total._replace(values=self._mean(total)) for total in self._sums]
        return self._means

    def _mean(self, total: Output) -> Values:
        if summary := self._summaries.get(total.name):
            return np.array([summary(np.concatenate(self._kept[total.name]))])
        return total.values / self._batches


def describe(outputs: Sequence[Output]) -> Iterator[str]:
    """A line for each element of each output."""
    for output in outputs:
        for value in output.values.tolist():
            weight = output.loss_weight
            share = f" (* {weight:g} = {weight * value:g} loss)" if weight else ""
            yield f"{output.name} = {value:g}{share}"
