"""Draws the kernels, shapelets and thresholds of the layers that `transforms.py` writes."""

from collections.abc import Mapping
from itertools import combinations
from string import digits

import numpy as np
from numpy.typing import NDArray

from ...engine.execution.executor import Executor
from ...engine.execution.stages import Request
from ...engine.net.graph import Node, Value
from ..candidate.predictor import feed
from ..data.series import Floats, Rows, Series
from .transforms import HYDRA, HYDRA_GROUP, ROCKET, SELECTION, SHAPELETS

# MiniRocket's 84 kernels: three weights of 2, and six of -1.
_PATTERNS = np.array([np.isin(range(9), x) * 3.0 - 1 for x in combinations(range(9), 3)])
_MAX_SUMMED_CHANNELS = 9
_MAX_SERIES, _MAX_VALUES = 512, 1 << 23  # that windows are drawn from
_WINDOWS = 256  # whose responses give the quantiles
_MATCH_QUANTILE, _LEAST_MATCH = 0.925, 0.1  # of the correlations with a shapelet
# Flat stretches of a series give many equal responses. If a threshold were one of them, rounding
# errors would decide whether they all count.
_OFFSET = 1e-4


def draw_kernels(executor: Executor, series: Series, generator: np.random.Generator) -> None:
    """Fill the fixed layers of the executor's net, to suit the training `series`."""
    net = executor.net
    roles = {node: node.layer.name.rstrip(digits) for node in net.nodes}
    for node, role in roles.items():
        if role in (SELECTION, ROCKET, HYDRA):
            blob = node.layer.blobs[0]
            net.backend.write(blob.data, _random_weights(role, blob.shape, generator))
    poolings = [node for node in net.nodes if node.layer.spec.type == "RocketPooling"]
    convolutions = [net.nodes[node.bottoms[0].origin.writer] for node in poolings]
    if not convolutions:
        return
    inputs = _inputs(executor, convolutions, series, generator)
    for pooling, convolution in zip(poolings, convolutions, strict=True):
        weights, thresholds = convolution.layer.blobs[0], pooling.layer.blobs[0]
        x, lengths = inputs[convolution.bottoms[0].origin]
        if roles[convolution] == SHAPELETS:
            shapelets = _windows(convolution, x, lengths, weights.shape[0], generator)
            net.backend.write(weights.data, shapelets)
        windows = _windows(convolution, x, lengths, _WINDOWS, generator)
        responses = np.tensordot(windows, net.backend.read(weights.data), ([1, 2], [1, 2]))
        responses.sort(0)
        if roles[convolution] == SHAPELETS:
            levels = responses[None, int(_MATCH_QUANTILE * _WINDOWS)].clip(_LEAST_MATCH)
        else:  # Each channel gets evenly spaced quantiles, at an offset of its own.
            count, channels = thresholds.shape
            quantiles = (np.arange(count)[:, None] + generator.random(channels)) / count
            levels = np.take_along_axis(responses, (quantiles * _WINDOWS).astype(int), 0)
        offsets = generator.choice([-_OFFSET, _OFFSET], levels.shape)
        net.backend.write(thresholds.data, (levels + offsets).astype(np.float32))


def _random_weights(role: str, shape: tuple[int, ...], generator: np.random.Generator) -> Floats:
    outputs, channels, length = shape
    weights: NDArray[np.float64]
    if role == SELECTION:
        weights = np.eye(channels)[generator.permutation(channels)[:outputs], :, None]
    elif role == ROCKET:
        patterns = _PATTERNS[generator.permutation(len(_PATTERNS))[:outputs]]
        weights = _channel_subsets(outputs, channels, generator) * patterns[:, None]
    else:
        kernels = generator.normal(size=(outputs, 1, length))
        kernels -= kernels.mean(2, keepdims=True)
        kernels /= abs(kernels).sum(2, keepdims=True)
        subsets = _channel_subsets(outputs // HYDRA_GROUP, channels, generator)
        weights = np.tile(subsets, (HYDRA_GROUP, 1, 1)) * kernels
    return weights.astype(np.float32)


def _channel_subsets(
    count: int, channels: int, generator: np.random.Generator
) -> NDArray[np.bool_]:
    """Return (count, channels, 1), with a few channels chosen in each row, and most often one."""
    sizes = (min(channels, _MAX_SUMMED_CHANNELS) + 1) ** generator.random((count, 1))
    ranks = generator.permuted(np.tile(np.arange(channels), (count, 1)), axis=1)
    return np.asarray(ranks < sizes.astype(int))[:, :, None]


def _inputs(
    executor: Executor, convolutions: list[Node], series: Series, generator: np.random.Generator
) -> Mapping[Value, tuple[Floats, Rows]]:
    """Run a sample of the series. Return each convolution's input, and its lengths unpadded."""
    values = frozenset(node.bottoms[0].origin for node in convolutions)
    size = sum(int(np.prod(value.shape[1:])) for value in values) + series.values[0].size
    sample = series[
        generator.permutation(len(series))[: np.clip(_MAX_VALUES // size, 2, _MAX_SERIES)]
    ]
    feed(executor, sample)
    executor.run(Request(executor.layers, keep=values, given=frozenset()))
    lost = {value: sample.values.shape[1] - value.shape[2] for value in values}
    return {x: (executor.read(x), (sample.lengths - lost[x]).clip(0)) for x in values}


def _windows(
    convolution: Node, x: Floats, lengths: Rows, count: int, generator: np.random.Generator
) -> Floats:
    """Return (count, channels, taps): what the convolution reads at random steps of `x`."""
    settings = convolution.layer.spec.convolution_param
    taps = np.arange(settings.kernel_size[0]) * (settings.dilation or [1])[0]
    rows = generator.choice(np.flatnonzero(lengths) if lengths.any() else len(x), count)
    starts = (generator.random(count) * lengths[rows]).astype(int) - (settings.pad or [0])[0]
    steps = starts[:, None] + taps
    is_inside = (steps >= 0) & (steps < x.shape[2])
    windows = x[rows[:, None], :, steps * is_inside] * is_inside[:, :, None]
    return np.asarray(windows.transpose(0, 2, 1), np.float32)
