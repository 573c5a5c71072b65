"""The class of each layer type in a net that is built for prediction."""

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


def opencv_classes() -> dict[str, type[Layer]]:
    """Return the classes that come before the registry's. A user's own class keeps its type."""
    extra = {kind: found for kind, found in EXTRA_TYPES.items() if kind not in layer_types()}
    return {kind: x for kind, x in (extra | _BROADCASTING).items() if kind not in user_classes}
