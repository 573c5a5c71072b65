"""Runs series through a design's nets on the engine."""

from functools import cache
from math import prod
from typing import Any

import numpy as np

from ...backends.backend import Backend
from ...engine.execution.devices import open_backend
from ...engine.execution.executor import Executor
from ...engine.execution.stages import Request
from ...engine.log import quiet
from ...engine.net.net import Net
from ...engine.net.weights import copy_layers
from ...errors import CupressoError
from ...layers.core.context import Session
from ...protos import caffe_pb2 as pb
from ...protos.place import SourceLocation
from ...protos.prototxt import Parsed
from ..data.series import Floats, Series
from .design import Design
from .weights import Weights

LOCATION = SourceLocation.unknown("the model")
# The most series, and the most time steps in all, that one prediction pass takes.
_MAX_SERIES, _MAX_STEPS = 64, 1 << 13


class Predictor:
    """Runs a net that has the design's inputs and output."""

    def __init__(self, executor: Executor, has_constant_weights: bool = False) -> None:
        self._executor = executor
        constants = executor.weights if has_constant_weights else None
        self._request = Request(executor.layers, constants=constants)

    @staticmethod
    def of(design: Design, weights: Weights, gpu: int | None) -> "Predictor":
        net = build_net(design, gpu)
        with quiet():
            copy_layers([net], list(weights), "the model's weights")
        return Predictor(Executor(net), has_constant_weights=True)

    @staticmethod
    def batch_for(steps: int, count: int) -> int:
        """Return the batch size that divides `count` series most evenly among the passes."""
        passes = -(-count // max(1, min(_MAX_SERIES, _MAX_STEPS // steps)))
        return -(-count // passes)

    def __call__(self, series: Series) -> Floats:
        """Predict in batches of one size, padding the last with repeats, so one plan serves."""
        batch, outputs = self.batch_for(series.values.shape[1], len(series)), []
        for rows in np.resize(np.arange(len(series)), (-(-len(series) // batch), batch)):
            feed(self._executor, series[rows])
            self._executor.run(self._request)
            outputs.append(output_of(self._executor, len(rows)))
        return np.vstack(outputs)[: len(series)]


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
