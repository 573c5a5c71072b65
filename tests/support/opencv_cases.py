"""A case or more for each layer type and each broadcast that OpenCV 4 has, and Caffe lacks."""

import numpy as np

from cupresso.layers.forks.opencv.activations import FORMULAS, NUMPY_FUNCTIONS

from support.forks import Case, uniform
from support.nets import normal

MAP = {"x": normal(2, 4, 6, 4) * 2}
GATED = MAP | {"gate": normal(2, 4, 1, 1)}
_DOMAINS = {"Acosh": uniform(2, 4, 6, 4) + 1}
_DOMAINS |= dict.fromkeys(["Acos", "Asin", "Atanh", "Sqrt"], uniform(2, 4, 6, 4) * 0.9)
_PAIR = {"x": normal(2, 3, 7, 8), "other": normal(2, 3, 7, 8, seed=1)}
_SIZES = {"x": normal(1, 2, 3, 4), "other": normal(1, 3, 7, 9)}
_PLACES = np.broadcast_to(np.float32([[1, 6], [12, 15]]), (1, 2, 2, 2))
_UNPOOLING = " ".join(f"pool_k_{x}: 2 pool_stride_{x}: 2 pool_pad_{x}: 0" for x in "hw")


def _case(kind, settings="", inputs=MAP):
    return Case(kind, f"some_param {{ {settings} }}" if settings else "", inputs)


ACTIVATIONS = [
    _case(kind, inputs={"x": _DOMAINS.get(kind, MAP["x"])})
    for kind in (*FORMULAS, *NUMPY_FUNCTIONS)
]

CONVERTIBLE = [
    _case("HardSigmoid", "alpha: 0.3 beta: 0.4"),
    _case("Shrink", "bias: 0.2 lambd: 1"),
    _case("Resample", "type: NEAREST factor: 2"),
    _case("Resample", "type: NEAREST factor: 1.5"),
    _case("Resample", "type: LINEAR height: 9 width: 3"),
    _case("Resample", "type: LINEAR", _SIZES),
    _case("Resize", "interpolation: opencv_linear zoom_factor_x: 3 zoom_factor_y: 2"),
    _case("Resize", "interpolation: bilinear align_corners: 1 height: 11 width: 5"),
    _case("DepthToSpace", "blocksize: 2"),
    _case("DepthToSpace", "blocksize: 2 mode: CRD", {"x": normal(1, 8, 2, 3)}),
    _case("SpaceToDepth", "blocksize: 2"),
    Case("SoftMax", "softmax_param { axis: 1 }", MAP),
    Case("Eltwise", "eltwise_param { operation: PROD }", GATED),
    Case("Eltwise", "eltwise_param { coeff: [2, -1] }", dict(reversed(GATED.items()))),
    Case("Scale", "scale_param { axis: 0 }", GATED),
    Case("Scale", "", {name: x[:1] for name, x in GATED.items()}),
]

OTHERS = [
    _case("Resize", "interpolation: nearest align_corners: 1 height: 11 width: 5"),
    _case("Resize", "interpolation: nearest half_pixel_centers: 1 height: 11 width: 5"),
    _case("Accum", "", _SIZES),
    _case("Accum", "have_reference: true", dict(reversed(_SIZES.items()))),
    _case("Correlation", "pad: 2 kernel_size: 1 max_displacement: 2 stride_2: 2", _PAIR),
    _case("Correlation", "pad: 1 kernel_size: 3 max_displacement: 1 stride_1: 2", _PAIR),
    _case("FlowWarp", "", MAP | {"flow": normal(2, 2, 6, 4) * 2}),
    _case("MaxUnpool", _UNPOOLING, {"x": normal(1, 2, 2, 2), "places": _PLACES}),
    Case("Reshape", "reshape_param { shape { dim: [1, 3, 8] } }", MAP),
    Case("Reshape", "reshape_param { shape { dim: [2, 48] } }", MAP),
]
