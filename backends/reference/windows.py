"""Convolution and pooling, one tap at a time."""

from collections.abc import Iterator
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..ir.geometry import ConvGeometry, Window

Array = NDArray[Any]
Index = tuple[Any, ...]


def _taps(window: Window) -> Iterator[tuple[Index, Index, Index]]:
    """Yield each tap's index in the kernel, the inputs that it reads, and their outputs."""
    for tap in np.ndindex(window.kernel):
        inputs, outputs = [], []
        for a in range(window.rank):
            shift = tap[a] * window.dilation[a] - window.pad[a]
            places = np.arange(window.output[a]) * window.stride[a] + shift
            inside = np.flatnonzero((places >= 0) & (places < window.input[a]))
            if inside.size:
                inputs.append(slice(places[inside[0]], places[inside[-1]] + 1, window.stride[a]))
                outputs.append(slice(inside[0], inside[-1] + 1))
        if len(inputs) == window.rank:
            yield (..., *tap), (..., *inputs), (..., *outputs)


def _split(array: Array, axis: int, groups: int) -> Array:
    return array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :])


def _merge(array: Array, axis: int) -> Array:
    return array.reshape(*array.shape[:axis], -1, *array.shape[axis + 2 :])


def convolve(x: Array, weights: Array, geometry: ConvGeometry) -> Array:
    x, weights = _split(x, 1, geometry.groups), _split(weights, 0, geometry.groups)
    y = np.zeros((len(x), *weights.shape[:2], *geometry.window.output), x.dtype)
    for tap, inputs, outputs in _taps(geometry.window):
        y[outputs] += np.einsum("ngc...,gkc->ngk...", x[inputs], weights[tap], optimize=True)
    return _merge(y, 1)


def input_gradient(dy: Array, weights: Array, geometry: ConvGeometry) -> Array:
    dy, weights = _split(dy, 1, geometry.groups), _split(weights, 0, geometry.groups)
    dx = np.zeros((*dy.shape[:2], weights.shape[2], *geometry.window.input), dy.dtype)
    for tap, inputs, outputs in _taps(geometry.window):
        dx[inputs] += np.einsum("ngk...,gkc->ngc...", dy[outputs], weights[tap], optimize=True)
    return _merge(dx, 1)


def weight_gradient(x: Array, dy: Array, geometry: ConvGeometry) -> Array:
    x, dy = _split(x, 1, geometry.groups), _split(dy, 1, geometry.groups)
    dw = np.zeros((*dy.shape[1:3], x.shape[2], *geometry.window.kernel), x.dtype)
    for tap, inputs, outputs in _taps(geometry.window):
        pixels, gradients = (a.reshape(*a.shape[:3], -1) for a in (x[inputs], dy[outputs]))
        dw[tap] = np.einsum("ngcp,ngkp->gkc", pixels, gradients, optimize=True)
    return _merge(dw, 0)


def max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    y = np.full((*x.shape[:2], *window.output), np.finfo(np.float32).min, x.dtype)
    argmax_indices = np.full(y.shape, -1)
    for _, inputs, outputs in _taps(window):
        better = x[inputs] > y[outputs]
        y[outputs] = np.where(better, x[inputs], y[outputs])
        argmax_indices[outputs] = np.where(better, _plane(window)[inputs], argmax_indices[outputs])
    return y, argmax_indices


def max_pool_gradient(dy: Array, argmax_indices: Array, window: Window) -> Array:
    dx = np.zeros((*dy.shape[:2], *window.input), dy.dtype)
    for _, inputs, outputs in _taps(window):
        dx[inputs] += np.where(argmax_indices[outputs] == _plane(window)[inputs], dy[outputs], 0)
    return dx


def average_pool(x: Array, window: Window) -> Array:
    y = np.zeros((*x.shape[:2], *window.output), x.dtype)
    for _, inputs, outputs in _taps(window):
        y[outputs] += x[inputs]
    return y / _divisors(window)


def average_pool_gradient(dy: Array, window: Window) -> Array:
    dx = np.zeros((*dy.shape[:2], *window.input), dy.dtype)
    shares = dy / _divisors(window)
    for _, inputs, outputs in _taps(window):
        dx[inputs] += shares[outputs]
    return dx


def _plane(window: Window) -> Array:
    return np.arange(prod(window.input)).reshape(window.input)


def _divisors(window: Window) -> Array:
    return reduce(np.multiply.outer, [np.array(window.divisors(a)) for a in range(window.rank)])
