"""Small nets of each kind that OpenCV's users run, with random weights."""

import numpy as np

from support.forks import save_model
from support.nets import layer, normal

IMAGE = np.random.RandomState(0).randint(0, 256, (37, 50, 3)).astype(np.uint8)
INPUT = {"x": normal(1, 3, 16, 20)}


def convolution(name, bottom, outputs, settings="kernel_size: 3 pad: 1"):
    block = f"convolution_param {{ num_output: {outputs} {settings} }}"
    return layer("Convolution", block, bottom, name, name)


def _rows(name, outputs):
    return (
        convolution(f"{name}_map", "pool", outputs)
        + layer(
            "Permute", "permute_param { order: [0, 2, 3, 1] }", f"{name}_map", name * 2, name * 2
        )
        + layer("Flatten", "", name * 2, name, name)
    )


_BASE = (
    convolution("conv", "x", 4)
    + layer("ReLU", "", "conv", "conv", "relu")
    + layer("Pooling", "pooling_param { kernel_size: 4 stride: 4 }", "conv", "pool", "pool")
)
_PRIORS = "prior_box_param { min_size: 6 variance: [0.02, 0.02, 0.05, 0.05] clip: false }"
_DETECTION = """detection_output_param {
    num_classes: 3 share_location: true background_label_id: 0 code_type: CENTER_SIZE
    keep_top_k: 12 confidence_threshold: 0.1 nms_param { nms_threshold: 0.4 top_k: 20 } }"""

NETS = {
    "classes": _BASE
    + layer("InnerProduct", "inner_product_param { num_output: 5 }", "pool", "scores", "scores"),
    "maps": _BASE + convolution("maps", "pool", 5),
    "boxes": _BASE
    + _rows("offsets", 4)
    + _rows("logits", 3)
    + layer("Sigmoid", "", "logits", "scores", "scores")
    + layer("PriorBox", _PRIORS, "pool x", "priors", "priors")
    + layer("DetectionOutput", _DETECTION, "offsets scores priors", "found", "found"),
    "edges": _BASE
    + layer(
        "Deconvolution",
        "convolution_param { num_output: 1 kernel_size: 8 stride: 4 }",
        "pool",
        "large",
        "large",
    )
    + layer("Crop", "", "large x", "edges", "edges"),
}


def save_nets():
    """Write KIND.prototxt and KIND.caffemodel for each kind."""
    for kind, text in NETS.items():
        save_model(text, INPUT, kind)
