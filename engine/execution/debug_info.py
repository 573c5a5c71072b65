"""Caffe's `debug_info`: logs the mean absolute value of each blob, parameter and gradient."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ..log import get_logger
from ..net.graph import Node, Value
from ..net.net import Net
from .stages import Request

log = get_logger(__name__)

Reader = Callable[[Value], NDArray[Any]]


class DebugInfo:
    def __init__(self, net: Net) -> None:
        self._net = net
        self._requests = WeakKeyDictionary[Request, Request]()

    def keeping_all(self, request: Request) -> Request:
        """Return a request that also keeps every value and every gradient.

        Keeping them changes no bit of the results. A layer that shares a parameter starts a stage,
        because Caffe logs that parameter's gradient as far as it has been summed.
        """
        if request not in self._requests:
            nodes = self._net.nodes
            values = frozenset(top for node in nodes for top in node.tops)
            users = Counter(blob.owner for node in nodes for blob in node.layer.blobs)
            sharing = [x.number for x in nodes if any(users[b.owner] > 1 for b in x.layer.blobs)]
            self._requests[request] = replace(
                request, keep=values, keep_gradients=values, cuts={*request.cuts, *sharing}
            )
        return self._requests[request]

    def log_forward(self, nodes: Iterable[Node], read: Reader) -> None:
        line = "    [Forward] Layer %s, %s blob %s data: %g"
        for node in nodes:
            layer = node.layer
            for top in node.tops:
                log.info(line, layer.name, "top", top.name, _magnitude(read(top)))
            names = {index: spec.name for index, spec in enumerate(layer.spec.param)}
            for index, blob in enumerate(layer.blobs):
                size = _magnitude(self._net.backend.read(blob.data))
                log.info(line, layer.name, "param", names.get(index) or index, size)

    def log_backward(self, nodes: Iterable[Node], read_gradient: Reader) -> None:
        """Log those of `nodes` that run backward, in the order given."""
        line = "    [Backward] Layer %s, %s blob %s diff: %g"
        for node in (x for x in nodes if x.runs_backward):
            layer = node.layer
            for bottom in (x for x in node.bottoms if x.gets_gradient):
                log.info(line, layer.name, "bottom", bottom.name, _magnitude(read_gradient(bottom)))
            # Caffe has lines for BatchNorm's statistics too, unless the prototxt freezes them.
            has_statistics = layer.starts_backward and not any(x.lr_mult for x in layer.blobs)
            for index, blob in enumerate(layer.blobs):
                if blob.lr_mult or has_statistics or self._net.force_backward:
                    size = _magnitude(self._net.backend.read(blob.diff))
                    log.info(line, layer.name, "param", index, size)

    def log_norms(self) -> None:
        sums, squares = [0.0, 0.0], [0.0, 0.0]
        for blob in self._net.parameters:
            for index, tensor in enumerate((blob.data, blob.diff)):
                values = self._net.backend.read(tensor).astype(np.float64)
                sums[index] += np.abs(values).sum()
                squares[index] += np.square(values).sum()
        log.info(
            "    [Backward] All net params (data, diff): L1 norm = (%g, %g); L2 norm = (%g, %g)",
            *sums,
            *map(math.sqrt, squares),
        )


def _magnitude(values: NDArray[Any]) -> float:
    return float(np.abs(values).mean(dtype=np.float64)) if values.size else math.nan
