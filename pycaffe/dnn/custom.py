"""Layers written for `cv2.dnn_registerLayer`. They serve `caffe.dnn` alone, for any type."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cupresso.formats.models.blobs import from_proto, to_proto
from cupresso.formats.models.weights import StoredLayer
from cupresso.layers.core.python_blob import LiveBlob
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.foreign import user_classes

from ..layer import Layer

_stacks: dict[str, list[type]] = {}


def dnn_registerLayer(layer_type: str, layer_class: type) -> None:
    """The class is built from (params, blobs), and has `getMemoryShapes` and `forward`."""
    _stacks.setdefault(layer_type, []).append(layer_class)


def dnn_unregisterLayer(layer_type: str) -> None:
    del _stacks.get(layer_type, [])[-1:]


def custom_types() -> set[str]:
    return {layer_type for layer_type, classes in _stacks.items() if classes}


def hand_over(net: pb.NetParameter, weights: Mapping[str, StoredLayer]) -> None:
    """Gives each layer of a registered type to an adapter, and its weights with it."""
    for spec in net.layer:
        if spec.type in custom_types():
            theirs = _stacks[spec.type][-1]
            spec.type = f"{spec.type} of {theirs.__module__}.{theirs.__name__} {id(theirs):x}"
            user_classes[spec.type] = type("Adapter", (_Adapter,), {"theirs": theirs})
            if spec.name in weights:
                spec.blobs.extend(map(to_proto, weights[spec.name].blobs.values()))


class _Adapter(Layer):
    theirs: type

    def __init__(self, param: pb.LayerParameter) -> None:
        self._arrays = [from_proto(blob).data for blob in param.blobs]

    def setup(self, bottom: Sequence[LiveBlob], top: Sequence[LiveBlob]) -> None:
        params: dict[str, Any] = {}
        for name, value in self.fields.items():
            params |= value if isinstance(value, dict) else {name: value}
        for array in self._arrays:
            self.blobs.add_blob(*array.shape)
        self._layer = self.theirs(params, self._arrays)

    def reshape(self, bottom: Sequence[LiveBlob], top: Sequence[LiveBlob]) -> None:
        shapes = self._layer.getMemoryShapes([list(blob.shape) for blob in bottom])
        for blob, shape in zip(top, shapes, strict=False):
            blob.reshape(*shape)

    def forward(self, bottom: Sequence[LiveBlob], top: Sequence[LiveBlob]) -> None:
        results = self._layer.forward([np.array(blob.data) for blob in bottom])
        for blob, result in zip(top, results, strict=False):
            blob.data[...] = np.reshape(result, blob.shape)
