"""Converters of layers that move, choose or make elements."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from .graph import BOOL, END, Graph, Inconvertible, LayerContext, converts


@converts("Split", "Silence")
def _split(g: Graph, site: LayerContext) -> Sequence[str]:
    return [site.x] * len(site.top_shapes)


@converts("Parameter")
def _parameter(g: Graph, site: LayerContext) -> str:
    return g.value(site.weights[0])


@converts("DummyData")
def _dummy_data(g: Graph, site: LayerContext) -> Sequence[str]:
    if not all(blob.filler.is_constant for blob in site.layer.inputs):
        raise Inconvertible("its filler draws random numbers")
    return [g.filled(np.array(x.shape, np.int64), x.filler.spec.value) for x in site.layer.inputs]


@converts("Flatten")
def _flatten(g: Graph, site: LayerContext) -> str:
    param = site.spec.flatten_param
    start, stop = param.axis % site.rank, param.end_axis % site.rank + 1
    return g.reshape(site.x, [0] * start, [-1], g.sizes(site.x, stop) if stop < site.rank else [])


@converts("Reshape")
def _reshape(g: Graph, site: LayerContext) -> str:
    param = site.spec.reshape_param
    start = param.axis if param.axis >= 0 else site.rank + 1 + param.axis
    stop = site.rank if param.num_axes == -1 else start + param.num_axes
    rest = g.sizes(site.x, stop) if stop < site.rank else []
    return g.reshape(site.x, [0] * start, list(param.shape.dim), rest)


@converts("Permute")
def _permute(g: Graph, site: LayerContext) -> str:
    order = list(dict.fromkeys([*site.spec.permute_param.order, *range(site.rank)]))
    return g.add("Transpose", site.x, perm=order)


@converts("Concat")
def _concat(g: Graph, site: LayerContext) -> str:
    param = site.spec.concat_param
    return g.join(
        *site.bottoms, axis=param.concat_dim if param.HasField("concat_dim") else param.axis
    )


@converts("Slice")
def _slice(g: Graph, site: LayerContext) -> Sequence[str]:
    param = site.spec.slice_param
    axis = param.slice_dim if param.HasField("slice_dim") else param.axis
    if not param.slice_point:
        return g.add_many(len(site.top_shapes), "Split", site.x, axis=axis)
    return [g.cut(site.x, axis, *ends) for ends in pairwise([0, *param.slice_point, END])]


@converts("Crop")
def _crop(g: Graph, site: LayerContext) -> str:
    axes = list(range(site.spec.crop_param.axis % site.rank, site.rank))
    starts = site.layer.offsets(len(axes))
    stops = g.add("Add", g.sizes(site.bottoms[1], axes[0], site.rank), starts)
    return g.add("Slice", site.x, starts, stops, axes)


@converts("CropCenter")
def _crop_center(g: Graph, site: LayerContext) -> str:
    cuts = list(site.spec.crop_center_param.crop_size)
    return g.add("Slice", site.x, cuts, [-cut or END for cut in cuts])


@converts("Tile")
def _tile(g: Graph, site: LayerContext) -> str:
    param = site.spec.tile_param
    return g.add(
        "Tile", site.x, np.where(np.arange(site.rank) == param.axis % site.rank, param.tiles, 1)
    )


@converts("ShuffleChannel")
def _shuffle_channel(g: Graph, site: LayerContext) -> str:
    groups = site.spec.shuffle_channel_param.group
    parts = g.reshape(site.x, [0, groups, site.shapes[0][1] // groups, -1])
    return g.reshape(g.add("Transpose", parts, perm=[0, 2, 1, 3]), g.sizes(site.x))


@converts("Reorg")
def _reorg(g: Graph, site: LayerContext) -> str:
    moves, g.fixes_size = site.layer.moves(site.shapes[0]), True
    moved = g.add("Transpose", g.reshape(site.x, [0, *moves.split[1:]]), perm=moves.order)
    return g.reshape(moved, [0, *moves.result[1:]])


@converts("BatchReindex")
def _batch_reindex(g: Graph, site: LayerContext) -> str:
    return g.add("Gather", site.x, g.to_int(site.bottoms[1]))


@converts("Filter")
def _filter(g: Graph, site: LayerContext) -> Sequence[str]:
    chosen = g.add("Cast", g.reshape(site.bottoms[-1], [-1]), to=BOOL)
    return [g.add("Compress", x, chosen, axis=0) for x in site.bottoms[:-1]]


@converts("ArgMax")
def _arg_max(g: Graph, site: LayerContext) -> str:
    param, is_along = site.spec.argmax_param, site.spec.argmax_param.HasField("axis")
    x, axis = (site.x, param.axis % site.rank) if is_along else (g.reshape(site.x, [0, 1, -1]), 2)
    # Of equals, ONNX takes the first and Caffe the last.
    backwards = g.add("Slice", x, [-1], [-END], [axis], [-1])
    values, places = g.add_many(2, "TopK", backwards, [param.top_k], axis=axis)
    places = g.real(g.add("Sub", g.add("Sub", g.sizes(x, axis, axis + 1), 1), places))
    if is_along:
        return values if param.out_max_val else places
    y = g.join(places, values, axis=1) if param.out_max_val else places
    return g.widened(y, 0, 3, max(site.rank - 3, 0))
