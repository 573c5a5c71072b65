from ....backends.ir.expr import Shape
from ...core.registry import register
from ...shape.shuffles import Moves, Shuffle, depth_to_space


@register("Tiling")
class Tiling(Shuffle):
    """VPGNet's pixel shuffle: (N, C t t, H, W) to (N, C, H t, W t), with t = `tile_dim`.

    Each t * t consecutive channels of a pixel fill a square, row by row.
    """

    settings = ("tiling_param",)

    def moves(self, shape: Shape) -> Moves:
        side = self.spec.tiling_param.tile_dim
        if len(shape) != 4 or not side or shape[1] % side**2:
            message = f"the channels of {shape} do not fill squares with a tile_dim of {side}."
            raise self.error(message, *self.settings)
        return depth_to_space(shape, side)
