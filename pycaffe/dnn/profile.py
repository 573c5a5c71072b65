"""The time of each layer, for `getPerfProfile`."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from cupresso.engine.execution.executor import Executor
from cupresso.engine.execution.stages import Request
from cupresso.engine.net.graph import Value

from .arguments import Array


class LayerTimes(NDArrayOperatorsMixin):
    """An array that is measured when it is first read.

    Layers run fused, so timing them takes a pass of its own. Most scripts ask for a profile of
    every frame but read only its total, and must not pay for that pass.
    """

    def __init__(self, measure: Callable[[], NDArray[np.float64]]) -> None:
        self._measure = measure

    @cached_property
    def _times(self) -> NDArray[np.float64]:
        return self._measure()

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        return np.array(self._times, dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        kwargs.pop("out", None)  # so that `times /= 1000` makes a plain array
        return getattr(ufunc, method)(*map(np.asarray, inputs), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._times, name)

    def __getitem__(self, index: Any) -> Any:
        return self._times[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._times)

    def __len__(self) -> int:
        return len(self._times)

    def __repr__(self) -> str:
        return repr(self._times)

    def __str__(self) -> str:
        return str(self._times)


def time_layers(
    executor: Executor, given: Mapping[Value, Array], wanted: Sequence[Value]
) -> dict[int, int]:
    """Run the layers one by one, and return the nanoseconds of each by its node's number."""
    net, times, clock = executor.net, dict[int, int](), 0
    request = Request(
        executor.layers,
        keep=frozenset(wanted),
        given=frozenset(given),
        constants=executor.weights,
        split=True,
    )

    def note(label: str) -> None:
        nonlocal clock
        net.backend.synchronize()
        before, clock = clock, time.perf_counter_ns()
        if label.startswith("forward "):
            number = int(label.removeprefix("forward "))
            times[number] = times.get(number, 0) + clock - before

    states = {blob: net.backend.read(blob.data) for layer in net.layers for blob in layer.state}
    executor.on_segment = note
    try:
        for _ in range(2):  # The first pass compiles.
            for value, array in given.items():
                executor.feed(value, array)
            times.clear()
            clock = time.perf_counter_ns()
            executor.run(request)
    finally:
        executor.on_segment = None
    for blob, array in states.items():
        if blob.shape == array.shape:
            net.backend.write(blob.data, array)
    return times
