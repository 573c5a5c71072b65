"""resize_param: an image and its objects at the net's size."""

import numpy as np

from .....formats.databases.annotated_datum import CORNERS, Objects
from .....formats.images import Pixels
from .....formats.resampling import Interpolation, resample
from .....protos import caffe_pb2 as pb
from .canvas import plain_image
from .objects import with_boxes

_Resize = pb.ResizeParameter


def resize_image(pixels: Pixels, param: _Resize, generator: np.random.Generator) -> Pixels:
    modes = param.interp_mode or [_Resize.LINEAR]
    method = Interpolation[_Resize.Interp_mode.Name(modes[generator.integers(len(modes))])]
    height, width = (max(int(side), 1) for side in _fitted_size(pixels, param))
    resized = resample(pixels, height, width, method)
    return _pad(resized, param) if param.resize_mode == _Resize.FIT_LARGE_SIZE_AND_PAD else resized


def resize_objects(objects: Objects, pixels: Pixels, param: _Resize) -> Objects:
    """Move the boxes as padding moves the image. `pixels` is the image before it is resized."""
    boxes = objects[:, CORNERS].clip(0, 1)
    if param.resize_mode == _Resize.FIT_LARGE_SIZE_AND_PAD:
        height, width = _fitted_size(pixels, param)
        filled = np.tile([width / param.width, height / param.height], 2)
        boxes = boxes * filled + (1 - filled) / 2
    return with_boxes(objects, boxes)


def rescale_objects(objects: Objects, height: int, width: int, param: _Resize) -> Objects:
    """Express the corners as fractions of height_scale and width_scale, if those apply."""
    if param.resize_mode == _Resize.FIT_SMALL_SIZE and param.height_scale and param.width_scale:
        factors = np.tile([width / param.width_scale, height / param.height_scale], 2)
        return with_boxes(objects, objects[:, CORNERS] * factors)
    return objects


def _fitted_size(pixels: Pixels, param: _Resize) -> tuple[np.float32, np.float32]:
    """Return the size before padding, in float32, so that it rounds as the fork's does."""
    height, width = np.float32(param.height), np.float32(param.width)
    if param.resize_mode == _Resize.WARP:
        return height, width
    aspect = np.float32(pixels.shape[2]) / np.float32(pixels.shape[1])
    is_small = param.resize_mode == _Resize.FIT_SMALL_SIZE
    fits_width = aspect < width / height if is_small else aspect > width / height
    return (width / aspect, width) if fits_width else (height, aspect * height)


def _pad(pixels: Pixels, param: _Resize) -> Pixels:
    _, height, width = pixels.shape
    top, left = (param.height - height) // 2, (param.width - width) // 2
    if param.pad_mode == _Resize.CONSTANT:
        padded = plain_image((len(pixels), param.height, param.width), param.pad_value)
        padded[:, top : top + height, left : left + width] = pixels
        return padded
    margins = (0, 0), (top, param.height - height - top), (left, param.width - width - left)
    return np.pad(pixels, margins, "reflect" if param.pad_mode == _Resize.MIRRORED else "edge")
