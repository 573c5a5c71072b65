"""Decides which true box each prior box has to find, and which priors count toward the loss."""

from math import inf

import numpy as np

from ....protos import caffe_pb2 as pb
from ...detection.boxes import Array, best_first, decode, encode, non_max_suppression, overlaps
from .ground_truth import GroundTruth

Settings = pb.MultiBoxLossParameter

# What a prior without a match is to hard negative mining. A matched prior holds its class.
NEGATIVE = -1
TOO_CLOSE = -2  # It overlaps a true box by neg_overlap or more.
CROSSES_EDGE = -3
UNUSED = -4  # Its image has no true box.

_MIN_OVERLAP = 1e-6
_MIN_AREA = 1e-5


def match_boxes(param: Settings, boxes: Array, true_boxes: Array) -> Array:
    """For each of `boxes`, return the index of its true box, or the kind of negative that it is."""
    table = overlaps(true_boxes, boxes)
    table[table <= _MIN_OVERLAP] = 0
    crosses = np.empty(0, np.intp)
    if param.ignore_cross_boundary_bbox:
        crosses = np.flatnonzero(_is_outside(boxes).any(1))
        table[:, crosses] = 0
    most = table.max(0, initial=0)
    found = np.where(most < param.neg_overlap, NEGATIVE, TOO_CLOSE)
    found[crosses] = CROSSES_EDGE
    if param.match_type == param.PER_PREDICTION and len(true_boxes):
        close = np.flatnonzero((most >= param.overlap_threshold) & (most > 0))
        found[close] = table[:, close].argmax(0)

    # Each true box takes its best free box however poor that is, the best pair first.
    favourites, best = table.argmax(1), table.max(1)
    while best.any():
        taker = best.argmax()
        taken = favourites[taker]
        found[taken], best[taker], table[:, taken] = taker, 0, 0
        for rival in np.flatnonzero((favourites == taken) & (best > 0)):
            favourites[rival], best[rival] = table[rival].argmax(), table[rival].max()
    return found


def assign_targets(
    param: Settings,
    shape: tuple[int, ...],
    truth: GroundTruth,
    priors: Array,
    offsets: Array | None,
) -> tuple[Array, Array, Array]:
    """Return the class of each prior, whether each set of its offsets has a match, and its target.

    `shape` is (images, priors, sets), and `priors` is (2, priors, 4). The predicted `offsets` are
    needed only if `needs_offsets` says so.
    """
    classes = np.full(shape[:2], UNUSED, np.float32)
    is_matched, targets = np.zeros(shape, np.float32), np.zeros((*shape, 4), priors.dtype)
    for image in np.intersect1d(truth.images, np.arange(shape[0])).astype(int):
        own = truth.where(truth.images == image)
        # Predictions for separate classes are matched class by class.
        by_class = not (param.use_prior_for_matching or param.share_location)
        for group in np.unique(own.labels).astype(int) if by_class else [0]:
            wanted = own.where(own.labels == group) if by_class else own
            boxes = priors[0]
            if offsets is not None and not param.use_prior_for_matching:
                boxes = predicted_boxes(param, priors, offsets[image, :, group])
            found = match_boxes(param, boxes, wanted.boxes)
            hits = np.flatnonzero(found >= 0)
            labels = wanted.labels[found[hits]].astype(int)
            classes[image] = np.where(classes[image] < 0, found, classes[image])
            agnostic = param.background_label_id + 1
            classes[image, hits] = agnostic if param.map_object_to_agnostic else labels

            moves = encode(priors[0, hits], wanted.boxes[found[hits]], param.code_type)
            moves = moves if param.encode_variance_in_target else moves / priors[1, hits]
            places = image, hits, 0 if param.share_location else labels
            if offsets is not None and param.bp_inside:  # A side outside the image has no error.
                moves = np.where(_is_outside(boxes[hits]), offsets[places], moves)
            is_matched[places], targets[places] = 1, moves
    return classes, is_matched, targets


def needs_offsets(param: Settings) -> bool:
    return param.bp_inside or not param.use_prior_for_matching


def predicted_boxes(param: Settings, priors: Array, offsets: Array) -> Array:
    moves = offsets if param.encode_variance_in_target else offsets * priors[1]
    return decode(priors[0], moves, param.code_type)


def suppresses(param: Settings) -> bool:
    """Return whether mining passes over boxes that overlap a harder one."""
    return param.HasField("nms_param") and param.nms_param.nms_threshold > 0


def mine(
    param: Settings,
    classes: Array,
    losses: Array,
    priors: Array | None = None,
    offsets: Array | None = None,
) -> list[Array]:
    """Return 1 for each prior that counts toward the loss, and otherwise 0.

    Suppression compares the `priors`, or the boxes that they become if `offsets` are given.
    """
    counted = np.zeros(classes.shape, np.float32)
    for image, kinds in enumerate(classes):
        if param.mining_type == param.MAX_NEGATIVE:
            counted[image] = kinds >= 0
            candidates = np.flatnonzero(kinds == NEGATIVE)
            wanted = int(min(counted[image].sum() * np.float32(param.neg_pos_ratio), len(kinds)))
        else:
            candidates, wanted = np.flatnonzero(kinds != UNUSED), param.sample_size
        if priors is None:
            hardest = candidates[best_first(losses[image, candidates], -inf, wanted)]
        else:
            nms = param.nms_param
            most = nms.top_k if nms.HasField("top_k") else -1
            hardest = candidates[best_first(losses[image, candidates], -inf, most)]
            boxes = priors[0]
            if offsets is not None:
                boxes = predicted_boxes(param, priors, offsets[image, :, 0])
            sides = np.maximum(boxes[hardest, 2:] - boxes[hardest, :2], 0)
            hardest = hardest[sides.prod(1) >= _MIN_AREA]
            hardest = hardest[non_max_suppression(boxes[hardest], nms.nms_threshold, most=wanted)]
        counted[image, hardest] = kinds[hardest] != CROSSES_EDGE
    return [counted]


def _is_outside(boxes: Array) -> Array:
    return np.asarray((boxes < 0) | (boxes > 1))
