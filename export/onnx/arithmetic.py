"""Converters of activations, normalisation and other arithmetic."""

from collections.abc import Sequence
from functools import reduce
from math import log

import numpy as np

from .graph import BOOL, Graph, Inconvertible, LayerContext, converts

_PLAIN = {"AbsVal": "Abs", "BNLL": "Softplus", "Sigmoid": "Sigmoid", "TanH": "Tanh"}


@converts(*_PLAIN)
def _plain(g: Graph, site: LayerContext) -> str:
    return g.add(_PLAIN[site.spec.type], site.x)


@converts("ReLU", "ReLU6")
def _relu(g: Graph, site: LayerContext) -> str:
    is_capped = site.spec.type == "ReLU6"
    if slope := (site.spec.relu6_param if is_capped else site.spec.relu_param).negative_slope:
        y = g.add("LeakyRelu", site.x, alpha=slope)
        return g.add("Min", y, 6.0) if is_capped else y
    return g.add("Clip", site.x, 0.0, 6.0) if is_capped else g.add("Relu", site.x)


@converts("PReLU")
def _prelu(g: Graph, site: LayerContext) -> str:
    return g.add("PRelu", site.x, site.weights[0].reshape(-1, *[1] * (site.rank - 2)))


@converts("ELU")
def _elu(g: Graph, site: LayerContext) -> str:
    return g.add("Elu", site.x, alpha=site.spec.elu_param.alpha)


@converts("Clip")
def _clip(g: Graph, site: LayerContext) -> str:
    return g.add("Clip", site.x, site.spec.clip_param.min, site.spec.clip_param.max)


@converts("Swish")
def _swish(g: Graph, site: LayerContext) -> str:
    return g.add("Mul", site.x, g.add("Sigmoid", g.affine(site.x, site.spec.swish_param.beta, 0)))


@converts("Threshold")
def _threshold(g: Graph, site: LayerContext) -> str:
    return g.real(g.add("Greater", site.x, site.spec.threshold_param.threshold))


@converts("Power")
def _power(g: Graph, site: LayerContext) -> str:
    param = site.spec.power_param
    x = g.affine(site.x, param.scale, param.shift)
    return x if param.power == 1 else g.add("Pow", x, param.power)


@converts("Exp")
def _exp(g: Graph, site: LayerContext) -> str:
    param = site.spec.exp_param
    factor = 1 if param.base == -1 else log(param.base)
    return g.add("Exp", g.affine(site.x, param.scale * factor, param.shift * factor))


@converts("Log")
def _log(g: Graph, site: LayerContext) -> str:
    param = site.spec.log_param
    y = g.add("Log", g.affine(site.x, param.scale, param.shift))
    return g.affine(y, 1 if param.base == -1 else 1 / log(param.base), 0)


@converts("Dropout")
def _dropout(g: Graph, site: LayerContext) -> str:
    if site.layer.is_random:
        setting = "phase: TRAIN" if site.layer.is_training else "sample_weights_test"
        raise Inconvertible(f"{setting} draws random numbers")
    return g.affine(site.x, site.layer.factor, 0)


@converts("Softmax")
def _softmax(g: Graph, site: LayerContext) -> str:
    return g.add("Softmax", site.x, axis=site.spec.softmax_param.axis)


@converts("Eltwise")
def _eltwise(g: Graph, site: LayerContext) -> str:
    param, terms = site.spec.eltwise_param, site.bottoms
    if param.coeff and param.operation == param.SUM:
        terms = [g.affine(x, gain, 0) for x, gain in zip(terms, param.coeff, strict=True)]
    kind = {param.SUM: "Add", param.PROD: "Mul", param.MAX: "Max"}[param.operation]
    return reduce(lambda a, b: g.add(kind, a, b), terms)


@converts("Scale", "Bias")
def _scale(g: Graph, site: LayerContext) -> str:
    is_scale, y = site.spec.type == "Scale", site.x
    axis = (site.spec.scale_param if is_scale else site.spec.bias_param).axis % max(site.rank, 1)
    operands = [
        *zip(site.bottoms[1:], site.shapes[1:], strict=True),
        *((w, w.shape) for w in site.weights),
    ]
    for kind, (operand, shape) in zip(("Mul", "Add")[not is_scale :], operands, strict=False):
        ones = site.rank - axis - len(shape) if shape else 0
        if isinstance(operand, np.ndarray):
            y = g.add(kind, y, operand.reshape((*shape, *[1] * ones)))
        else:
            y = g.add(kind, y, g.widened(operand, 0, len(shape), ones))
    return y


@converts("Axpy")
def _axpy(g: Graph, site: LayerContext) -> str:
    a, x, y = site.bottoms
    return g.add("Add", g.add("Mul", x, g.reshape(a, [0, 0], [1] * (len(site.shapes[1]) - 2))), y)


@converts("InnerProduct")
def _inner_product(g: Graph, site: LayerContext) -> str:
    param = site.spec.inner_product_param
    axis = param.axis % site.rank
    weights, *bias = site.weights
    if param.normalize:
        squares = np.square(weights).sum(int(not param.transpose), keepdims=True)
        weights = weights / np.sqrt(squares + site.layer.weights_eps)
    rows = g.add("Flatten", site.x, axis=axis)
    y = g.add("Gemm", rows, weights, *bias, transB=int(not param.transpose))
    return y if axis == 1 else g.reshape(y, g.sizes(site.x, 0, axis), [param.num_output])


@converts("Embed")
def _embed(g: Graph, site: LayerContext) -> str:
    return g.add("Gather", sum(site.weights[1:], site.weights[0]), g.to_int(site.x))


@converts("Reduction")
def _reduction(g: Graph, site: LayerContext) -> str:
    param = site.spec.reduction_param
    axes = list(range(param.axis % site.rank, site.rank))
    kinds = {param.ASUM: "ReduceL1", param.SUMSQ: "ReduceSumSquare", param.MEAN: "ReduceMean"}
    if param.operation == param.SUM:
        return g.affine(g.add("ReduceSum", site.x, axes, keepdims=0), param.coeff, 0)
    return g.affine(g.add(kinds[param.operation], site.x, axes=axes, keepdims=0), param.coeff, 0)


@converts("Maxout")
def _maxout(g: Graph, site: LayerContext) -> str:
    pieces = g.reshape(site.x, [0, site.top_shapes[0][1], -1], g.sizes(site.x, 2))
    return g.add("ReduceMax", pieces, axes=[2], keepdims=0)


@converts("Mask")
def masked(g: Graph, site: LayerContext, x: str | None = None) -> str:
    """`x`, or the first bottom, with zeros where the second bottom has them."""
    shape, mask = site.shapes[1], site.bottoms[1]
    has_channel = len(shape) > 2 and shape[1:] == (1, *site.shapes[0][2 : len(shape)])
    mask = mask if has_channel else g.add("Unsqueeze", mask, [1])
    rank = len(shape) + (not has_channel)
    is_real = g.add("Cast", g.widened(mask, 0, rank, site.rank - rank), to=BOOL)
    return g.add("Where", is_real, x or site.x, 0.0)


@converts("BatchNorm")
def _batch_norm(g: Graph, site: LayerContext) -> str:
    param, (means, variances, weight, *learned) = site.spec.batch_norm_param, site.weights
    share = 1 if learned else 1 / weight if weight else 0
    scale, bias = learned or (np.ones_like(means), np.zeros_like(means))
    statistics = [means * share, variances * share]
    if not (
        param.use_global_stats if param.HasField("use_global_stats") else not site.layer.is_training
    ):
        if site.bottoms[1:]:
            raise Inconvertible("the batch's statistics under a mask")
        _, *measured = moments(g, site.x, [0, *range(2, site.rank)])
        statistics = [g.reshape(moment, [-1]) for moment in measured]
    y = g.add("BatchNormalization", site.x, scale, bias, *statistics, epsilon=param.eps)
    return masked(g, site, y) if site.bottoms[1:] else y


@converts("MVN")
def _mvn(g: Graph, site: LayerContext) -> str:
    param, x = site.spec.mvn_param, g.widened(site.x, 0, site.rank, 4 - site.rank)
    centred, _, variance = moments(g, x, [1, 2, 3] if param.across_channels else [2, 3])
    if not param.normalize_variance:
        return centred
    return g.add("Div", centred, g.affine(g.add("Sqrt", variance), 1, param.eps))


@converts("LRN")
def _lrn(g: Graph, site: LayerContext) -> str:
    param = site.spec.lrn_param
    is_across, side = param.norm_region == param.ACROSS_CHANNELS, param.local_size
    if is_across and min(param.alpha, param.beta) > 0:
        return g.add("LRN", site.x, alpha=param.alpha, beta=param.beta, bias=param.k, size=side)
    kernel = [side, 1, 1] if is_across else [1, side, side]
    squares = g.add("Unsqueeze", g.add("Mul", site.x, site.x), [1])
    pads = [n // 2 for n in kernel] * 2
    means = g.add("AveragePool", squares, kernel_shape=kernel, pads=pads, count_include_pad=1)
    energy = g.affine(g.add("Squeeze", means, [1]), param.alpha, param.k if is_across else 1)
    return g.add("Mul", site.x, g.add("Pow", energy, -param.beta))


@converts("Normalize", "NormalizeBBox")
def _normalize(g: Graph, site: LayerContext) -> str:
    param = site.layer.param
    squares = g.add(
        "ReduceSumSquare", site.x, axes=list(range(1, site.rank if param.across_spatial else 2))
    )
    y = g.add("Div", site.x, g.add("Sqrt", g.affine(squares, 1, param.eps)))
    return (
        g.add("Mul", y, site.weights[0].reshape(-1, *[1] * (site.rank - 2))) if site.weights else y
    )


def moments(g: Graph, x: str, axes: Sequence[int]) -> tuple[str, str, str]:
    """x less its mean, the mean, and the variance."""
    mean = g.add("ReduceMean", x, axes=axes)
    centred = g.add("Sub", x, mean)
    return centred, mean, g.add("ReduceMean", g.add("Mul", centred, centred), axes=axes)
