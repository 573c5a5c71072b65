"""Converters of convolution, pooling and resizing."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import inf, prod

import numpy as np

from ...backends.ir.geometry import Window
from ...layers.vision.window_settings import Sliding
from ...protos import caffe_pb2 as pb
from .arithmetic import masked
from .graph import END, Graph, Inconvertible, LayerContext, converts

_MAX, _AVE = pb.PoolingParameter.MAX, pb.PoolingParameter.AVE


@converts("Convolution", "Deconvolution", "DepthwiseConvolution", "ConvolutionDepthwise", "Im2col")
def _convolution(g: Graph, ctx: LayerContext) -> Sequence[str]:
    sliding = Sliding.of(ctx.layer, ctx.shapes[0])
    axis, groups, weights = sliding.axis, ctx.spec.convolution_param.group, list(ctx.weights)
    if not sliding.kernel:
        raise Inconvertible("it has no spatial axis")
    if is_im2col := ctx.spec.type == "Im2col":  # Each filter picks one tap of a single channel.
        groups, weights = 1, [np.eye(prod(sliding.kernel)).reshape(-1, 1, *sliding.kernel)]
    kind = "ConvTranspose" if ctx.spec.type == "Deconvolution" else "Conv"
    settings = {"strides": sliding.stride, "dilations": sliding.dilation, "group": groups}
    settings |= {"kernel_shape": sliding.kernel, "pads": sliding.pad + sliding.pad_end}
    tops, operands = [], list(map(g.value, weights))
    for x in ctx.bottoms:
        if is_im2col:
            y = g.add(kind, g.reshape(x, [-1, 1], g.sizes(x, axis + 1)), *operands, **settings)
            tops.append(g.reshape(y, g.sizes(x, 0, axis), [-1], g.sizes(y, 2)))
        elif axis == 1:
            tops.append(g.add(kind, x, *operands, **settings))
        else:
            y = g.add(kind, g.reshape(x, [-1], g.sizes(x, axis)), *operands, **settings)
            tops.append(g.reshape(y, g.sizes(x, 0, axis), g.sizes(y, 1)))
    return tops


@converts("Pooling")
def _pooling(g: Graph, ctx: LayerContext) -> Sequence[str]:
    param, x, window = ctx.spec.pooling_param, ctx.x, ctx.layer.window_for(ctx.shapes[0])
    if ctx.bottoms[1:]:
        counts = g.add("GlobalAveragePool", masked(g, ctx, g.filled(g.sizes(x), 1)))
        return [
            g.add("Div", g.add("GlobalAveragePool", masked(g, ctx)), g.add("Max", counts, 1e-30))
        ]
    if param.global_pooling and param.pool in (_MAX, _AVE) and len(ctx.top_shapes) == 1:
        return [g.add("GlobalMaxPool" if param.pool == _MAX else "GlobalAveragePool", x)]
    rounds_up = param.round_mode == param.CEIL and param.ceil_mode and max(window.stride) > 1
    if param.global_pooling or not rounds_up:
        return _pool(g, ctx, param.pool, window, None if param.global_pooling else False)
    # Runtimes disagree on a window that starts past the input, so where one can, sizes are fixed.
    axes = list(zip(window.pad, window.stride, window.kernel, strict=True))
    if param.pool == _MAX and all(p + s <= k for p, s, k in axes):
        return _pool(g, ctx, param.pool, window, True)
    if ctx.top_shapes[1:] or any(s > k for _, s, k in axes):
        return _pool(g, ctx, param.pool, window, None)
    return [_pool_padded(g, ctx, window)]


def _pool_padded(g: Graph, ctx: LayerContext, window: Window) -> str:
    """Pad first and then round up, so that an average counts the padding but not the overhang."""
    method, sides = ctx.spec.pooling_param.pool, g.sizes(ctx.x, 2)
    if not any(window.pad):
        return _pool(g, ctx, method, window, True)[0]
    # ONNX Runtime would move constant widths into the pooling, and then miscount the overhang.
    widths = g.add("Add", g.add("Mul", sides, 0), window.pad)
    filling = -inf if method == _MAX else 0.0
    x = g.add("Pad", ctx.x, g.join([0, 0], widths, [0, 0], widths), filling)
    bare = replace(window, pad=(0,) * window.rank)
    (y,) = _pool(g, replace(ctx, bottoms=[x]), method, bare, True)
    # Caffe drops a last window that starts in the padding.
    counts = g.add("Div", g.add("Add", sides, np.add(window.pad, window.stride) - 1), window.stride)
    return g.add("Slice", y, [0] * window.rank, counts, np.arange(window.rank) + 2)


@converts("SPP")
def _spp(g: Graph, ctx: LayerContext) -> str:
    param, levels = ctx.spec.spp_param, []
    for level in range(param.pyramid_height):
        window = ctx.layer.window_for(ctx.shapes[0][2:], 2**level)
        levels += _pool(g, ctx, param.pool, window, None)
    return g.join(*(g.add("Flatten", y) for y in levels), axis=1) if levels[1:] else levels[0]


def _pool(
    g: Graph, ctx: LayerContext, method: int, window: Window, rounds_up: bool | None
) -> list[str]:
    """Add a pooling. If `rounds_up` is None, the end padding is fixed for the current size."""
    ends = list(window.pad)
    if rounds_up is None:
        g.fixes_size = True
        ends = (np.array(window.reach) - window.input - window.pad).clip(0).tolist()
    if any(end >= k for end, k in zip(ends, window.kernel, strict=True)):
        raise Inconvertible("its last window lies outside the input")
    settings = {
        "kernel_shape": window.kernel,
        "strides": window.stride,
        "ceil_mode": int(bool(rounds_up)),
    }
    pads = [*window.pad, *ends]
    if method == _MAX:
        y, *indices = g.add_many(len(ctx.top_shapes), "MaxPool", ctx.x, pads=pads, **settings)
        # ONNX counts through the whole batch, and Caffe through one plane.
        return [
            y,
            *(g.real(g.add("Mod", x, g.add("ReduceProd", g.sizes(ctx.x, 2)))) for x in indices),
        ]

    def average(x: str) -> str:
        if any(pads):  # Padding counts in the divisor, but an overhang does not.
            x = g.add("Pad", x, [0, 0, *window.pad, 0, 0, *ends])
        # A runtime may move the padding into the pooling, and must then count it.
        return g.add("AveragePool", x, count_include_pad=int(any(pads)), **settings)

    if method != _AVE:  # stochastic, as in TEST
        means = average(ctx.x)
        squares = average(g.add("Mul", ctx.x, ctx.x))
        return [g.add("Where", g.add("Equal", means, 0.0), 0.0, g.add("Div", squares, means))]
    if rounds_up is not None:
        return [average(ctx.x)]
    divisors = reduce(np.multiply.outer, [np.array(window.divisors(a)) for a in range(window.rank)])
    return [g.add("Mul", average(ctx.x), window.taps / divisors)]


@converts("Upsample")
def _upsample(g: Graph, ctx: LayerContext) -> str:
    param, scales = ctx.spec.upsample_param, ctx.layer.scales
    if len(ctx.bottoms) == 1:
        settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        settings |= {"mode": "nearest"}  # That is ONNX's default, but OpenCV has none.
        return g.add("Resize", ctx.x, "", np.array([1, 1, *scales], float), **settings)
    given = np.array([param.upsample_h, param.upsample_w])
    shifts = np.where(given, given, [-param.pad_out_h, -param.pad_out_w])
    sides = g.add("Add", g.add("Mul", g.sizes(ctx.x, 2), np.where(given, 0, scales)), shifts)
    zeros = g.filled(g.join(g.sizes(ctx.x, 0, 2), g.add("ReduceProd", sides)), 0)
    values, indices = (g.reshape(x, [0, 0, -1]) for x in ctx.bottoms)
    return g.reshape(
        g.add("ScatterElements", zeros, g.to_int(indices), values, axis=2), [0, 0], sides
    )


@converts("Interp")
def _interp(g: Graph, ctx: LayerContext) -> str:
    param, x = ctx.spec.interp_param, ctx.x
    if param.pad_beg or param.pad_end:
        x = g.add("Slice", x, [-param.pad_beg] * 2, [param.pad_end or END] * 2, [2, 3])
    if ctx.bottoms[1:]:
        sides = g.sizes(ctx.bottoms[1], 2)
    elif param.height and param.width:
        sides = g.value([param.height, param.width])
    else:
        gaps = g.add("Div", g.add("Sub", g.sizes(x, 2), 1), param.shrink_factor)
        sides = g.add("Add", g.add("Mul", gaps, param.zoom_factor), 1)
    settings = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    return g.add("Resize", x, "", "", g.join(g.sizes(x, 0, 2), sides), **settings)
