"""Runs series through a design's nets on the engine."""

from collections.abc import Iterator
from functools import cache
from math import prod
from typing import Any

import numpy as np

from ...backends.backend import Backend
from ...backends.ir.geometry import divide_up
from ...engine.execution.devices import open_backend
from ...engine.execution.executor import Executor
from ...engine.execution.stages import Request
from ...engine.log import quiet
from ...engine.net.graph import Value
from ...engine.net.net import Net
from ...engine.net.weights import copy_layers
from ...errors import CupressoError
from ...layers.core.context import Session
from ...protos import caffe_pb2 as pb
from ...protos.place import SourceLocation
from ...protos.prototxt import Parsed
from ..data.series import Floats, Rows, Series
from .design import Design
from .weights import Weights

LOCATION = SourceLocation.unknown("the model")
# The most series, and the most time steps in all, that one prediction pass takes.
_MAX_SERIES, _MAX_STEPS = 64, 1 << 13


class Predictor:
    """Runs a net that has the design's inputs and output."""

    def __init__(
        self, executor: Executor, has_constant_weights: bool = False, keep: Value | None = None
    ) -> None:
        self._executor, self._batch = executor, 0
        constants = executor.weights if has_constant_weights else None
        kept = frozenset([keep] if keep else [])
        self._request = Request(executor.layers, keep=kept, constants=constants)

    @staticmethod
    def of(design: Design, weights: Weights, gpu: int | None) -> "Predictor":
        net = build_net(design, gpu)
        with quiet():
            copy_layers([net], list(weights), "the model's weights")
        return Predictor(Executor(net), has_constant_weights=True)

    def __call__(self, series: Series) -> Floats:
        batches = self.run(series, np.arange(len(series)))
        return np.vstack([output_of(self._executor, self._batch)[: len(x)] for x in batches])

    def run(self, series: Series, rows: Rows) -> Iterator[Rows]:
        """Run these rows, and yield those of each batch after its pass.

        Batches have one size, so that one plan serves. The last is padded with repeats.
        """
        most = max(1, min(_MAX_SERIES, _MAX_STEPS // series.values.shape[1]))
        even = divide_up(len(rows), divide_up(len(rows), most))
        if not even / 4 <= self._batch <= 2 * even:  # Otherwise the last plan is good enough.
            self._batch = even
        for start in range(0, len(rows), self._batch):
            own = rows[start : start + self._batch]
            feed(self._executor, series[np.resize(own, self._batch)])
            self._executor.run(self._request)
            yield own


def build_net(design: Design, gpu: int | None = None) -> Net:
    """Build the prediction net, without loading any weights."""
    with quiet():
        source = Parsed(design.predicting_net(1), LOCATION)
        net = Net(source, pb.NetState(phase=pb.TEST), Session(backend_for(gpu)))
    check_output(net, design)
    return net


def activation_bytes(design: Design) -> int:
    """Return the size of all the tops for one series, which bounds what a forward pass keeps."""
    nodes = [node for node in build_net(design).nodes if node.layer.spec.type != "Split"]
    return 4 * sum(prod(top.shape) for node in nodes for top in node.tops)


def check_output(net: Net, design: Design) -> None:
    shapes = [value.shape[1:] for value in net.outputs if value.name == "output"]
    if shapes != [(design.coding.outputs,)]:
        raise CupressoError(
            f'The top "scores" must have shape (batch, {design.coding.outputs}), but has '
            f"{shapes[0] if shapes else 'nothing'} for each series."
        )


def feed(executor: Executor, series: Series, **others: Floats | None) -> None:
    arrays: dict[str, Any] = {"data": series.values.transpose(0, 2, 1), **others}
    for top in executor.net.nodes[0].tops:
        executor.feed(top, series.mask[:, None] if top.name == "mask" else arrays[top.name])


def output_of(executor: Executor, batch: int) -> Floats:
    (value,) = (x for x in executor.net.outputs if x.name in ("output", "prediction"))
    return np.asarray(executor.read(value), np.float32).reshape(batch, -1)


@cache
def backend_for(gpu: int | None) -> Backend:
    with quiet():
        return open_backend(gpu)
