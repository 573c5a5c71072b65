"""A small data set kept on a GPU as bytes, so that a batch uploads only its records' indices."""

from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.backend import Backend
from ...backends.ir.expr import Expr, Shape
from ...backends.ir.tensor import DType, Tensor, gather, positions_along

MAX_BYTES = 1 << 29


class DeviceDataset:
    def __init__(self, backend: Backend, images: NDArray[np.uint8], labels: NDArray[Any]) -> None:
        self.count = len(images)
        self.shape: Shape = images.shape[1:]
        self._pixels = Tensor.dense((images.size,), DType.BYTE, persistent=True)
        self._labels = Tensor.dense(labels.shape, persistent=True)
        backend.write(self._pixels, images.reshape(-1))
        backend.write(self._labels, labels)

    @staticmethod
    def of(
        backend: Backend, count: int, shape: Shape, batches: Iterable[tuple[Any, NDArray[Any]]]
    ) -> "DeviceDataset | None":
        """Upload the data set, or return None unless all images are bytes of `shape` and fit."""
        if count * prod(shape) > MAX_BYTES:
            return None
        images, labels, done = np.empty((count, *shape), np.uint8), np.empty(count, np.float32), 0
        for some, their_labels in batches:
            if any(image.shape != shape or image.dtype != np.uint8 for image in some):
                return None
            images[done : done + len(some)], labels[done : done + len(some)] = some, their_labels
            done += len(some)
        return DeviceDataset(backend, images, labels)

    def pixels(self, numbers: Tensor, offsets: Expr) -> Expr:
        """Gather a batch. `offsets` is (batch, channels, height, width), within one channel."""
        channels, plane = self.shape[0], prod(self.shape[1:])
        planes = numbers[:, None, None, None] * channels + positions_along(offsets.shape, 1)
        return gather(self._pixels, planes * plane + offsets, 0)

    def labels(self, numbers: Tensor) -> Expr:
        return gather(self._labels, numbers, 0)
