"""Converters of the layers of SSD, Faster R-CNN and R-FCN."""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...protos import caffe_pb2 as pb
from .graph import BOOL, END, Graph, Inconvertible, LayerContext, converts

_LOWEST = float(np.finfo(np.float32).min)
_WINDOWS = (1, 2, 4, 8)
_FAR = 2.0**22  # from any real box, yet near enough for float32 to count in ones


@converts("PriorBox")
def _prior_box(g: Graph, ctx: LayerContext) -> str:
    priors = ctx.layer.priors
    grid, image = (g.real(g.add("Gather", g.sizes(x), [3, 2])) for x in ctx.bottoms)

    def unless_given(given: Sequence[float], otherwise: str) -> str:
        return g.add(
            "Add", g.add("Mul", otherwise, np.equal(given, 0) * 1.0), np.array(given, float)
        )

    extent = unless_given(priors.image, image)
    step = unless_given(priors.step, g.add("Div", extent, grid))
    cells = g.add(
        "Add", g.reshape(_cells(g, ctx.x), [-1, 1, 1, 2]), np.array(priors.offsets, float)
    )
    centres = g.add("Add", g.add("Mul", cells, step), np.array(priors.shifts, float)[:, None])
    halves = np.array(priors.sizes)[:, None] / 2
    corners = (g.add("Div", g.add(kind, centres, halves), extent) for kind in ("Sub", "Add"))
    boxes = g.join(*corners, axis=-1)
    boxes = g.add("Clip", boxes, 0.0, 1.0) if priors.clips else boxes
    variances = g.add("Expand", np.array(priors.variances), g.sizes(boxes))
    return g.reshape(g.join(boxes, variances), [1, 2, -1])


@converts("DetectionOutput", "RefineDetectionOutput")
def _detection_output(g: Graph, ctx: LayerContext) -> str:
    """Each class of each image is one entry in the batch of ONNX's NonMaxSuppression."""
    param, nms = ctx.spec.detection_output_param, ctx.spec.detection_output_param.nms_param
    if nms.eta < 1:
        raise Inconvertible("an eta below 1")
    if param.use_polygon:
        raise Inconvertible("use_polygon")
    classes, edge = param.num_classes, int(not param.normalized_bbox)
    boxes = _decoded(g, ctx)  # (images, 1 or classes, priors, 4)
    scores = g.add("Transpose", g.reshape(ctx.bottoms[1], [0, -1, classes]), perm=[0, 2, 1])
    if len(ctx.bottoms) == 5:
        objectness = g.reshape(g.cut(g.reshape(ctx.bottoms[3], [0, -1, 2]), 2, 1), [0, 1, -1])
        is_background = g.add("Less", objectness, param.objectness_score)
        scores = g.add("Where", is_background, np.eye(classes, 1), scores)
    is_object = np.arange(classes)[:, None] != param.background_label_id
    scores = g.add("Where", g.add("Cast", is_object, to=BOOL), scores, -inf)
    scores, indices = _best(g, scores, nms.top_k if nms.HasField("top_k") else -1, axis=2)
    spread = g.add("Expand", g.add("Unsqueeze", indices, [3]), [1, 1, 1, 4])
    boxes = g.add("GatherElements", g.add("Expand", boxes, [1, classes, 1, 1]), spread, axis=2)

    count = g.sizes(scores, 2)
    flat = g.reshape(boxes, [-1], count, [4]), g.reshape(scores, [-1, 1], count)
    least = param.confidence_threshold if param.HasField("confidence_threshold") else _LOWEST
    found = _suppress(g, *flat, edge, (END, nms.nms_threshold, least))
    entries = g.add("Gather", found, 0, axis=1)
    chosen = g.add("Add", g.add("Mul", entries, count), g.add("Gather", found, 2, axis=1))
    blank = g.filled(g.add("ReduceProd", g.sizes(scores)), -inf)
    left = g.add("ScatterElements", blank, chosen, g.add("Gather", g.reshape(scores, [-1]), chosen))
    best, indices = _best(g, g.reshape(left, g.sizes(scores, 0, 1), [-1]), param.keep_top_k, axis=1)
    images = g.add("Expand", g.add("Unsqueeze", _range(g, scores, 0), [1]), g.sizes(best))
    columns = [
        g.add("Unsqueeze", x, [2]) for x in (images, g.real(g.add("Div", indices, count)), best)
    ]
    boxes = g.add(
        "GatherND", g.reshape(boxes, [0, -1, 4]), g.add("Unsqueeze", indices, [2]), batch_dims=1
    )
    rows = g.reshape(g.join(*columns, boxes, axis=2), [-1, 7])
    rows = g.add("Compress", rows, g.add("Greater", g.reshape(best, [-1]), -inf), axis=0)
    return g.add("Unsqueeze", rows, [0, 1])


@converts("YoloDetectionOutput", "Yolov3DetectionOutput")
def _yolo_output(g: Graph, ctx: LayerContext) -> str:
    param = ctx.layer.param
    pairs = zip(ctx.bottoms, ctx.layer.anchors, strict=True)
    rows = g.join(*(_yolo_candidates(g, ctx, x, anchors) for x, anchors in pairs), axis=1)
    scores, indices = _best(g, g.add("Gather", rows, 1, axis=2), -1, axis=1)
    rows = g.add("GatherND", rows, g.add("Unsqueeze", indices, [2]), batch_dims=1)
    limits = END, param.nms_threshold, param.confidence_threshold
    found = _suppress(g, g.cut(rows, 2, 2), g.add("Unsqueeze", scores, [1]), 0, limits)
    rows = g.add("GatherND", rows, g.add("Gather", found, [0, 2], axis=1))
    return g.add("Unsqueeze", g.join(g.real(g.cut(found, 1, 0, 1)), rows, axis=1), [0, 1])


def _yolo_candidates(g: Graph, ctx: LayerContext, x: str, anchors: NDArray[Any]) -> str:
    """Return (images, boxes, 6): the likeliest class, the score and the corners of each box."""
    count, each = ctx.layer.box_values, ctx.shapes[0][1] // len(anchors)
    values = g.reshape(g.add("Transpose", x, perm=[0, 2, 3, 1]), [0, -1, len(anchors), each])
    box, logits = g.cut(values, 3, 0, count), g.cut(values, 3, count + 1)
    if ctx.spec.type == "YoloDetectionOutput":
        classes = g.add("Softmax", logits, axis=3)
    else:
        classes = g.add("Sigmoid", logits)
    objectness = g.add("Sigmoid", g.cut(values, 3, count, count + 1))
    scores = g.add("Mul", objectness, g.add("ReduceMax", classes, axes=[3]))
    if count == 8:
        doubts = g.add("Sigmoid", g.add("Gather", box, [1, 3, 5, 7], axis=3))
        scores = g.add("Mul", scores, g.affine(g.add("ReduceMean", doubts, axes=[3]), -1, 1))
        box = g.add("Gather", box, [0, 2, 4, 6], axis=3)
    centres = g.add(
        "Add", g.reshape(_cells(g, x), [-1, 1, 2]), g.add("Sigmoid", g.cut(box, 3, 0, 2))
    )
    halves = g.add("Mul", g.add("Exp", g.cut(box, 3, 2)), anchors / 2)
    corners = g.join(g.add("Sub", centres, halves), g.add("Add", centres, halves), axis=3)
    corners = g.add("Div", corners, g.real(g.add("Gather", g.sizes(x), [3, 2, 3, 2])))
    labels = g.affine(g.real(g.add("ArgMax", logits, axis=3)), 1, 1)
    return g.reshape(g.join(labels, scores, corners, axis=3), [0, -1, 6])


@converts("Proposal")
def _proposal(g: Graph, ctx: LayerContext) -> Sequence[str]:
    param, anchors = ctx.spec.proposal_param, ctx.layer.anchors
    scores, offsets = (g.add("Transpose", x, perm=[0, 2, 3, 1]) for x in ctx.bottoms[:2])
    scores, facts = (
        g.reshape(g.cut(scores, 3, len(anchors)), [-1]),
        g.reshape(ctx.bottoms[2], [-1]),
    )
    shifts = g.add("Tile", g.reshape(_cells(g, ctx.x), [-1, 1, 2]), [1, 1, 2])
    priors = g.reshape(g.add("Add", g.affine(shifts, param.feat_stride, 0), anchors), [-1, 4])
    boxes = _from_centres(g, priors, g.reshape(offsets, [-1, 4]), edge=1)
    limits = g.affine(g.add("Gather", facts, [1, 0, 1, 0]), 1, -1)
    boxes = g.add("Max", g.add("Min", boxes, limits), 0.0)
    if param.min_size:
        sides = g.add("ReduceMin", _sides(g, boxes, 1), axes=[1], keepdims=0)
        least = g.affine(g.cut(g.join(facts, [1.0]), 0, 2, 3), param.min_size, 0)
        scores = g.add("Where", g.add("Less", sides, least), -inf, scores)
    scores, indices = _best(g, scores, param.pre_nms_topn or -1, axis=0)
    boxes = g.add("Gather", boxes, indices)
    flat = g.reshape(boxes, [1, -1, 4]), g.reshape(scores, [1, 1, -1])
    found = _suppress(g, *flat, 1, (param.post_nms_topn, param.nms_thresh, _LOWEST))
    boxes, scores = (g.add("Gather", x, g.add("Gather", found, 2, axis=1)) for x in (boxes, scores))
    return [g.add("Pad", boxes, [0, 1, 0, 0]), g.add("Unsqueeze", scores, [1])][
        : len(ctx.top_shapes)
    ]


@converts("BoxOutput")
def _box_output(g: Graph, ctx: LayerContext) -> Sequence[str]:
    param = ctx.spec.box_output_param
    rows = g.join(*(_box_candidates(g, ctx, n) for n in range(len(ctx.bottoms))), axis=1)
    rows = g.add("Slice", rows, [-1], [-END], [1], [-1])
    scores, indices = _best(g, g.add("Gather", rows, 4, axis=2), param.max_nms_num or -1, axis=1)
    rows = g.add("GatherND", rows, g.add("Unsqueeze", indices, [2]), batch_dims=1)
    limits = param.max_post_nms_num or END, param.iou_thr, _LOWEST
    found = _suppress(g, g.cut(rows, 2, 0, 4), g.add("Unsqueeze", scores, [1]), 0, limits)
    rows = g.add("GatherND", rows, g.add("Gather", found, [0, 2], axis=1))
    rows = g.join(g.real(g.cut(found, 1, 0, 1)), rows, axis=1)
    count, tops = g.add("Max", g.sizes(rows, 0, 1), [1]), []
    for placeholder in ctx.layer.placeholders[: len(ctx.top_shapes)]:
        padded = g.join(g.cut(rows, 1, 0, placeholder.size), placeholder)
        tops.append(g.add("Unsqueeze", g.add("Slice", padded, [0], count, [0]), [2, 3]))
    return tops


def _box_candidates(g: Graph, ctx: LayerContext, index: int) -> str:
    """Return (images, cells, 5): the corners and the score at each cell of one bottom."""
    layer, param, x = ctx.layer, ctx.spec.box_output_param, ctx.bottoms[index]
    field, rate = layer.fields[index], param.downsample_rate[index]
    cells = g.reshape(g.add("Transpose", x, perm=[0, 2, 3, 1]), [0, -1, ctx.shapes[index][1]])
    moves = g.add("Add", g.add("Mul", g.cut(cells, 2, -4), layer.deviations), layer.means)
    moves = g.add("Max", g.add("Min", moves, layer.limits), -layer.limits)
    places = g.affine(g.reshape(_cells(g, x), [-1, 2]), rate, rate / 2)
    centres = g.add("Add", g.add("Mul", g.cut(moves, 2, 0, 2), field), places)
    sizes = g.add("Mul", g.add("Exp", g.cut(moves, 2, 2)), field)
    starts = g.add("Relu", g.add("Sub", centres, g.affine(sizes, 0.5, 0)))
    image = g.affine(g.real(g.add("Gather", g.sizes(x), [3, 2])), rate, 0)
    sizes = g.add("Min", sizes, g.add("Sub", image, starts))
    best = g.add("ReduceMax", g.cut(cells, 2, 1, -4), axes=[2])
    scores = g.add("Sub", best, g.cut(cells, 2, 0, 1))
    is_small = g.add("Less", g.add("ReduceMin", sizes, axes=[2]), param.min_size)
    is_dropped = g.add("Or", is_small, g.add("Less", scores, param.fg_thr))
    scores = g.add("Where", is_dropped, -inf, scores)
    return g.join(starts, g.add("Add", starts, sizes), scores, axis=2)


def region_rows(g: Graph, ctx: LayerContext) -> str:
    """Return the second bottom as (R, 5)."""
    if prod(ctx.shapes[1][1:]) != 5:
        raise Inconvertible(f"the regions must be (R, 5), not {ctx.shapes[1]}")
    return g.reshape(ctx.bottoms[1], [-1, 5])


def padded_regions(g: Graph, ctx: LayerContext) -> str:
    """Return the second bottom as (R, 5), widened by the `pad_ratio` of roi_pooling_param."""
    regions = region_rows(g, ctx)
    if not (ratio := ctx.spec.roi_pooling_param.pad_ratio):
        return regions
    sizes = g.affine(g.add("Sub", g.cut(regions, 1, 3), g.cut(regions, 1, 1, 3)), 1, 1)
    outwards = ratio * np.array([[0.0, -1, 0, 1, 0], [0, 0, -1, 0, 1]])
    return g.add("Add", regions, g.add("MatMul", sizes, outwards))


@converts("ROIPooling")
def _roi_pooling(g: Graph, ctx: LayerContext) -> str:
    """OpenCV has no MaxRoiPool. So a bin takes the largest of a few windows that cover it, from a
    table of the maxima of all windows whose sides are in `_WINDOWS`."""
    regions, table = padded_regions(g, ctx), ctx.x
    scaled = g.affine(g.cut(regions, 1, 1), ctx.spec.roi_pooling_param.spatial_scale, 0)
    corners, indices = _rounded(g, scaled), g.reshape(g.cut(regions, 1, 0, 1), [-1, 1, 1, 1, 1])
    indices, is_empty = g.to_int(indices), []
    for axis in (2, 3):
        kernels = [(side, 1) if axis == 2 else (1, side) for side in _WINDOWS[1:]]
        maxima = [
            g.add("MaxPool", table, kernel_shape=(h, w), pads=(0, 0, h - 1, w - 1))
            for h, w in kernels
        ]
        table = g.join(table, *maxima, axis=axis)
        starts, lengths = _bin_extents(g, ctx, corners, axis)
        windows = _covering_windows(g, starts, lengths, g.real(g.sizes(ctx.x, axis, axis + 1)))
        # The axes are (regions, rows of bins, columns of bins, windows down, windows across).
        others = [2, 4] if axis == 2 else [1, 3]
        indices = g.add("Mul", indices, g.sizes(table, axis, axis + 1))
        indices = g.add("Add", indices, g.add("Unsqueeze", windows, others))
        is_empty.append(g.add("Unsqueeze", g.add("Less", lengths, 1.0), others[:1]))
    rows = g.reshape(g.add("Transpose", table, perm=[0, 2, 3, 1]), [-1], g.sizes(table, 1, 2))
    y = g.add("ReduceMax", g.add("Gather", rows, indices), axes=[3, 4], keepdims=0)
    return g.add("Transpose", g.add("Where", g.add("Or", *is_empty), 0.0, y), perm=[0, 3, 1, 2])


def _bin_extents(g: Graph, ctx: LayerContext, corners: str, axis: int) -> tuple[str, str]:
    """Return where each bin starts on an axis of the map, and its length: (regions, bins, 1)."""
    count, side = ctx.layer.grid[axis - 2], g.real(g.sizes(ctx.x, axis, axis + 1))
    first, last = (
        g.add("Unsqueeze", g.cut(corners, 1, place, place + 1), [2])
        for place in (3 - axis, 5 - axis)
    )
    step = g.add("Div", g.add("Max", g.affine(g.add("Sub", last, first), 1, 1), 1.0), float(count))

    def edges(rounding: str, offset: int) -> str:
        marks = g.add(rounding, g.add("Mul", step, np.arange(count * 1.0)[:, None] + offset))
        return g.add("Min", g.add("Max", g.add("Add", marks, first), 0.0), side)

    starts = edges("Floor", 0)
    return starts, g.add("Sub", edges("Ceil", 1), starts)


def _covering_windows(g: Graph, starts: str, lengths: str, side: str) -> str:
    """Return the places in the table of the windows that cover each bin: (regions, bins, windows).

    A bin uses the longest windows that fit into it, and its last ones overlap.
    """
    fits = g.real(g.add("GreaterOrEqual", lengths, np.array(_WINDOWS[1:], float)))
    level = g.add("ReduceSum", fits, [2])
    window = g.add("Gather", np.array(_WINDOWS, float), g.to_int(level))
    needed = g.join(g.reshape(g.add("Ceil", g.add("Div", lengths, window)), [-1]), [1.0])
    steps = g.real(g.add("Range", 0, g.to_int(g.add("ReduceMax", needed, keepdims=0)), 1))
    offsets = g.add("Min", g.add("Mul", steps, window), g.add("Sub", lengths, window))
    inside = g.add("Max", g.add("Add", starts, offsets), 0.0)
    return g.to_int(g.add("Add", inside, g.add("Mul", level, side)))


def _rounded(g: Graph, x: str) -> str:
    """Halves go away from zero, as in C."""
    return g.add("Mul", g.add("Sign", x), g.add("Floor", g.affine(g.add("Abs", x), 1, 0.5)))


@converts("PSROIPooling")
def _psroi_pooling(g: Graph, ctx: LayerContext) -> str:
    """Compute each bin's mean as an Einsum with a weight vector for each axis and the image."""
    param, regions = ctx.spec.psroi_pooling_param, g.reshape(region_rows(g, ctx), [-1, 1, 5])
    side, corners = param.group_size, g.cut(regions, 2, 1)
    corners = g.add("Add", _rounded(g, corners), [0.0, 0, 1, 1])
    corners = g.affine(corners, param.spatial_scale, 0)
    bins = g.add("Div", g.add("Max", _sides(g, corners, 0), 0.1), float(side))
    marks = g.add(
        "Add", g.add("Mul", bins, np.arange(side + 1.0)[:, None]), g.cut(corners, 2, 0, 2)
    )
    starts, stops = g.add("Floor", g.cut(marks, 1, 0, side)), g.add("Ceil", g.cut(marks, 1, 1))
    weights = []
    for place, axis in ((0, 3), (1, 2)):
        pixels, (start, stop) = (
            _range(g, ctx.x, axis),
            (g.cut(x, 2, place, place + 1) for x in (starts, stops)),
        )
        inside = g.real(
            g.add("And", g.add("GreaterOrEqual", pixels, start), g.add("Less", pixels, stop))
        )
        weights.append(g.add("Div", inside, g.add("Max", g.add("ReduceSum", inside, [2]), 1.0)))
    images = g.add(
        "Equal",
        g.to_int(g.reshape(g.cut(regions, 2, 0, 1), [-1, 1])),
        g.to_int(_range(g, ctx.x, 0)),
    )
    maps = g.reshape(ctx.x, [0, -1, side, side], g.sizes(ctx.x, 2))
    return g.add("Einsum", maps, *weights, g.real(images), equation="ndijhw,rjw,rih,rn->rdij")


def _decoded(g: Graph, ctx: LayerContext) -> str:
    param, codes = ctx.spec.detection_output_param, pb.PriorBoxParameter
    edge, both = int(not param.normalized_bbox), g.cut(ctx.bottoms[2], 0, 0, 1)
    priors, variances = (g.reshape(g.cut(both, 1, n, n + 1), [-1, 4]) for n in (0, 1))
    boxes, is_centred = priors, param.code_type == codes.CENTER_SIZE
    for offsets in (*ctx.bottoms[4:], ctx.x):  # RefineDet's first stage moves the priors.
        moves = g.reshape(offsets, [0, -1, 1 if param.share_location else param.num_classes, 4])
        moves = g.add("Transpose", moves, perm=[0, 2, 1, 3])
        moves = moves if param.variance_encoded_in_target else g.add("Mul", moves, variances)
        if param.code_type == codes.CORNER_SIZE:
            moves = g.add("Mul", moves, g.join(*[_sides(g, boxes, edge)] * 2, axis=-1))
        boxes = _from_centres(g, boxes, moves, edge) if is_centred else g.add("Add", boxes, moves)
    if not param.clip:
        return boxes
    sides = g.real(g.add("Gather", g.sizes(ctx.bottoms[-1]), [3, 2, 3, 2])) if edge else 2.0
    return g.add("Max", g.add("Min", boxes, g.add("Sub", sides, 1.0)), 0.0)


def _sides(g: Graph, boxes: str, edge: int) -> str:
    return g.affine(g.add("Sub", g.cut(boxes, -1, 2), g.cut(boxes, -1, 0, 2)), 1, edge)


def _from_centres(g: Graph, priors: str, moves: str, edge: int) -> str:
    sides, shifts = _sides(g, priors, edge), g.affine(g.cut(moves, -1, 0, 2), 1, 0.5)
    centres = g.add("Add", g.cut(priors, -1, 0, 2), g.add("Mul", sides, shifts))
    halves = g.affine(g.add("Mul", sides, g.add("Exp", g.cut(moves, -1, 2))), 0.5, 0)
    return g.join(g.add("Sub", centres, halves), g.add("Add", centres, halves), axis=-1)


def _best(g: Graph, scores: str, most: int, axis: int) -> list[str]:
    count = g.add("Min", g.sizes(scores, axis, axis + 1), [most if most >= 0 else END])
    return g.add_many(2, "TopK", scores, count, axis=axis)


def _suppress(
    g: Graph, boxes: str, scores: str, edge: int, limits: tuple[int, float, float]
) -> str:
    """The scores must be sorted, best first.

    `limits` are the most survivors, the most overlap, and the score to exceed.
    """
    most, overlap, least = limits
    numbers = _range(g, scores, 2)
    # In Caffe a box with no area overlaps nothing. ONNX Runtime turns one round if its corners are
    # swapped, and in OpenCV two of them overlap fully, so each is put far away on its own.
    has_area = g.add("Greater", g.add("ReduceMin", _sides(g, boxes, edge), axes=[2]), 0.0)
    aside = g.add("Add", g.affine(g.add("Unsqueeze", numbers, [1]), 2, _FAR), [0.0, 0, 1, 1])
    boxes = g.add("Where", has_area, g.add("Add", boxes, [0.0, 0, edge, edge]), aside)
    # OpenCV takes no negative threshold, so ranks from 1 up stand in for the scores.
    ranks = g.add("Sub", g.real(g.sizes(scores, 2)), numbers)
    ranks = g.add("Where", g.add("Greater", scores, float(least)), ranks, 0.0)
    return g.add("NonMaxSuppression", boxes, ranks, [most], [overlap], [0.5])


def _range(g: Graph, x: str, axis: int) -> str:
    return g.real(g.add("Range", 0, g.add("Gather", g.sizes(x), axis), 1))


def _cells(g: Graph, x: str) -> str:
    """Return the x and y coordinates of each pixel, as (height, width, 2)."""
    shape = g.join(g.sizes(x, 2), [1])
    across, down = g.reshape(_range(g, x, 3), [-1, 1]), g.reshape(_range(g, x, 2), [-1, 1, 1])
    return g.join(g.add("Expand", across, shape), g.add("Expand", down, shape), axis=2)
