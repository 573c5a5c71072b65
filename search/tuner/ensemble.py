"""Weighs the candidates by their errors on held-out series, and merges them into one net."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ...protos import caffe_pb2 as pb
from ..candidate.net_builder import NetBuilder
from ..candidate.weights import Weights
from ..data.series import Floats
from ..model import Model

# Equal weights among the close candidates count for as much as this many misclassified series.
_PRIOR_STRENGTH = 2.0
_CLOSE, _MIN_WEIGHT = 1.5, 0.04
_ITERATIONS = 500


@dataclass
class Member:
    number: int  # of its candidate
    model: Model
    outputs: list[Floats]  # for the held-out series of the first folds
    weight: float = 1.0


def weigh(errors: Sequence[Floats], most: int, is_regression: bool) -> NDArray[np.float64]:
    """Return the weights of the mean that has the least squared error. At most `most` are not 0.

    A few series cannot tell good candidates apart, so a penalty draws the weights towards equal
    ones for all whose error is close to the best.
    """
    flat = np.array([each.ravel() for each in errors], np.float64)
    products = flat @ flat.T
    if is_regression:  # Scale the errors to those of a classifier that gets one in eight wrong.
        products *= len(errors[0]) / 4 / max(products.diagonal().min(), 1e-300)
    totals, allowed = products.diagonal(), np.ones(len(flat), bool)
    while True:
        is_close = allowed & (totals <= _CLOSE * totals[allowed].min() + 2)
        weights = np.zeros(len(flat))
        own = np.ix_(allowed, allowed)
        weights[allowed] = _least_on_simplex(products[own], is_close[allowed] / is_close.sum())
        least = np.where(allowed, weights, np.inf).argmin()
        if allowed.sum() <= most and weights[least] >= _MIN_WEIGHT:
            return weights
        allowed[least] = False


def _least_on_simplex(
    products: NDArray[np.float64], prior: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Minimise w' P w + strength |w - prior|^2, by moving weight between pairs of candidates."""
    penalty = 2 * _PRIOR_STRENGTH  # A misclassified series has a squared error of 2.
    matrix, weights = products + penalty * np.eye(len(prior)), prior.copy()
    for _ in range(_ITERATIONS):
        slopes = matrix @ weights - penalty * prior
        giver, taker = np.where(weights > 0, slopes, -np.inf).argmax(), slopes.argmin()
        if slopes[giver] - slopes[taker] < 1e-9:
            break
        curvature = matrix[giver, giver] + matrix[taker, taker] - 2 * matrix[giver, taker]
        moved = min((slopes[giver] - slopes[taker]) / curvature, weights[giver])
        weights[[giver, taker]] += -moved, moved
    return weights


def merged(members: Sequence[Model], shares: Sequence[float] | None = None) -> Model:
    """Return one net that runs the members side by side, and takes a weighted mean of them."""
    first = members[0].saved
    if len(members) == 1:
        return members[0]
    design, weights = first.design, []
    net = NetBuilder(design.layout, design.coding.outputs, design.coding.task)
    for number, member in enumerate(members):
        prefix = f"member{number}_"
        net.layers += [_renamed(layer, prefix, design.inputs) for layer in member.design.layers]
        weights += [replace(layer, name=prefix + layer.name) for layer in member.saved.weights]
    outputs = [f"member{number}_output" for number in range(len(members))]
    shares = shares or [1] * len(members)
    mean = {"eltwise_param": {"coeff": [share / sum(shares) for share in shares]}}
    if design.coding.labels:
        x = net.add("Eltwise", *outputs, name="mean", **mean)
        net.add(
            "Softmax", net.add("Log", x, name="scores", log_param={"shift": 1e-30}), name="output"
        )
    else:
        net.add("Eltwise", *outputs, name="output", **mean)
    design = replace(design, layers=net.layers)
    model = Model.of(replace(first, design=design, weights=Weights(weights)))
    model.gpu, model.seed = members[0].gpu, members[0].seed
    return model


def _renamed(layer: pb.LayerParameter, prefix: str, inputs: Sequence[str]) -> pb.LayerParameter:
    copy = pb.LayerParameter()
    copy.CopyFrom(layer)
    copy.name = prefix + layer.name
    for blobs in (copy.bottom, copy.top):
        blobs[:] = [name if name in inputs else prefix + name for name in blobs]
    for param in copy.param:
        if param.name:
            param.name = prefix + param.name
    return copy
