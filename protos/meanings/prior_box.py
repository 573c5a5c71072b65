"""SSD, TextBoxes, FaceBoxes and SSTD each make other boxes from the same settings of PriorBox."""

from collections import Counter
from math import floor, isfinite

from .. import caffe_pb2 as pb
from ..layer_in_net import LayerInNet

_REARRANGING = ("Concat", "Flatten", "Permute", "Reshape")
_FACEBOXES_SIZES = [32, 64, 128]  # They give 16 + 4 + 1 boxes there, and 3 in SSD.


def settle_prior_box(layer: LayerInNet) -> None:
    """Tell the forks apart by the number of boxes for which the net predicts offsets."""
    param, predicted = layer.spec.prior_box_param, _predicted_boxes(layer.net)
    if "ssd" in layer.dialects:
        param.clip = param.HasField("clip") and param.clip
        for sizes in (param.min_size, param.max_size):
            sizes[:] = [floor(size) if isfinite(size) else size for size in sizes]

    # Several layers may make boxes for one map.
    made, has_small_squares = Counter[str](), set[str]()
    for spec in layer.net.layer:
        if spec.type == "PriorBox" and spec.bottom:
            made[spec.bottom[0]] += _boxes_per_cell(spec.prior_box_param)
            if list(spec.prior_box_param.min_size) == _FACEBOXES_SIZES:
                has_small_squares.add(spec.bottom[0])
    is_faceboxes = any((made[name], predicted[name]) == (3, 21) for name in has_small_squares)
    is_textboxes = bool(made) and all(predicted[name] == 2 * made[name] > 0 for name in made)
    if is_faceboxes and not param.HasField("densify"):
        param.densify = True
    if is_textboxes and not param.HasField("denser_prior_boxes"):
        param.denser_prior_boxes = True
    if not param.HasField("stretch_one_side") and _is_sstd(layer, made, predicted):
        param.stretch_one_side = True


def aspect_ratios(param: pb.PriorBoxParameter, flip: bool) -> list[float]:
    """Return the distinct ratios other than 1, each followed by its inverse if `flip` is set."""
    ratios = [1.0]
    for ratio in param.aspect_ratio:
        if ratio > 0 and all(abs(ratio - other) > 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    return ratios[1:]


def _is_sstd(layer: LayerInNet, made: Counter[str], predicted: Counter[str]) -> bool:
    """SSTD's net resizes masks, and flips even a ratio whose inverse is listed too."""
    spec, param = layer.spec, layer.spec.prior_box_param
    if not spec.bottom or not any(other.type == "MaskResize" for other in layer.net.layer):
        return False
    count = len(param.min_size) * (1 + 2 * len(aspect_ratios(param, flip=False)))
    return param.flip and made[spec.bottom[0]] != count == predicted[spec.bottom[0]]


def _boxes_per_cell(param: pb.PriorBoxParameter) -> int:
    """Count the boxes that SSD's own layer makes."""
    sizes = len(param.min_size) * (1 + len(aspect_ratios(param, param.flip))) + len(param.max_size)
    return (len(param.width) or sizes) * max(len(param.offset_w), 1)


def _predicted_boxes(net: pb.NetParameter) -> Counter[str]:
    """For each map from which convolutions predict offsets, count the boxes in a cell."""
    wanted, boxes = set[str](), Counter[str]()
    offsets_each = 12 if any(spec.detection_output_param.use_polygon for spec in net.layer) else 4
    for spec in reversed(net.layer):
        if spec.type in ("DetectionOutput", "MultiBoxLoss"):
            if (
                spec.detection_output_param.share_location
                == spec.multibox_loss_param.share_location
            ):
                wanted.update(spec.bottom[:1])
        elif spec.bottom and wanted.intersection(spec.top):
            if spec.type in _REARRANGING:
                wanted.update(spec.bottom)
            elif spec.type == "Convolution":
                boxes[spec.bottom[0]] += spec.convolution_param.num_output // offsets_each
    return boxes
