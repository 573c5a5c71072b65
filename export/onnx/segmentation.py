"""Converters for the layers of the segmentation forks."""

from typing import Any

import numpy as np

from .arithmetic import moments
from .graph import Graph, Inconvertible, LayerContext, converts


@converts("BN", "PSPNetBN")
def _bn(g: Graph, site: LayerContext) -> list[str]:
    scale, shift = (weights.ravel() for weights in site.weights[:2])
    stored: list[Any] = [weights.ravel() for weights in site.weights[2:]]
    if site.layer.stored_standardisation() is None:
        _, *measured = moments(g, site.x, [0, *range(2, site.rank)])
        stored = [g.reshape(moment, [-1]) for moment in measured]
    if stored:
        y = g.add("BatchNormalization", site.x, scale, shift, *stored, epsilon=site.layer.eps)
    else:
        shape = (-1, *[1] * (site.rank - 2))
        y = g.add("Add", g.add("Mul", site.x, scale.reshape(shape)), shift.reshape(shape))
        stored = [np.zeros_like(scale)] * 2
    statistics = zip(stored, site.top_shapes[1:], strict=False)
    return [y, *(g.reshape(g.value(each), shape) for each, shape in statistics)]


@converts("SeLu")
def _selu(g: Graph, site: LayerContext) -> str:
    return g.add("Selu", site.x, alpha=site.spec.selu_param.alpha, gamma=site.layer.gain)


@converts("SeLuDropout")
def _selu_dropout(g: Graph, site: LayerContext) -> str:
    if site.layer.is_training:
        raise Inconvertible("phase: TRAIN draws random numbers")
    return site.x
