"""What scripts call before and after a net."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cupresso.errors import CupressoError
from cupresso.formats.images import resize
from cupresso.layers.detection.boxes import best_first, non_max_suppression

_CV_8U, _CV_32F = 0, 5


def blobFromImage(
    image: NDArray[Any],
    scalefactor: float = 1.0,
    size: Sequence[int] | None = None,
    mean: ArrayLike | None = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = _CV_32F,
) -> NDArray[Any]:
    """(1, channels, height, width) of (image - mean) * scalefactor. `size` is (width, height)."""
    return blobFromImages([image], scalefactor, size, mean, swapRB, crop, ddepth)


def blobFromImages(
    images: Sequence[NDArray[Any]],
    scalefactor: float = 1.0,
    size: Sequence[int] | None = None,
    mean: ArrayLike | None = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = _CV_32F,
) -> NDArray[Any]:
    """`mean` is in the blob's order of channels. With no `size`, the first image's is taken."""
    planes = list(map(_planes, images))
    if len({len(each) for each in planes}) != 1 or ddepth not in (_CV_8U, _CV_32F):
        raise CupressoError("Give images with one number of channels, and CV_32F or CV_8U.")
    width, height = size if size is not None and any(size) else planes[0].shape[:0:-1]
    if min(width, height) < 1:
        raise CupressoError(f"The size is {size}, but must be a width and a height above 0.")
    blob = np.empty((len(planes), len(planes[0]), height, width), np.float32)
    order = [2, 1, 0, 3][: blob.shape[1]] if swapRB and blob.shape[1] in (3, 4) else slice(None)
    for target, pixels in zip(blob, planes, strict=True):
        target[order] = _cropped(pixels, height, width) if crop else resize(pixels, height, width)
    blob = shifted_and_scaled(blob, mean, scalefactor)
    return blob if ddepth == _CV_32F else blob.clip(0, 255).astype(np.uint8)


def NMSBoxes(
    bboxes: ArrayLike,
    scores: ArrayLike,
    score_threshold: float,
    nms_threshold: float,
    eta: float = 1.0,
    top_k: int = 0,
) -> NDArray[np.int32] | tuple[()]:
    """The indices of the boxes, each (left, top, width, height), that no better one overlaps."""
    boxes, given = np.array(bboxes, np.float64).reshape(-1, 4), np.ravel(scores).astype(np.float32)
    if len(boxes) != len(given):
        raise CupressoError(f"There are {len(boxes)} boxes, but {len(given)} scores.")
    boxes[:, 2:] += boxes[:, :2]
    chosen = best_first(given, score_threshold, top_k or -1)
    kept = chosen[non_max_suppression(boxes[chosen], nms_threshold, eta=eta)]
    return kept.astype(np.int32) if len(kept) else ()


def shifted_and_scaled(
    blob: NDArray[np.float32], mean: ArrayLike | None, scale: float
) -> NDArray[np.float32]:
    """In place. As with OpenCV's scalars, channels that `mean` leaves out have a mean of 0."""
    if mean is not None and np.any(mean):
        means = np.pad(np.ravel(mean), (0, blob.shape[1]))[: blob.shape[1]].astype(np.float32)
        blob -= means.reshape(-1, *[1] * (blob.ndim - 2))
    if scale != 1:
        blob *= np.float32(scale)
    return blob


def _planes(image: Any) -> NDArray[Any]:
    if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or not image.size:
        found = f"shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise CupressoError(
            f"Expected an image of (height, width, channels), but got {found}. Was it read?"
        )
    return np.atleast_3d(image).transpose(2, 0, 1)


def _cropped(pixels: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """The middle of the image, after a zoom that lets it cover the size."""
    zoom = float(max(np.float32(width) / pixels.shape[2], np.float32(height) / pixels.shape[1]))
    rows, columns = (round(side * zoom) for side in pixels.shape[1:])
    top, left = (rows - height) // 2, (columns - width) // 2
    return resize(pixels, rows, columns, zoom)[:, top : top + height, left : left + width]
