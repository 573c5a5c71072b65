"""Layers written for `cv2.dnn_registerLayer`. They serve `caffe.dnn` alone, for any type."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cupresso.errors import CupressoError
from cupresso.layers.common.python import Registered
from cupresso.layers.core.python_blob import LiveBlob
from cupresso.layers.forks.opencv.settings import flat_fields
from cupresso.protos import caffe_pb2 as pb

from ..layer import Layer
from .arguments import Array, numbers, text

_stacks: dict[str, list[type]] = {}


def dnn_registerLayer(layer_type: str, layer_class: type) -> None:
    """Make a class in OpenCV's style implement a layer type, in nets that have not yet run.

    Args:
        layer_type: The `type` that prototxt files give the layer.
        layer_class: A class that is built from (params, blobs), and has `getMemoryShapes` and
            `forward`.
    """
    if not callable(layer_class):
        raise CupressoError(f"Expected a layer's class, but got {type(layer_class).__name__}.")
    _stacks.setdefault(text(layer_type, "the layer type"), []).append(layer_class)


def dnn_unregisterLayer(layer_type: str) -> None:
    """Undo the latest registration for `layer_type`."""
    del _stacks.get(layer_type, [])[-1:]


def custom_classes() -> dict[str, type]:
    """Return the class that was last registered for each type."""
    return {kind: stack[-1] for kind, stack in _stacks.items() if stack}


def adapted(theirs: type, next_blobs: Callable[[], list[Array]]) -> type[Registered]:
    """Return a layer that runs a user's class. `next_blobs` gives each such layer its weights."""

    class Custom(Registered):
        def _user_class(self) -> Any:
            return partial(_Adapter, theirs, next_blobs())

    return Custom


class _Adapter(Layer):
    def __init__(self, theirs: type, blobs: list[Array], spec: pb.LayerParameter) -> None:
        self._layer, self._name = theirs(flat_fields(spec), blobs), spec.name

    def reshape(self, bottom: Sequence[LiveBlob], top: Sequence[LiveBlob]) -> None:
        shapes = self._layer.getMemoryShapes([list(blob.shape) for blob in bottom])
        for blob, shape in self._paired(top, shapes, "getMemoryShapes"):
            blob.reshape(*shape)

    def forward(self, bottom: Sequence[LiveBlob], top: Sequence[LiveBlob]) -> None:
        results = self._layer.forward([np.array(blob.data) for blob in bottom])
        for blob, result in self._paired(top, results, "forward"):
            values = numbers(result, f'a result of the layer "{self._name}"')
            if values.size != blob.count:
                raise CupressoError(
                    f'layer "{self._name}": forward returns the shape {values.shape}, '
                    f"but getMemoryShapes returns {blob.plain_shape}."
                )
            blob.data[...] = values.reshape(blob.plain_shape)

    def _paired(self, top: Sequence[LiveBlob], found: Any, method: str) -> list[Any]:
        if found is None or len(found) < len(top):
            raise CupressoError(
                f'layer "{self._name}": {method} must return a list with an entry for each top.'
            )
        return list(zip(top, found, strict=False))
