"""The layers of FlowNet that OpenCV has, for optical flow."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ....backends.ir.expr import Expr, minimum, to_int, to_real, where
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor, gather, positions_along
from ...core.layer import exactly
from .settings import OpenCVLayer


class Correlation(OpenCVLayer):
    """The mean product of each patch of one image with the patches around it in another."""

    bottom_count = exactly(2)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        shape, kernel = bottoms[0].shape, self.count("kernel_size")
        reach, pad = self.count("max_displacement"), self.setting("pad", 0)
        stride, step = self.count("stride_1", 1), self.count("stride_2", 1)
        self.check_images(shape)
        sides = [-(-(n + 2 * (pad - reach) - kernel + 1) // stride) for n in shape[2:]]
        if bottoms[1].shape != shape or kernel % 2 == 0 or pad < 0 or min(sides) < 1:
            raise self.error(
                "it takes an odd kernel_size, and two images of one shape that are larger than "
                f"max_displacement on each side, but has {[x.shape for x in bottoms]}."
            )
        shifts = range(-(reach // step) * step, reach + 1, step)
        result = self.checked_shape((shape[0], len(shifts) ** 2, *sides))
        return ops.host(partial(_correlate, kernel, reach, pad, stride, shifts), bottoms, [result])


def _correlate(
    kernel: int, reach: int, pad: int, stride: int, shifts: range, *images: NDArray[Any]
) -> list[NDArray[Any]]:
    first, second = (np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]) for x in images)
    height, width = (side - 2 * reach for side in first.shape[2:])

    def shifted(x: NDArray[Any], down: int, across: int) -> NDArray[Any]:
        return x[:, :, reach + down :, reach + across :][:, :, :height, :width]

    planes = []
    for down, across in product(shifts, shifts):
        products = np.einsum("nchw,nchw->nhw", shifted(first, 0, 0), shifted(second, down, across))
        patches = sliding_window_view(products, (kernel, kernel), (1, 2))[:, ::stride, ::stride]
        planes.append(patches.mean((3, 4)) / first.shape[1])
    return [np.stack(planes, axis=1)]


class FlowWarp(OpenCVLayer):
    """Samples an image at each pixel's place plus its flow (x, y). Outside the image that is 0."""

    bottom_count = exactly(2)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        image, flow = bottoms
        self.check_images(image.shape)
        n, c, h, w = image.shape
        if flow.shape != (n, 2, h, w):
            raise self.error(f"the flow must have shape {(n, 2, h, w)}, but has {flow.shape}.")
        pixels = ops.reshape(image, (n, c, h * w, 1))
        x = ops.map(flow[:, :1] + to_real(positions_along((1, 1, 1, w), 3)))
        y = ops.map(flow[:, 1:] + to_real(positions_along((1, 1, h, 1), 2)))
        left, top = to_int(x), to_int(y)

        def along(row: Expr) -> Expr:
            before = gather(pixels, row * w + left, 2)
            after = gather(pixels, row * w + minimum(left + 1, w - 1), 2)
            return before + (after - before) * (x - to_real(left))

        above, below = along(top), along(minimum(top + 1, h - 1))
        is_inside = (x >= 0) & (y >= 0) & (x < w) & (y < h)
        return [where(is_inside, above + (below - above) * (y - to_real(top)), 0)]


class DataAugmentation(OpenCVLayer):
    """Subtracts the batch's own mean of each channel or, with `mean_per_pixel`, of each value."""

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        (x,) = bottoms
        self.check_images(x.shape)
        sums = ops.sum(x, (0,) if self.setting("mean_per_pixel", False) else (0, 2, 3))
        return [x - sums * (sums.size / max(x.size, 1))]
