"""Classify windows of images, as R-CNN does (Girshick et al., 2014)."""

import importlib
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cupresso.files import StrPath

from . import io
from .net_for_images import NetForImages

Window = Sequence[float] | io.Array
"""(top, left, bottom, right), in pixels."""


class Detector(NetForImages):
    """A net that classifies windows of images, each warped to the size of its input.

    Args:
        model_file: The path of a deploy net, whose first input is (batch, channels, height, width).
        pretrained_file: The path of its weights.
        mean: As for `Classifier`.
        input_scale: As for `Classifier`.
        raw_scale: As for `Classifier`.
        channel_swap: As for `Classifier`.
        context_pad: The width, in pixels of the input, of a border that shows the window's
            surroundings.

    Raises:
        CupressoError: A file is missing or wrong.
        ValueError: The net has no image input, or `context_pad` does not fit in it.
    """

    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.configure_crop(context_pad)

    def detect_windows(
        self, images_windows: Iterable[tuple[StrPath, Iterable[Window]]]
    ) -> list[dict[str, Any]]:
        """Return a dict with "window", "prediction" and "filename" for each window of each image.

        Args:
            images_windows: Pairs of an image's path and its windows. A window is (top, left,
                bottom, right) in pixels.

        Raises:
            ValueError: A window lies outside its image.
        """
        detections: list[dict[str, Any]] = []
        for filename, windows in images_windows:
            image, listed = io.load_image(filename), list(windows)
            scores = self._scores(self.crop(image, window) for window in listed)
            for window, prediction in zip(listed, scores, strict=True):
                detections.append(
                    {"window": window, "prediction": prediction, "filename": filename}
                )
        return detections

    def detect_selective_search(self, image_fnames: Iterable[StrPath]) -> list[dict[str, Any]]:
        """Run `detect_windows` on the proposals of selective search for the files `image_fnames`.

        This needs the module `selective_search_ijcv_with_python`, which Cupresso does not include.
        """
        proposer = importlib.import_module("selective_search_ijcv_with_python")
        paths = [os.path.abspath(name) for name in image_fnames]
        windows = proposer.get_windows(paths, cmd="selective_search_rcnn")
        return self.detect_windows(zip(paths, windows, strict=True))

    def crop(self, im: io.Array, window: Window) -> io.Array:
        """Crop `window` from `im`. With `context_pad`, also warp it and pad it with the mean."""
        start, stop = np.array(window[:2], float), np.array(window[2:], float)
        if not self.context_pad:
            return _region(im, start, stop)
        size = self.crop_dims[:2]
        half = (stop - start + 1) / 2
        reach = half * size / (size - 2 * self.context_pad)
        start, stop = np.round(start + half - reach), np.round(start + half + reach)
        zoom = size / (stop - start + 1)
        offset = _rounded(np.maximum(-start, 0) * zoom)
        start, stop = np.clip([start, stop], 0, im.shape[:2])
        extent = np.minimum(_rounded((stop - start + 1) * zoom), size - offset)

        crop = np.array(np.broadcast_to(self.crop_mean, tuple(self.crop_dims)), np.float32)
        visible = io.resize_image(_region(im, start, stop), extent)
        _region(crop, offset, offset + extent)[...] = visible
        return crop

    def configure_crop(self, context_pad: int | None) -> None:
        name, transformer = self.inputs[0], self.transformer
        _, channels, height, width = self.blobs[name].data.shape
        if context_pad and not 0 < 2 * context_pad < min(height, width):
            raise ValueError(f"A context_pad of {context_pad} does not fit in {height}x{width}.")
        self.crop_dims = np.array([height, width, channels])
        self.context_pad = context_pad
        # The image that the net sees as zeros.
        self.crop_mean = transformer.deprocess(
            name, np.zeros((channels, height, width), np.float32)
        )


def _region(image: io.Array, start: io.Array, stop: io.Array) -> io.Array:
    (top, left), (bottom, right) = np.maximum([start, stop], 0).astype(int)
    region = image[top:bottom, left:right]
    if not region.size:
        raise ValueError(
            f"The window {top, left, bottom, right} holds nothing of an image of shape "
            f"{image.shape}. Give it as (top, left, bottom, right)."
        )
    return region


def _rounded(values: io.Array) -> io.Array:
    return np.floor(values + 0.5).astype(int)
