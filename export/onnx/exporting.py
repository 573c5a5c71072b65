"""Exports a net, checks it in ONNX Runtime against ours, and finds its dynamic axes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Shape
from ...engine.execution.inference import Inference
from ...engine.net.graph import Node, Value
from ...engine.net.net import Net
from ...errors import CupressoError
from .conversion import convert
from .model import Ports, serialised, session_for

Array = NDArray[Any]
TOLERANCE = 1e-3  # relative L2, for nets hundreds of layers deep on an input of noise
# A last bit can change what these choose, so each is tried on ONNX Runtime's own bottoms.
_DISCONTINUOUS = (
    "ArgMax",
    "BoxOutput",
    "CTCGreedyDecoder",
    "DetectionOutput",
    "Filter",
    "Proposal",
    "Threshold",
)


@dataclass(frozen=True)
class Exported:
    content: bytes
    inputs: Ports
    error: float  # the largest relative error


class _Mismatch(CupressoError):
    pass


def export(net: Net) -> Exported:
    graph, names = convert(net)
    trial = _Trial(net, names)
    inputs, ranks = trial.inference.inputs, {names[x]: [None] * len(x.shape) for x in trial.seen}
    loose: Ports = {value.name: [None] * len(value.shape) for value in inputs}
    shapes = {value: value.shape for value in inputs}
    trial.load(serialised(graph, net.name, loose, ranks))
    errors = [trial.compare(shapes)]

    ports: dict[str, list[int | str | None]] = {value.name: list(value.shape) for value in inputs}
    for axes, growth in trial.dynamic_axes(graph.fixes_size):
        grown = {
            x: tuple(n + growth if (x, a) in axes else n for a, n in enumerate(x.shape))
            for x in inputs
        }
        try:
            errors.append(trial.compare(grown))
        except _Mismatch:
            if "batch" in axes.values():
                raise
        except CupressoError:
            pass  # The net itself takes no other size there.
        else:
            for (value, axis), name in axes.items():
                ports[value.name][axis] = name
    outputs = {names[value]: ranks[names[value]] for value in net.outputs}
    return Exported(serialised(graph, net.name, ports, outputs), ports, max(errors))


class _Trial:
    def __init__(self, net: Net, names: Mapping[Value, str]) -> None:
        self.net, self.names, self.inference = net, names, Inference(net)
        self._discontinuous = [
            node
            for node in net.nodes
            if node.layer.spec.type.endswith(_DISCONTINUOUS)
            or (node.layer.spec.type == "Pooling" and node.tops[1:])
        ]
        touched = [value for node in self._discontinuous for value in node.bottoms + node.tops]
        self.seen = list(dict.fromkeys([*net.outputs, *touched]))
        # What each input is to the layers that read it, such as ("ROIPooling", 1).
        self._roles: dict[Value, set[tuple[str, int]]] = {}
        for node in reversed(net.nodes):
            for place, bottom in enumerate(node.bottoms):
                later = [
                    self._roles.get(top, set()) for top in node.tops if node.layer.shares_bottom
                ]
                self._roles.setdefault(bottom, set()).update(
                    [(node.layer.spec.type, place)], *later
                )

    def load(self, content: bytes) -> None:
        try:
            self._session = session_for(content)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise _Mismatch(f"{self.net.place}: ONNX Runtime refuses the model: {error}") from error

    def dynamic_axes(
        self, is_size_fixed: bool
    ) -> Iterator[tuple[dict[tuple[Value, int], str], int]]:
        """Yield input axes that may vary together, with their names, and a growth to test."""
        inputs = [value for value in self.inference.inputs if value.shape]
        regions = [value for value in inputs if self._holds_regions(value)]
        others = [value for value in inputs if value not in regions]
        is_recurrent = any(map(self._marks_sequences, others))
        rows = others[0].shape[0] if others else 0
        yield (
            {(x, 0): "steps" if is_recurrent else "batch" for x in others if x.shape[0] == rows},
            1,
        )
        if is_recurrent:
            yield {(x, int(x.shape[0] in (rows, 1))): "batch" for x in others if x.shape[1:]}, 1
        if regions:
            yield {(value, 0): "regions" for value in regions}, 3
        images = [value for value in others if len(value.shape) == 4]
        if images and not is_size_fixed:
            alike = [value for value in images if value.shape[2:] == images[0].shape[2:]]
            yield {(x, a): name for x in alike for a, name in ((2, "height"), (3, "width"))}, 32

    def compare(self, shapes: Mapping[Value, Shape]) -> float:
        """Return the largest error. Raise if the net cannot run, or if ONNX Runtime differs."""
        given = {value: self._noise(value, shape) for value, shape in shapes.items()}
        self.inference.run(given, tuple(self.net.outputs))
        try:
            names = list(dict.fromkeys(self.names[value] for value in self.seen))
            found = self._session.run(names, {value.name: x for value, x in given.items()})
        except Exception as error:
            raise _Mismatch(
                f"{self.net.place}: ONNX Runtime cannot run the model: {error}"
            ) from error
        theirs = {value: found[names.index(self.names[value])] for value in self.seen}
        errors = [0.0]
        for node in self._discontinuous:
            errors += self._errors(given, node.bottoms, theirs, None)
            errors += self._errors({x: theirs[x] for x in node.bottoms}, node.tops, theirs, node)
            given |= {top: theirs[top] for top in node.tops}
        return max(errors + self._errors(given, self.net.outputs, theirs, None))

    def _errors(
        self,
        given: Mapping[Value, Array],
        wanted: Sequence[Value],
        theirs: Mapping[Value, Array],
        node: Node | None,
    ) -> list[float]:
        errors = []
        for value, ours in zip(wanted, self.inference.run(given, tuple(wanted)), strict=True):
            if node and node.layer.spec.type.endswith("DetectionOutput"):
                ours = ours[:, :, ours[0, 0, :, 1] >= 0]
            errors.append(_error(theirs[value], ours))
            if not errors[-1] <= TOLERANCE:
                raise _Mismatch(
                    f'{self.net.place}: the output "{value.name}" differs in ONNX Runtime: its '
                    f"shape is {theirs[value].shape} and ours {ours.shape}, and the relative "
                    f"error is {errors[-1]:.2g}."
                )
        return errors

    def _holds_regions(self, value: Value) -> bool:
        kinds = "ROIPooling", "PSROIPooling", "ROIAlign", "ROIGridAlign"
        return any((kind, 1) in self._roles.get(value, ()) for kind in kinds)

    def _marks_sequences(self, value: Value) -> bool:
        return bool(self._roles.get(value, set()) & {("LSTM", 1), ("Lstm", 1), ("RNN", 1)})

    def _noise(self, value: Value, shape: Shape) -> Array:
        """Return a test input: noise in [0, 1), or valid boxes or image sizes where needed."""
        noise = np.random.default_rng(0).random(shape, np.float32)
        if self._holds_regions(value):
            return np.sort(noise.reshape(-1, 5) * 200).reshape(shape) * (
                np.arange(noise.size) % 5 > 0
            ).reshape(shape)
        if ("Proposal", 2) in self._roles.get(value, ()):
            return np.resize(np.array([200, 200, 1], np.float32), shape)
        if self._roles.get(value, set()) & {("DetectionOutput", 2), ("RefineDetectionOutput", 2)}:
            specs = [node.layer.spec.detection_output_param for node in self._discontinuous]
            side = 1 if all(spec.normalized_bbox for spec in specs) else 200
            noise[:, 0] = np.sort(noise[:, 0].reshape(-1, 4) * side).reshape(noise[:, 0].shape)
        if self._marks_sequences(value):
            # Our layers would go on from the last trial's state. A step may be several rows.
            rows = max(node.layer.spec.lstm_param.batch_size or 1 for node in self.net.nodes)
            noise[:rows] = 0
        return noise


def _error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape or (np.isfinite(actual) != np.isfinite(expected)).any():
        return np.inf
    actual, expected = (x[np.isfinite(expected)].astype(np.float64) for x in (actual, expected))
    return float(np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-3))
