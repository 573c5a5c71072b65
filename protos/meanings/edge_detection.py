"""What HED, RCF and the first fully convolutional nets mean by Crop and by the sigmoid loss."""

from .. import caffe_pb2 as pb
from ..layer_in_net import LayerInNet
from .coordinates import CannotAlign, aligning_offsets, is_padded_past_its_kernel

_RCF_NEGATIVE_WEIGHT = 1.1


def settle_auto_crop(layer: LayerInNet) -> None:
    _edge_detector(layer)  # This type shows the fork, and is about to be rewritten.
    _align(layer)


def settle_crop(layer: LayerInNet) -> None:
    """Without crop_param, Caffe cuts at the corner, and older forks where the bottoms align."""
    fork = _edge_detector(layer)
    if layer.spec.HasField("crop_param") or "caffe" in layer.dialects:
        return
    if fork == "hed" or "fcn" in _dialects(layer):
        _align(layer)
        return
    try:
        offsets = aligning_offsets(layer.net, layer.index)
    except CannotAlign:
        return
    if not any(offsets):
        return
    fact = f"with no crop_param, Caffe's Crop leaves this map shifted by {tuple(offsets)} pixels."
    if not _dialects(layer) and _is_padded_for_alignment(layer) and _all_can_align(layer):
        layer.warn(
            f"{fact} The net is padded as those of HED and FCN are, so its Crop layers align "
            'their bottoms as in those forks. For Caffe\'s meaning, write dialect: "caffe" at the '
            'top of the net. dialect: "hed" also balances the sigmoid loss.'
        )
        layer.net.dialect.append("fcn")
        _align(layer)
    else:
        layer.warn(
            f"{fact} The forks of HED and FCN align the bottoms instead. For that, write "
            f'crop_param {{ offset: {offsets} }}, or dialect: "hed" at the top of the net. '
            'dialect: "caffe" keeps the shift without this warning.'
        )


def settle_edge_data(layer: LayerInNet) -> None:
    param = layer.spec.image_data_param
    if _edge_detector(layer) == "rcf" and not param.HasField("soft_edges"):
        param.soft_edges = True


def settle_sigmoid_loss(layer: LayerInNet) -> None:
    fork, spec = _edge_detector(layer), layer.spec
    if fork == "rcf":
        spec.balanced_loss_param.negative_weight = _RCF_NEGATIVE_WEIGHT
    elif fork == "hed":
        spec.balanced_loss_param.soft_target_gradient = True
    if fork:
        spec.type = "BalancedSigmoidLoss"


def _dialects(layer: LayerInNet) -> set[str]:
    """Return the dialects that were chosen, and those that earlier layers have revealed."""
    return {*layer.dialects, *layer.net.dialect}


def _edge_detector(layer: LayerInNet) -> str | None:
    """Returns "hed" or "rcf" if the net is written for one, and notes that in the net."""
    for name in ("rcf", "hed"):
        if name in _dialects(layer):
            return name
    if "caffe" in layer.dialects:
        return None
    types = {spec.type for spec in layer.net.layer}
    if types.isdisjoint(("AutoCrop", "ImageLabelmapData")):
        return None
    # HED's fork has neither AutoCrop nor crop_param.
    name = "rcf" if "AutoCrop" in types or _has_crop_param(layer) else "hed"
    layer.net.dialect[:] = sorted({*_dialects(layer), name})
    return name


def _has_crop_param(layer: LayerInNet) -> bool:
    return any(spec.HasField("crop_param") for spec in layer.net.layer)


def _is_padded_for_alignment(layer: LayerInNet) -> bool:
    """Such nets pad their input widely, so that the upsampled maps have a margin to cut off."""
    layers = layer.net.layer
    return (
        any(map(is_padded_past_its_kernel, layers))
        and any(spec.type == "Deconvolution" for spec in layers)
        and not _has_crop_param(layer)
    )


def _all_can_align(layer: LayerInNet) -> bool:
    """The forks that align refuse a net if one Crop cannot. DSS's net is padded, but is Caffe's."""
    trial = pb.NetParameter(layer=layer.net.layer)
    for index, spec in enumerate(trial.layer):
        if spec.type == "Crop":
            try:
                spec.crop_param.offset[:] = [min(x, 2**31) for x in aligning_offsets(trial, index)]
            except CannotAlign:
                return False
    return True


def _align(layer: LayerInNet) -> None:
    try:
        offsets = aligning_offsets(layer.net, layer.index)
    except CannotAlign as reason:
        message = f"it cannot align its bottoms: {reason}. Use a Crop with an offset in crop_param."
        raise layer.error(message) from None
    if max(offsets) >= 2**31:
        raise layer.error(f"its bottoms align at {tuple(offsets)}, which lies outside any blob.")
    layer.spec.type = "Crop"
    layer.spec.crop_param.axis = 2
    layer.spec.crop_param.offset[:] = offsets
