"""Cases of layers that Caffe 1.0 lacks. A new layer needs one, as docs/adding-a-layer.md says.

Each is checked against finite differences, across the back ends, for keeping no state between
passes, and in ONNX Runtime.
"""

from support.forks import Case
from support.nets import normal

X = {"x": normal(2, 4, 7, 6)}

NEW_LAYER_CASES = [
    Case("Clip", "clip_param { min: -0.5 max: 1 }", X),
    Case("GELU", "", X),
    Case("Maxout", "", X),
    Case("Swish", "swish_param { beta: 2 }", X),
]
