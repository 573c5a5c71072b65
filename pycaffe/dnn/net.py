"""`cv2.dnn.Net`"""

import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cupresso.backends.backend import Backend
from cupresso.engine.execution.devices import open_backend
from cupresso.engine.execution.inference import Inference
from cupresso.engine.log import quiet
from cupresso.engine.net.deploy import Deployment
from cupresso.engine.net.graph import Node, Value
from cupresso.errors import CupressoError
from cupresso.formats.models.weights import StoredLayer, parse_weights, read_weights
from cupresso.layers.core.registry import layer_types
from cupresso.protos.prototxt import decode_text, parse_net, read_net
from cupresso.spelling import did_you_mean

from .constants import DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16
from .custom import custom_types, hand_over
from .images import shifted_and_scaled

Array = NDArray[np.float32]
Given = str | os.PathLike[str] | bytes | bytearray | memoryview | NDArray[np.uint8]


class Net:
    """Layers go by their names, and count from 1. The net is built at its first `forward`."""

    def __init__(
        self, deployment: Deployment, weights: tuple[list[StoredLayer], str] | None
    ) -> None:
        self._deployment, self._weights = deployment, weights
        self._names, seen = list[str](), Counter[str]()
        for spec in deployment.layers:
            self._names.append(f"{spec.name}_{seen[spec.name]}" if seen[spec.name] else spec.name)
            seen[spec.name] += 1
        self._given: dict[str, Array] = {}
        self._inference: Inference | None = None
        self._requests: dict[
            tuple[str, ...], tuple[tuple[Value, ...], list[Node], list[Value]]
        ] = {}
        self._uses_gpu, self._nanoseconds = False, 0
        self._lock = threading.Lock()

    def setInput(
        self,
        blob: ArrayLike,
        name: str = "",
        scalefactor: float = 1.0,
        mean: ArrayLike | None = None,
    ) -> None:
        """Copies it. With no name, it is for the first input."""
        inputs = self._deployment.inputs
        name = name or next(iter(inputs), "")
        if name not in inputs:
            raise CupressoError(
                f'There is no input "{name}". The net has {", ".join(inputs) or "none"}.'
            )
        self._given[name] = shifted_and_scaled(
            np.array(blob, np.float32, order="C"), mean, scalefactor
        )

    @overload
    def forward(self, outputName: str | None = None) -> Array: ...  # type: ignore[overload-overlap]

    @overload
    def forward(self, outputName: Sequence[str]) -> tuple[Array, ...]: ...

    def forward(self, outputName: Any = None, *, outBlobNames: Any = None) -> Any:
        """The first top of the last layer, or of each that is named. Blobs' names work too."""
        given = outBlobNames if outputName is None else outputName
        is_single = given is None or isinstance(given, str)
        names = (given or self._names[-1],) if is_single else tuple(given)
        with self._lock:
            start, inference = time.perf_counter_ns(), self._inference or self._build()
            if names not in self._requests:
                nodes, wanted = zip(*(self._find(inference, name) for name in names), strict=True)
                self._requests[names] = wanted, list(nodes), inference.needs(wanted)
            wanted, writers, needed = self._requests[names]
            arrays = inference.run({value: self._input(value.name) for value in needed}, wanted)
            results = tuple(map(self._padded, writers, arrays))
            self._nanoseconds = time.perf_counter_ns() - start
        return results[0] if is_single else results

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(self._names)

    def getLayerId(self, layer: str) -> int:
        return self._names.index(layer) + 1 if layer in self._names else -1

    def getUnconnectedOutLayers(self) -> NDArray[np.int32]:
        """The numbers of the layers that no other reads from."""
        writers: dict[str, int] = {}
        unread = set(range(1, len(self._names) + 1))
        for number, spec in enumerate(self._deployment.layers, 1):
            unread -= {writers.get(bottom, 0) for bottom in spec.bottom}
            writers |= dict.fromkeys(spec.top, number)
            unread -= {number} if not spec.top else set()
        return np.array(sorted(unread), np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._names[number - 1] for number in self.getUnconnectedOutLayers())

    def getPerfProfile(self) -> tuple[int, NDArray[np.float64]]:
        """The last pass in nanoseconds, which are OpenCV's ticks on Linux. Layers have no times."""
        return self._nanoseconds, np.zeros((len(self._names), 1))

    def empty(self) -> bool:
        return not self._names

    def setPreferableBackend(self, backendId: int) -> None:
        """Has no effect."""

    def setPreferableTarget(self, targetId: int) -> None:
        """A CUDA target takes GPU 0, or warns and takes the CPU. Any other takes the CPU."""
        uses_gpu = targetId in (DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16)
        with self._lock:
            has_changed, self._uses_gpu = uses_gpu != self._uses_gpu, uses_gpu
            if self._inference and has_changed:
                self._inference.net.context.session.move_to(self._open_backend())

    def _open_backend(self) -> Backend:
        with quiet():
            return open_backend(0 if self._uses_gpu else None, asked_by="The preferable target")

    def _build(self) -> Inference:
        if not self._given and self._deployment.inputs:
            raise CupressoError("The net has no input yet. Call setInput first.")
        backend = self._open_backend()
        shapes = {name: array.shape for name, array in self._given.items()}
        self._inference = Inference(self._deployment.build(shapes, self._weights, backend))
        self._weights = None
        return self._inference

    def _input(self, name: str) -> Array:
        if name not in self._given:
            raise CupressoError(f'The input "{name}" is not set. Call setInput(blob, "{name}").')
        return self._given[name]

    def _find(self, inference: Inference, name: str) -> tuple[Node, Value]:
        nodes, specs = iter(inference.net.nodes), self._deployment.layers
        own = [
            next(x for x in nodes if (x.layer.name, x.layer.spec.type) == (s.name, s.type))
            for s in specs
        ]
        found = {top.name: (node, top) for node in inference.net.nodes for top in node.tops}
        for layer, node in zip(self._names, own, strict=True):
            found |= {f"{layer}.{n}": (node, top) for n, top in enumerate(node.tops)}
            if node.tops:
                found[layer] = node, node.tops[0]
        if name not in found:
            raise CupressoError(f'There is no layer or blob "{name}".{did_you_mean(name, found)}')
        return found[name]

    def _padded(self, writer: Node, array: Array) -> Array:
        """OpenCV's outputs have sizes that do not depend on the data."""
        kind = writer.layer.spec.type
        if kind == "DetectionOutput":
            rows = array[0, 0]
            images = len(next(iter(self._given.values()), rows))
            most = writer.layer.spec.detection_output_param.keep_top_k * images
            padded = np.zeros((1, 1, max(most, len(rows)), rows.shape[1]), np.float32)
            padded[0, 0, : len(rows)] = np.where(rows[:, 1:2] < 0, 0, rows)
            return padded
        if kind == "Proposal":
            return np.pad(
                array, ((0, writer.layer.spec.proposal_param.post_nms_topn - len(array)), (0, 0))
            )
        return array


def readNetFromCaffe(
    prototxt: Given | None = None,
    caffeModel: Given | None = None,
    *,
    bufferProto: Given | None = None,
    bufferModel: Given | None = None,
) -> Net:
    """Each is a path, or a buffer that holds the file."""
    net = bufferProto if prototxt is None else prototxt
    model = bufferModel if caffeModel is None else caffeModel
    types = layer_types(), custom_types()
    if isinstance(net, str | os.PathLike):
        source = read_net(net, *types)
    elif net is None:
        raise CupressoError("Give the prototxt, as a path or a buffer.")
    else:
        source = parse_net(decode_text(bytes(net)), "the prototxt buffer", *types)
    weights = None
    if isinstance(model, str | os.PathLike):
        weights = (read_weights(model), os.fspath(model)) if model else None
    elif model is not None and len(model):
        weights = parse_weights(bytes(model), "the model buffer"), "the model buffer"
    hand_over(source.message, {layer.name: layer for layer in weights[0]} if weights else {})
    return Net(Deployment(source), weights)


def readNet(
    model: str | os.PathLike[str], config: str | os.PathLike[str] = "", framework: str = ""
) -> Net:
    """A prototxt and its weights, in either order."""
    if framework.lower() not in ("", "caffe"):
        raise CupressoError(f"This reads Caffe's models alone, not those of {framework}.")
    paths = sorted((model, config), key=lambda path: not path or ".caffemodel" in os.fspath(path))
    return readNetFromCaffe(*paths)
