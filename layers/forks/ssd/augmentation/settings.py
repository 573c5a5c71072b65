"""Checks the settings of the augmentation, before any image is read."""

import math
from typing import Any

from .....protos import caffe_pb2 as pb
from ....core.layer import Layer

_TRANSFORM = "transform_param"
# The canvas takes memory by the square of the ratio.
_MAX_EXPAND_RATIO = 100


def check_settings(layer: Layer) -> None:
    for batch_sampler in layer.spec.annotated_data_param.batch_sampler:
        _check_sampler(layer, batch_sampler.sampler)
    param = layer.spec.transform_param
    _check_distortion(layer, param.distort_param)
    _check_noise(layer, param.noise_param)
    if param.HasField("resize_param"):
        _check_resizing(layer, param.resize_param)
    if not 1 <= param.expand_param.max_expand_ratio <= _MAX_EXPAND_RATIO:
        message = f"max_expand_ratio must be from 1 to {_MAX_EXPAND_RATIO}."
        raise layer.error(message, _TRANSFORM, "expand_param", "max_expand_ratio")
    if param.HasField("expand_param") and param.HasField("mean_file"):
        message = "expand_param fills its canvas with mean_value. Give that, not mean_file."
        raise layer.error(message, _TRANSFORM, "mean_file")


def _check_sampler(layer: Layer, sampler: pb.Sampler) -> None:
    if not 0 < sampler.min_scale <= sampler.max_scale <= 1:
        rule = "0 < min_scale <= max_scale <= 1"
    elif not 0 < sampler.min_aspect_ratio <= sampler.max_aspect_ratio < math.inf:
        rule = "0 < min_aspect_ratio <= max_aspect_ratio"
    else:
        return
    raise layer.error(f"each sampler needs {rule}.", "annotated_data_param")


def _check_distortion(layer: Layer, param: Any) -> None:
    for name in ("brightness_delta", "hue_delta"):
        if not 0 <= getattr(param, name) < math.inf:
            raise layer.error(f"{name} must be 0 or more.", _TRANSFORM, "distort_param", name)
    for name in ("contrast", "saturation"):
        lower, upper = getattr(param, f"{name}_lower"), getattr(param, f"{name}_upper")
        if getattr(param, f"{name}_prob") > 0 and not 0 <= lower <= upper < math.inf:
            message = f"distort_param needs 0 <= {name}_lower <= {name}_upper."
            raise layer.error(message, _TRANSFORM, "distort_param")


def _check_noise(layer: Layer, param: pb.NoiseParameter) -> None:
    if param.convert_to_lab:
        message = "convert_to_lab gives floats, which the SSD fork then misreads. Remove it."
        raise layer.error(message, _TRANSFORM, "noise_param", "convert_to_lab")
    if not 0 <= param.saltpepper_param.fraction <= 1:
        message = "fraction must be from 0 to 1."
        raise layer.error(message, _TRANSFORM, "noise_param", "saltpepper_param")


def _check_resizing(layer: Layer, param: pb.ResizeParameter) -> None:
    if not param.height or not param.width:
        raise layer.error("set height and width in resize_param.", _TRANSFORM, "resize_param")
    layer.checked_shape((layer.spec.data_param.batch_size, param.height, param.width))
    if param.resize_mode == param.FIT_SMALL_SIZE and layer.spec.data_param.batch_size != 1:
        message = "FIT_SMALL_SIZE gives each image a size of its own, so set batch_size: 1."
        raise layer.error(message, _TRANSFORM, "resize_param", "resize_mode")
