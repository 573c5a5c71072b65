"""Converters of layers that move, choose or make elements."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from .graph import BOOL, END, Graph, Inconvertible, LayerContext, converts


@converts("Split", "Silence")
def _split(g: Graph, ctx: LayerContext) -> Sequence[str]:
    return [ctx.x] * len(ctx.top_shapes)


@converts("Gather")
def _gather(g: Graph, ctx: LayerContext) -> Sequence[str]:
    return ctx.bottoms


@converts("Parameter")
def _parameter(g: Graph, ctx: LayerContext) -> str:
    return g.value(ctx.weights[0])


@converts("DummyData")
def _dummy_data(g: Graph, ctx: LayerContext) -> Sequence[str]:
    if not all(blob.filler.is_constant for blob in ctx.layer.inputs):
        raise Inconvertible("its filler draws random numbers")
    return [g.filled(np.array(x.shape, np.int64), x.filler.spec.value) for x in ctx.layer.inputs]


@converts("Flatten")
def _flatten(g: Graph, ctx: LayerContext) -> str:
    param = ctx.spec.flatten_param
    start, stop = param.axis % ctx.rank, param.end_axis % ctx.rank + 1
    return g.reshape(ctx.x, [0] * start, [-1], g.sizes(ctx.x, stop) if stop < ctx.rank else [])


@converts("Reshape")
def _reshape(g: Graph, ctx: LayerContext) -> str:
    param = ctx.spec.reshape_param
    start = param.axis if param.axis >= 0 else ctx.rank + 1 + param.axis
    stop = ctx.rank if param.num_axes == -1 else start + param.num_axes
    rest = g.sizes(ctx.x, stop) if stop < ctx.rank else []
    return g.reshape(ctx.x, [0] * start, list(param.shape.dim), rest)


@converts("Permute")
def _permute(g: Graph, ctx: LayerContext) -> str:
    order = list(dict.fromkeys([*ctx.spec.permute_param.order, *range(ctx.rank)]))
    return g.add("Transpose", ctx.x, perm=order)


@converts("Concat")
def _concat(g: Graph, ctx: LayerContext) -> str:
    param = ctx.spec.concat_param
    return g.join(
        *ctx.bottoms, axis=param.concat_dim if param.HasField("concat_dim") else param.axis
    )


@converts("Slice")
def _slice(g: Graph, ctx: LayerContext) -> Sequence[str]:
    param = ctx.spec.slice_param
    axis = param.slice_dim if param.HasField("slice_dim") else param.axis
    if not param.slice_point:
        return g.add_many(len(ctx.top_shapes), "Split", ctx.x, axis=axis)
    return [g.cut(ctx.x, axis, *ends) for ends in pairwise([0, *param.slice_point, END])]


@converts("Crop")
def _crop(g: Graph, ctx: LayerContext) -> str:
    axes = list(range(ctx.spec.crop_param.axis % ctx.rank, ctx.rank))
    starts = ctx.layer.offsets(len(axes))
    stops = g.add("Add", g.sizes(ctx.bottoms[1], axes[0], ctx.rank), starts)
    return g.add("Slice", ctx.x, starts, stops, axes)


@converts("CropCenter")
def _crop_center(g: Graph, ctx: LayerContext) -> str:
    cuts = list(ctx.spec.crop_center_param.crop_size)
    return g.add("Slice", ctx.x, cuts, [-cut or END for cut in cuts])


@converts("Tile")
def _tile(g: Graph, ctx: LayerContext) -> str:
    param = ctx.spec.tile_param
    return g.add(
        "Tile", ctx.x, np.where(np.arange(ctx.rank) == param.axis % ctx.rank, param.tiles, 1)
    )


@converts("ShuffleChannel")
def _shuffle_channel(g: Graph, ctx: LayerContext) -> str:
    groups = ctx.spec.shuffle_channel_param.group
    parts = g.reshape(ctx.x, [0, groups, ctx.shapes[0][1] // groups, -1])
    return g.reshape(g.add("Transpose", parts, perm=[0, 2, 1, 3]), g.sizes(ctx.x))


@converts("Reorg")
def _reorg(g: Graph, ctx: LayerContext) -> str:
    moves, g.fixes_size = ctx.layer.moves(ctx.shapes[0]), True
    moved = g.add("Transpose", g.reshape(ctx.x, [0, *moves.split[1:]]), perm=moves.order)
    return g.reshape(moved, [0, *moves.result[1:]])


@converts("Tiling")
def _tiling(g: Graph, ctx: LayerContext) -> str:
    return g.add("DepthToSpace", ctx.x, blocksize=ctx.spec.tiling_param.tile_dim, mode="CRD")


@converts("BatchReindex")
def _batch_reindex(g: Graph, ctx: LayerContext) -> str:
    return g.add("Gather", ctx.x, g.to_int(ctx.bottoms[1]))


@converts("Filter")
def _filter(g: Graph, ctx: LayerContext) -> Sequence[str]:
    chosen = g.add("Cast", g.reshape(ctx.bottoms[-1], [-1]), to=BOOL)
    return [g.add("Compress", x, chosen, axis=0) for x in ctx.bottoms[:-1]]


@converts("ArgMax")
def _arg_max(g: Graph, ctx: LayerContext) -> str:
    param, is_along = ctx.spec.argmax_param, ctx.spec.argmax_param.HasField("axis")
    x, axis = (ctx.x, param.axis % ctx.rank) if is_along else (g.reshape(ctx.x, [0, 1, -1]), 2)
    # Of equals, ONNX takes the first and Caffe the last.
    backwards = g.add("Slice", x, [-1], [-END], [axis], [-1])
    values, indices = g.add_many(2, "TopK", backwards, [param.top_k], axis=axis)
    indices = g.real(g.add("Sub", g.add("Sub", g.sizes(x, axis, axis + 1), 1), indices))
    if is_along:
        return values if param.out_max_val else indices
    y = g.join(indices, values, axis=1) if param.out_max_val else indices
    return g.widened(y, 0, 3, max(ctx.rank - 3, 0))
