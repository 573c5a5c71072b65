"""How positions in one top of a NetSpec correspond to those in another, and crops that align them.

A map is (axis, a, b). It takes position x to a * x + b, on each axis after `axis`. An axis of None
belongs to a map that leaves all positions where they are.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .net_spec import Function, Top, layers

Map = tuple[int | None, Any, Any]

PASS_THROUGH_LAYERS = [
    *("AbsVal", "BatchNorm", "Bias", "BNLL", "Clip", "Dropout", "Eltwise", "ELU", "Exp", "Log"),
    *("LRN", "Mask", "Maxout", "MVN", "Power", "PReLU", "ReLU", "Scale", "Sigmoid", "Split"),
    *("GELU", "Swish", "TanH", "Threshold"),
]

_IDENTITY: Map = (None, 1, 0)


class UndefinedMapException(Exception):
    """The layer, such as InnerProduct, does not keep positions."""


class AxisMismatchException(Exception):
    """Two maps start from different axes."""


def conv_params(fn: Function) -> tuple[int, NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the channel axis, stride, dilated kernel size and padding of a sliding window."""
    settings = _settings(fn, "pooling_param" if fn.type_name == "Pooling" else "convolution_param")

    def sizes(stem: str, field: str, default: int) -> NDArray[Any]:
        if f"{stem}_h" in settings or f"{stem}_w" in settings:
            return np.array([settings.get(f"{stem}_{axis}", default) for axis in "hw"])
        return np.atleast_1d(settings.get(field, default))

    kernel = sizes("kernel", "kernel_size", 0)
    if not kernel.all():
        raise UndefinedMapException(f"This {fn.type_name} layer has no kernel size.")
    extent = (kernel - 1) * sizes("dilation", "dilation", 1) + 1
    return settings.get("axis", 1), sizes("stride", "stride", 1), extent, sizes("pad", "pad", 0)


def crop_params(fn: Function) -> tuple[int, NDArray[Any]]:
    """Return the first axis that is cropped, and the offsets."""
    settings = _settings(fn, "crop_param")
    return settings.get("axis", 2), np.atleast_1d(settings.get("offset", 0))


def coord_map(fn: Function) -> Map:
    """Return the map from the layer's bottom to its top."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return _IDENTITY
    if fn.type_name == "Crop":
        axis, offset = crop_params(fn)
        return axis - 1, 1, -offset
    if fn.type_name not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        raise UndefinedMapException(f"A {fn.type_name} layer does not keep positions.")
    axis, stride, extent, pad = conv_params(fn)
    first_centre = (extent - 1) / 2 - pad
    if fn.type_name == "Deconvolution":
        return axis, stride, first_centre
    return axis, 1 / stride, -first_centre / stride


def compose(base_map: Map, next_map: Map) -> Map:
    """Return the map that applies `next_map` and then `base_map`."""
    (outer_axis, a, b), (inner_axis, c, d) = base_map, next_map
    if None not in (outer_axis, inner_axis) and outer_axis != inner_axis:
        raise AxisMismatchException(f"The maps are for axes {outer_axis} and {inner_axis}.")
    return inner_axis if outer_axis is None else outer_axis, a * c, a * d + b


def inverse(coord_map: Map) -> Map:
    axis, a, b = coord_map
    return axis, 1 / a, -b / a


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    """Return the map between two tops, through an ancestor that they share."""
    sources = dict(_ancestors(top_from))
    for ancestor, onward in _ancestors(top_to):
        if ancestor in sources:
            return compose(onward, inverse(sources[ancestor]))
    raise RuntimeError("The tops have no common source through layers that keep positions.")


def crop(top_from: Top, top_to: Top) -> Top:
    """Return a Crop layer that cuts `top_from` to the region that lies over `top_to`.

    Raises:
        AssertionError: The tops differ in scale, or the offset is a fraction or negative.
        RuntimeError: The tops have no common ancestor through layers that keep positions.
    """
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offsets = np.round(-np.atleast_1d(shift))
    # pycaffe asserts these three, and scripts catch that.
    if not np.allclose(scale, 1):
        raise AssertionError(f"A crop cannot align tops whose scales differ by {scale}.")
    if not np.allclose(offsets, -shift):
        raise AssertionError(f"A crop cannot shift by the fraction {-shift}.")
    if offsets.min() < 0:
        raise AssertionError(f"A crop cannot start at {-shift}. Pad an earlier layer more.")
    settings = {"axis": 2 if axis is None else axis + 1, "offset": offsets.astype(int).tolist()}
    return layers.Crop(top_from, top_to, crop_param=settings)


def _settings(fn: Function, block: str) -> dict[str, Any]:
    return {**fn.params, **fn.params.get(block, {})}


def _ancestors(top: Top) -> Iterator[tuple[Top, Map]]:
    """Yield `top` and its ancestors, nearest first, each with its map to `top`."""
    maps, queue = {top: _IDENTITY}, deque([top])
    while queue:
        nearest = queue.popleft()
        yield nearest, maps[nearest]
        function = nearest.fn
        try:
            onward = compose(maps[nearest], coord_map(function))
        except UndefinedMapException:
            continue
        # The second bottom of a Crop gives only a size.
        for bottom in function.inputs[: 1 if function.type_name == "Crop" else None]:
            if bottom not in maps:
                maps[bottom] = onward
                queue.append(bottom)
