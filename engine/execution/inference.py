"""Runs a trained net for the values that a caller wants, and for nothing else."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from ...layers.data.input import Input
from ..net.graph import Value
from ..net.net import Net
from .executor import Executor
from .stages import HostStage, Request


class Inference:
    """BatchNorm and Scale fold into convolutions, and weights are packed only when they change."""

    def __init__(self, net: Net) -> None:
        self.net, self.executor = net, Executor(net)
        self.inputs = [top for x in net.nodes if isinstance(x.layer, Input) for top in x.tops]
        self._requests: dict[tuple[tuple[Value, ...], ...], Request] = {}
        self._latest: tuple[object, ...] = ()  # a request, its shapes, and the plans that ran it

    def needs(self, wanted: tuple[Value, ...]) -> list[Value]:
        """Return the inputs that those values depend on."""
        read = set(wanted)
        for stage in self.executor.stages(self._request(wanted, tuple(self.inputs))):
            read.update(stage.node.bottoms if isinstance(stage, HostStage) else stage.inputs)
        return [value for value in self.inputs if value in read]

    def run(
        self, given: Mapping[Value, NDArray[Any]], wanted: tuple[Value, ...]
    ) -> list[NDArray[Any]]:
        """`given` holds the needed `inputs`, or later values, in any shapes that the net takes."""
        executor, request = self.executor, self._request(wanted, tuple(given))
        for value, array in given.items():
            executor.feed(value, array)
        shapes = [array.shape for array in given.values()]
        if (request, shapes, executor.latest) != self._latest or not executor.repeat():
            self._latest = ()
            executor.run(request)
            self._latest = request, shapes, executor.latest
        self.net.context.session.error_flag.check()
        return [given[x] if x in given else executor.read(x) for x in wanted]

    def _request(self, wanted: tuple[Value, ...], given: tuple[Value, ...]) -> Request:
        if (request := self._requests.get((wanted, given))) is None:
            request = self._requests[wanted, given] = Request(
                self.executor.layers,
                keep=frozenset(wanted),
                given=frozenset(given),
                constants=self.executor.weights,
            )
        return request
