"""The base of layers that run in NumPy, and whose tops' shapes may depend on the data."""

from collections.abc import Sequence

from .layer import Layer
from .python_blob import LiveBlob

Blobs = Sequence[LiveBlob]


class HostLayer(Layer):
    """These methods compute at once, as Caffe's do. A net with such a layer keeps every blob."""

    def prepare(self, bottoms: Blobs, tops: Blobs) -> None:
        """Runs once, when the net is built."""

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        """Runs when the net is built, and before each `compute`."""
        raise NotImplementedError

    def compute(self, bottoms: Blobs, tops: Blobs) -> None:
        raise NotImplementedError

    def propagate(self, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        """Sets the diff of each wanted bottom, and adds to those of the parameters."""
        for bottom, is_wanted in zip(bottoms, wanted, strict=True):
            if is_wanted:
                bottom.diff[...] = 0
