"""SSD, TextBoxes and FaceBoxes each make other boxes from the same settings of PriorBox."""

from math import floor, isfinite

from .. import caffe_pb2 as pb
from ..layer_in_net import LayerInNet

_REARRANGING = ("Concat", "Flatten", "Permute", "Reshape")
_FACEBOXES_SIZES, _FACEBOXES_PER_CELL = [32, 64, 128], 21


def settle_prior_box(layer: LayerInNet) -> None:
    """Tell TextBoxes and FaceBoxes by the number of boxes for which the net predicts offsets."""
    param, predicted = layer.spec.prior_box_param, _predicted_boxes(layer.net)
    if "ssd" in layer.dialects:
        param.clip = param.HasField("clip") and param.clip
        for sizes in (param.min_size, param.max_size):
            sizes[:] = [floor(size) if isfinite(size) else size for size in sizes]

    def boxes_for(spec: pb.LayerParameter) -> int | None:
        return predicted.get(spec.bottom[0]) if spec.bottom else None

    if not param.HasField("densify") and any(
        list(spec.prior_box_param.min_size) == _FACEBOXES_SIZES
        and _boxes_per_cell(spec.prior_box_param) == len(_FACEBOXES_SIZES)
        and boxes_for(spec) == _FACEBOXES_PER_CELL
        for spec in layer.net.layer
    ):
        param.densify = True
    if not param.HasField("denser_prior_boxes") and (
        boxes_for(layer.spec) == 2 * _boxes_per_cell(param)
    ):
        param.denser_prior_boxes = True


def aspect_ratios(param: pb.PriorBoxParameter) -> list[float]:
    """Return the distinct ratios other than 1, each followed by its inverse if `flip` is set."""
    ratios = [1.0]
    for ratio in param.aspect_ratio:
        if ratio > 0 and all(abs(ratio - other) > 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if param.flip else [ratio]
    return ratios[1:]


def _boxes_per_cell(param: pb.PriorBoxParameter) -> int:
    """Count the boxes that SSD's own layer makes."""
    sizes = len(param.min_size) * (1 + len(aspect_ratios(param))) + len(param.max_size)
    return (len(param.width) or sizes) * max(len(param.offset_w), 1)


def _predicted_boxes(net: pb.NetParameter) -> dict[str, int]:
    """For each map from which convolutions predict offsets, count the boxes in a cell."""
    wanted, boxes = set[str](), dict[str, int]()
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
                name = spec.bottom[0]
                boxes[name] = boxes.get(name, 0) + spec.convolution_param.num_output // 4
    return boxes
