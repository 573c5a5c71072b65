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
    """The base class of layers that are written in Python.

    A subclass defines `reshape(bottom, top)`, `forward(bottom, top)`, optionally `setup(bottom,
    top)` and, to train through it, `backward(top, propagate_down, bottom)`. `bottom` and `top` are
    lists of blobs, and `propagate_down[i]` says whether `bottom[i]` needs a gradient.

    Attributes:
        blobs: The layer's parameters. `self.blobs.add_blob(*shape)` in `setup` adds one, which the
            solver trains and snapshots save.
        param_str: The `param_str` of the layer's `python_param`.
        fields: The layer's blocks of settings as dicts, including those that the schema lacks.
        phase: `caffe.TRAIN` or `caffe.TEST`.
    """

    blobs: LiveParameters
    param_str: str
    fields: dict[str, Any]
    phase: int
    type = "Python"

    def __init__(self, param: pb.LayerParameter) -> None:
        pass

    def setup(self, bottom: Sequence[LiveBlob], top: Sequence[LiveBlob]) -> Any:
        """Check `bottom` and `top`, and add parameters. This runs once, when the net is built."""

    def reshape(self, bottom: Sequence[LiveBlob], top: Sequence[LiveBlob]) -> Any:
        """Set the shapes of `top` from those of `bottom`. This runs before every `forward`."""


def register_layer(layer_type: str, layer_class: type[Layer]) -> None:
    """Make a Python class implement a layer type, in all nets that are built from now on.

    Args:
        layer_type: The `type` that prototxt files give the layer. It may be a built-in one.
        layer_class: A subclass of `caffe.Layer`.

    Raises:
        CupressoError: The type is Input or Split, which cannot be replaced.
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
