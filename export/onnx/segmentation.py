"""Converters for the layers of the segmentation forks."""

from typing import Any

import numpy as np

from .arithmetic import moments
from .graph import Graph, Inconvertible, LayerContext, converts


@converts("BN", "PSPNetBN")
def _bn(g: Graph, ctx: LayerContext) -> list[str]:
    scale, shift = (weights.ravel() for weights in ctx.weights[:2])
    stored: list[Any] = [weights.ravel() for weights in ctx.weights[2:]]
    if ctx.layer.stored_standardisation() is None:
        _, *measured = moments(g, ctx.x, [0, *range(2, ctx.rank)])
        stored = [g.reshape(moment, [-1]) for moment in measured]
    if stored:
        y = g.add("BatchNormalization", ctx.x, scale, shift, *stored, epsilon=ctx.layer.eps)
    else:
        shape = (-1, *[1] * (ctx.rank - 2))
        y = g.add("Add", g.add("Mul", ctx.x, scale.reshape(shape)), shift.reshape(shape))
        stored = [np.zeros_like(scale)] * 2
    statistics = zip(stored, ctx.top_shapes[1:], strict=False)
    return [y, *(g.reshape(g.value(each), shape) for each, shape in statistics)]


@converts("SeLu")
def _selu(g: Graph, ctx: LayerContext) -> str:
    return g.add("Selu", ctx.x, alpha=ctx.spec.selu_param.alpha, gamma=ctx.layer.gain)


@converts("SeLuDropout")
def _selu_dropout(g: Graph, ctx: LayerContext) -> str:
    if ctx.layer.is_training:
        raise Inconvertible("phase: TRAIN draws random numbers")
    return ctx.x
