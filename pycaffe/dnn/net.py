"""`cv2.dnn.Net`"""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from math import prod
from numbers import Integral
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cupresso.backends.ir.expr import Shape
from cupresso.backends.ir.precision import Precision
from cupresso.backends.reference import ReferenceBackend
from cupresso.errors import CupressoError
from cupresso.formats.atomic import write_file
from cupresso.spelling import did_you_mean

from . import costs
from .arguments import Array, blob_from, integers, number, scalar, text
from .constants import (
    DNN_BACKEND_CUDA,
    DNN_BACKEND_DEFAULT,
    DNN_BACKEND_OPENCV,
    DNN_TARGET_CPU,
    DNN_TARGET_CUDA,
    DNN_TARGET_CUDA_FP16,
)
from .description import Description, Pin
from .graph import Graph, as_matrices
from .images import shifted_and_scaled
from .layer import Layer
from .opencv import methods_raise_opencv_errors
from .profile import LayerTimes
from .runner import Pass, Runner
from .weights import Weights

Shapes = tuple[NDArray[np.int32], ...]
_INPUT_TYPE = "__NetInputLayer__"
_BYTES_PER_VALUE = 4


class _OwnInputs(threading.local):
    def __init__(self) -> None:
        self.arrays: Mapping[str, Array] = {}


@methods_raise_opencv_errors
class Net:
    """A net for inference, as `readNetFromCaffe` returns it. It is built at its first `forward`.

    A layer is identified by its name, or by its number from 1. Threads may share a net: `forward`
    uses the inputs that its own thread has set, and for any other input the latest that any thread
    has set.
    """

    def __init__(self, runner: Runner | None = None) -> None:
        self._runner = runner or Runner(Description("", "an empty net", ()), Weights([], [], ""))
        # From the names that a script uses to those in the prototxt.
        self._inputs = {name: name for name in self._description.input_names}
        self._latest_inputs: Mapping[str, Array] = {}
        self._own_inputs = _OwnInputs()
        self._registered_outputs: dict[str, int] = {}
        self._preferable_target = DNN_TARGET_CPU
        self._lock = threading.RLock()

    def setInput(
        self,
        blob: ArrayLike,
        name: str | None = "",
        scalefactor: float | None = 1.0,
        mean: ArrayLike | None = None,
    ) -> None:
        """Set an input to a copy of (blob - mean) * scalefactor.

        Args:
            blob: An array, usually of shape (batch, channels, height, width). The shape may differ
                from the prototxt's.
            name: The input's name. By default it is the first input.
            scalefactor: The factor that is applied after the mean.
            mean: A value for each channel.

        Raises:
            CupressoError: The net has no such input.
        """
        name = self._input_named(text(name, "the input's name") or next(iter(self._inputs), ""))
        scale, means = number(scalefactor, "scalefactor", 1), scalar(mean, "mean", 0)
        array = shifted_and_scaled(blob_from(blob, "the blob"), means, scale)
        self._own_inputs.arrays = {**self._own_inputs.arrays, name: array}
        with self._lock:
            self._latest_inputs = {**self._latest_inputs, name: array}

    def setInputsNames(self, inputBlobNames: Sequence[str]) -> None:
        """Rename the inputs, in their order. Any that are left over keep their names."""
        names = _names(inputBlobNames)
        renamed = [*names, *list(self._inputs)[len(names) :]]
        if len(names) > len(self._inputs) or len(set(renamed)) < len(renamed):
            raise CupressoError(f"Give different names for at most {len(self._inputs)} input(s).")
        self._inputs = dict(zip(renamed, self._inputs.values(), strict=True))

    def setInputShape(self, inputName: str, shape: Sequence[int]) -> None:
        """Replace the shape that the prototxt gives an input. `setInput` may still give another."""
        self._runner.shapes[self._input_named(inputName)] = integers(shape, "the shape")

    @overload
    def forward(self, outputName: str | None = None) -> Array: ...

    @overload
    def forward(self, *args: Any, **kwargs: Any) -> tuple[Array, ...]: ...

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the layers that lead to the requested outputs, and return those as new arrays.

        `forward()` returns the first output of the last layer, `forward(name)` that of the named
        layer, and `forward(names)` that of each layer in a list. The names of blobs work too.
        `forward(outputBlobs, name)` returns all outputs of one layer.

        Raises:
            CupressoError: A name or a layer's type is unknown, a shape does not fit, or a layer has
                no weights.
        """
        given = _forward_arguments(args, kwargs)
        if given.get("outBlobNames") is not None:
            return self._run([self._pin(name) for name in _names(given["outBlobNames"])])
        if self.empty():
            raise CupressoError("The net has no layers.")
        name = text(given.get("outputName"), "the layer's name")
        name = name or self._description.entries[-1].name
        if "outputBlobs" in given:
            return self.forwardAndRetrieve([name])[0]
        return self._run([self._pin(name)])[0]

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """Return all outputs of each of these layers."""
        layers = [self._pin(name).layer for name in _names(outBlobNames)]
        pins = [[Pin(x, n) for n in range(self._description.outputs(x))] for x in layers]
        arrays = iter(self._run([pin for each in pins for pin in each]))
        return tuple(tuple(next(arrays) for _ in each) for each in pins)

    def registerOutput(self, outputName: str, layerId: int, outputPort: int) -> int:
        """Name an output of a layer. From then on, only such outputs count as unconnected."""
        pin, taken = Pin(self._number(layerId), outputPort), self.getLayerId(outputName)
        self._check_output(pin)
        if taken >= 0 and pin != Pin(taken, 0):
            raise CupressoError(f'There is a layer "{outputName}" already.')
        found = taken if taken >= 0 else self._description.add_output(outputName, pin)
        self._registered_outputs[outputName] = found
        return found

    def getLayerNames(self) -> tuple[str, ...]:
        """Return the names of the layers, in order."""
        return tuple(entry.name for entry in self._description.entries[1:])

    def getLayerId(self, layer: str) -> int:
        """Return the number of the layer with the name `layer`, or -1 if there is none."""
        description = self._description
        return description.numbers.get(layer, description.own_names.get(layer, -1))

    def getLayer(self, layerId: Any = None, *, layerName: str | None = None) -> Layer:
        """Return a layer, which has `name`, `type` and `blobs`, by its number or its name."""
        found = self._number(layerId if layerName is None else layerName)
        return Layer(self, found, self._description.entries[found])

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({entry.type or _INPUT_TYPE for entry in self._description.entries}))

    def getLayersCount(self, layerType: str) -> int:
        return sum((entry.type or _INPUT_TYPE) == layerType for entry in self._description.entries)

    def getUnconnectedOutLayers(self) -> NDArray[np.int32]:
        """Return the numbers of the layers that no other reads from."""
        registered = [found for _, found in sorted(self._registered_outputs.items())]
        return np.array(registered or self._description.unconnected(), np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        """Return the names of the layers that no other layer reads from."""
        entries = self._description.entries
        return tuple(entries[found].name for found in self.getUnconnectedOutLayers())

    def getParam(self, layer: Any = None, numParam: int = 0, *, layerName: Any = None) -> Array:
        """Return a copy of a layer's parameter blob with the index `numParam`."""
        found = self._number(layer if layerName is None else layerName)
        blobs = self._blobs(found)
        return blobs[self._parameter_index(found, numParam, len(blobs))]

    def setParam(
        self, layer: Any = None, numParam: int = 0, blob: Any = None, *, layerName: Any = None
    ) -> None:
        """Replace a layer's parameter blob with the index `numParam` by `blob`."""
        found = self._number(layer if layerName is None else layerName)
        with self._lock:
            blobs = self._blobs(found)
            blobs[self._parameter_index(found, numParam, len(blobs))] = blob
            self._set_blobs(found, blobs)

    def getLayersShapes(
        self, netInputShapes: Any = None, *, netInputShape: Any = None
    ) -> tuple[NDArray[np.int32], tuple[Shapes, ...], tuple[Shapes, ...]]:
        """Return the layers' numbers, and the shapes of the inputs and of the outputs of each."""
        graph, layers = self._shaped(None, netInputShapes, netInputShape)
        inputs, outputs = (
            tuple(tuple(np.array(x, np.int32) for x in shapes_of(graph, n)) for n in layers)
            for shapes_of in (costs.input_shapes, costs.output_shapes)
        )
        return np.array(layers, np.int32), inputs, outputs

    def getFLOPS(
        self, layerId: Any = None, netInputShapes: Any = None, *, netInputShape: Any = None
    ) -> int:
        """Return OpenCV's estimate for the net or, if a number comes first, for that layer."""
        graph, layers = self._shaped(layerId, netInputShapes, netInputShape)
        return sum(costs.flops(graph, layer) for layer in layers)

    def getMemoryConsumption(
        self, layerId: Any = None, netInputShapes: Any = None, *, netInputShape: Any = None
    ) -> tuple[int, int]:
        """Return the bytes of the weights and of the outputs, if every output were stored."""
        graph, layers = self._shaped(layerId, netInputShapes, netInputShape)
        positions = (self._description.entries[layer].position for layer in layers)
        weights = [x for n in positions if n is not None for x in self._runner.weights.shapes(n)]
        outputs = [shape for layer in layers for shape in costs.output_shapes(graph, layer)]
        return (
            _BYTES_PER_VALUE * sum(map(prod, weights)),
            _BYTES_PER_VALUE * sum(map(prod, outputs)),
        )

    def getPerfProfile(self) -> tuple[int, LayerTimes]:
        """Return the time of the last pass and of each layer, in nanoseconds (OpenCV's ticks)."""
        done = self._runner.latest
        return done.nanoseconds if done else 0, LayerTimes(partial(self._layer_times, done))

    def dump(self) -> str:
        """Return the layers and their connections in Graphviz's language."""
        return self._description.dot()

    def dumpToFile(self, path: str | os.PathLike[str]) -> None:
        write_file(path, self.dump().encode())

    def empty(self) -> bool:
        return len(self._description.entries) == 1

    def setPreferableBackend(self, backendId: int) -> None:
        """Has no effect."""

    def setPreferableTarget(self, targetId: int) -> None:
        """Use GPU 0 for a CUDA target if it is usable, and otherwise the CPU."""
        with self._lock:
            self._preferable_target = targetId
            self._runner.use_gpu(targetId in (DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16))

    def setPrecision(self, precision: str) -> None:
        """Choose the precision of later passes. OpenCV has no such method.

        Args:
            precision: "float32", or "bf16" to multiply in bfloat16 on hardware that can. Inputs
                and outputs are float32 arrays either way.

        Raises:
            CupressoError: The name is neither of those.
        """
        with self._lock:
            self._runner.use_precision(Precision.named(precision, "setPrecision"))

    def enableFusion(self, fusion: bool) -> None:
        """Has no effect. The output of any layer can be asked for, fused or not."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """Has no effect. The back end chooses each convolution's algorithm."""

    @property
    def _description(self) -> Description:
        return self._runner.description

    def _given(self) -> dict[str, Array]:
        return {**self._latest_inputs, **self._own_inputs.arrays}

    def _run(self, pins: Sequence[Pin]) -> tuple[Array, ...]:
        with self._lock:
            return tuple(self._runner.run(self._given(), tuple(pins)))

    def _layer_times(self, done: Pass | None) -> NDArray[np.float64]:
        with self._lock:
            return self._runner.layer_times(done) if done else np.zeros(len(self.getLayerNames()))

    def _input_named(self, name: str) -> str:
        if name not in self._inputs:
            names = ", ".join(self._inputs) or "none"
            raise CupressoError(f'There is no input "{name}". The net has {names}.')
        return self._inputs[name]

    def _pin(self, name: str) -> Pin:
        """Find the name of a layer, of a blob, or of a layer's output such as "slice.1"."""
        numbers, aliases = self._description.numbers, self._description.aliases
        if name in numbers:
            return Pin(numbers[name], 0)
        if (blob := self._inputs.get(name, name)) in aliases:
            return aliases[blob]
        layer, _, output = name.rpartition(".")
        if layer in numbers and output.isdecimal():
            return self._check_output(Pin(numbers[layer], int(output)))
        hint = did_you_mean(name, [*numbers, *aliases])
        raise CupressoError(f'There is no layer or blob "{name}".{hint}')

    def _check_output(self, pin: Pin) -> Pin:
        entry, count = self._description.entries[pin.layer], self._description.outputs(pin.layer)
        if pin.output not in range(count):
            raise CupressoError(f'The layer "{entry.name}" has no output {pin.output}.')
        return pin

    def _number(self, layer: Any) -> int:
        if type(layer).__name__ == "DictValue":
            layer = layer.getStringValue() if layer.isString() else layer.getIntValue()
        if isinstance(layer, str):
            if (found := self.getLayerId(layer)) < 0:
                hint = did_you_mean(layer, self._description.numbers)
                raise CupressoError(f'There is no layer "{layer}".{hint}')
            return found
        last = len(self._description.entries) - 1
        if not isinstance(layer, Integral) or not 0 <= int(layer) <= last:
            raise CupressoError(f"Expected a layer's name or a number up to {last}, got {layer}.")
        return int(layer)

    def _parameter_index(self, layer: int, index: int | None, count: int) -> int:
        if (index or 0) not in range(count):
            name = self._description.entries[layer].name
            raise CupressoError(f'The layer "{name}" has {count} blob(s), so no blob {index}.')
        return index or 0

    def _shaped(self, layer: Any, *shapes: Any) -> tuple[Graph, Sequence[int]]:
        """Set up a net for the input shapes among these arguments, and choose one layer or all."""
        given: Any = next((each for each in shapes if each is not None), None)
        if given is None and not isinstance(layer, Integral):
            layer, given = None, layer
        is_nested = isinstance(given, Sequence | np.ndarray) and any(map(np.ndim, given))
        found = [integers(each, "an input's shape") for each in (given if is_nested else [given])]
        if len(found) > len(self._inputs):
            raise CupressoError(f"The net has {len(self._inputs)} input(s), not {len(found)}.")
        named: dict[str, Shape] = {
            name: shape for name, shape in zip(self._inputs.values(), found, strict=False) if shape
        }
        with self._lock:
            graph = self._runner.graph(named, ReferenceBackend())
        everything = range(len(self._description.entries))
        return graph, everything if layer is None else [self._number(layer)]

    def _blobs(self, number: int) -> list[Array]:
        position = self._description.entries[number].position
        with self._lock:
            return [] if position is None else as_matrices(self._runner.weights.arrays(position))

    def _set_blobs(self, number: int, blobs: Any) -> None:
        entry = self._description.entries[number]
        if not isinstance(blobs, list | tuple):
            raise CupressoError(f"Expected a list of arrays, but got {type(blobs).__name__}.")
        arrays = [blob_from(blob, f'a blob of the layer "{entry.name}"') for blob in blobs]
        if entry.position is None:
            raise CupressoError(f'The layer "{entry.name}" takes no weights.')
        with self._lock:
            self._runner.set_weights(entry.position, arrays)

    def _input_names(self) -> list[str]:
        return list(self._inputs)

    def _input_shape(self) -> Shape:
        """Return the declared shape of the first input, or () if it has none."""
        return self._runner.shapes.get(next(iter(self._inputs.values()), ""), ())

    def _target(self) -> int:
        return self._preferable_target


def getAvailableTargets(be: int) -> NDArray[np.int32] | tuple[()]:
    """Return the targets that a Caffe net can use with this back end."""
    from cupresso.backends.cuda import device_count

    if be in (DNN_BACKEND_DEFAULT, DNN_BACKEND_OPENCV):
        return np.array([DNN_TARGET_CPU], np.int32)
    if be == DNN_BACKEND_CUDA and device_count():
        return np.array([DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16], np.int32)
    return ()


def _forward_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Name the arguments of whichever of OpenCV's three signatures they fit."""
    first = args[0] if args else None
    if isinstance(first, str) or (first is None and len(args) < 2):
        names: tuple[str, ...] = ("outputName",)
    elif first is None or (
        isinstance(first, list | tuple) and all(isinstance(x, np.ndarray) for x in first)
    ):
        names = "outputBlobs", "outputName"
    else:
        names = "outBlobNames", "outputBlobs"
    given = dict(zip(names, args, strict=False), **kwargs)
    if len(args) > len(names) or given.keys() - {"outputName", "outputBlobs", "outBlobNames"}:
        raise TypeError("forward takes outputName or outBlobNames, and outputBlobs.")
    if isinstance(given.get("outputName"), list | tuple):
        given["outBlobNames"] = given["outputName"]
    return given


def _names(given: Any) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise CupressoError(f"Expected a list of names, but got {given!r:.80}.")
    return names
