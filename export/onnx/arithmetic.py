"""Converters of activations, normalisation and other arithmetic."""

from collections.abc import Sequence
from functools import reduce
from math import log

import numpy as np

from ...layers.forks.opencv.broadcasts import BroadcastingScale
from .graph import BOOL, Graph, Inconvertible, LayerContext, converts

_PLAIN = {"AbsVal": "Abs", "BNLL": "Softplus", "Sigmoid": "Sigmoid", "TanH": "Tanh"}


@converts(*_PLAIN)
def _plain(g: Graph, ctx: LayerContext) -> str:
    return g.add(_PLAIN[ctx.spec.type], ctx.x)


@converts("ReLU", "ReLU6")
def _relu(g: Graph, ctx: LayerContext) -> str:
    is_capped = ctx.spec.type == "ReLU6"
    if slope := (ctx.spec.relu6_param if is_capped else ctx.spec.relu_param).negative_slope:
        y = g.add("LeakyRelu", ctx.x, alpha=slope)
        return g.add("Min", y, 6.0) if is_capped else y
    return g.add("Clip", ctx.x, 0.0, 6.0) if is_capped else g.add("Relu", ctx.x)


@converts("PReLU", "ChannelsPReLU")
def _prelu(g: Graph, ctx: LayerContext) -> str:
    return g.add("PRelu", ctx.x, ctx.weights[0].reshape(-1, *[1] * (ctx.rank - 2)))


@converts("ELU")
def _elu(g: Graph, ctx: LayerContext) -> str:
    return g.add("Elu", ctx.x, alpha=ctx.spec.elu_param.alpha)


@converts("Clip")
def _clip(g: Graph, ctx: LayerContext) -> str:
    return g.add("Clip", ctx.x, ctx.spec.clip_param.min, ctx.spec.clip_param.max)


@converts("Swish")
def _swish(g: Graph, ctx: LayerContext) -> str:
    return g.add("Mul", ctx.x, g.add("Sigmoid", g.affine(ctx.x, ctx.spec.swish_param.beta, 0)))


@converts("Threshold")
def _threshold(g: Graph, ctx: LayerContext) -> str:
    return g.real(g.add("Greater", ctx.x, ctx.spec.threshold_param.threshold))


@converts("Power")
def _power(g: Graph, ctx: LayerContext) -> str:
    param = ctx.spec.power_param
    x = g.affine(ctx.x, param.scale, param.shift)
    return x if param.power == 1 else g.add("Pow", x, param.power)


@converts("Exp")
def _exp(g: Graph, ctx: LayerContext) -> str:
    param = ctx.spec.exp_param
    factor = 1 if param.base == -1 else log(param.base)
    return g.add("Exp", g.affine(ctx.x, param.scale * factor, param.shift * factor))


@converts("Log")
def _log(g: Graph, ctx: LayerContext) -> str:
    param = ctx.spec.log_param
    y = g.add("Log", g.affine(ctx.x, param.scale, param.shift))
    return g.affine(y, 1 if param.base == -1 else 1 / log(param.base), 0)


@converts("Dropout")
def _dropout(g: Graph, ctx: LayerContext) -> str:
    if ctx.layer.is_random:
        setting = "phase: TRAIN" if ctx.layer.is_training else "sample_weights_test"
        raise Inconvertible(f"{setting} draws random numbers")
    return g.affine(ctx.x, ctx.layer.factor, 0)


@converts("Softmax", "SoftMax")
def _softmax(g: Graph, ctx: LayerContext) -> str:
    return g.add("Softmax", ctx.x, axis=ctx.spec.softmax_param.axis)


@converts("Eltwise")
def _eltwise(g: Graph, ctx: LayerContext) -> str:
    param, terms = ctx.spec.eltwise_param, ctx.bottoms
    if param.coeff and param.operation == param.SUM:
        terms = [g.affine(x, gain, 0) for x, gain in zip(terms, param.coeff, strict=True)]
    kind = {param.SUM: "Add", param.PROD: "Mul", param.MAX: "Max"}[param.operation]
    return reduce(lambda a, b: g.add(kind, a, b), terms)


@converts("Scale", "Bias")
def _scale(g: Graph, ctx: LayerContext) -> str:
    is_scale, y = ctx.spec.type == "Scale", ctx.x
    axis = (ctx.spec.scale_param if is_scale else ctx.spec.bias_param).axis % max(ctx.rank, 1)
    operands = [
        *zip(ctx.bottoms[1:], ctx.shapes[1:], strict=True),
        *((w, w.shape) for w in ctx.weights),
    ]
    if isinstance(ctx.layer, BroadcastingScale) and ctx.bottoms[1:]:
        fitted = ctx.layer.operand_shape(*ctx.shapes)
        if fitted != ctx.shapes[1]:
            sizes = g.sizes(ctx.x, axis, axis + len(fitted)) if fitted else []
            operands[0] = g.reshape(ctx.bottoms[1], sizes), fitted
    kinds = ("Mul", "Add") if is_scale else ("Add",)
    for kind, (operand, shape) in zip(kinds, operands, strict=False):
        ones = ctx.rank - axis - len(shape) if shape else 0
        if isinstance(operand, np.ndarray):
            y = g.add(kind, y, operand.reshape((*shape, *[1] * ones)))
        else:
            y = g.add(kind, y, g.widened(operand, 0, len(shape), ones))
    return y


@converts("Axpy")
def _axpy(g: Graph, ctx: LayerContext) -> str:
    a, x, y = ctx.bottoms
    return g.add("Add", g.add("Mul", x, g.reshape(a, [0, 0], [1] * (len(ctx.shapes[1]) - 2))), y)


@converts("InnerProduct")
def _inner_product(g: Graph, ctx: LayerContext) -> str:
    param = ctx.spec.inner_product_param
    axis = param.axis % ctx.rank
    weights, *bias = ctx.weights
    if param.normalize:
        squares = np.square(weights).sum(int(not param.transpose), keepdims=True)
        weights = weights / np.sqrt(squares + ctx.layer.weights_eps)
    rows = g.add("Flatten", ctx.x, axis=axis)
    y = g.add("Gemm", rows, weights, *bias, transB=int(not param.transpose))
    return y if axis == 1 else g.reshape(y, g.sizes(ctx.x, 0, axis), [param.num_output])


@converts("Embed")
def _embed(g: Graph, ctx: LayerContext) -> str:
    return g.add("Gather", sum(ctx.weights[1:], ctx.weights[0]), g.to_int(ctx.x))


@converts("Reduction")
def _reduction(g: Graph, ctx: LayerContext) -> str:
    param = ctx.spec.reduction_param
    axes = list(range(param.axis % ctx.rank, ctx.rank))
    kinds = {param.ASUM: "ReduceL1", param.SUMSQ: "ReduceSumSquare", param.MEAN: "ReduceMean"}
    if param.operation == param.SUM:
        return g.affine(g.add("ReduceSum", ctx.x, axes, keepdims=0), param.coeff, 0)
    return g.affine(g.add(kinds[param.operation], ctx.x, axes=axes, keepdims=0), param.coeff, 0)


@converts("Maxout")
def _maxout(g: Graph, ctx: LayerContext) -> str:
    pieces = g.reshape(ctx.x, [0, ctx.top_shapes[0][1], -1], g.sizes(ctx.x, 2))
    return g.add("ReduceMax", pieces, axes=[2], keepdims=0)


@converts("Mask")
def masked(g: Graph, ctx: LayerContext, x: str | None = None) -> str:
    """Return `x`, or the first bottom, with zeros where the second bottom has them."""
    shape, mask = ctx.shapes[1], ctx.bottoms[1]
    has_channel = len(shape) > 2 and shape[1:] == (1, *ctx.shapes[0][2 : len(shape)])
    mask = mask if has_channel else g.add("Unsqueeze", mask, [1])
    rank = len(shape) if has_channel else len(shape) + 1
    is_real = g.add("Cast", g.widened(mask, 0, rank, ctx.rank - rank), to=BOOL)
    return g.add("Where", is_real, x or ctx.x, 0.0)


@converts("BatchNorm")
def _batch_norm(g: Graph, ctx: LayerContext) -> str:
    param, (means, variances, weight, *learned) = ctx.spec.batch_norm_param, ctx.weights
    factor = 1 if learned else 1 / weight if weight else 0
    scale, bias = learned or (np.ones_like(means), np.zeros_like(means))
    statistics = [means * factor, variances * factor]
    if not (
        param.use_global_stats if param.HasField("use_global_stats") else not ctx.layer.is_training
    ):
        if ctx.bottoms[1:]:
            raise Inconvertible("the batch's statistics under a mask")
        _, *measured = moments(g, ctx.x, [0, *range(2, ctx.rank)])
        statistics = [g.reshape(moment, [-1]) for moment in measured]
    y = g.add("BatchNormalization", ctx.x, scale, bias, *statistics, epsilon=param.eps)
    return masked(g, ctx, y) if ctx.bottoms[1:] else y


@converts("MVN")
def _mvn(g: Graph, ctx: LayerContext) -> str:
    param, x = ctx.spec.mvn_param, g.widened(ctx.x, 0, ctx.rank, 4 - ctx.rank)
    centred, _, variance = moments(g, x, [1, 2, 3] if param.across_channels else [2, 3])
    if not param.normalize_variance:
        return centred
    return g.add("Div", centred, g.affine(g.add("Sqrt", variance), 1, param.eps))


@converts("LRN")
def _lrn(g: Graph, ctx: LayerContext) -> str:
    param = ctx.spec.lrn_param
    is_across, side = param.norm_region == param.ACROSS_CHANNELS, param.local_size
    if is_across and min(param.alpha, param.beta) > 0:
        return g.add("LRN", ctx.x, alpha=param.alpha, beta=param.beta, bias=param.k, size=side)
    kernel = [side, 1, 1] if is_across else [1, side, side]
    squares = g.add("Unsqueeze", g.add("Mul", ctx.x, ctx.x), [1])
    pads = [n // 2 for n in kernel] * 2
    means = g.add("AveragePool", squares, kernel_shape=kernel, pads=pads, count_include_pad=1)
    energy = g.affine(g.add("Squeeze", means, [1]), param.alpha, param.k if is_across else 1)
    return g.add("Mul", ctx.x, g.add("Pow", energy, -param.beta))


@converts("Normalize", "NormalizeBBox")
def _normalize(g: Graph, ctx: LayerContext) -> str:
    param = ctx.layer.param
    squares = g.add(
        "ReduceSumSquare", ctx.x, axes=list(range(1, ctx.rank if param.across_spatial else 2))
    )
    y = g.add("Div", ctx.x, g.add("Sqrt", g.affine(squares, 1, param.eps)))
    return g.add("Mul", y, ctx.weights[0].reshape(-1, *[1] * (ctx.rank - 2))) if ctx.weights else y


def moments(g: Graph, x: str, axes: Sequence[int]) -> tuple[str, str, str]:
    """x less its mean, the mean, and the variance."""
    mean = g.add("ReduceMean", x, axes=axes)
    centred = g.add("Sub", x, mean)
    return centred, mean, g.add("ReduceMean", g.add("Mul", centred, centred), axes=axes)
