"""OpenCV's layers that give an image another size."""

from collections.abc import Sequence
from functools import partial
from math import floor

from ....backends.ir.expr import Expr, Shape, maximum, to_int, to_real
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor, gather, positions_along
from ...core.layer import Count, at_least
from ...shape.shuffles import Moves, Shuffle, depth_to_space
from ...vision.upsample import unpool
from .settings import OpenCVLayer


def resized(
    ops: Program, x: Tensor, sides: Shape, is_linear: bool, corners: bool, centres: bool = False
) -> Tensor:
    """Resize the last two axes. The images' `corners` line up, or their pixels' `centres` do."""
    for axis, new in enumerate(sides, 2):
        old = x.shape[axis]
        if old == new:
            continue
        place = to_real(positions_along(tuple(new if a == axis else 1 for a in range(4)), axis))
        numerator, denominator = (old - 1, new - 1) if corners and new > 1 else (old, new)
        scaled = (place + 0.5 if centres else place) * numerator
        if is_linear:
            source = maximum(scaled / denominator - (0.5 if centres else 0), 0)
            before, after = gather(x, source, axis), gather(x, source + 1, axis)
            x = ops.map(before + (after - before) * (source - to_real(to_int(source))))
        else:
            # The quarter keeps an exact quotient from being rounded down.
            rounding = 0.5 if corners and not centres else 0
            x = ops.map(gather(x, (scaled + 0.25) / denominator + rounding, axis))
    return x


class Resize(OpenCVLayer):
    """To the size of a second bottom, by a zoom factor, or to `height` and `width`."""

    bottom_count = Count(1, 2)

    @property
    def method(self) -> str:
        return self.setting("interpolation", "")

    @property
    def factors(self) -> tuple[float, ...]:
        both = self.setting("zoom_factor", 0.0)
        return self.setting("zoom_factor_y", both), self.setting("zoom_factor_x", both)

    @property
    def alignment(self) -> tuple[bool, bool]:
        """Whether the corners line up, and whether the pixels' centres do."""
        centres = self.setting("half_pixel_centers", False) or self.method == "opencv_linear"
        is_plain = centres and self.method != "nearest"
        return self.setting("align_corners", False) and not is_plain, centres

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        x = bottoms[0]
        self.check_images(*(bottom.shape for bottom in bottoms))
        if self.method not in ("nearest", "bilinear", "opencv_linear"):
            raise self.error(f'it resizes by nearest or linear interpolation, not "{self.method}".')
        if len(bottoms) == 2:
            sides = bottoms[1].shape[2:]
        else:
            axes = zip(x.shape[2:], self.factors, ("height", "width"), strict=True)
            sides = tuple(floor(n * zoom) if zoom > 0 else self.count(key) for n, zoom, key in axes)
        self.checked_shape((*x.shape[:2], *sides))
        return [resized(ops, x, sides, self.method != "nearest", *self.alignment)]


class Resample(Resize):
    """FlowNet's name for Resize, with `type` NEAREST or LINEAR, and a `factor`."""

    @property
    def method(self) -> str:
        kind = self.setting("type", "LINEAR").lower()
        return "bilinear" if kind == "linear" else kind

    @property
    def factors(self) -> tuple[float, ...]:
        return (self.setting("factor", 0.0),) * 2


class Accum(OpenCVLayer):
    """FlowNet's concatenation of images of any sizes, each resized to that of the largest."""

    bottom_count = at_least(1)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        self.check_images(*(x.shape for x in bottoms))
        if any(x.shape[0] != bottoms[0].shape[0] for x in bottoms):
            raise self.error("the bottoms must have one batch size.")
        sides = tuple(max(x.shape[axis] for x in bottoms) for axis in (2, 3))
        wanted = self.setting("top_height", 0), self.setting("top_width", 0)
        if self.setting("have_reference", False) and len(bottoms) > 1:
            bottoms, sides = bottoms[:-1], bottoms[-1].shape[2:]
        elif wanted[0] > sides[0] and wanted[1] > sides[1]:
            sides = sides if self.setting("size_divisible_by", 0) else wanted
        shape = (bottoms[0].shape[0], sum(x.shape[1] for x in bottoms), *sides)
        y, start = ops.empty(self.checked_shape(shape), bottoms[:1]), 0
        for x in bottoms:
            part = resized(ops, x, sides, is_linear=True, corners=True)
            ops.assign(y.narrow(1, start, x.shape[1]), part)
            start += x.shape[1]
        return [y]


class MaxUnpool(OpenCVLayer):
    """Puts each value where a MAX Pooling's second top says. A third bottom may give the size."""

    bottom_count = Count(2, 3)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        x, places = bottoms[:2]
        self.check_images(*(bottom.shape for bottom in bottoms))
        if x.shape != places.shape:
            raise self.error(f"values of shape {x.shape} do not match places of {places.shape}.")
        sides = bottoms[2].shape[2:] if len(bottoms) == 3 else map(self._side, x.shape[2:], "hw")
        shape = self.checked_shape((*x.shape[:2], *sides))
        return ops.host(partial(unpool, self, shape), [x, places], [shape])

    def _side(self, size: int, axis: str) -> int:
        stride, kernel = self.count(f"pool_stride_{axis}"), self.count(f"pool_k_{axis}")
        return (size - 1) * stride + kernel - 2 * self.setting(f"pool_pad_{axis}", 0)


class DepthToSpace(OpenCVLayer, Shuffle):
    """Spreads channels over squares of side `blocksize`, in ONNX's `mode` DCR or CRD."""

    def moves(self, shape: Shape) -> Moves:
        self.check_images(shape)
        (n, c, h, w), side = shape, self.count("blocksize")
        if c % side**2:
            raise self.error(f"{c} channels do not divide into squares of side {side}.")
        if self.setting("mode", "DCR") == "CRD":
            return depth_to_space(shape, side)
        result = n, c // side**2, h * side, w * side
        return Moves((n, side, side, result[1], h, w), (0, 3, 4, 1, 5, 2), result)


class SpaceToDepth(OpenCVLayer, Shuffle):
    """Gathers squares of side `blocksize` into channels."""

    def moves(self, shape: Shape) -> Moves:
        self.check_images(shape)
        (n, c, h, w), side = shape, self.count("blocksize")
        if h % side or w % side:
            raise self.error(f"a bottom of shape {shape} does not divide by a blocksize of {side}.")
        split = n, c, h // side, side, w // side, side
        return Moves(split, (0, 3, 5, 1, 2, 4), (n, c * side**2, h // side, w // side))
