"""The meanings of Normalize in the forks for faces, and of ROIAlign in the R-CNN family."""

from ..layer_in_net import LayerInNet


def settle_normalize(layer: LayerInNet) -> None:
    spec = layer.spec
    is_plain = not spec.HasField("norm_param")
    if spec.HasField("normalize_param") or (
        is_plain and ("amsoftmax" in layer.dialects or len(spec.top) == 2)
    ):
        spec.type = "ChannelNormalize"


def settle_roi_align(layer: LayerInNet) -> None:
    spec = layer.spec
    if not spec.HasField("roi_pooling_param"):
        param = spec.roi_align_param
        if not (param.HasField("sampling_ratio") or param.HasField("aligned")):
            layer.warn(
                "forks sample ROIAlign's bins in different ways. This is the mean of Detectron, "
                "PyTorch and ONNX. Write sampling_ratio: 0 if the net was trained with that."
            )
    elif "cascade-rcnn" in layer.dialects or _is_pooled_in_pairs(layer):
        spec.type = "ROIGridAlign"
    else:
        raise layer.error(
            "forks give ROIAlign with a roi_pooling_param different meanings. For the mean of "
            "Detectron, PyTorch and ONNX, rename the block roi_align_param. For Cascade R-CNN's "
            'samples at the corners of the bins, write type: "ROIGridAlign".'
        )


def _is_pooled_in_pairs(layer: LayerInNet) -> bool:
    """Return whether 2 x 2 pooling with stride 1 follows, which merges each bin's corners."""
    names = set(layer.spec.top)
    for later in layer.net.layer[layer.index + 1 :]:
        if names.isdisjoint(later.bottom):
            continue
        if later.type != "Concat":  # The levels of a feature pyramid are joined first.
            param = later.pooling_param
            return later.type == "Pooling" and (param.kernel_size, param.stride) == (2, 1)
        names.update(later.top)
    return False
