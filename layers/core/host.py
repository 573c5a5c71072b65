"""The base of layers that run in NumPy, and whose tops' shapes may depend on the data."""

from collections.abc import Sequence

from .layer import Layer
from .python_blob import LiveBlob

Blobs = Sequence[LiveBlob]


class HostLayer(Layer):
    """A layer whose methods compute at once on NumPy arrays, as Caffe's do."""

    def prepare(self, bottoms: Blobs, tops: Blobs) -> None:
        """Set up the layer. This runs once, when the net is built."""

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        """Set the tops' shapes. This runs when the net is built, and before each `compute`."""
        raise NotImplementedError

    def compute(self, bottoms: Blobs, tops: Blobs) -> None:
        raise NotImplementedError

    def propagate(self, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        """Set the diff of each wanted bottom, and add to the diffs of the parameters."""
        for bottom, is_wanted in zip(bottoms, wanted, strict=True):
            if is_wanted:
                bottom.diff[...] = 0
