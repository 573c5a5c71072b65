"""What random nets must exercise, read off the schema, and what each net does exercise.

A case is a layer's type, then perhaps a setting: "Pooling", "Pooling pad", "Pooling pool=AVE".
An enum or a bool has a case for each value. A number counts only if it is not the default.
"""

from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase

from cupresso.layers.core.registry import layer_types
from cupresso.protos import caffe_pb2 as pb

from support.forks import FORK_LAYERS
from support.new_layers import NEW_LAYER_CASES

LAYER_FIELDS = pb.LayerParameter.DESCRIPTOR.fields_by_name
_FIRST_OWN_NUMBER = 10000

# They read, write or call out, and compute nothing of their own.
DATA_LAYERS = {
    *("Data", "DummyData", "HDF5Data", "HDF5Output", "ImageData", "Input", "MemoryData"),
    *("Python", "WindowData"),
    *("DenseImageData", "ImageLabelmapData", "ImageSegData"),
    *("AnnotatedData", "TSNVideoData", "VideoData"),
}
# Caffe's backward pass reads what these overwrite when they follow, or are, in-place layers.
_NEED_THEIR_TOP = {"Sigmoid", "TanH", "Exp", "Softmax", "ELU", "LRN", "MVN", "Power"}
_NEED_THEIR_BOTTOM = {"AbsVal", "BNLL", "Log", "Power", "LRN", "Eltwise", "Convolution"}

ARRANGEMENTS = [
    *("phase TRAIN", "phase TEST", "forced backward", "backward as in training"),
    *("branch", "shared parameter", "loss weight on a blob that is read", "frozen parameter"),
    *("in place", "in place over a top that backward needs", "in place and needs its bottom"),
    *(f"bottom with {rank} axes" for rank in range(1, 6)),
    *(
        f"{kind} over {rank} axes"
        for kind in ("Convolution", "Deconvolution")
        for rank in (1, 2, 3)
    ),
    *(f"{kind} with 2 tops" for kind in ("Convolution", "Deconvolution", "Pooling", "Accuracy")),
    *(f"{kind} with 2 tops" for kind in ("InfogainLoss", "SoftmaxWithLoss")),
    *(f"{kind} with 2 bottoms" for kind in ("Scale", "Bias")),
    *(f"{kind} with 3 bottoms" for kind in ("Eltwise", "Concat", "InfogainLoss")),
    *(f"{kind} with a static input" for kind in ("LSTM", "RNN")),
    *("Dropout in TEST", "Dropout in TRAIN", "Accuracy with ties", "MAX pooling of a ReLU"),
]


@dataclass(frozen=True)
class Exemption:
    """Cases that Caffe 1.0 cannot judge, and a part of the identifiers of the tests that do."""

    pattern: str
    reason: str
    test: str

    def covers(self, case):
        """A type covers its settings too, but no longer type: "BN" leaves "BNLL" to Caffe."""
        return fnmatchcase(case, self.pattern) or fnmatchcase(case, f"{self.pattern} *")


_NEW = "Caffe 1.0 does not have it"
_RANDOM = "it draws random numbers, and not Caffe's"
# The layers of forks that test_forks.py does not judge, and the tests that do.
_TESTED_APART = {
    "BoxAnnotatorOHEM": "test_the_hardest_regions_of_each_image_are_kept[cpu",
    "BoxOutput": "test_box_output_agrees_with_a_plain_loop",
    "CTCGreedyDecoder": "test_labels_give_the_accuracy_by_edit_distance_and_by_whole_sequences[cpu",
    "ContinuationIndicator": "test_transpose_reverse_and_the_continuation_indicator",
    "DetectionEvaluate": "test_rows_and_precisions_are_the_forks",
    "Gather": "test_gather_passes_its_bottoms_on",
    "LabelsequenceAccuracy": "test_labelsequence_accuracy_takes_the_batch_first",
    "MultiBoxLoss": "test_the_multibox_loss_is_divided_as_loss_param_says",
    "RefineDetectionOutput": "test_refinedet_is_ssd_on_the_priors",
    "YoloDetectionOutput": "test_yolo_detections_agree_with_a_plain_loop",
    "Yolov3DetectionOutput": "test_yolo_detections_agree_with_a_plain_loop",
}
EXEMPTIONS = [
    *(Exemption(case.kind, _NEW, "test_new_layers.py") for case in NEW_LAYER_CASES),
    Exemption("Mask", _NEW, "test_padding_changes_no_result"),
    Exemption("RocketPooling", _NEW, "test_rocket_pooling_gives_each_statistic"),
    Exemption("HydraPooling", _NEW, "test_hydra_pooling_counts_the_largest"),
    Exemption("PSPNetBN", _NEW, "test_pspnets_bn_follows_its_formula"),
    Exemption("SegAccuracy", _NEW, "test_seg_accuracy_follows_the_confusion_matrix"),
    Exemption("Permute", _NEW, "test_permute_transposes"),
    *(
        Exemption(kind, _NEW, test)
        for kind, test in (dict.fromkeys(FORK_LAYERS, "test_forks.py") | _TESTED_APART).items()
    ),
    Exemption("Pooling round_mode=FLOOR", _NEW, "test_pooling_follows_its_definition[cpu"),
    Exemption(
        "Pooling pool=STOCHASTIC",
        "Caffe aborts on a CPU",
        "test_stochastic_pooling_weighs_each_value",
    ),
    Exemption("SPP pool=STOCHASTIC", "Caffe aborts on a CPU", "test_the_levels_follow_each_other"),
    Exemption("Dropout in TRAIN", _RANDOM, "test_dropout_zeroes_its"),
    Exemption("* *filler", _RANDOM, "test_each_filler_reaches"),
    Exemption(
        "Accuracy with ties",
        "Caffe 1.0 and master differ",
        "test_ties_and_nan_count_against",
    ),
    Exemption(
        "* engine=CUDNN",
        "Caffe aborts without cuDNN",
        "test_cudnn_computes_what_the_default_engine_does",
    ),
    Exemption(
        "SoftmaxWithLoss with 2 tops",
        "Caffe aborts on the number of loss weights",
        "test_a_second_top_holds_the_probabilities",
    ),
    Exemption(
        "InfogainLoss normalize=*",
        "Caffe refuses the old spelling here",
        "test_infogain_takes_the_old_spelling",
    ),
    Exemption(
        "any blobs",
        "they are loaded, not computed",
        "test_inline_blobs_beat_the_filler",
    ),
    Exemption(
        "any ??clude",
        "rules choose layers, and compute nothing",
        "test_conditions_of_a_rule_all_apply",
    ),
]


def every_case():
    cases = [*ARRANGEMENTS]
    general = [f for f in LAYER_FIELDS.values() if not f.name.endswith("_param")]
    cases += _cases_of("any", general) + _cases_of("param", pb.ParamSpec.DESCRIPTOR.fields)
    for kind, layer in layer_types().items():
        if kind not in DATA_LAYERS:
            cases.append(kind)
            for block in layer.settings:
                cases += _cases_of(kind, LAYER_FIELDS[block].message_type.fields)
    return cases


def required_cases():
    return [c for c in every_case() if not any(e.covers(c) for e in EXEMPTIONS)]


def cases_in(net):
    counts = Counter(_arrangements(net))
    for spec in net.layers:
        counts.update(cases_of_layer(spec))
    return counts


def cases_of_layer(spec):
    yield spec.type
    yield from _settings("any", spec)
    for entry in spec.param:
        yield from _settings("param", entry)
    for block in layer_types()[spec.type].settings:
        yield from _settings(spec.type, getattr(spec, block))


def _cases_of(owner, fields):
    return [
        f"{owner} {field.name}{value}"
        for field in fields
        if field.number < _FIRST_OWN_NUMBER
        for number, value in (_choices(field) or {0: ""}).items()
        if number < _FIRST_OWN_NUMBER
    ]


def _choices(field):
    if field.enum_type and field.name != "phase":
        return {value.number: f"={value.name}" for value in field.enum_type.values}
    is_switch = field.type == field.TYPE_BOOL and field.default_value != []
    return {False: "=false", True: "=true"} if is_switch else {}


def _settings(owner, message):
    given = {field.name for field, _ in message.ListFields()}
    for field in message.DESCRIPTOR.fields:
        value, is_given = getattr(message, field.name), field.name in given
        if choices := _choices(field):
            if field.default_value == []:  # A repeated enum has a case for each entry.
                yield from (f"{owner} {field.name}{choices[entry]}" for entry in value)
            elif is_given or not _default_depends(owner, field.name):
                yield f"{owner} {field.name}{choices[value]}"
        elif is_given and value not in (field.default_value, _NEUTRAL.get(field.name)):
            yield f"{owner} {field.name}"


def _default_depends(owner, name):
    """On the phase or on the layer, so that leaving it out does not mean the schema's default."""
    return name in ("use_global_stats", "normalize") or (
        name == "normalization" and owner == "SigmoidCrossEntropyLoss"
    )


_NEUTRAL = {"dilation": [1], "stride": [1], "pad": [0], "offset": [0], "loss_weight": [1]}


def _arrangements(net):
    yield f"phase {net.phase}"
    yield "forced backward" if net.force_backward else "backward as in training"
    readers = Counter(name for spec in net.twin_layers for name in spec.bottom)
    yield from ("branch" for count in readers.values() if count > 1)
    users = Counter(entry.name for spec in net.layers for entry in spec.param)
    yield from ("shared parameter" for count in users.values() if count > 1)
    writers = {name: spec for spec in net.twin_layers for name in spec.top}
    for spec, twin in zip(net.layers, net.twin_layers, strict=True):
        kind, ranks = spec.type, [len(net.shapes[name]) for name in twin.bottom]
        below = writers.get(twin.bottom[0]) if twin.bottom else None
        is_in_place = bool(spec.top) and spec.top[:1] == spec.bottom[:1]
        states = len(spec.top) - 1
        yield from (f"bottom with {rank} axes" for rank in ranks)
        yield f"{kind} with {len(spec.top)} tops"
        yield f"{kind} with {len(spec.bottom)} bottoms"
        if kind.endswith("onvolution"):
            yield f"{kind} over {ranks[0] - 1 - spec.convolution_param.axis % ranks[0]} axes"
        facts = {
            "in place": is_in_place,
            "in place and needs its bottom": is_in_place and kind in _NEED_THEIR_BOTTOM,
            "in place over a top that backward needs": (
                is_in_place and below and below.type in _NEED_THEIR_TOP
            ),
            "loss weight on a blob that is read": spec.loss_weight and readers[twin.top[0]],
            "frozen parameter": any(entry.lr_mult == 0 for entry in spec.param),
            f"{kind} with a static input": len(spec.bottom) - states == 3,
            "Dropout in TEST": kind == "Dropout",
            "MAX pooling of a ReLU": (
                kind == "Pooling" and not spec.pooling_param.pool and below and below.type == "ReLU"
            ),
        }
        yield from (name for name, holds in facts.items() if holds)
