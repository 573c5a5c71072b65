"""Builds a net for prediction, as leniently as OpenCV reads one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...backends.backend import Backend
from ...backends.ir.expr import Shape
from ...errors import CupressoError
from ...formats.models.blobs import StoredBlob
from ...formats.models.weights import StoredLayer
from ...layers.core.context import Session
from ...layers.core.fillers import Filler
from ...layers.data.stream import Stream
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import Parsed
from ..log import quiet
from .builder import check_types, layer_class
from .layer_selection import select_layers
from .net import Net
from .weights import copy_layers, layers_without_weights


class Deployment:
    """A prototxt's TEST layers. Nothing is built until the shapes of the inputs are known."""

    def __init__(self, source: Parsed[pb.NetParameter]) -> None:
        self.source, self._state = source, pb.NetState()
        self._state.CopyFrom(source.message.state)
        self._state.phase = pb.TEST
        for spec in source.message.layer:
            if spec.type == "MemoryData":
                _memory_as_input(spec, {name for x in source.message.layer for name in x.bottom})
        _add_missing_input(source)
        declarations = select_layers(source, self._state)
        check_types(declarations, source.message)
        self.layers = [each.spec for each in declarations if each.spec.type != "Input"]
        self.inputs: dict[str, Shape | None] = {}  # with the shape that the file gives, if any
        for each in declarations:
            if issubclass(layer_class(each.spec.type), Stream):
                raise each.error(
                    "it reads training data. Give the deploy net, with an Input.", "type"
                )
            if each.spec.type == "Input":
                shapes = [tuple(shape.dim) or None for shape in each.spec.input_param.shape] or [
                    None
                ]
                self.inputs |= {top: shapes[n % len(shapes)] for n, top in enumerate(each.spec.top)}

    def build(
        self,
        shapes: Mapping[str, Shape],
        weights: tuple[Sequence[StoredLayer], str] | None,
        backend: Backend,
    ) -> Net:
        """`shapes` replace those of the file. `weights` come with the name of their file."""
        message = pb.NetParameter()
        message.CopyFrom(self.source.message)
        for spec in (spec for spec in message.layer if spec.type == "Input"):
            found = [shapes.get(top, self.inputs.get(top, ())) for top in spec.top]
            if None in found:
                name = spec.top[found.index(None)]
                raise CupressoError(f'{self.source.place}: the input "{name}" has no shape yet.')
            spec.input_param.CopyFrom(pb.InputParameter(shape=[pb.BlobShape(dim=x) for x in found]))
        with quiet():
            net = Net(Parsed(message, self.source.place), self._state, Session(backend, 0))
            loaded = copy_layers([net], _fitted(weights[0], net), weights[1]) if weights else set()
        loaded |= {blob for blob in net.parameters if blob.is_filled}
        # A filler may be all that a layer needs, as in upsampling. Zeros or noise never are.
        bare = set(layers_without_weights(net, loaded))
        if lacking := [
            x.name
            for x in net.layers
            if x.name in bare and not _has_fixed_values(x.blobs[0].filler)
        ]:
            raise CupressoError(
                f"{weights[1] if weights else self.source.place}: there are no weights for "
                f"{', '.join(lacking[:8])}{', ...' * (len(lacking) > 8)}. Layers match by name."
            )
        net.fill()
        return net


def _has_fixed_values(filler: Filler | None) -> bool:
    return (
        filler is None
        or filler.spec.type == "bilinear"
        or (filler.is_constant and bool(filler.spec.value))
    )


def _add_missing_input(source: Parsed[pb.NetParameter]) -> None:
    """Caffe drops an `input` that has no shape, but OpenCV waits for one."""
    layers, written, unwritten = source.message.layer, set[str](), list[str]()
    for spec in layers:
        unwritten += [name for name in dict.fromkeys(spec.bottom) if name not in written]
        written.update(spec.bottom, spec.top)
    if unwritten and all(spec.bottom for spec in layers):
        source.place.record_moves(
            {(("layer", n + 1),): (("layer", n),) for n in range(len(layers))}
        )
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


def _fitted(stored: Sequence[StoredLayer], net: Net) -> list[StoredLayer]:
    """Forks store one parameter as (C,) or as (1, C, 1, 1). Axes of size 1 make no difference."""
    shapes = {(x.name, n): blob.shape for x in net.layers for n, blob in enumerate(x.blobs)}

    def fitted(blob: StoredBlob, shape: Shape | None) -> StoredBlob:
        is_alike = shape is not None and blob.data.squeeze().shape == tuple(
            n for n in shape if n != 1
        )
        return StoredBlob(blob.data.reshape(shape or ())) if is_alike else blob

    return [
        replace(x, blobs={n: fitted(blob, shapes.get((x.name, n))) for n, blob in x.blobs.items()})
        for x in stored
    ]
