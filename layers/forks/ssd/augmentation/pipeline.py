"""The order of the steps: distort, expand, crop, resize and add noise."""

import numpy as np

from .....errors import CupressoError
from .....formats.databases.annotated_datum import CORNERS, Objects
from .....formats.images import Pixels
from .....protos import caffe_pb2 as pb
from .canvas import plain_image
from .distortion import distort
from .noise import add_noise
from .objects import seen_through
from .resizing import resize_image, resize_objects
from .sampling import choose_crop


def augment(
    pixels: Pixels, objects: Objects, spec: pb.LayerParameter, generator: np.random.Generator
) -> tuple[Pixels, Objects]:
    """Augment one image. The crop is chosen first, so that only its pixels are distorted."""
    param = spec.transform_param
    _check_colors(param, len(pixels))
    image_size = np.array(pixels.shape[:0:-1])  # Sizes and places are (x, y), in pixels.
    size, origin = image_size, np.zeros(2, int)  # Of the result, with the image's corner at 0.

    if param.HasField("expand_param") and generator.random() < param.expand_param.prob:
        size = (image_size * generator.uniform(1, param.expand_param.max_expand_ratio)).astype(int)
        origin = -(generator.random(2) * (size - image_size)).astype(int)
        canvas = np.concatenate([origin / image_size, (origin + size) / image_size])
        objects = seen_through(objects, canvas, param)

    crop = choose_crop(spec.annotated_data_param.batch_sampler, objects[:, CORNERS], generator)
    if crop is not None:
        objects = seen_through(objects, crop, param)
        start, stop = crop.reshape(2, 2) * size.astype(np.float32)
        origin, size = origin + start.astype(int), (stop - start).astype(int).clip(1)

    (left, top), (right, bottom) = np.array([origin, origin + size]).clip(0, image_size)
    shown = pixels[:, top:bottom, left:right]
    if param.HasField("distort_param"):
        shown = distort(shown, param.distort_param, generator)
    pixels = _on_canvas(shown, (-origin).clip(0).tolist(), size.tolist(), param)

    if param.HasField("resize_param"):
        objects = resize_objects(objects, pixels, param.resize_param)
        pixels = resize_image(pixels, param.resize_param, generator)
    if param.HasField("noise_param"):
        pixels = add_noise(pixels, param.noise_param, generator)
    return pixels, objects


def _on_canvas(
    pixels: Pixels, corner: list[int], size: list[int], param: pb.TransformationParameter
) -> Pixels:
    (left, top), (width, height) = corner, size
    if pixels.shape[1:] == (height, width):
        return pixels
    canvas = plain_image((len(pixels), height, width), param.mean_value)
    canvas[:, top : top + pixels.shape[1], left : left + pixels.shape[2]] = pixels
    return canvas


def _check_colors(param: pb.TransformationParameter, channels: int) -> None:
    colors = {
        "mean_value": param.mean_value,
        "pad_value": param.resize_param.pad_value,
        "saltpepper_param's value": param.noise_param.saltpepper_param.value,
    }
    for name, values in colors.items():
        if len(values) not in (0, 1, channels):
            raise CupressoError(
                f"the image has {channels} channel(s), but {name} is given {len(values)} times. "
                "If the images are encoded, set force_color or force_gray in transform_param."
            )
