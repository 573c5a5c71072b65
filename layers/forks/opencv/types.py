"""The class of each layer type in a net that is built for prediction."""

from ....protos import caffe_pb2 as pb
from ....protos.foreign import user_classes
from ...activation.prelu import PReLU
from ...common.softmax import Softmax
from ...core.layer import Layer
from ...core.registry import layer_types
from .activations import FORMULAS, NUMPY_FUNCTIONS, Activation
from .broadcasts import BroadcastingEltwise, BroadcastingScale
from .flow import Correlation, DataAugmentation, FlowWarp
from .resize import Accum, DepthToSpace, MaxUnpool, Resample, Resize, SpaceToDepth

EXTRA_TYPES: dict[str, type[Layer]] = {
    **dict.fromkeys([*FORMULAS, *NUMPY_FUNCTIONS], Activation),
    "Accum": Accum,
    "ChannelsPReLU": PReLU,
    "Correlation": Correlation,
    "DataAugmentation": DataAugmentation,
    "DepthToSpace": DepthToSpace,
    "FlowWarp": FlowWarp,
    "MaxUnpool": MaxUnpool,
    "Resample": Resample,
    "Resize": Resize,
    "SoftMax": Softmax,
    "SpaceToDepth": SpaceToDepth,
}

_BROADCASTING: dict[str, type[Layer]] = {"Eltwise": BroadcastingEltwise, "Scale": BroadcastingScale}


def opencv_classes(net: pb.NetParameter) -> dict[str, type[Layer]]:
    """Return the classes that come before the registry's. A user's own class keeps its type."""
    used = {spec.type for spec in net.layer} - user_classes.keys()
    extra = {kind for kind in used & EXTRA_TYPES.keys() if kind not in layer_types()}
    classes = {kind: found for kind, found in _BROADCASTING.items() if kind in used}
    return classes | {kind: EXTRA_TYPES[kind] for kind in extra}
