"""Inputs for SSD's training layers. tests/recorded/ssd_fork.npz holds the fork's results on them.

Those results come from weiliu89/caffe, branch ssd, built for the CPU in float32.
"""

from pathlib import Path

import numpy as np

from support.nets import layer, normal

CLASSES, PRIORS = 4, 60
_NMS = "nms_param { nms_threshold: 0.3 top_k: 40 }"
_UNMINED = "mining_type: NONE"

# The settings in multibox_loss_param, and after a bar those beside it.
LOSS_CASES = [
    "code_type: CENTER_SIZE",
    "code_type: CORNER loc_loss_type: L2 loc_weight: 0.3",
    "code_type: CORNER_SIZE match_type: BIPARTITE neg_pos_ratio: 1.5 neg_overlap: 0.2",
    "overlap_threshold: 0.3 use_difficult_gt: false | loss_param { normalization: FULL }",
    "conf_loss_type: LOGISTIC | loss_param { normalize: false }",
    "background_label_id: 3 | loss_param { normalization: NONE } loss_weight: 2",
    "code_type: CENTER_SIZE use_prior_for_matching: false bp_inside: true",
    "bp_inside: true overlap_threshold: 0.2",
    "ignore_cross_boundary_bbox: true",
    "mining_type: HARD_EXAMPLE sample_size: 20 ignore_cross_boundary_bbox: true",
    f"mining_type: HARD_EXAMPLE sample_size: 9 code_type: CENTER_SIZE {_NMS}",
    f"use_prior_for_nms: true {_NMS}",
    _UNMINED,
    f"{_UNMINED} share_location: false",
    f"{_UNMINED} share_location: false use_prior_for_matching: false overlap_threshold: 0.3",
    f"{_UNMINED} map_object_to_agnostic: true",
    "code_type: CENTER_SIZE encode_variance_in_target: true",
]
EVALUATION_CASES = [
    "",
    "evaluate_difficult_gt: false overlap_threshold: 0.3",
    'name_size_file: "sizes.txt"',
    'name_size_file: "sizes.txt" '
    "resize_param { resize_mode: FIT_LARGE_SIZE_AND_PAD height: 30 width: 32 }",
]
SIZES = "a 20 24\nb 30 28\nc 12 12\n"
PRIOR_SETTINGS = "min_size: [8.9, 30.5] max_size: [16.7, 40] aspect_ratio: 2 variance: 0.2"


def recorded(name):
    with np.load(Path(__file__).parents[1] / "recorded" / "ssd_fork.npz") as results:
        return results[name]


def _boxes(count, seed):
    """Some of them cross the edge of the image."""
    random = np.random.RandomState(seed)
    centres, halves = random.uniform(0.2, 0.8, (count, 2)), random.uniform(0.12, 0.3, (count, 2))
    return np.hstack([centres - halves, centres + halves]).astype(np.float32)


def true_boxes(count=7, seed=0, first_label=1):
    """Boxes for images 0 and 2 of three. Every third is difficult."""
    numbers = np.arange(count)
    columns = [2 * (numbers >= count // 2), first_label + numbers % (CLASSES - 1), numbers]
    rows = np.column_stack([*columns, _boxes(count, seed).clip(0, 1), numbers % 3 == 1])
    return rows.astype(np.float32)[None, None]


def loss_case(case, seed=0):
    """Return the text and the inputs of a MultiBoxLoss layer."""
    settings, _, others = case.partition("|")
    classes = 2 if "agnostic" in settings else CLASSES
    sets = classes if "share_location: false" in settings else 1
    variances = np.tile(np.float32([0.1, 0.1, 0.2, 0.2]), PRIORS)
    inputs = {
        "offsets": normal(3, PRIORS * sets * 4, seed=seed) / 2,
        "scores": normal(3, PRIORS * classes, seed=seed + 1),
        "priors": np.stack([_boxes(PRIORS, seed + 100).ravel(), variances])[None],
        "label": true_boxes(seed=seed, first_label=int("background_label_id" not in settings)),
    }
    block = f"multibox_loss_param {{ num_classes: {classes} {settings} }} {others}"
    return layer("MultiBoxLoss", block, " ".join(inputs), "loss"), inputs


def evaluation_case(settings, seed=0):
    """Return a DetectionEvaluate layer, and detections that lie near the true boxes."""
    truth, random = true_boxes(10, seed), np.random.RandomState(seed)
    near = truth[0, 0, random.randint(10, size=80)]
    near[::9, 0], near[::7, 1] = 1, 2
    boxes = near[:, 3:7] + random.normal(0, 0.05, (80, 4))
    found = np.column_stack([near[:, :2], random.rand(80), boxes]).astype(np.float32)
    block = f"detection_evaluate_param {{ num_classes: {CLASSES} {settings} }}"
    inputs = {"found": found[None, None], "label": truth}
    return layer("DetectionEvaluate", block, "found label"), inputs
