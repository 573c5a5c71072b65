"""A case or more for each layer of a fork, and trained models in files."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from cupresso.engine.net.weights import stored_layers
from cupresso.formats.models.weights import write_weights
from cupresso.protos.prototxt import parse_net

from support.nets import build_net, input_layers, layer, normal


@dataclass
class Case:
    kind: str
    settings: str
    inputs: dict
    tops: str = "y"
    skip: tuple = ()  # what has no gradient
    in_opencv: bool = True  # whether OpenCV 4 reads it, and means the same by it
    differentiable: bool = True
    name: str = field(init=False)

    def __post_init__(self):
        self.text = layer(self.kind, self.settings, " ".join(self.inputs), self.tops)
        self.name = f"{self.kind} {self.settings.partition('{')[2][:-1].strip()}"[:70]


def uniform(*shape, seed=0):
    return np.random.RandomState(seed).random_sample(shape).astype(np.float32)


def _priors(count, side=1.0):
    centres, halves = uniform(count, 2) * side, (uniform(count, 2, seed=1) * 0.2 + 0.05) * side
    variances = np.broadcast_to([0.1, 0.1, 0.2, 0.2], (count, 4))
    boxes = np.hstack([centres - halves, centres + halves])
    return np.stack([boxes, variances]).reshape(1, 2, -1).astype(np.float32)


def _detection(settings, sets=1, side=1.0, images=2, **options):
    inputs = {"offsets": normal(images, 300 * 4 * sets), "scores": uniform(images, 300 * 3)}
    inputs["priors"] = _priors(300, side)[:, : 1 if "variance_encoded" in settings else 2]
    for needed in ("share_location: true", "background_label_id: 0"):  # by OpenCV
        settings += f" {needed}" * (needed.split()[0] not in settings)
    settings = f"detection_output_param {{ {settings} num_classes: 3 }}"
    return Case("DetectionOutput", settings, inputs, differentiable=False, **options)


def _prior_box(settings, **options):
    inputs = {"x": normal(2, 3, 3, 4), "image": normal(2, 3, 30, 48)}
    return Case(
        "PriorBox", f"prior_box_param {{ {settings} }}", inputs, differentiable=False, **options
    )


X = {"x": normal(2, 8, 4, 6)}
REGIONS = np.array(
    [[0, 0, 0, 47, 31], [1, 9.5, 3, 30, 20], [1, 40, 20, 90, 22], [0, 5, 5, 5, 5]], np.float32
)
_NMS = "nms_param { nms_threshold: 0.4 top_k: 280 } confidence_threshold: 0.05"
_VARIANCES = "variance: [0.1, 0.1, 0.2, 0.2]"
_STATISTICS = tuple(("layer", index) for index in range(3))
_SHIFTS = np.random.RandomState(0).randint(0, 2, (2, 2, 8, 4, 6))
_PLACES = (2 * np.arange(4)[:, None] + _SHIFTS[0]) * 12 + 2 * np.arange(6) + _SHIFTS[1]
_PROPOSED = {"scores": uniform(1, 8, 6, 7), "offsets": normal(1, 16, 6, 7) / 4}
_PROPOSED["facts"] = np.array([[90, 100, 1]], np.float32)
_ANCHORS = "ratio: [0.5, 2] scale: [1, 2] pre_nms_topn: 150 post_nms_topn: 40 nms_thresh: 0.5"

_REGIONS = {**X, "regions": REGIONS}
_GRID = "pooled_h: 2 pooled_w: 3 spatial_scale: 0.125"
_LABELLED = {"x": normal(6, 5), "label": np.array([0, 4, 2, 2, 1, 2], np.float32)}
_FIXED = "loss_param { normalization: PRE_FIXED pre_fixed_normalizer: 7 }"
MINED = {"regions": np.outer([0, 1, 0, 0, 1, 0], [1, 0, 0, 0, 0]), "losses": uniform(6)}
MINED |= {"label": _LABELLED["label"], "weights": normal(6, 8)}


def _beyond_opencv(kind, settings, inputs, tops="y", skip=(), **options):
    """Labels and regions get no gradient."""
    return Case(kind, settings, inputs, tops, ("label", "regions", *skip), False, **options)


_FACES_AND_REGIONS = [
    _beyond_opencv("ROIAlign", f"roi_align_param {{ {_GRID} sampling_ratio: 2 }}", _REGIONS),
    _beyond_opencv("ROIAlign", f"roi_align_param {{ {_GRID} aligned: true }}", _REGIONS),
    _beyond_opencv("ROIGridAlign", f"roi_pooling_param {{ pad_ratio: 0.1 {_GRID} }}", _REGIONS),
    _beyond_opencv("ROIPooling", f"roi_pooling_param {{ pad_ratio: 0.2 {_GRID} }}", _REGIONS),
    _beyond_opencv("SoftmaxWithLossOHEM", _FIXED, _LABELLED, "y z"),
    _beyond_opencv(
        "SmoothL1LossOHEM", _FIXED, {name: normal(3, 8, seed=name) for name in "abw"}, skip="w"
    ),
    _beyond_opencv(
        "BoxAnnotatorOHEM",
        "box_annotator_ohem_param { roi_per_img: 2 }",
        MINED,
        "y z",
        differentiable=False,
    ),
    _beyond_opencv("MaskResize", "mask_resize_param { output_height: 13 output_width: 4 }", X),
    _beyond_opencv("MaskResize", "mask_resize_param { factor_height: 0.5 factor_width: 2 }", X),
    _beyond_opencv("ChannelScale", "", {"x": normal(2, 3), "norms": normal(2, 1, 1, 1)}),
    _beyond_opencv("Flip", "flip_param { flip_height: true }", X),
    _beyond_opencv("ChannelNormalize", "normalize_param { bp_norm: true }", X, "y z"),
    _beyond_opencv(
        "ChannelNormalize", 'normalize_param { normalize_type: "L1" }', {"x": normal(3, 5)}
    ),
    _beyond_opencv("LabelSpecificAdd", "label_specific_add_param { bias: -0.35 }", _LABELLED),
    # What the solver gets for the parameters of these is not their gradient.
    *(
        _beyond_opencv(kind, settings, inputs, skip=[("layer", 0)])
        for kind, settings, inputs in [
            ("CenterLoss", "center_loss_param { num_output: 5 }", _LABELLED),
            ("MarginInnerProduct", "margin_inner_product_param { num_output: 5 }", _LABELLED),
            ("InnerProduct", "inner_product_param { num_output: 3 normalize: true }", X),
        ]
    ),
]


def _text_recognition():
    """The losses have one sequence, since for more their gradient is that of the sum."""
    steps, starts = {"x": normal(5, 2, 3)}, np.float32([[0, 0], [1, 1], [1, 0], [1, 1], [1, 1]])
    rows = {"x": normal(6, 1, 4), "labels": np.float32([[2, 2, 0, 1]])}
    columns = {"x": normal(5, 1, 4), "on": starts[:, :1], "labels": np.float32([[2], [0], [-1]])}
    flat = {"x": normal(10, 3), "on": starts.reshape(10, 1)}
    dense = "numTransition: 2 growthRate: 3"
    statistics = tuple(("layer", n) for n in (*range(6, 10), *range(16, 21)))
    own = partial(Case, in_opencv=False)
    report = partial(own, differentiable=False)
    return [
        own("CtcLoss", "ctc_loss_param { blank_label: 0 }", rows, skip=("labels",)),
        own("WarpCTCLoss", "ctc_loss_param { blank_index: 2 }", rows, skip=("labels",)),
        own("CTCLoss", "", columns, skip=("on", "labels")),
        own("Lstm", "lstm_param { num_output: 4 }", steps),
        own("Lstm", "lstm_param { num_output: 4 batch_size: 2 }", flat, skip=("on",)),
        own("Reverse", "reverse_param { axis: 1 }", steps),
        own("ReverseTime", "", {**steps, "n": np.float32([5, 3])}, skip=("n",)),
        own("DenseBlock", f"denseblock_param {{ {dense} }}", X, skip=(*statistics, ("layer", 10))),
        own(
            "DenseBlock",
            f"denseblock_param {{ use_BC: true use_dropout: true dropout_amount: 0.2 {dense} }}",
            X,
            skip=statistics,
        ),
        report("CTCGreedyDecoder", "", {"x": normal(9, 4, 3)}),
        report(
            "CTCGreedyDecoder",
            "ctc_decoder_param { blank_index: 1 }",
            {**steps, "on": starts},
            "y cost",
        ),
        report("LabelsequenceAccuracy", "", {"x": normal(1, 6, 4), "labels": rows["labels"]}),
        report(
            "ContinuationIndicator",
            "continuation_indicator_param { time_step: 3 batch_size: 2 }",
            {},
        ),
    ]


_SIZES = "biases: [1, 2, 2.5, 1.5, 4, 3, 0.5, 1] num_box: 2 num_classes: 3"
_YOLO3 = f"{_SIZES} mask: [2, 3, 1, 0] anchors_scale: [2, 1] confidence_threshold: 0.15"
SSD_SETTINGS = f"num_classes: 3 code_type: CENTER_SIZE keep_top_k: 50 {_NMS}"
REFINED = _detection("").inputs | {"objectness": uniform(2, 600), "moves": normal(2, 1200, seed=1)}
YOLO_CASES = [
    _beyond_opencv(
        kind,
        f"{block}_detection_output_param {{ {settings} }}",
        {"x": normal(2, channels, 3, 4), "finer": normal(2, channels, 6, 8)},
        differentiable=False,
    )
    for kind, block, settings, channels in [
        ("YoloDetectionOutput", "yolo", f"confidence_threshold: 0.15 {_SIZES}", 16),
        ("Yolov3DetectionOutput", "yolov3", _YOLO3, 16),
        ("Yolov3DetectionOutput", "yolov3", f"gaussian_box: true {_YOLO3}", 24),
    ]
]
_CONVERTED = [
    *YOLO_CASES,
    _beyond_opencv("DarknetPooling", "", X),
    _beyond_opencv("UpsampleTo", "upsample_param { height: 7 width: 9 mode: NEAREST }", X),
    _beyond_opencv("UpsampleTo", "upsample_param { mode: BILINEAR scale_h: 2 scale_w: 3 }", X),
    _beyond_opencv(
        "RefineDetectionOutput",
        f"detection_output_param {{ objectness_score: 0.4 {SSD_SETTINGS} }}",
        REFINED,
        differentiable=False,
    ),
]

_FIELDS = "field_w: [20, 40] field_h: [28, 36] downsample_rate: [8, 16]"
_MOVES = "bbox_reg_param { bbox_mean: [0.1, 0, -0.2, 0] bbox_std: [0.2, 0.3, 0.5, 0.4] }"
BOX_OUTPUT_CASES = [
    _beyond_opencv(
        "BoxOutput",
        f"box_output_param {{ {settings} {_FIELDS} }} {moves}",
        # Rounding gives equal scores.
        {"x": normal(2, 7, 6, 8).round(1), "coarser": normal(2, 7, 3, 4).round(1)},
        "y z",
        differentiable=False,
    )
    for settings, moves in [
        ("fg_thr: 0", ""),
        ("max_nms_num: 12 iou_thr: 0.3 field_whr: 1.5 field_xyr: 4 min_size: 22", _MOVES),
        ("max_post_nms_num: 5 fg_thr: -5", _MOVES),
        ("fg_thr: 50", ""),
    ]
]

CASES = [
    *BOX_OUTPUT_CASES,
    _beyond_opencv("Insanity", "insanity_param { lb: 3 ub: 8 }", X),
    *_text_recognition(),
    *_CONVERTED,
    *_FACES_AND_REGIONS,
    _prior_box(f"min_size: 9 max_size: 20 aspect_ratio: [2, 3, 0.5, 1] clip: false {_VARIANCES}"),
    _prior_box("min_size: [8, 40] aspect_ratio: 2 flip: false step: 11 offset: 0.2 variance: 0.3"),
    _prior_box("min_size: 9 step_h: 8 step_w: 12 offset_h: [0.5, 1] offset_w: [0, 0] variance: 1"),
    _prior_box("denser_prior_boxes: true min_size: 9 aspect_ratio: 3", in_opencv=False),
    _prior_box("densify: true min_size: [32, 64, 128] clip: false", in_opencv=False),
    _prior_box(f"width: [5, 9] height: [7, 3] clip: false {_VARIANCES}"),
    _detection(f"code_type: CENTER_SIZE keep_top_k: 400 {_NMS}"),
    _detection(f"code_type: CENTER_SIZE keep_top_k: 20 background_label_id: 2 {_NMS}"),
    _detection(f"code_type: CORNER keep_top_k: 30 clip: true {_NMS}", images=1),
    _detection(f"code_type: CORNER_SIZE keep_top_k: 30 {_NMS}", in_opencv=False),
    _detection(f"share_location: false code_type: CENTER_SIZE keep_top_k: 50 {_NMS}", sets=3),
    _detection(f"normalized_bbox: false code_type: CENTER_SIZE keep_top_k: 50 {_NMS}", side=50),
    _detection(f"variance_encoded_in_target: true code_type: CENTER_SIZE keep_top_k: 50 {_NMS}"),
    _detection(f"keep_top_k: 5 code_type: CORNER {_NMS.replace('0.05', '2')}"),
    Case("Proposal", f"proposal_param {{ {_ANCHORS} }}", _PROPOSED, "y z", differentiable=False),
    Case("Normalize", "norm_param { across_spatial: false channel_shared: false }", X),
    Case("Normalize", "norm_param { eps: 5 channel_shared: false }", X, in_opencv=False),
    Case("Normalize", "norm_param { channel_shared: true }", X, in_opencv=False),
    Case("Normalize", "", X),
    Case("NormalizeBBox", "normalize_bbox_param { across_spatial: false }", X, in_opencv=False),
    Case(
        "ROIPooling",
        "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.125 }",
        {**X, "regions": REGIONS},
        skip=("regions",),
    ),
    Case(
        "PSROIPooling",
        "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 0.125 }",
        {**X, "regions": REGIONS},
        skip=("regions",),
    ),
    Case("Upsample", "upsample_param { scale: 3 }", X, in_opencv=False),
    Case(
        "Upsample",
        "upsample_param { scale: 2 }",
        {**X, "places": _PLACES},
        skip=("places",),
        in_opencv=False,
    ),
    Case("BN", "bn_param { bn_mode: INFERENCE }", X, in_opencv=False),
    Case("BN", "bn_param { bn_mode: LEARN }", X, "y mean variance", in_opencv=False),
    Case("SeLu", "", X, in_opencv=False),
    Case("SeLuDropout", "", X, in_opencv=False),
    Case("BalancedSigmoidLoss", "", {**X, "edges": _SHIFTS[0]}, skip=("edges",), in_opencv=False),
    Case("Interp", "interp_param { zoom_factor: 3 }", X, in_opencv=False),
    Case("Interp", "interp_param { height: 7 width: 4 }", X),
    Case("Interp", "interp_param { shrink_factor: 2 pad_beg: -1 }", X, in_opencv=False),
    Case("Interp", "", {**X, "model": normal(1, 1, 5, 9)}, skip=("model",), in_opencv=False),
    Case("ReLU6", "", {"x": 5 * normal(2, 30)}),
    Case("Mish", "", {"x": 5 * normal(2, 30)}, in_opencv=False),
    Case("ReLU6", "relu6_param { negative_slope: 0.1 }", {"x": 5 * normal(2, 30)}, in_opencv=False),
    Case("ShuffleChannel", "shuffle_channel_param { group: 2 }", X),
    Case("Axpy", "", {"a": normal(2, 8), **X, "b": normal(2, 8, 4, 6, seed=1)}, in_opencv=False),
    Case("Tiling", "tiling_param { tile_dim: 2 }", X, in_opencv=False),
    Case("Reorg", "reorg_param { stride: 2 }", X),
    Case("Reorg", "reorg_param { reverse: true }", X, in_opencv=False),
    Case("CropCenter", "crop_center_param { crop_size: [0, 1, 0, 2] }", X, in_opencv=False),
    Case("ConvolutionDepthwise", "convolution_param { num_output: 8 kernel_size: 3 pad: 1 }", X),
    Case(
        "DepthwiseConvolution",
        "convolution_param { num_output: 16 group: 8 kernel_size: 3 }",
        X,
        in_opencv=False,
    ),
    Case("Pooling", "pooling_param { kernel_size: 3 stride: 2 ceil_mode: false }", X),
    Case("Dropout", "dropout_param { dropout_ratio: 0.2 scale_train: false }", X),
    Case("BatchNorm", "batch_norm_param { scale_bias: true }", X, skip=_STATISTICS),
    Case("Permute", "permute_param { order: [0, 2, 3, 1] }", X),
    Case(
        "SmoothL1Loss",
        "smooth_l1_loss_param { sigma: 1.5 }",
        {name: normal(3, 8, seed=name) for name in ("a", "b", "inside", "outside")},
        skip=("inside", "outside"),
        in_opencv=False,
    ),
]
FORK_LAYERS = sorted(
    {case.kind for case in CASES} - {"Pooling", "Dropout", "BatchNorm", "Permute", "InnerProduct"}
)


def save_model(text, inputs, stem="model"):
    """Writes a deploy net and random weights for it. Returns both paths."""
    text = input_layers({name: np.shape(x) for name, x in inputs.items()}) + text
    net, source = build_net(text, phase="TEST"), parse_net(text)
    Path(f"{stem}.prototxt").write_text(str(source.message), "utf-8")
    for each in net.layers:
        for index, blob in enumerate(each.blobs):
            values = normal(*blob.shape, seed=(each.name, index)) / 2
            is_positive = each.spec.type == "BatchNorm" and index in (1, 2)
            is_positive |= each.spec.type == "PSPNetBN" and index == 3
            is_positive |= each.spec.type == "DenseBlock" and not blob.lr_mult
            net.backend.write(blob.data, np.abs(values) + 0.5 if is_positive else values)
    layers = [replace(each, spec=None) for each in stored_layers(net)]
    write_weights(f"{stem}.caffemodel", "", layers, hdf5=False)
    return f"{stem}.prototxt", f"{stem}.caffemodel"
