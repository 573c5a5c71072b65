"""Builds a net at its first pass, and runs it for the outputs that are asked for."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cupresso.backends.backend import Backend
from cupresso.backends.ir.expr import Shape
from cupresso.backends.ir.precision import Precision
from cupresso.engine.execution.devices import open_backend
from cupresso.engine.execution.inference import Inference
from cupresso.engine.log import quiet
from cupresso.engine.net.graph import Value
from cupresso.errors import CupressoError

from ..collector import collector_paused
from ..runtime import current_precision
from .arguments import Array
from .custom import custom_classes
from .description import Description, Pin
from .graph import Graph
from .profile import time_layers
from .weights import Weights


class Pass(NamedTuple):
    """A forward pass that has run."""

    inputs: Mapping[str, Array]
    pins: tuple[Pin, ...]
    nanoseconds: int


class Runner:
    """Inputs go by their names in the prototxt. One thread at a time may use it."""

    def __init__(self, description: Description, weights: Weights) -> None:
        self.description, self.weights = description, weights
        self.shapes = {
            name: shape for name, shape in description.deployment.inputs.items() if shape
        }
        self.latest: Pass | None = None
        self._uses_gpu = False
        self._precision = current_precision()
        self._custom: dict[str, type] | None = None  # as they were at the first pass
        self._built: tuple[Graph, Inference] | None = None
        self._requests: dict[tuple[Pin, ...], tuple[tuple[Value, ...], list[Value]]] = {}

    def _build(self, inputs: Mapping[str, Array]) -> tuple[Graph, Inference]:
        if self._built is None:
            if not inputs and self.description.deployment.inputs:
                raise CupressoError("The net has no input yet. Call setInput first.")
            graph = self.graph({name: x.shape for name, x in inputs.items()}, self._open_backend())
            graph.net.context.session.precision = self._precision
            graph.load()
            self._built, self._requests = (graph, Inference(graph.net)), {}
            self._custom = custom_classes() if self._custom is None else self._custom
        return self._built

    def graph(self, shapes: Mapping[str, Shape], backend: Backend) -> Graph:
        """Return a new net, with the custom layers that are registered by now."""
        custom = custom_classes() if self._custom is None else self._custom
        if custom.keys() != self.description.custom_types:
            self.description = self.description.with_custom_types(custom)
        return Graph(self.description, self.weights, custom, {**self.shapes, **shapes}, backend)

    def run(self, inputs: Mapping[str, Array], pins: tuple[Pin, ...]) -> list[Array]:
        if self._built:
            return self._run(inputs, pins)
        with collector_paused():
            return self._run(inputs, pins)

    def _run(self, inputs: Mapping[str, Array], pins: tuple[Pin, ...]) -> list[Array]:
        graph, inference = self._build(inputs)
        start = time.perf_counter_ns()
        given, wanted = self._request(inputs, pins)
        arrays = inference.run(given, wanted)
        self.latest = Pass(inputs, pins, time.perf_counter_ns() - start)
        for place, value in enumerate(wanted):
            if value in given:
                arrays[place] = arrays[place].copy()
            elif graph.net.has_host_layers:
                first = next((inputs[x.name] for x in graph.inputs if x.name in inputs), None)
                images = len(first) if first is not None and first.ndim else 1
                arrays[place] = _padded(arrays[place], graph.padded_rows(value, images))
        return arrays

    def layer_times(self, done: Pass) -> NDArray[np.float64]:
        """Return each layer's share of the time of a pass, as a further pass measures it."""
        graph, inference = self._build(done.inputs)
        by_node = time_layers(inference.executor, *self._request(done.inputs, done.pins))
        nodes = map(graph.node, range(1, len(self.description.entries)))
        times = np.array([by_node.pop(node.number, 0) if node else 0 for node in nodes], float)
        return np.asarray(times * (done.nanoseconds / max(times.sum(), 1)))

    def set_weights(self, position: int, arrays: Sequence[Array]) -> None:
        if not self.weights.replace(position, arrays):
            self._built = None

    def use_gpu(self, uses_gpu: bool) -> None:
        has_changed, self._uses_gpu = uses_gpu != self._uses_gpu, uses_gpu
        if self._built and has_changed:
            self._built[0].net.context.session.move_to(self._open_backend())

    def use_precision(self, precision: Precision) -> None:
        if precision is not self._precision:
            self._precision, self._built = precision, None

    def _open_backend(self) -> Backend:
        with quiet():
            return open_backend(0 if self._uses_gpu else None, asked_by="The preferable target")

    def _request(
        self, inputs: Mapping[str, Array], pins: tuple[Pin, ...]
    ) -> tuple[dict[Value, Array], tuple[Value, ...]]:
        if pins not in self._requests:
            graph, inference = self._build(inputs)
            wanted = tuple(map(graph.value, pins))
            self._requests[pins] = wanted, inference.needs(wanted)
        wanted, needed = self._requests[pins]
        try:
            return {value: inputs[value.name] for value in needed}, wanted
        except KeyError as error:
            (name,) = error.args
            message = f'The input "{name}" is not set. Call setInput(blob, "{name}").'
            raise CupressoError(message) from None


def _padded(array: Array, rows: int) -> Array:
    """OpenCV's detections and proposals have a fixed number of rows, and the spare ones are 0."""
    if not rows:
        return array
    padded = np.zeros((*array.shape[:-2], max(rows, array.shape[-2]), array.shape[-1]), np.float32)
    is_placeholder = array.ndim == 4 and array[..., 1:2] < 0  # for an image with no detection
    padded[..., : array.shape[-2], :] = np.where(is_placeholder, 0, array)
    return padded
