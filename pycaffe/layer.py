"""`caffe.Layer`: the base of Python layers, and how built-in layers show in `net.layers`."""

from collections.abc import Sequence
from typing import Any

from cupresso.errors import CupressoError
from cupresso.layers.common.python import Python
from cupresso.layers.core import layer as engine
from cupresso.layers.core.python_blob import LiveBlob, LiveParameters
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.foreign import user_classes


class Layer:
    """Subclass it and write `setup`, `reshape`, `forward` and, to train through it, `backward`.

    `reshape` runs before every `forward`. `self.blobs.add_blob(*shape)` in `setup` adds a
    parameter that the solver learns and snapshots hold.
    """

    blobs: LiveParameters
    param_str: str
    fields: dict[str, Any]  # the layer's blocks of settings, such as a fork's
    phase: int
    type = "Python"

    def __init__(self, param: pb.LayerParameter) -> None:
        pass

    def setup(self, bottom: Sequence[LiveBlob], top: Sequence[LiveBlob]) -> Any:
        """Set up the layer. This runs once, when the net is built."""

    def reshape(self, bottom: Sequence[LiveBlob], top: Sequence[LiveBlob]) -> Any:
        """Set the shapes of the tops."""


def register_layer(layer_type: str, layer_class: type[Layer]) -> None:
    """Make layers of this type run as Python layers of this class, from now on.

    The class may replace a built-in type, other than Input and Split.
    """
    if layer_type in ("Input", "Split"):
        raise CupressoError(f'"{layer_type}" cannot be replaced: nets add such layers themselves.')
    user_classes[layer_type] = layer_class


def layer_view(layer: engine.Layer) -> Layer:
    if isinstance(layer, Python):
        instance: Layer = layer.instance
        return instance
    view = Layer(layer.spec)
    view.type, view.phase, view.blobs = layer.spec.type, layer.spec.phase, LiveParameters(layer)
    return view
