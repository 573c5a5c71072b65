"""Converters of the layers that forks add for faces, for regions and for Darknet's nets."""

import numpy as np

from ...layers.forks.rcnn.mask_resize import sampled_count
from .detection import padded_regions, region_rows
from .graph import END, Graph, Inconvertible, LayerContext, converts


@converts("Mish")
def _mish(g: Graph, ctx: LayerContext) -> str:
    return g.add("Mul", ctx.x, g.add("Tanh", g.add("Softplus", ctx.x)))


@converts("Insanity")
def _insanity(g: Graph, ctx: LayerContext) -> str:
    if ctx.layer.is_training:
        raise Inconvertible("phase: TRAIN draws random numbers")
    return g.add("LeakyRelu", ctx.x, alpha=ctx.layer.mean_slope)


@converts("DarknetPooling")
def _darknet_pooling(g: Graph, ctx: LayerContext) -> str:
    return g.add("MaxPool", ctx.x, kernel_shape=[2, 2], pads=[0, 0, 1, 1])


@converts("UpsampleTo")
def _upsample_to(g: Graph, ctx: LayerContext) -> str:
    param = ctx.spec.upsample_param
    if ctx.bottoms[1:]:
        sides = g.sizes(ctx.bottoms[1], 2)
    elif param.height and param.width:
        sides = g.value([param.height, param.width])
    else:
        sides = g.add("Mul", g.sizes(ctx.x, 2), [param.scale_h, param.scale_w])
    if param.mode == param.BILINEAR:
        settings = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    else:
        settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        settings["mode"] = "nearest"
    return g.add("Resize", ctx.x, "", "", g.join(g.sizes(ctx.x, 0, 2), sides), **settings)


@converts("MaskResize")
def _mask_resize(g: Graph, ctx: LayerContext) -> str:
    sides, g.fixes_size = ctx.top_shapes[0][2:], True
    settings = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    y = g.add("Resize", ctx.x, "", "", g.join(g.sizes(ctx.x, 0, 2), g.value(sides)), **settings)
    rows, columns = (
        np.arange(new) < sampled_count(old, new)
        for old, new in zip(ctx.shapes[0][2:], sides, strict=True)
    )
    if rows.all() and columns.all():
        return y
    return g.add("Mul", y, np.outer(rows, columns).astype(np.float32))


@converts("Flip")
def _flip(g: Graph, ctx: LayerContext) -> str:
    param, y = ctx.spec.flip_param, ctx.x
    for axis, is_flipped in ((2, param.flip_height), (3, param.flip_width)):
        if is_flipped:
            y = g.add("Slice", y, [-1], [-END], [axis], [-1])
    return y


@converts("ChannelNormalize")
def _channel_normalize(g: Graph, ctx: LayerContext) -> list[str]:
    x, is_l2 = g.widened(ctx.x, 0, ctx.rank, 4 - ctx.rank), ctx.layer.is_l2
    total = g.add("ReduceSumSquare" if is_l2 else "ReduceL1", x, axes=[1])
    total = g.affine(total, 1, ctx.layer.eps)
    norm = g.add("Sqrt", total) if is_l2 else total
    return [g.add("Div", x, norm), norm][: len(ctx.top_shapes)]


@converts("ChannelScale")
def _channel_scale(g: Graph, ctx: LayerContext) -> str:
    factors = g.reshape(ctx.bottoms[1], g.sizes(ctx.x, 0, 1), [1], g.sizes(ctx.x, 2))
    return g.add("Mul", ctx.x, factors)


@converts("LabelSpecificAdd")
def _label_specific_add(g: Graph, ctx: LayerContext) -> list[str]:
    if ctx.layer.is_training:
        raise Inconvertible("phase: TRAIN adds a margin")
    return [ctx.x, g.filled([1], 0)][: len(ctx.top_shapes)]


@converts("ROIAlign")
def _roi_align(g: Graph, ctx: LayerContext) -> str:
    param, regions = ctx.spec.roi_align_param, region_rows(g, ctx)
    corners = g.affine(g.cut(regions, 1, 1), param.spatial_scale, 0)
    y = _sampled(g, ctx, corners, max(param.sampling_ratio, 0), param.aligned)
    if param.sampling_ratio > 0 or not param.aligned:
        return y
    # A region with no area gets no samples, and so gives 0. OpenCV would take one.
    sides = g.add("Sub", g.cut(corners, 1, 2), g.cut(corners, 1, 0, 2))
    has_area = g.add("Greater", g.add("ReduceMin", sides, axes=[1]), 0.0)
    return g.add("Mul", y, g.add("Unsqueeze", g.real(has_area), [2, 3]))


@converts("ROIGridAlign")
def _roi_grid_align(g: Graph, ctx: LayerContext) -> str:
    """The corners of the bins are the centres of those of a region that is one bin larger."""
    param = ctx.spec.roi_pooling_param
    corners = g.affine(g.cut(padded_regions(g, ctx), 1, 1), param.spatial_scale, 0)
    starts, stops = g.cut(corners, 1, 0, 2), g.cut(corners, 1, 2)
    bins = g.add("Div", g.add("Sub", stops, starts), [float(param.pooled_w), param.pooled_h])
    half = g.affine(bins, 0.5, 0)
    larger = g.join(g.add("Sub", starts, half), g.add("Add", stops, half), axis=1)
    y = _sampled(g, ctx, larger, 1, is_aligned=True)
    # ONNX reads up to half a pixel beyond the map's edge, where this layer gives 0.
    for place, axis in ((0, 3), (1, 2)):
        start, step = (g.cut(x, 1, place, place + 1) for x in (starts, bins))
        points = g.add("Add", start, g.add("Mul", step, np.arange(ctx.layer.grid[axis - 2] * 1.0)))
        side = g.real(g.sizes(ctx.x, axis, axis + 1))
        inside = g.add(
            "And", g.add("GreaterOrEqual", points, 0.0), g.add("LessOrEqual", points, side)
        )
        counts = g.real(g.add("And", inside, g.add("Greater", step, 0.0)))
        y = g.add("Mul", y, g.add("Unsqueeze", counts, [1, 5 - axis]))
    return y


def _sampled(g: Graph, ctx: LayerContext, corners: str, samples: int, is_aligned: bool) -> str:
    images = g.to_int(g.reshape(g.cut(region_rows(g, ctx), 1, 0, 1), [-1]))
    return g.add(
        "RoiAlign",
        ctx.x,
        corners,
        images,
        output_height=ctx.layer.grid[0],
        output_width=ctx.layer.grid[1],
        sampling_ratio=samples,
        coordinate_transformation_mode="half_pixel" if is_aligned else "output_half_pixel",
    )
