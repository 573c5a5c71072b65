import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Expr, to_real
from ...backends.ir.program import Program
from ...backends.ir.tensor import DType, Tensor
from ...errors import CupressoError
from ...formats.datasets.lists import ListedFiles, fingerprint
from ...formats.datasets.rcnn_window_file import read_windows
from ...formats.decoders import decode_all
from ...formats.images import Channels, Pixels, decode_image, mirrored, resize
from ..core.blob import Blob
from ..core.layer import exactly
from ..core.registry import register
from .image_stream import warn_of_old_transform
from .stream import Position, Stream
from .transform import transform_mean, zero_outside

log = logging.getLogger(__name__)

Floats = NDArray[np.float32]
# The crops, their labels, and the top, bottom, left and right of what each shows of its image.
_Batch = list[NDArray[Any]]


@dataclass(frozen=True)
class _Span:
    """Along one axis: the image's pixels that a window shows, and the crop's that they become."""

    source: slice
    target: slice


@register("WindowData")
class WindowData(Stream[_Batch]):
    """R-CNN's samples: boxes drawn at random from a window file, each warped to crop_size.

    Tops: images (N, 3, crop_size, crop_size) in BGR order, and labels (N). Background windows come
    first, with label 0. What lies outside the image is 0. The scale is that of window_data_param.
    """

    top_count = exactly(2)
    block = "window_data_param"
    settings = (block, "transform_param")

    def open(self) -> None:
        self._param = param = self.spec.window_data_param
        self._size = size = self.spec.transform_param.crop_size
        self._check_settings()
        shape = self.checked_shape((self.batch_size, 3, size, size))
        bounds = Blob((self.batch_size, 4), dtype=DType.INT)
        self.inputs = [Blob(shape, dtype=DType.BYTE), Blob(shape[:1]), bounds]
        self._mean = self._centre_of_mean()
        self._mean_blob = Blob(self._mean.shape)
        with self.blaming_source():
            self._windows = windows = read_windows(self.source)
        log.info("Number of images: %d", len(windows.names))
        self.fingerprint = fingerprint(windows.names, len(windows.labels))
        self._divide_windows()
        content = ListedFiles(param.root_folder, self.source).read
        self._content = cache(content) if param.cache_images else content

    def fill(self) -> None:
        # Caffe seeds its sampler and its reader from the generator that then fills the weights.
        is_random = self.is_training or self.spec.transform_param.mirror
        self.context.session.generator.bytes(4 * (4 if is_random else 2))

    def read(self, position: Position) -> tuple[_Batch, None]:
        generator = self.generator(position.batches)
        chosen = np.concatenate([generator.choice(pool, count) for pool, count in self._pools])
        flips = generator.integers(2 if self.spec.transform_param.mirror else 1, size=len(chosen))
        images = self._windows.images[chosen]
        crops = np.zeros(self.inputs[0].shape, np.uint8)
        bounds = np.empty(self.inputs[2].shape, np.int32)

        def cut_from(image: int) -> None:
            name = self._windows.names[image]
            with self.blaming_source(self._windows.lines[image]):
                pixels = decode_image(self._content(name), Channels.COLOR, name)
                for item in np.flatnonzero(images == image):
                    box = self._windows.boxes[chosen[item]]
                    bounds[item] = self._warp(pixels, box, bool(flips[item]), crops[item])

        decode_all(cut_from, np.unique(images).tolist())
        return [crops, self._labels[chosen], bounds], None

    def stage(self, batch: _Batch) -> None:
        for blob, values in zip(self.inputs, batch, strict=True):
            self.backend.write(blob.data, values)
        if not self._mean_blob.is_filled:
            self.backend.write(self._mean_blob.data, self._mean)
            self._mean_blob.is_filled = True

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        crops, labels, bounds = bottoms
        values = (to_real(crops) - self._mean_blob.data) * self._param.scale
        return [zero_outside(values, bounds), labels]

    def _check_settings(self) -> None:
        param = self._param
        warn_of_old_transform(self, ("mean_file", "crop_size", "mirror"))
        if not self._size:
            raise self.error("set crop_size in transform_param.", "transform_param")
        if 2 * param.context_pad >= self._size:
            message = f"context_pad must be less than half of crop_size, which is {self._size}."
            raise self.error(message, self.block, "context_pad")
        if not 0 <= param.fg_fraction <= 1:
            raise self.error("fg_fraction must be from 0 to 1.", self.block, "fg_fraction")
        if param.crop_mode not in ("warp", "square"):
            message = f'crop_mode is "{param.crop_mode}", not "square", so windows are warped.'
            self.warn(message, self.block, "crop_mode")
        if self.spec.transform_param.pad:
            message = f"pad has no effect on WindowData. Set context_pad in {self.block}."
            self.warn(message, "transform_param", "pad")
        if self.spec.transform_param.scale != 1:
            message = f"scale has no effect in transform_param here. Move it to {self.block}."
            self.warn(message, "transform_param", "scale")

    def _centre_of_mean(self) -> Floats:
        mean, size = transform_mean(self), self._size
        if mean is None:
            return np.zeros((), np.float32)
        if not self.spec.transform_param.HasField("mean_file"):
            if len(mean) not in (1, 3):
                message = f"mean_value is given {len(mean)} times for 3 channels."
                raise self.error(message, "transform_param", "mean_value")
            return mean
        start = (mean.shape[2] - size) // 2  # Caffe takes this for the rows too.
        centre = mean[:, start : start + size, start : start + size]
        if start < 0 or centre.shape != (3, size, size):
            message = f"a mean of shape {mean.shape} does not cover a crop of (3, {size}, {size})."
            raise self.error(message, "transform_param", "mean_file")
        return centre

    def _divide_windows(self) -> None:
        param, windows = self._param, self._windows
        is_object = windows.overlaps >= np.float32(param.fg_threshold)
        is_background = ~is_object & (windows.overlaps < np.float32(param.bg_threshold))
        if (unlabelled := windows.images[is_object & (windows.labels < 1)]).size:
            with self.blaming_source(windows.lines[unlabelled[0]]):
                raise CupressoError("a window that reaches fg_threshold needs a class above 0.")
        self._labels = np.where(is_object, windows.labels, np.float32(0))
        objects = int(np.float32(self.batch_size) * np.float32(param.fg_fraction))
        self._pools: list[tuple[NDArray[np.intp], int]] = []
        for members, count, kind in (
            (is_background, self.batch_size - objects, "below bg_threshold"),
            (is_object, objects, "of at least fg_threshold"),
        ):
            if count and not members.any():
                message = f"no window has an overlap {kind}, yet a batch needs {count}."
                raise self.error(f"{message} Change that or fg_fraction.", self.block)
            self._pools.append((np.flatnonzero(members), count))

    def _warp(self, pixels: Pixels, box: Floats, is_mirrored: bool, crop: Pixels) -> list[int]:
        """Fill the part of `crop` that lies within the image, and return its bounds."""
        _, height, width = pixels.shape
        left, top, right, bottom = self._with_context(box)
        across = _span(left, right, width, self._size, is_mirrored)
        down = _span(top, bottom, height, self._size, False)
        if across is None or down is None:
            corners = " ".join(f"{corner:g}" for corner in box)
            raise CupressoError(f"the window {corners} is outside its {width} by {height} image.")
        place = np.s_[:, down.target, across.target]
        if crop[place].size:
            warped = resize(pixels[:, down.source, across.source], *crop[place].shape[1:])
            crop[place] = mirrored(warped) if is_mirrored else warped
        return [down.target.start, down.target.stop, across.target.start, across.target.stop]

    def _with_context(self, box: Floats) -> list[int]:
        """Grow the box so that context_pad pixels surround it once it has been warped."""
        pad, is_square = self._param.context_pad, self._param.crop_mode == "square"
        if not pad and not is_square:
            return [int(corner) for corner in box]
        halves = (box[2:] - box[:2] + 1) / 2
        centre = box[:2] + halves
        growth = np.float32(self._size) / np.float32(self._size - 2 * pad)
        reach = (halves.max() if is_square else halves) * growth
        return [_round(corner) for corner in (*(centre - reach), *(centre + reach))]


def _span(first: int, last: int, extent: int, size: int, is_mirrored: bool) -> _Span | None:
    """Return the span of a window from `first` to `last`, or None if it misses the image."""
    start, stop = max(first, 0), min(last + 1, extent)
    if start >= stop:
        return None
    zoom = np.float32(size) / np.float32(last + 1 - first)
    margin = _round(np.float32(last + 1 - stop if is_mirrored else start - first) * zoom)
    length = _round(np.float32(stop - start) * zoom)
    return _Span(slice(start, stop), slice(margin, margin + length))


def _round(value: np.floating[Any]) -> int:
    """Round halves away from zero, as C does."""
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))
