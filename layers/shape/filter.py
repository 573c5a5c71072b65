from collections.abc import Sequence
from math import prod

import numpy as np

from ..core.host import Blobs, HostLayer
from ..core.layer import at_least
from ..core.registry import register


@register("Filter")
class Filter(HostLayer):
    """Keeps the items of each bottom for which the last bottom, the selector, is not zero.

    There is a top for each bottom but the selector. Until the first pass they hold every item.
    """

    bottom_count = at_least(2)
    top_count = at_least(1)

    def prepare(self, bottoms: Blobs, tops: Blobs) -> None:
        if len(tops) != len(bottoms) - 1:
            raise self.error("it needs one top for each bottom but the last, the selector.")
        self._chosen = np.arange(self._items(bottoms))
        self._shape_tops(bottoms, tops)
        self._is_built = False

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._items(bottoms)
        if self._is_built:
            self._chosen = np.flatnonzero(bottoms[-1].data)
        self._is_built = True
        self._shape_tops(bottoms, tops)

    def compute(self, bottoms: Blobs, tops: Blobs) -> None:
        for bottom, top in zip(bottoms, tops, strict=False):
            top.data[...] = bottom.data[self._chosen]

    def propagate(self, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        for bottom, top, is_wanted in zip(bottoms, tops, wanted, strict=False):
            if is_wanted:
                bottom.diff[...] = 0
                bottom.diff[self._chosen] = top.diff

    def _items(self, bottoms: Blobs) -> int:
        shapes = [bottom.shape for bottom in bottoms]
        if len({shape[:1] for shape in shapes}) > 1 or shapes[-1][:1] != (prod(shapes[-1]),):
            raise self.error(
                "all bottoms must have the same number of items, and the selector one value for "
                f"each, but their shapes are {shapes}."
            )
        return shapes[-1][0]

    def _shape_tops(self, bottoms: Blobs, tops: Blobs) -> None:
        if any(top in bottoms for top in tops):
            raise self.error("Filter cannot work in place. Give its tops new names.")
        for bottom, top in zip(bottoms, tops, strict=False):
            top.reshape(len(self._chosen), *bottom.shape[1:])
