"""The shapes and the floating-point operations of layers, counted as OpenCV counts them."""

from collections.abc import Sequence
from math import prod
from typing import Any

from cupresso.backends.ir.expr import Shape
from cupresso.layers.forks.opencv.activations import FORMULAS, NUMPY_FUNCTIONS

from .graph import Graph

_FLOPS_PER_INPUT = {
    **dict.fromkeys([*FORMULAS, *NUMPY_FUNCTIONS], 1),
    **dict.fromkeys(["AbsVal", "ChannelsPReLU", "Log", "PReLU", "ReLU", "TanH"], 1),
    **dict.fromkeys(["ELU", "Not", "ReLU6", "Round"], 2),
    **dict.fromkeys(["BatchNorm", "Exp", "Mish", "Sigmoid", "Swish"], 3),
    **dict.fromkeys(["SoftMax", "Softmax"], 4),
    **dict.fromkeys(["Gelu", "GeluApproximation"], 100),
    "BNLL": 5,
    "Identity": 0,
    "Power": 10,
    "Reorg": 21,
}


def output_shapes(graph: Graph, number: int) -> list[Shape]:
    images = graph.inputs[0].shape[0] if graph.inputs and graph.inputs[0].shape else 1
    return [
        (*value.shape[:-2], rows, value.shape[-1])
        if (rows := graph.padded_rows(value, images))
        else value.shape
        for value in graph.outputs(number)
    ]


def input_shapes(graph: Graph, number: int) -> list[Shape]:
    if number == 0:
        return output_shapes(graph, 0)
    pins = graph.description.entries[number].inputs
    return [output_shapes(graph, pin.layer)[pin.output] for pin in pins]


def flops(graph: Graph, number: int) -> int:
    """OpenCV's estimate, which overlooks a convolution's groups and counts 0 for many layers."""
    if (node := graph.node(number)) is None:
        return 0
    kind, layer = graph.description.entries[number].type, node.layer
    inputs, outputs = input_shapes(graph, number), output_shapes(graph, number)
    sizes, written = [prod(shape) for shape in inputs], sum(map(prod, outputs[:1]))
    if kind in _FLOPS_PER_INPUT:
        return _FLOPS_PER_INPUT[kind] * sum(sizes)
    if kind in graph.description.custom_types:
        return 0
    weights = layer.blobs[0].shape if layer.blobs else ()
    match kind:
        case "Convolution" | "DepthwiseConvolution":
            return written * (2 * prod(weights[2:]) * inputs[0][1] + 1)
        case "Deconvolution":
            return 2 * weights[0] * prod(weights[2:]) * sum(sizes)
        case "InnerProduct":
            return 3 * prod(weights) // layer.spec.inner_product_param.num_output * written
        case "Scale":
            return 2 * sum(sizes)
        case "Eltwise":
            return len(sizes) * sizes[0]
        case "PriorBox":
            priors = outputs[0][-1] // prod(inputs[0][2:])
            return sum(prod(shape[2:]) * priors for shape in inputs)
        case "Pooling":
            return _pooling_flops(layer, inputs[0], written)
        case "LRN":
            return _lrn_flops(layer, inputs[0])
        case "MVN":
            return 6 * sizes[0] + 3 * prod(inputs[0][: 1 + layer.spec.mvn_param.normalize_variance])
    return 0


def _pooling_flops(layer: Any, shape: Shape, written: int) -> int:
    param = layer.spec.pooling_param
    return written * (prod(layer.window_for(shape).kernel) + int(param.pool != param.MAX))


def _lrn_flops(layer: Any, shape: Sequence[int]) -> int:
    param, channels, area = layer.spec.lrn_param, shape[1], prod(shape[2:])
    size = int(param.local_size)
    if param.norm_region == param.WITHIN_CHANNEL:
        return prod(shape) * (2 * size**2 + 2)
    radius = (size - 1) // 2
    sliding = (2 * channels - size) * area if radius < channels else 0
    return shape[0] * area * (2 * min(radius, channels) + 4 * channels) + sliding
