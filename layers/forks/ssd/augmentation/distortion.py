"""distort_param: random changes of brightness, contrast, saturation, hue and channel order."""

import numpy as np

from .....formats.color_spaces import bgr_to_hsv, hsv_to_bgr
from .....formats.images import Pixels, saturate
from .....protos import caffe_pb2 as pb

_HUE, _SATURATION = 0, 1


def distort(
    pixels: Pixels, param: pb.DistortionParameter, generator: np.random.Generator
) -> Pixels:
    """Distort an image. Contrast changes before saturation and hue or after them, at random."""

    def draw(probability: float, low: float, high: float) -> float | None:
        return generator.uniform(low, high) if generator.random() < probability else None

    is_contrast_first = generator.random() < 0.5
    brightness = draw(param.brightness_prob, -param.brightness_delta, param.brightness_delta)
    contrast = draw(param.contrast_prob, param.contrast_lower, param.contrast_upper)
    saturation = draw(param.saturation_prob, param.saturation_lower, param.saturation_upper)
    hue = draw(param.hue_prob, -param.hue_delta, param.hue_delta)
    is_color = len(pixels) == 3

    if brightness:
        pixels = _affine(pixels, 1, brightness)
    if contrast is not None and is_contrast_first:
        pixels = _affine(pixels, contrast, 0)
    if saturation is not None and is_color:
        pixels = _affine_in_hsv(pixels, _SATURATION, saturation, 0)
    if hue and is_color:
        # As in the fork, a hue that would fall below 0 stays at 0 and does not wrap around.
        pixels = _affine_in_hsv(pixels, _HUE, 1, hue)
    if contrast is not None and not is_contrast_first:
        pixels = _affine(pixels, contrast, 0)
    if generator.random() < param.random_order_prob:
        pixels = generator.permutation(pixels)
    return pixels


def _affine(pixels: Pixels, gain: float, shift: float) -> Pixels:
    values = pixels * np.float32(gain)
    values += np.float32(shift)
    return saturate(values)


def _affine_in_hsv(pixels: Pixels, channel: int, gain: float, shift: float) -> Pixels:
    hsv = bgr_to_hsv(pixels)
    hsv[channel] = _affine(hsv[channel], gain, shift)
    return hsv_to_bgr(hsv)
