"""Write a net in Python: each call of `layers.<Type>(*bottoms, **settings)` gives its tops.

n = NetSpec()
n.data = layers.Input(shape={"dim": [1, 3, 8, 8]})
n.pool = layers.Pooling(n.data, pool=params.Pooling.MAX, kernel_size=2)
print(n.to_proto())
"""

from __future__ import annotations

import re
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, overload

import numpy as np
from google.protobuf.message import Message

from cupresso.layers.core.registry import layer_types
from cupresso.protos.foreign import as_text, user_classes
from cupresso.protos.translation import translated_types
from cupresso.spelling import did_you_mean

from .proto import caffe_pb2


def param_name_dict() -> dict[str, str]:
    """Map each type to the stem of its settings, such as "InnerProduct" to "inner_product"."""
    # Forks reuse Caffe's messages in later fields, such as relu6_param, and the first one counts.
    return {
        field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param")
        for field in reversed(caffe_pb2.LayerParameter.DESCRIPTOR.fields)
        if field.message_type and field.name.endswith("_param")
    }


_param_names = param_name_dict()


class Top:
    """Output number `n` of the layer `fn`."""

    def __init__(self, fn: Function, n: int) -> None:
        self.fn = fn
        self.n = n

    def to_proto(self) -> caffe_pb2.NetParameter:
        """Return the net of all the layers that lead to this top."""
        return to_proto(self)


class Function:
    """One layer: its type, the tops that it reads, and its settings."""

    def __init__(self, type_name: str, inputs: Sequence[Top], params: Mapping[str, Any]) -> None:
        for index, bottom in enumerate(inputs):
            if not isinstance(bottom, Top):
                # Programs match this message, so it is worded as in Caffe.
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(bottom)})")
        self.type_name = type_name
        self.inputs = inputs
        self.params = dict(params)
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, index) for index in range(self.ntop))


class MissingTopError(AttributeError, KeyError):
    """Scripts for Caffe catch a KeyError, while `hasattr` and `copy` need an AttributeError."""


class NetSpec:
    """Builds a net in Python. Assigning a top to an attribute or an item gives it that name.

    `caffe.layers.<Type>(*bottoms, **settings)` adds a layer and returns its top. The setting `ntop`
    gives the number of tops, and `in_place=True` makes the tops overwrite the bottoms.
    `caffe.params` holds the enums, such as `caffe.params.Pooling.MAX`.
    """

    tops: OrderedDict[str, Any]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __getattribute__(self, name: str) -> Any:
        # Caffe's own NetSpec lacks these methods, so its scripts may give their names to tops.
        if name in ("keys", "vals", "update") and name in vars(self).get("tops", {}):
            return self.tops[name]
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Top:
        tops = vars(self).get("tops", {})  # Copying asks for attributes before there are any.
        if name not in tops:
            raise MissingTopError(f'The net has no top "{name}".{did_you_mean(name, tops)}')
        return self[name]

    def __setattr__(self, name: str, value: Top | Function) -> None:
        self.tops[name] = value

    def __getitem__(self, item: str) -> Top:
        top: Top = self.tops[item]
        return top

    def __setitem__(self, key: str, value: Top | Function) -> None:
        self.tops[key] = value

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tops

    def keys(self) -> list[str]:
        """Return the names of the tops, in order. This comes from the SSD fork."""
        return list(self.tops)

    def vals(self) -> list[Top]:
        """Return the named tops, in order. This comes from the SSD fork."""
        return list(self.tops.values())

    def update(self, name: str, params: Mapping[str, Any]) -> None:
        """Merge `params` into the settings of the layer with the top `name`, as in the SSD fork."""
        top = self.tops[name]
        (top.fn if isinstance(top, Top) else top).params.update(params)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.tops]

    def to_proto(self) -> caffe_pb2.NetParameter:
        """Return the layers that lead to a named top, as a message whose `str` is a prototxt.

        Raises:
            AttributeError: A layer has a setting that its type does not know.
            TypeError: A setting has the wrong type, or a name was given to several tops at once.
        """
        for name, top in self.tops.items():
            if not isinstance(top, Top | Function):
                raise TypeError(f'"{name}" must be one Top, but is a {type(top).__name__}.')
        return _build(self.tops.values(), {top: name for name, top in self.tops.items()})


def to_proto(*tops: Top | Function) -> caffe_pb2.NetParameter:
    """Return the net of the layers that lead to `tops`, named Convolution1 and so on."""
    return _build(tops, {})


def assign_proto(proto: Message, name: str, val: Any) -> None:
    """Set a field. A dict fills a block, and a repeated field takes a list or one entry."""
    fields = proto.DESCRIPTOR.fields_by_name
    if name not in fields:
        hint = did_you_mean(name, fields)
        raise AttributeError(f'{proto.DESCRIPTOR.name} has no field "{name}".{hint}')
    current = getattr(proto, name)
    if hasattr(current, "extend"):
        for entry in val if isinstance(val, list | tuple | np.ndarray) else [val]:
            if isinstance(entry, Mapping):
                _fill(current.add(), entry)
            else:
                current.append(entry)
    elif isinstance(current, Message):
        _fill(current, val)
    else:
        setattr(proto, name, val.item() if isinstance(val, np.generic) else val)


def _fill(block: Message, values: Mapping[str, Any] | Message) -> None:
    if isinstance(values, Message):
        block.MergeFrom(values)
    elif isinstance(values, Mapping):
        for name, value in values.items():
            assign_proto(block, name, value)
    else:
        raise TypeError(f"a {block.DESCRIPTOR.name} is given as a dict, but got {values!r}.")


def _build(ends: Iterable[Top | Function], names: dict[object, str]) -> caffe_pb2.NetParameter:
    counts: Counter[str] = Counter()

    def name_of(thing: Top | Function, kind: str) -> str:
        if thing not in names:
            counts[kind] += 1
            names[thing] = f"{kind}{counts[kind]}"
        return names[thing]

    net = caffe_pb2.NetParameter()
    built: dict[Function, caffe_pb2.LayerParameter] = {}
    for function in _in_order(ends):
        kind = function.type_name
        bottoms = [built[top.fn].top[top.n] for top in function.inputs]
        tops = bottoms if function.in_place else [name_of(top, kind) for top in function.tops]
        name = name_of(function.tops[0] if function.tops else function, kind)
        built[function] = layer = net.layer.add(name=name, type=kind, bottom=bottoms, top=tops)
        is_foreign = kind in user_classes or kind not in {*layer_types(), *translated_types()}
        settings = _in_blocks(kind, function.params) if kind in user_classes else function.params
        for setting, value in settings.items():
            try:
                if is_foreign and setting.endswith("_param"):
                    _assign_foreign_block(layer, setting, value)
                else:
                    assign_proto(_home(layer, setting), setting, value)
            except (AttributeError, TypeError, ValueError) as error:
                raise type(error)(f'layer "{name}": {setting}: {error}') from None
    return net


def _in_blocks(kind: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Puts a registered type's loose settings in its block, such as my_gain_param for MyGain."""
    stem = _param_names.get(kind) or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind).lower()
    of_layer = caffe_pb2.LayerParameter.DESCRIPTOR.fields_by_name
    outer = {x: value for x, value in settings.items() if x in of_layer or x.endswith("_param")}
    if loose := {x: value for x, value in settings.items() if x not in outer}:
        outer[f"{stem}_param"] = {**outer.get(f"{stem}_param", {}), **loose}
    return outer


def _assign_foreign_block(layer: caffe_pb2.LayerParameter, name: str, values: Any) -> None:
    """A block that the schema cannot hold is kept as text, which the layer's class gets as well."""
    try:
        assign_proto(caffe_pb2.LayerParameter(), name, values)
    except (AttributeError, TypeError, ValueError):
        layer.unknown_fields += as_text(name, values) + " "
    else:
        assign_proto(layer, name, values)


def _in_order(ends: Iterable[Top | Function]) -> Iterator[Function]:
    """Yield the layers in topological order, without recursion, since nets can be very deep."""
    done: set[Function] = set()
    pending = [end.fn if isinstance(end, Top) else end for end in ends][::-1]
    while pending:
        function = pending.pop()
        if missing := [top.fn for top in function.inputs if top.fn not in done]:
            pending += [function, *reversed(missing)]
        elif function not in done:
            done.add(function)
            yield function


def _home(layer: caffe_pb2.LayerParameter, setting: str) -> Message:
    """Return the layer's own settings block if it has the field, and otherwise the layer."""
    known = list(layer.DESCRIPTOR.fields_by_name)
    if stem := _param_names.get(layer.type):
        block: Message = getattr(layer, f"{stem}_param")
        if setting in block.DESCRIPTOR.fields_by_name:
            return block
        known += block.DESCRIPTOR.fields_by_name
    if setting not in known:
        hint = did_you_mean(setting, known) or " Name its block: convolution_param=dict(...)."
        raise AttributeError(f"{layer.type} has no such setting.{hint}")
    return layer


class LayerType:
    """Call it to add a layer. `ntop` is the number of tops; `in_place=True` reuses the bottoms."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    @overload
    def __call__(self, *bottoms: Top, ntop: Literal[1] = 1, **settings: Any) -> Top: ...
    @overload
    def __call__(self, *bottoms: Top, ntop: Literal[0], **settings: Any) -> Function: ...
    @overload
    def __call__(self, *bottoms: Top, ntop: int, **settings: Any) -> Any: ...
    def __call__(self, *bottoms: Top, **settings: Any) -> Any:
        function = Function(self.__name__, bottoms, settings)
        return function.tops[0] if function.ntop == 1 else function.tops or function


class Layers:
    """Every attribute is a type of layer. Those below are listed so that editors offer them."""

    AbsVal: LayerType
    Accuracy: LayerType
    ArgMax: LayerType
    Axpy: LayerType
    BatchNorm: LayerType
    BatchReindex: LayerType
    Bias: LayerType
    BNLL: LayerType
    BoxAnnotatorOHEM: LayerType
    BoxOutput: LayerType
    CenterLoss: LayerType
    ChannelNormalize: LayerType
    ChannelScale: LayerType
    Clip: LayerType
    Concat: LayerType
    ContrastiveLoss: LayerType
    Convolution: LayerType
    ConvolutionDepthwise: LayerType
    Crop: LayerType
    CropCenter: LayerType
    DarknetPooling: LayerType
    Data: LayerType
    Deconvolution: LayerType
    DepthwiseConvolution: LayerType
    DetectionEvaluate: LayerType
    DetectionOutput: LayerType
    Dropout: LayerType
    DummyData: LayerType
    Eltwise: LayerType
    ELU: LayerType
    Embed: LayerType
    EuclideanLoss: LayerType
    Exp: LayerType
    Filter: LayerType
    Flatten: LayerType
    Flip: LayerType
    GELU: LayerType
    HDF5Data: LayerType
    HDF5Output: LayerType
    HingeLoss: LayerType
    HydraPooling: LayerType
    Im2col: LayerType
    ImageData: LayerType
    InfogainLoss: LayerType
    InnerProduct: LayerType
    Input: LayerType
    Insanity: LayerType
    Interp: LayerType
    LabelSpecificAdd: LayerType
    Log: LayerType
    LRN: LayerType
    LSTM: LayerType
    LSTMUnit: LayerType
    MarginInnerProduct: LayerType
    Mask: LayerType
    MaskResize: LayerType
    Maxout: LayerType
    MemoryData: LayerType
    Mish: LayerType
    MultiBoxLoss: LayerType
    MultinomialLogisticLoss: LayerType
    MVN: LayerType
    Normalize: LayerType
    NormalizeBBox: LayerType
    Parameter: LayerType
    Permute: LayerType
    Pooling: LayerType
    Power: LayerType
    PReLU: LayerType
    PriorBox: LayerType
    Proposal: LayerType
    PSROIPooling: LayerType
    Python: LayerType
    Reduction: LayerType
    RefineDetectionOutput: LayerType
    ReLU: LayerType
    ReLU6: LayerType
    Reorg: LayerType
    Reshape: LayerType
    RNN: LayerType
    RocketPooling: LayerType
    ROIAlign: LayerType
    ROIGridAlign: LayerType
    ROIPooling: LayerType
    Scale: LayerType
    ShuffleChannel: LayerType
    Sigmoid: LayerType
    SigmoidCrossEntropyLoss: LayerType
    Silence: LayerType
    Slice: LayerType
    SmoothL1Loss: LayerType
    SmoothL1LossOHEM: LayerType
    Softmax: LayerType
    SoftmaxWithLoss: LayerType
    SoftmaxWithLossOHEM: LayerType
    Split: LayerType
    SPP: LayerType
    Swish: LayerType
    TanH: LayerType
    Threshold: LayerType
    Tile: LayerType
    Tiling: LayerType
    Upsample: LayerType
    UpsampleTo: LayerType
    WindowData: LayerType
    YoloDetectionOutput: LayerType
    Yolov3DetectionOutput: LayerType

    def __getattr__(self, name: str) -> LayerType:
        if name.startswith("_"):
            raise AttributeError(name)
        return LayerType(name)

    def __dir__(self) -> list[str]:
        return list({*Layers.__annotations__, *layer_types(), *user_classes})


class Parameters:
    """The enums of the settings, such as `params.Pooling.MAX` or `params.Data.LMDB`."""

    Convolution = caffe_pb2.ConvolutionParameter
    Data = caffe_pb2.DataParameter
    Eltwise = caffe_pb2.EltwiseParameter
    Filler = caffe_pb2.FillerParameter
    HingeLoss = caffe_pb2.HingeLossParameter
    Loss = caffe_pb2.LossParameter
    LRN = caffe_pb2.LRNParameter
    Pooling = caffe_pb2.PoolingParameter
    Reduction = caffe_pb2.ReductionParameter
    ReLU = caffe_pb2.ReLUParameter
    Sigmoid = caffe_pb2.SigmoidParameter
    Softmax = caffe_pb2.SoftmaxParameter
    Solver = caffe_pb2.SolverParameter
    SPP = caffe_pb2.SPPParameter
    TanH = caffe_pb2.TanHParameter

    def __getattr__(self, name: str) -> Any:
        return getattr(caffe_pb2, f"{name}Parameter")


layers = Layers()
params = Parameters()
