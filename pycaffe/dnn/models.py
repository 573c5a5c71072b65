"""OpenCV's model classes, which prepare an image, run a net on it and read the result."""

import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cupresso.errors import CupressoError

from .arguments import Array, integers, number, scalar
from .images import as_image, blobFromImage, by_channel
from .net import Net
from .opencv import methods_raise_opencv_errors
from .reading import readNet

_IMAGE_INFO = "im_info"  # the second input of Faster R-CNN and R-FCN
_IMAGE_INFO_SCALE = 1.6  # OpenCV's fixed guess at how much the image was resized


@methods_raise_opencv_errors
class Model:
    """A net together with the preprocessing of its input image.

    Args:
        model: A `Net`, or the path of a prototxt or of its weights.
        config: The path of the other of those two files.
        network: Another name for `model`.
    """

    def __init__(
        self,
        model: Net | str | os.PathLike[str] | None = None,
        config: str | os.PathLike[str] | None = "",
        *,
        network: Net | None = None,
    ) -> None:
        given = network if model is None else model
        self._net = given if isinstance(given, Net) else readNet(given, config)
        self._outputs: Sequence[str] = self._net.getUnconnectedOutLayersNames()
        shape = self._net._input_shape()
        self.setInputParams(size=shape[:1:-1] if len(shape) == 4 else None)

    def setInputParams(
        self,
        scale: float | None = 1.0,
        size: Sequence[int] | None = None,
        mean: ArrayLike | None = None,
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        """Set all preprocessing, as in `blobFromImages`. What is left out gets its default."""
        self._size, self._mean = integers(size, "size"), scalar(mean, "mean", 0)
        self._scale: tuple[float, ...] = (number(scale, "scale", 1),)
        self._swaps, self._crops = swapRB, crop

    def setInputSize(self, size: Any = None, height: Any = None, *, width: Any = None) -> Self:
        """Set the input's (width, height), as a pair or as two arguments."""
        first = size if width is None else width
        self._size = integers(first if height is None else (first, height), "size")
        return self

    def setInputMean(self, mean: ArrayLike) -> Self:
        self._mean = scalar(mean, "mean", 0)
        return self

    def setInputScale(self, scale: ArrayLike) -> Self:
        """Set `scale`, which is one factor, or one for each channel."""
        factors = scalar(scale, "scale", 1)
        self._scale = factors if any(factors[1:]) else factors[:1]
        return self

    def setInputCrop(self, crop: bool) -> Self:
        self._crops = crop
        return self

    def setInputSwapRB(self, swapRB: bool) -> Self:
        self._swaps = swapRB
        return self

    def setOutputNames(self, outNames: Sequence[str]) -> Self:
        self._outputs = outNames
        return self

    def setPreferableBackend(self, backendId: int) -> Self:
        self._net.setPreferableBackend(backendId)
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        self._net.setPreferableTarget(targetId)
        return self

    def enableWinograd(self, useWinograd: bool) -> Self:
        self._net.enableWinograd(useWinograd)
        return self

    def predict(self, frame: NDArray[Any], outs: Any = None) -> tuple[Array, ...]:
        """Run the net on `frame`, of shape (height, width, channels), and return its outputs.

        Raises:
            CupressoError: `frame` is not an image, or the input has no size yet.
        """
        if not any(self._size):
            raise CupressoError("The input has no size yet. Call setInputSize first.")
        scale = self._scale[0] if len(self._scale) == 1 else 1
        blob = blobFromImage(frame, scale, self._size, self._mean, self._swaps, self._crops)
        self._net.setInput(blob * by_channel(self._scale, blob) if self._scale[1:] else blob)
        if self._takes_image_info:
            self._net.setInput([[*self._size[::-1], _IMAGE_INFO_SCALE]], _IMAGE_INFO)
        return self._net.forward(outBlobNames=self._outputs)

    @property
    def _takes_image_info(self) -> bool:
        return self._net.getLayer(0).outputNameToIndex(_IMAGE_INFO) != -1

    def _only_output(self, frame: NDArray[Any]) -> Array:
        if len(self._outputs) != 1:
            names = ", ".join(self._outputs)
            raise CupressoError(f"The net has the outputs {names}. Choose one with setOutputNames.")
        return self.predict(frame)[0]


@methods_raise_opencv_errors
class ClassificationModel(Model):
    """A `Model` for a net whose one output holds the scores of classes."""

    _applies_softmax = False

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> Self:
        self._applies_softmax = bool(enable)
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        return self._applies_softmax

    def classify(self, frame: NDArray[Any]) -> tuple[int, float]:
        """Return the best class of the image `frame`, and its score."""
        scores = self._only_output(frame).ravel()
        best = int(scores.argmax())
        score = 1 / np.exp(scores - scores[best]).sum() if self._applies_softmax else scores[best]
        return best, float(score)


@methods_raise_opencv_errors
class DetectionModel(Model):
    """A `Model` for a net that ends in a DetectionOutput layer."""

    _suppresses_across_classes = False

    def setNmsAcrossClasses(self, value: bool) -> Self:
        self._suppresses_across_classes = bool(value)
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._suppresses_across_classes

    def detect(
        self,
        frame: NDArray[Any],
        confThreshold: float | None = 0.5,
        nmsThreshold: float | None = 0.0,
    ) -> tuple[Any, Any, Any]:
        """Return the classes, the scores and the boxes, each (left, top, width, height) in pixels.

        Args:
            frame: An image of shape (height, width, channels).
            confThreshold: The lowest score that is returned.
            nmsThreshold: As in OpenCV, it has no effect, since DetectionOutput suppresses overlaps.

        Raises:
            CupressoError: The net does not end in DetectionOutput.
        """
        last = self._net.getLayer(len(self._net.getLayerNames()))
        if last.type != "DetectionOutput":
            raise CupressoError(f"The net must end in DetectionOutput, but ends in {last.type}.")
        rows = np.concatenate([output.reshape(-1, 7) for output in self.predict(frame)])
        rows = rows[rows[:, 2] >= np.float32(number(confThreshold, "confThreshold", 0.5))]
        if not len(rows):
            return (), (), ()
        sides = np.array(self._size if self._takes_image_info else as_image(frame).shape[1::-1])
        corners = rows[:, 3:].astype(np.int32)
        # A box that would be at most two pixels wide or high is in fractions of the image.
        are_fractions = (corners[:, 2:] - corners[:, :2] < 2).any(axis=1)
        corners[are_fractions] = rows[are_fractions, 3:] * np.tile(sides, 2).astype(np.float32)
        starts = corners[:, :2].clip(0, sides - 1)
        sizes = (corners[:, 2:] - corners[:, :2] + 1).clip(1, sides - starts)
        boxes = np.hstack([starts, sizes]).astype(np.int32)
        return rows[:, 1].astype(np.int32), rows[:, 2].copy(), boxes


@methods_raise_opencv_errors
class SegmentationModel(Model):
    """A `Model` for a net whose first output is (1, classes, height, width)."""

    def segment(self, frame: NDArray[Any], mask: Any = None) -> NDArray[np.uint8]:
        """Return the best class of each pixel of `frame`, at the size of the net's output."""
        scores = self.predict(frame)[0]
        if scores.ndim != 4:
            raise CupressoError(f"Expected a map of scores, but the net gives {scores.shape}.")
        return np.asarray(scores[0].argmax(axis=0), np.uint8)


@methods_raise_opencv_errors
class KeypointsModel(Model):
    """A `Model` for a net whose one output holds heat maps or the coordinates of points."""

    def estimate(self, frame: NDArray[Any], thresh: float | None = 0.5) -> Array:
        """Return (points, 2) of x and y in `frame`. A peak that is not above `thresh` gives -1."""
        output: Array = self._only_output(frame)[0]
        if output.ndim == 2:  # The net gives the points themselves.
            return output[:, :2].copy()
        if output.ndim != 3:
            raise CupressoError(f"Expected heat maps or points, but the net gives {output.shape}.")
        maps = output.reshape(len(output), -1)[:-1]  # The last one is the background.
        rows, columns = np.divmod(maps.argmax(axis=1), output.shape[2])
        zoom = np.divide(as_image(frame).shape[1::-1], output.shape[:0:-1]).astype(np.float32)
        points: Array = np.stack([columns, rows], axis=1).astype(np.float32) * zoom
        points[~(maps.max(axis=1) > number(thresh, "thresh", 0.5))] = -1
        return points
