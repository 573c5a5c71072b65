"""What scripts call before and after a net. OpenCV does the work where it is installed."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cupresso.errors import CupressoError
from cupresso.formats.images import resize
from cupresso.layers.detection.boxes import best_first, non_max_suppression

from .arguments import Array, integers, number, numbers, scalar
from .opencv import opencv, raises_opencv_errors

_CV_8U, _CV_32F = 0, 5
_MAX_OPENCV_CHANNELS = 4


def blobFromImage(
    image: NDArray[Any],
    scalefactor: float | None = 1.0,
    size: Sequence[int] | None = None,
    mean: ArrayLike | None = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int | None = _CV_32F,
) -> NDArray[Any]:
    """Return one `image` as a blob of (1, channels, height, width). See `blobFromImages`."""
    return blobFromImages([image], scalefactor, size, mean, swapRB, crop, ddepth)


@raises_opencv_errors
def blobFromImages(
    images: Sequence[NDArray[Any]],
    scalefactor: float | None = 1.0,
    size: Sequence[int] | None = None,
    mean: ArrayLike | None = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int | None = _CV_32F,
) -> NDArray[Any]:
    """Resize images, and return (image - mean) * scalefactor as (images, channels, height, width).

    Args:
        images: Arrays of shape (height, width) or (height, width, channels).
        scalefactor: The factor that is applied after the mean.
        size: The blob's (width, height). By default it is the first image's.
        mean: A value for each channel, in the blob's order of channels.
        swapRB: Whether to swap the first and the third channel.
        crop: Whether to keep the aspect ratio and crop the centre, instead of stretching.
        ddepth: The blob's type: `cv2.CV_32F` or `cv2.CV_8U`.

    Raises:
        CupressoError: An image is None or has the wrong shape, or the size is not positive.
    """
    frames = [as_image(image) for image in (images if isinstance(images, Iterable) else [images])]
    if len({frame.shape[2] for frame in frames}) != 1 or ddepth not in (None, _CV_8U, _CV_32F):
        raise CupressoError("Give images with one number of channels, and CV_32F or CV_8U.")
    sides = integers(size, "size")
    sides = sides if any(sides) else frames[0].shape[1::-1]
    if len(sides) != 2 or min(sides) < 1:
        raise CupressoError(f"The size is {size}, but must be a width and a height above 0.")
    scale, means = number(scalefactor, "scalefactor", 1), scalar(mean, "mean", 0)
    channels = frames[0].shape[2]
    swaps = bool(swapRB) and channels in (3, 4)
    is_alike = len({frame.dtype for frame in frames}) == 1
    if channels <= _MAX_OPENCV_CHANNELS and is_alike and opencv():
        means = means[:channels] or (0.0,)
        blob = opencv().dnn.blobFromImages(frames, scale, sides, means, swaps, bool(crop))
    else:
        blob = shifted_and_scaled(_stacked(frames, sides, swaps, crop), means, scale)
    return np.asarray(blob.clip(0, 255).astype(np.uint8) if ddepth == _CV_8U else blob)


@raises_opencv_errors
def NMSBoxes(
    bboxes: ArrayLike,
    scores: ArrayLike,
    score_threshold: float,
    nms_threshold: float,
    eta: float | None = 1.0,
    top_k: int | None = 0,
) -> NDArray[np.int32] | tuple[()]:
    """Run non-maximum suppression, and return the indices of the boxes that remain, best first.

    Args:
        bboxes: An array of shape (boxes, 4), with rows of (left, top, width, height).
        scores: A score for each box.
        score_threshold: Only boxes with a higher score are considered.
        nms_threshold: A box is dropped if its IoU with a better box that remains is above this.
        eta: A factor below 1 lowers `nms_threshold` after each box that remains.
        top_k: The largest number of boxes to consider, or 0 for all.

    Raises:
        CupressoError: The numbers of boxes and of scores differ.
    """
    boxes = numbers(bboxes, "bboxes").astype(np.float64)
    given = numbers(scores, "scores").astype(np.float32).ravel()
    if boxes.size != 4 * len(given):
        raise CupressoError(f"There are {boxes.size / 4:g} boxes, but {len(given)} scores.")
    boxes = boxes.reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    chosen = best_first(given, number(score_threshold, "score_threshold", 0), top_k or -1)
    most = number(nms_threshold, "nms_threshold", 0)
    kept = chosen[non_max_suppression(boxes[chosen], most, eta=number(eta, "eta", 1))]
    return kept.astype(np.int32) if len(kept) else ()


def shifted_and_scaled(blob: Array, means: Sequence[float], scale: float) -> Array:
    """In place. As with OpenCV's scalars, channels that `means` leaves out have a mean of 0."""
    if any(means):
        if blob.ndim < 2:
            raise CupressoError(f"A blob of shape {blob.shape} has no channels to take a mean.")
        blob -= by_channel(means, blob)
    if scale != 1:
        blob *= np.float32(scale)
    return blob


def by_channel(values: Sequence[float], blob: Array) -> Array:
    """Return a value for each channel of the blob, in a shape that broadcasts against it."""
    padded = np.pad(np.array(values, np.float32), (0, blob.shape[1]))[: blob.shape[1]]
    return padded.reshape(-1, *[1] * (blob.ndim - 2))


def as_image(image: Any) -> NDArray[Any]:
    """Return (height, width, channels) of bytes or of float32."""
    if type(image).__name__ == "UMat":
        image = image.get()
    if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or not image.size:
        found = f"shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise CupressoError(
            f"Expected an image of (height, width, channels), but got {found}. "
            "Note that cv2.imread returns None for a file that it cannot read."
        )
    pixels = np.atleast_3d(numbers(image, "the image"))
    return pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32, copy=False)


def _stacked(
    frames: Sequence[NDArray[Any]], sides: Sequence[int], swaps: bool, crops: bool
) -> Array:
    (width, height), channels = sides, frames[0].shape[2]
    blob = np.empty((len(frames), channels, height, width), np.float32)
    order = [2, 1, 0, 3][:channels] if swaps else slice(None)
    for target, frame in zip(blob, frames, strict=True):
        target[order] = (_cropped if crops else resize)(frame.transpose(2, 0, 1), height, width)
    return blob


def _cropped(pixels: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """The middle of the image, after a zoom that lets it cover the size."""
    zoom = float(max(np.float32(width) / pixels.shape[2], np.float32(height) / pixels.shape[1]))
    rows, columns = (round(side * zoom) for side in pixels.shape[1:])
    top, left = (rows - height) // 2, (columns - width) // 2
    return resize(pixels, rows, columns, zoom)[:, top : top + height, left : left + width]
