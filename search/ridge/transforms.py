"""Writes the fixed layers that turn a series into features. `kernels.py` gives them their values.

A layer's name, less its number, says which values it gets.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import ceil, log2
from typing import Any

import numpy as np

from ...protos import caffe_pb2 as pb
from ..candidate.amplitude import with_even_amplitudes
from ..candidate.net_builder import FROZEN, UNPENALISED, NetBuilder

SELECTION, ROCKET, HYDRA, SHAPELETS = "selection", "rocket", "hydra", "shapelets"
FEATURES, CENTRED, STANDARDISED = "features", "centred_features", "standardised_features"
HYDRA_GROUP = 8
_KERNEL, _SHAPELET = 9, 11  # steps
_ROCKET_KERNELS = 64  # for each dilation
_MAX_CHANNELS, _MAX_SHAPELET_CHANNELS = 16, 4  # that the kernels of one dilation read
_RANDOM = {"type": "gaussian", "std": 0.3}  # for `caffe train`, which starts from nothing
_Statistic = pb.RocketPoolingParameter


@dataclass(frozen=True)
class _Input:
    top: str
    masks: list[str]
    steps: int


def _mini_rocket(net: NetBuilder, x: str, count: int) -> Iterator[str]:
    return _rocket(net, x, count, [_Statistic.PROPORTION])


def _multi_rocket(net: NetBuilder, x: str, count: int) -> Iterator[str]:
    return _rocket(net, x, count, _Statistic.Statistic.values())


def _rocket(net: NetBuilder, x: str, count: int, statistics: list[Any]) -> Iterator[str]:
    inputs = _with_differences(net, x)
    thresholds = max(1, count // (len(inputs) * len(statistics) * _ROCKET_KERNELS))
    for number, each in enumerate(inputs):
        # The differences take the dilations that lie halfway between those of the series.
        dilations = _dilations(each.steps, _KERNEL, 1, thresholds, offset=number / 2)
        for dilation, share in dilations.items():
            y = _convolve(net, each.top, ROCKET, _ROCKET_KERNELS, dilation)
            settings = {"num_thresholds": max(1, int(share * thresholds)), "statistic": statistics}
            yield _pool_above_thresholds(net, y, each.masks, settings)


def _hydra(net: NetBuilder, x: str, count: int) -> Iterator[str]:
    inputs, per_group = _with_differences(net, x), 2 * HYDRA_GROUP
    groups = max(1, count // (len(inputs) * per_group))
    for each in inputs:
        dilations = _dilations(each.steps, _KERNEL, 1, groups // 16)
        for dilation in dilations:
            own = _vectorised(min(groups // len(dilations), 32))
            y = _convolve(net, each.top, HYDRA, own * HYDRA_GROUP, dilation)
            y = net.add("HydraPooling", y, *each.masks, hydra_pooling_param={"margin": 1e-5})
            yield net.add("Power", y, power_param={"power": 0.5})


def _shapelets(net: NetBuilder, x: str, count: int) -> Iterator[str]:
    """Compare each window, standardised, with windows of the training data, as RDST does."""
    length, channels = min(_SHAPELET, net.steps), min(net.channels, _MAX_SHAPELET_CHANNELS)
    centring = np.tile(np.eye(length) - 1 / length, (channels, 1))[:, None]
    dilations = _dilations(net.steps, length, 2, count // 64)
    for dilation in dilations:
        window = {"kernel_size": [length], "dilation": [dilation], "bias_term": False}
        settings = {"num_output": len(centring), "group": channels, **window}
        y = _selected(net, x, _MAX_SHAPELET_CHANNELS)
        y = net.fixed("Convolution", y, [centring], convolution_param=settings)
        masks = [_shortened_mask(net, mask, length, dilation) for mask in net.masks]
        y = net.add("Mask", y, *masks) if masks else y
        norm = {"across_spatial": False, "channel_shared": False, "eps": 1e-8}
        y = net.fixed("Normalize", y, [np.ones(len(centring))], norm_param=norm)
        y = _frozen(net, y, SHAPELETS, _vectorised(count // (2 * len(dilations))), kernel_size=[1])
        best = net.add("Pooling", y, pooling_param={"pool": "MAX", "global_pooling": True})
        # The distance between unit vectors is sqrt(2 - 2 r). The rest keeps it real and smooth.
        yield net.add("Power", best, power_param={"power": 0.5, "scale": -2, "shift": 2.001})
        yield _pool_above_thresholds(net, y, masks, {})


def _linear(net: NetBuilder, x: str, count: int) -> Iterator[str]:
    """Take the values themselves and their differences, averaged if there are too many."""
    for each in _with_differences(net, x):
        stride = min(-(-2 * each.steps * net.channels // count), each.steps)
        window = {"pool": "AVE", "kernel_size": stride, "stride": stride}
        yield net.add("Pooling", each.top, pooling_param=window) if stride > 1 else each.top


@dataclass(frozen=True)
class Transform:
    add_features: Callable[[NetBuilder, str, int], Iterator[str]]
    features: int  # about how many it has by default
    time: float  # that it then takes, where MiniRocket's is 1


TRANSFORMS: Mapping[str, Transform] = {
    "MiniRocket": Transform(_mini_rocket, 10240, 1),
    "Shapelets": Transform(_shapelets, 8192, 1.5),
    "Hydra": Transform(_hydra, 6144, 1.3),
    "MultiRocket": Transform(_multi_rocket, 49152, 3.5),
    "Linear": Transform(_linear, 6144, 0.2),
}


def add_layers(transform: str, count: int, net: NetBuilder, x: str) -> str:
    """Add about `count` features, their standardisation and the linear head."""
    x = with_even_amplitudes(net, x)
    parts = [net.add("Flatten", y) for y in TRANSFORMS[transform].add_features(net, x, count)]
    x = net.add("Bias", net.add("Concat", *parts, name=FEATURES), name=CENTRED, param=[FROZEN])
    x = net.add("Scale", x, name=STANDARDISED, param=[FROZEN])
    settings = {"num_output": net.outputs}
    return net.add("InnerProduct", x, param=[{}, UNPENALISED], inner_product_param=settings)


def _with_differences(net: NetBuilder, x: str) -> list[_Input]:
    inputs = [_Input(x, net.masks, net.steps)]
    if net.steps == 1:
        return inputs
    masks = [_shortened_mask(net, mask, 2, 1) for mask in net.masks]
    settings = {"num_output": net.channels, "group": net.channels, "kernel_size": [2]}
    weights = np.tile([-1, 1], (net.channels, 1, 1))
    y = net.fixed("Convolution", x, [weights], convolution_param=settings | {"bias_term": False})
    return [*inputs, _Input(net.add("Mask", y, *masks) if masks else y, masks, net.steps - 1)]


def _shortened_mask(net: NetBuilder, mask: str, length: int, dilation: int) -> str:
    """Return the mask of the windows that lie wholly inside a series: that of their last steps."""
    settings = {"num_output": 1, "kernel_size": [length], "dilation": [dilation]}
    last = np.eye(length)[None, -1:]
    return net.fixed("Convolution", mask, [last], convolution_param=settings | {"bias_term": False})


def _dilations(
    steps: int, length: int, per_octave: float, most: int, offset: float = 0
) -> dict[int, float]:
    """Return dilations from 1 to the largest that fits, each with its share of the features.

    They are evenly spaced in octaves, and all but the first lie `offset` of a space lower.
    """
    octaves = log2(max((steps - 1) / max(length - 1, 1), 1))
    count = max(1, min(ceil(per_octave * octaves) + 1, most))
    places = (np.arange(count) - offset).clip(0) / max(count - 1, 1)
    dilations = (2 ** (octaves * places) + 1e-9).astype(int)
    found, repeats = np.unique(dilations, return_counts=True)
    return dict(zip(found.tolist(), (repeats / count).tolist(), strict=True))


def _vectorised(channels: int) -> int:
    """Round a number of channels down so that they fill whole vectors."""
    return channels - channels % 16 if channels > 16 else max(channels, 1)


def _selected(net: NetBuilder, x: str, most: int) -> str:
    return x if net.channels <= most else _frozen(net, x, SELECTION, most, kernel_size=[1])


def _convolve(net: NetBuilder, x: str, role: str, kernels: int, dilation: int) -> str:
    window = {"kernel_size": [_KERNEL], "dilation": [dilation], "pad": [_KERNEL // 2 * dilation]}
    return _frozen(net, _selected(net, x, _MAX_CHANNELS), role, kernels, **window)


def _frozen(net: NetBuilder, x: str, role: str, outputs: int, **window: Any) -> str:
    settings = {"num_output": outputs, "bias_term": False, "weight_filler": _RANDOM, **window}
    name = f"{role}{len(net.layers)}"
    return net.add("Convolution", x, name=name, param=[FROZEN], convolution_param=settings)


def _pool_above_thresholds(
    net: NetBuilder, x: str, masks: list[str], settings: dict[str, Any]
) -> str:
    settings = settings | {"threshold_filler": _RANDOM}
    return net.add("RocketPooling", x, *masks, param=[FROZEN], rocket_pooling_param=settings)
