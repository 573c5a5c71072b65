from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Expr, Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...protos.meanings.prior_box import aspect_ratios
from ..core.layer import Layer, exactly
from ..core.registry import register

_BLOCK = "prior_box_param"
Pair = tuple[float, float]  # x, then y
_CENTRED = (0.0, 0.0)
# Where FaceBoxes puts its small squares, in pixels from the centre of the cell along each axis.
_DENSE_SHIFTS = {32.0: (-16, -8, 0, 8), 64.0: (-16, 0)}


@dataclass(frozen=True)
class Priors:
    """The settings of PriorBox. A 0 in `image` or `step` means to infer it from the bottoms.

    Each size has a shift in pixels, and is placed at each offset, which counts in cells.
    """

    sizes: Sequence[Pair]
    shifts: Sequence[Pair]
    offsets: Sequence[Pair]
    image: Pair
    step: Pair
    variances: Sequence[float]
    clips: bool

    def over(self, grid: Shape, image: Shape) -> NDArray[Any]:
        """Return the boxes as (1, 2, 4 * boxes), for a map and an image of (height, width)."""
        extent = np.where(self.image, self.image, image[::-1])
        step = np.where(self.step, self.step, extent / np.maximum(grid[::-1], 1))
        cells = np.indices(grid)[::-1].reshape(2, -1).T
        centres = (cells[:, None, None] + np.array(self.offsets)) * step
        centres = centres + np.array(self.shifts)[:, None]
        halves = np.array(self.sizes)[:, None] / 2
        boxes = np.concatenate([centres - halves, centres + halves], -1) / np.tile(extent, 2)
        boxes = boxes.clip(0, 1) if self.clips else boxes
        return np.stack([boxes, np.broadcast_to(self.variances, boxes.shape)]).reshape(1, 2, -1)


@register("PriorBox")
class PriorBox(Layer):
    """The SSD fork's boxes around each cell of the first bottom. The second is the image.

    The top is (1, 2, 4 * boxes): corners relative to the image, then variances. For each
    `min_size` there is a square, one for its `max_size`, and one for each `aspect_ratio` and, with
    `flip`, its inverse. OpenCV's `width`, `height`, `offset_w` and `offset_h` are read too, and as
    in OpenCV `clip` is on unless it is turned off.

    `denser_prior_boxes`, from TextBoxes, repeats each box at the bottom edge of its cell.
    `densify` gives the boxes of FaceBoxes: the square of a `min_size` is one pixel smaller, and
    stands 4 by 4 times in a cell for size 32, and 2 by 2 times for size 64. Both are turned on for
    a net whose convolutions predict that many boxes. `stretch_one_side` gives the boxes of SSTD:
    each ratio multiplies the width alone and then, with `flip`, each multiplies the height alone.
    """

    bottom_count = exactly(2)
    settings = (_BLOCK,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        param = self.spec.prior_box_param
        if len(param.variance) not in (0, 1, 4):
            raise self.error("give variance once or four times.", _BLOCK, "variance")
        if len(param.offset_w) != len(param.offset_h):
            raise self.error("give offset_w as often as offset_h.", _BLOCK)
        offsets = list(zip(param.offset_w, param.offset_h, strict=True)) or [(param.offset,) * 2]
        if param.denser_prior_boxes:
            offsets += [(x, 1.0) for x, _ in offsets]
        sizes, shifts = zip(*self._boxes(), strict=True)
        self.priors = Priors(
            sizes,
            shifts,
            offsets,
            (param.img_w or param.img_size, param.img_h or param.img_size),
            (param.step_w or param.step, param.step_h or param.step),
            (list(param.variance or [0.1]) * 4)[:4],
            param.clip,
        )

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        if any(x.rank != 4 or 0 in x.shape[2:] for x in bottoms):
            raise self.error(f"it takes two images, not {[x.shape for x in bottoms]}.")
        priors, (grid, image) = self.priors, (x.shape[2:] for x in bottoms)
        count = grid[0] * grid[1] * len(priors.sizes) * len(priors.offsets)
        shape = self.checked_shape((1, 2, 4 * count))
        return ops.host(partial(self._over, grid, image), [], [shape])

    def _over(self, grid: Shape, image: Shape) -> list[NDArray[Any]]:
        return [self.priors.over(grid, image)]

    def _boxes(self) -> list[tuple[Pair, Pair]]:
        """Return the size and the shift of each box of a cell."""
        param = self.spec.prior_box_param
        given = [*param.min_size, *param.max_size, *param.aspect_ratio, *param.width, *param.height]
        if not (param.min_size or param.width) or not all(0 < x < np.inf for x in given):
            raise self.error("set min_size. Sizes and aspect ratios must be above 0.", _BLOCK)
        if len(param.max_size) not in (0, len(param.min_size)) or len(param.width) != len(
            param.height
        ):
            raise self.error("give max_size as often as min_size, and width as height.", _BLOCK)
        if param.width:
            return [(size, _CENTRED) for size in zip(param.width, param.height, strict=True)]
        boxes: list[tuple[Pair, Pair]] = []
        for number, side in enumerate(param.min_size):
            if param.densify:
                shifts = _DENSE_SHIFTS.get(side, (0,))
                boxes += [((side - 1, side - 1), (x, y)) for y in shifts for x in shifts]
            else:
                boxes.append(((side, side), _CENTRED))
            if param.max_size:
                larger = sqrt(side * param.max_size[number])
                boxes.append(((larger, larger), _CENTRED))
            boxes += [(size, _CENTRED) for size in self._oblongs(side)]
        return boxes

    def _oblongs(self, side: float) -> list[Pair]:
        param = self.spec.prior_box_param
        if not param.stretch_one_side:
            return [(side * sqrt(r), side / sqrt(r)) for r in aspect_ratios(param, param.flip)]
        wide = [(side * ratio, side) for ratio in aspect_ratios(param, flip=False)]
        return wide + [size[::-1] for size in wide] if param.flip else wide
