"""`cv2.dnn.Layer`"""

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import ArrayLike

from .arguments import Array
from .description import Entry
from .opencv import raises_opencv_errors


class _Owner(Protocol):
    def _blobs(self, number: int) -> list[Array]: ...

    def _set_blobs(self, number: int, blobs: Any) -> None: ...

    def _input_names(self) -> list[str]: ...

    def _target(self) -> int: ...


class Layer:
    """What `Net.getLayer` returns."""

    def __init__(self, net: _Owner, number: int, entry: Entry) -> None:
        self._net, self._number = net, number
        self.name, self.type = entry.name, entry.type

    @property
    def blobs(self) -> Sequence[Array]:
        """Copies of its weights. As in OpenCV, assign a whole list to change them."""
        return tuple(self._net._blobs(self._number))

    @blobs.setter
    @raises_opencv_errors
    def blobs(self, blobs: Sequence[ArrayLike]) -> None:
        self._net._set_blobs(self._number, blobs)

    @property
    def preferableTarget(self) -> int:
        return self._net._target()

    def outputNameToIndex(self, outputName: str) -> int:
        """For layer 0, the index of the net's input of that name, or -1. For the others, 0."""
        if self._number:
            return 0
        names = self._net._input_names()
        return names.index(outputName) if outputName in names else -1

    def __repr__(self) -> str:
        return f"<caffe.dnn.Layer {self.name!r} of type {self.type!r}>"
