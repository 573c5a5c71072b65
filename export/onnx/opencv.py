"""Converters of the layer types that only OpenCV has."""

from math import pi, sqrt

import numpy as np

from ...layers.forks.opencv.activations import FORMULAS, NUMPY_FUNCTIONS
from .graph import Graph, Inconvertible, LayerContext, converts

_NOT_IN_ONNX = {"Gelu", "GeluApproximation", "Not"}  # for real numbers, at our opset


@converts(*{*FORMULAS, *NUMPY_FUNCTIONS} - _NOT_IN_ONNX)
def _activation(g: Graph, ctx: LayerContext) -> str:
    """OpenCV has taken their names and their settings from ONNX."""
    return g.add(ctx.spec.type, ctx.x, **ctx.layer.arguments)


@converts("Gelu", "GELU")
def _gelu(g: Graph, ctx: LayerContext) -> str:
    return g.add("Mul", ctx.x, g.affine(g.add("Erf", g.affine(ctx.x, sqrt(0.5), 0)), 0.5, 0.5))


@converts("GeluApproximation")
def _approximate_gelu(g: Graph, ctx: LayerContext) -> str:
    gain = g.affine(g.add("Mul", ctx.x, ctx.x), 0.044715 * sqrt(2 / pi), sqrt(2 / pi))
    return g.add("Mul", ctx.x, g.affine(g.add("Tanh", g.add("Mul", ctx.x, gain)), 0.5, 0.5))


@converts("Not")
def _not(g: Graph, ctx: LayerContext) -> str:
    return g.add("Floor", g.affine(ctx.x, -1, 1))


@converts("DepthToSpace", "SpaceToDepth")
def _blocks(g: Graph, ctx: LayerContext) -> str:
    mode = {"mode": ctx.layer.setting("mode", "DCR")} if ctx.spec.type == "DepthToSpace" else {}
    return g.add(ctx.spec.type, ctx.x, blocksize=ctx.layer.count("blocksize"), **mode)


@converts("Resample", "Resize")
def _resize(g: Graph, ctx: LayerContext) -> str:
    layer = ctx.layer
    corners, centres = layer.alignment
    if layer.method == "nearest" and (corners or centres):
        raise Inconvertible("nearest neighbours with aligned corners or centres")
    if ctx.bottoms[1:]:
        sides = g.sizes(ctx.bottoms[1], 2)
    else:
        factors = np.maximum(layer.factors, 0)
        zoomed = g.to_int(g.add("Mul", g.real(g.sizes(ctx.x, 2)), factors))
        sides = g.add("Add", zoomed, np.where(factors, 0, ctx.top_shapes[0][2:]))
    alignment = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    settings = {"coordinate_transformation_mode": alignment, "nearest_mode": "floor"}
    mode = "nearest" if layer.method == "nearest" else "linear"
    shape = g.join(g.sizes(ctx.x, 0, 2), sides)
    return g.add("Resize", ctx.x, "", "", shape, mode=mode, **settings)
