"""Runs series through a design's nets on the engine."""

from functools import cache
from typing import Any

import numpy as np

from ...backends.backend import Backend
from ...backends.plan import Workspace
from ...engine.execution.devices import cpu_backend, gpu_backend
from ...engine.execution.replay import Finished
from ...engine.execution.trainers import Runner, runner_for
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
    def __init__(self, net: Net, runner: Runner) -> None:
        self._net, self._runner = net, runner

    @staticmethod
    def of(design: Design, weights: Weights, gpu: int | None) -> "Predictor":
        net = build_net(design, gpu)
        with quiet():
            copy_layers([net], list(weights), "the model's weights")
        return Predictor(net, runner_for(net, Workspace(net.backend)))

    def __call__(self, series: Series) -> Floats:
        """Predict in batches of one size, padding the last with repeats, so one plan serves."""
        most = max(1, min(_MAX_SERIES, _MAX_STEPS // series.layout.steps))
        passes = -(-len(series) // most)
        outputs = []
        for rows in np.resize(np.arange(len(series)), (passes, -(-len(series) // passes))):
            feed(self._net, series[rows])
            outputs.append(output_of(self._runner.run(), len(rows)))
        return np.vstack(outputs)[: len(series)]


def build_net(design: Design, gpu: int | None = None) -> Net:
    """Build the prediction net, without loading any weights."""
    with quiet():
        source = Parsed(design.predicting_net(1), LOCATION)
        net = Net(source, pb.NetState(phase=pb.TEST), Session(backend_for(gpu)))
    check_output(net, design)
    return net


def check_output(net: Net, design: Design) -> None:
    shapes = [value.shape[1:] for value in net.outputs if value.name == "output"]
    if shapes != [(design.coding.outputs,)]:
        raise CupressoError(
            f'The top "scores" must have shape (batch, {design.coding.outputs}), but has '
            f"{shapes[0] if shapes else 'nothing'} for each series."
        )


def feed(net: Net, series: Series, targets: Floats | None = None) -> None:
    source = net.sources[0]
    arrays: dict[str, Any] = {"data": series.values.transpose(0, 2, 1), "label": targets}
    for name, blob in zip(source.spec.top, source.inputs, strict=True):
        array = series.mask[:, None] if name == "mask" else arrays[name]
        blob.reshape(array.shape)
        net.backend.write(blob.data, array)


def output_of(finished: Finished, batch: int) -> Floats:
    (values,) = (x.values for x in finished.outputs() if x.name in ("output", "prediction"))
    return np.asarray(values, np.float32).reshape(batch, -1)


@cache
def backend_for(gpu: int | None) -> Backend:
    with quiet():
        return cpu_backend() if gpu is None else gpu_backend(gpu)
