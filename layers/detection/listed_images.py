"""Follows a net through the images of a `name_size_file`, and gives boxes in their pixels."""

import numpy as np

from ...errors import CupressoError
from ...formats.datasets.image_sizes import ImageSize, read_image_sizes
from ...protos import caffe_pb2 as pb
from ..core.layer import Layer
from .boxes import Array


class ListedImages:
    """The net reads the first `count` images of the file, or all of them, again and again."""

    def __init__(self, layer: Layer, path: str, resize: pb.ResizeParameter, count: int = 0) -> None:
        self._layer, self._resize = layer, resize
        self.images = read_image_sizes(path)
        if count > len(self.images):
            raise CupressoError(f"{path} lists {len(self.images)} images, fewer than {count}.")
        if resize.resize_mode == resize.FIT_LARGE_SIZE_AND_PAD and not resize.height * resize.width:
            raise CupressoError("resize_param needs a height and a width.")
        self.images = self.images[: count or None]
        self._position = self._next_pass = 0

    def take(self, batch_size: int) -> list[int]:
        """Return the place in `images` of each image of the present batch."""
        passes = int(self._layer.backend.read(self._layer.context.passes))
        if passes != self._next_pass:  # A solver has resumed, or has taken a test back.
            self._position = passes * batch_size
        start, self._next_pass = self._position, passes + 1
        self._position += batch_size
        return [number % len(self.images) for number in range(start, self._position)]

    def in_pixels(self, boxes: Array, image: ImageSize) -> Array:
        """Undo the resizing of the net's input, and clip the boxes to the original image."""
        resize, size = self._resize, np.array([image.width, image.height] * 2, np.float32)
        scales = np.array([resize.width_scale, resize.height_scale] * 2, np.float32)
        if resize.resize_mode == resize.FIT_SMALL_SIZE and scales.all():
            return np.asarray(np.clip(boxes * scales, 0, size))
        if resize.resize_mode == resize.FIT_LARGE_SIZE_AND_PAD:
            filled = size / np.array([resize.width, resize.height] * 2, np.float32)
            filled /= filled.max()
            boxes = (boxes - (1 - filled) / 2) / filled
        return np.asarray(boxes.clip(0, 1) * size)
