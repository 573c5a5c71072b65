"""Layers that move elements by splitting axes, permuting the parts and merging them again."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...backends.ir.expr import Expr, Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Gradients, Layer
from ..core.registry import register


@dataclass(frozen=True)
class Moves:
    split: Shape
    order: Shape
    result: Shape

    def inverse(self, result: Shape) -> "Moves":
        order = tuple(map(self.order.index, range(len(self.order))))
        return Moves(tuple(self.split[axis] for axis in self.order), order, result)

    def apply(self, ops: Program, x: Tensor) -> Tensor:
        moved = ops.reshape(x, self.split).transpose(*self.order)
        y = ops.empty(self.result, [x])
        if (parts := y.reshaped(moved.shape)) is None:
            return ops.reshape(moved, self.result)
        ops.assign(parts, moved)  # in the bottom's layout, which the next convolution wants
        return y


def depth_to_space(shape: Shape, side: int) -> Moves:
    """Return the moves that spread each `side` ** 2 consecutive channels over a square."""
    n, channels, height, width = shape
    kept = channels // side**2
    result = n, kept, height * side, width * side
    return Moves((n, kept, side, side, height, width), (0, 1, 4, 2, 5, 3), result)


class Shuffle(Layer):
    def moves(self, shape: Shape) -> Moves:
        raise NotImplementedError

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        return [self.moves(bottoms[0].shape).apply(ops, bottoms[0])]

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        shape = context.bottoms[0].shape
        return [self.moves(shape).inverse(shape).apply(ops, context.gradients[0])]


@register("ShuffleChannel")
class ShuffleChannel(Shuffle):
    """ShuffleNet's shuffle: the first channel of each `group`, then the second, and so on."""

    settings = ("shuffle_channel_param",)

    def moves(self, shape: Shape) -> Moves:
        groups, channels = self.spec.shuffle_channel_param.group, shape[self.axis(1, shape)]
        if groups == 0 or channels % groups:
            raise self.error(f"{channels} channels do not divide into {groups} groups.")
        split = (shape[0], groups, channels // groups, *shape[2:])
        return Moves(split, (0, 2, 1, *range(3, len(split))), shape)


@register("Reorg")
class Reorg(Shuffle):
    """YOLOv2's (N, C, H, W) to (N, C s s, H / s, W / s), with s = `stride`, or with `reverse` back.

    The elements move as in Darknet, whose order is not that of the usual space-to-depth.
    """

    settings = ("reorg_param",)

    def moves(self, shape: Shape) -> Moves:
        param, s = self.spec.reorg_param, self.spec.reorg_param.stride
        if len(shape) == 4 and s and not param.reverse and not (shape[2] % s or shape[3] % s):
            return self._fold(shape, s)
        if len(shape) == 4 and s and param.reverse and not shape[1] % (s * s):
            result = (shape[0], shape[1] // (s * s), shape[2] * s, shape[3] * s)
            return self._fold(result, s).inverse(result)
        raise self.error(f"a bottom of shape {shape} does not divide by a stride of {s}.")

    def _fold(self, shape: Shape, s: int) -> Moves:
        n, c, h, w = shape
        if c * h % (s * s):
            raise self.error(f"the channels times the height of {shape} must divide by {s * s}.")
        return Moves((n, c * h // s**2, s, w, s), (0, 2, 4, 1, 3), (n, c * s**2, h // s, w // s))
