"""noise_param: filters for the resized image, which follow OpenCV's of the same names."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .....formats.color_spaces import bgr_to_hsv, bgr_to_ycrcb, ycrcb_to_bgr
from .....formats.images import Channels, Pixels, decode_image, encode_image, saturate
from .....protos import caffe_pb2 as pb
from .canvas import plain_image

_TILES = 8  # along each axis, for CLAHE
_CLIP_LIMIT = 4  # times the mean height of a tile's histogram


def add_noise(pixels: Pixels, param: pb.NoiseParameter, generator: np.random.Generator) -> Pixels:
    """Apply every filter that is set, in the fork's order."""
    is_color = len(pixels) == 3
    if param.decolorize and is_color:
        pixels = bgr_to_ycrcb(pixels)[:1].repeat(3, axis=0)
    if param.gauss_blur:
        pixels = _blur(pixels)
    if param.hist_eq:
        pixels = _on_luma(pixels, _equalize)
    if param.clahe:
        pixels = _on_luma(pixels, _equalize_tiles)
    if param.jpeg > 0 and len(pixels) in (1, 3):
        content = encode_image(pixels, "jpg", quality=int(min(param.jpeg, 100)))
        pixels = decode_image(content, Channels.STORED)
    if param.erode:
        pixels = _erode(pixels)
    if param.posterize:
        pixels = pixels // 64 * 64 + 32
    if param.inverse:
        pixels = ~pixels
    if param.saltpepper:
        pixels = _speckle(pixels, param.saltpepper_param, generator)
    if param.convert_to_hsv and is_color:
        pixels = bgr_to_hsv(pixels)
    return pixels


def _blur(pixels: Pixels) -> Pixels:
    """Blur with a Gaussian of 7 by 7 pixels with a deviation of 1.5."""
    weights = np.exp(-(np.arange(-3, 4, dtype=np.float32) ** 2) / (2 * 1.5**2))
    values = np.pad(pixels, ((0, 0), (3, 3), (3, 3)), "reflect")
    for axis in (1, 2):
        windows = np.lib.stride_tricks.sliding_window_view(values, len(weights), axis)
        values = np.einsum("chwt,t->chw", windows, weights / weights.sum())
    return saturate(values)


def _erode(pixels: Pixels) -> Pixels:
    """Take the minimum of each pixel and its four neighbours."""
    padded = np.pad(pixels, ((0, 0), (1, 1), (1, 1)), "edge")
    vertical = np.minimum(padded[:, :-2, 1:-1], padded[:, 2:, 1:-1])
    horizontal = np.minimum(padded[:, 1:-1, :-2], padded[:, 1:-1, 2:])
    return np.minimum(pixels, np.minimum(vertical, horizontal))


def _speckle(
    pixels: Pixels, param: pb.SaltPepperParameter, generator: np.random.Generator
) -> Pixels:
    channels, height, width = pixels.shape
    places = generator.integers(height * width, size=int(param.fraction * height * width))
    speckled = pixels.copy()
    speckled[:, places // width, places % width] = plain_image((channels, 1, 1), param.value)[:, 0]
    return speckled


def _on_luma(pixels: Pixels, change: Callable[[Pixels], Pixels]) -> Pixels:
    if len(pixels) != 3:
        return np.stack([change(plane) for plane in pixels])
    planes = bgr_to_ycrcb(pixels)
    planes[0] = change(planes[0])
    return ycrcb_to_bgr(planes)


def _equalize(plane: Pixels) -> Pixels:
    """Spread the levels by their ranks, from 0 for the darkest to 255."""
    ranks = np.bincount(plane.ravel(), minlength=256).cumsum()
    ranks -= ranks[plane.min()]
    if not ranks[-1]:
        return plane
    return saturate(ranks.astype(np.float32) * (np.float32(255) / np.float32(ranks[-1])))[plane]


def _equalize_tiles(plane: Pixels) -> Pixels:
    """Apply CLAHE, which equalises each tile and blends between the four nearest tiles."""
    padded = plane
    if any(side % _TILES for side in plane.shape):  # OpenCV then pads both axes.
        padded = np.pad(plane, [(0, _TILES - side % _TILES) for side in plane.shape], "reflect")
    height, width = (side // _TILES for side in padded.shape)
    tiles = padded.reshape(_TILES, height, _TILES, width).swapaxes(1, 2)
    tables = np.array([[_limited_table(tile) for tile in row] for row in tiles])
    blended = np.zeros(plane.shape, np.float32)
    for rows, row_weights in _nearest_tiles(plane.shape[0], height):
        for columns, column_weights in _nearest_tiles(plane.shape[1], width):
            blended += tables[rows[:, None], columns, plane] * np.outer(row_weights, column_weights)
    return saturate(blended)


def _limited_table(tile: Pixels) -> Pixels:
    """Return the table that equalises a tile, once its histogram's peaks are spread out."""
    limit = max(_CLIP_LIMIT * tile.size // 256, 1)
    counts = np.bincount(tile.ravel(), minlength=256).clip(max=limit)
    each, rest = divmod(tile.size - int(counts.sum()), 256)
    counts += each
    if rest:
        counts[:: 256 // rest][:rest] += 1
    return saturate(counts.cumsum().astype(np.float32) * np.float32(255 / tile.size))


def _nearest_tiles(length: int, tile: int) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """Return the tile before each pixel and the one after it, each with its weight."""
    before, fraction = np.divmod(np.arange(length) / tile - 0.5, 1)
    return [
        (before.clip(0).astype(np.intp), 1 - fraction),
        ((before + 1).clip(max=_TILES - 1).astype(np.intp), fraction),
    ]
