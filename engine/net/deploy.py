"""Builds a net for prediction, as leniently as OpenCV reads one."""

from collections.abc import Mapping, Sequence

from ...backends.backend import Backend
from ...backends.ir.expr import Shape
from ...errors import CupressoError
from ...formats.models.weights import StoredLayer
from ...layers.core.context import Session
from ...layers.core.fillers import Filler
from ...layers.core.registry import layer_types
from ...layers.data.stream import Stream
from ...layers.forks.opencv.repairs import fitted_weights, repair_biases, repair_inputs
from ...layers.forks.opencv.types import opencv_classes
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import Parsed
from ..log import quiet
from .builder import Classes, check_types, layer_class
from .layer_selection import select_layers
from .net import Net
from .weights import copy_layers, layers_without_weights

Weights = tuple[Sequence[StoredLayer], str]  # with the name of their file


class Deployment:
    """A prototxt's TEST layers. Nothing is built until the shapes of the inputs are known."""

    def __init__(self, source: Parsed[pb.NetParameter]) -> None:
        self.source, self._state = source, pb.NetState()
        self._state.CopyFrom(source.message.state)
        self._state.phase = pb.TEST
        repair_inputs(source)
        self._declarations = select_layers(source, self._state)
        self.layers = [each.spec for each in self._declarations if each.spec.type != "Input"]
        self.inputs: dict[str, Shape | None] = {}  # with the shape that the file gives, if any
        for each in self._declarations:
            if each.spec.type in layer_types() and issubclass(layer_class(each.spec.type), Stream):
                message = "it reads training data. Give the deploy net, with an Input."
                raise each.error(message, "type")
            if each.spec.type == "Input":
                shapes = [tuple(shape.dim) or None for shape in each.spec.input_param.shape]
                for n, top in enumerate(each.spec.top):
                    self.inputs[top] = shapes[n % len(shapes)] if shapes else None

    def check_types(self) -> None:
        check_types(self._declarations, self.source.message, opencv_classes(self.source.message))

    def build(self, shapes: Mapping[str, Shape], weights: Weights | None, backend: Backend) -> Net:
        """Build the net and load its weights. `shapes` replace those of the file."""
        net = self.assemble(shapes, weights[0] if weights else (), backend, {})
        self.load(net, weights)
        net.outputs = net.outputs or net.nodes[-1].bottoms  # as OpenCV's Silence passes them on
        return net

    def assemble(
        self,
        shapes: Mapping[str, Shape],
        stored: Sequence[StoredLayer],
        backend: Backend,
        classes: Classes,
    ) -> Net:
        """Return a net that is ready to `load` those weights. `classes` come before all others."""
        message = pb.NetParameter()
        message.CopyFrom(self.source.message)
        repair_biases(message, stored)
        for spec in (spec for spec in message.layer if spec.type == "Input"):
            found = [shapes.get(top, self.inputs.get(top, ())) for top in spec.top]
            if None in found:
                name = spec.top[found.index(None)]
                raise CupressoError(f'{self.source.place}: the input "{name}" has no shape yet.')
            spec.input_param.CopyFrom(pb.InputParameter(shape=[pb.BlobShape(dim=x) for x in found]))
        source, classes = Parsed(message, self.source.place), {**opencv_classes(message), **classes}
        with quiet():
            return Net(source, self._state, Session(backend, 0), classes=classes)

    def load(self, net: Net, weights: Weights | None) -> None:
        stored, origin = weights or ((), str(self.source.place))
        with quiet():
            stored = fitted_weights(stored, net.layers)
            loaded = copy_layers([net], stored, origin) if stored else set()
        loaded |= {blob for blob in net.parameters if blob.is_filled}
        # A filler can be all that a layer needs, as in upsampling, but not zeros or noise.
        bare = set(layers_without_weights(net, loaded))
        layers = [layer for layer in net.layers if layer.name in bare and layer.blobs]
        if lacking := [x.name for x in layers if not _has_fixed_values(x.blobs[0].filler)]:
            more = ", ..." if len(lacking) > 8 else ""
            raise CupressoError(
                f"{origin}: there are no weights for "
                f"{', '.join(lacking[:8])}{more}. Layers match by name."
            )
        net.fill()


def _has_fixed_values(filler: Filler | None) -> bool:
    return (
        filler is None
        or filler.spec.type == "bilinear"
        or (filler.is_constant and bool(filler.spec.value))
    )
