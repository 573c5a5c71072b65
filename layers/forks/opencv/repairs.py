"""Rewrites what OpenCV overlooks in a prototxt and its weights, so that Caffe's rules hold."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ....backends.ir.expr import Shape
from ....formats.models.blobs import StoredBlob
from ....formats.models.weights import StoredLayer
from ....protos import caffe_pb2 as pb
from ....protos.place import Moves
from ....protos.prototxt import Parsed
from ...core.layer import Layer
from ...normalization.scale import Scale
from .flow import DataAugmentation


def repair_inputs(source: Parsed[pb.NetParameter]) -> None:
    """Make an Input layer of each MemoryData, and of each `input` that has no shape."""
    layers = source.message.layer
    for spec in layers:
        if spec.type == "MemoryData":
            _memory_as_input(spec, {name for each in layers for name in each.bottom})
    written, unwritten = set[str](), list[str]()
    for spec in layers:
        unwritten += [name for name in dict.fromkeys(spec.bottom) if name not in written]
        written.update(spec.bottom, spec.top)
    if unwritten and all(spec.bottom for spec in layers):
        moves: Moves = {(("layer", n + 1),): (("layer", n),) for n in range(len(layers))}
        source.place.record_moves(moves)
        layers.insert(0, pb.LayerParameter(name="input", type="Input", top=unwritten))


def _memory_as_input(spec: pb.LayerParameter, read: set[str]) -> None:
    if not read.intersection(spec.top[1:]):
        del spec.top[1:]  # the labels
    given = spec.memory_data_param
    shapes = [given.batch_size, given.channels, given.height, given.width], [given.batch_size]
    spec.type = "Input"
    spec.input_param.shape.extend(pb.BlobShape(dim=shape) for shape in shapes[: len(spec.top)])
    spec.ClearField("memory_data_param")
    spec.ClearField("transform_param")  # As in Caffe, arrays are taken as they are.


def repair_biases(net: pb.NetParameter, stored: Sequence[StoredLayer]) -> None:
    """A convolution has a bias if its weights have one, whatever `bias_term` says."""
    names = Counter(layer.name for layer in stored if layer.blobs)
    counts = {x.name: len(x.blobs) for x in stored if 0 in x.blobs and names[x.name] == 1}
    for spec in net.layer:
        shares = any(param.name for param in spec.param)
        if spec.HasField("convolution_param") and counts.get(spec.name) in (1, 2) and not shares:
            spec.convolution_param.bias_term = counts[spec.name] == 2
            if counts[spec.name] == 1:
                spec.convolution_param.ClearField("bias_filler")
                del spec.param[1:]


def fitted_weights(stored: Sequence[StoredLayer], layers: Sequence[Layer]) -> list[StoredLayer]:
    """Return the weights in the shapes of the layers' parameters, where they mean the same."""
    shapes = {(x.name, n): blob.shape for x in layers for n, blob in enumerate(x.blobs)}
    scales = {layer.name for layer in layers if isinstance(layer, Scale)}
    unused = {layer.name for layer in layers if isinstance(layer, DataAugmentation)}

    def fitted(name: str, index: int, blob: StoredBlob) -> StoredBlob:
        if (shape := shapes.get((name, index))) is None:
            return blob
        if _without_ones(blob.shape) == _without_ones(shape):  # (C,) or (1, C, 1, 1)
            return StoredBlob(blob.data.reshape(shape))
        if name in scales and blob.data.size == 1:
            return StoredBlob(np.full(shape, blob.data.item(), np.float32))
        return blob

    return [
        replace(x, blobs={n: fitted(x.name, n, blob) for n, blob in x.blobs.items()})
        for x in stored
        if x.name not in unused
    ]


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
