"""The meanings of layers in nets that were converted from other frameworks, or for them."""

from .. import caffe_pb2 as pb
from ..layer_in_net import LayerInNet
from .segmentation import settle_unpooling

_KEEP_SIZE = ("BatchNorm", "Concat", "Mish", "ReLU", "Scale")


def settle_upsample(layer: LayerInNet) -> None:
    """An Upsample with a `mode` or a `height` resizes, even if it has a second bottom."""
    spec, param = layer.spec, layer.spec.upsample_param
    is_sized = param.HasField("height") or param.HasField("width")
    if (
        is_sized
        or param.mode == param.BILINEAR
        or (param.HasField("mode") and len(spec.bottom) > 1)
    ):
        spec.type = "UpsampleTo"
    else:
        settle_unpooling(layer)


def settle_darknet_pooling(layer: LayerInNet) -> None:
    """Darknet's 2 x 2 maximum with stride 1 keeps a map's size, and Caffe's takes a pixel off."""
    spec, param = layer.spec, layer.spec.pooling_param
    has_pad = param.pad or param.pad_h or param.pad_w
    if (param.pool, param.kernel_size, param.stride) != (param.MAX, 2, 1) or has_pad:
        return
    if len(spec.top) != 1 or param.HasField("stride_h") or "caffe" in layer.dialects:
        return
    if "darknet" in layer.dialects or _must_keep_size(layer):
        spec.type = "DarknetPooling"
        spec.ClearField("pooling_param")


def settle_clustered_priors(layer: LayerInNet) -> None:
    """OpenVINO's PriorBoxClustered is a PriorBox with widths and heights that clips if told to."""
    layer.spec.type = "PriorBox"
    param = layer.spec.prior_box_param
    param.clip = param.HasField("clip") and param.clip


def settle_refined_detections(layer: LayerInNet) -> None:
    spec = layer.spec
    if len(spec.bottom) == 5 or spec.detection_output_param.HasField("objectness_score"):
        spec.type = "RefineDetectionOutput"


def _must_keep_size(layer: LayerInNet) -> bool:
    """Return whether the map is doubled and joined to the last pooling's bottom (YOLOv3-tiny).

    With Caffe's size the two could not fit.
    """
    layers = layer.net.layer
    earlier = (layers[index] for index in reversed(range(layer.index)))
    halving = next((spec for spec in earlier if spec.type == "Pooling"), pb.LayerParameter())
    param = halving.pooling_param
    if (param.kernel_size, param.stride, param.pad) != (2, 2, 0):
        return False
    same, doubled = set(layer.spec.top), set[str]()
    for spec in layers[layer.index + 1 :]:
        if spec.type == "Concat" and not doubled.isdisjoint(spec.bottom):
            return not set(halving.bottom).isdisjoint(spec.bottom)
        if same.isdisjoint(spec.bottom):
            continue
        if spec.type == "Upsample" and spec.upsample_param.scale == 2:
            doubled.update(spec.top)
        elif spec.type in _KEEP_SIZE or _is_padded_to_keep_size(spec):
            same.update(spec.top)
    return False


def _is_padded_to_keep_size(spec: pb.LayerParameter) -> bool:
    param = spec.convolution_param
    is_dense = max([*param.stride, *param.dilation], default=1) == 1
    return is_dense and list(param.kernel_size) == [2 * pad + 1 for pad in param.pad or [0]]
