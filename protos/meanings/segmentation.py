"""What forks mean by batch normalisation and unpooling, and what their layers leave unsaid."""

from .. import caffe_pb2 as pb
from ..fields import given_fields
from ..layer_in_net import LayerInNet
from .coordinates import window_of_pooling
from .writers import KEEP_POSITIONS_AND_CHANNELS, writer_of

_SEGNET_FIELDS = {"bn_mode", "scale_filler", "shift_filler"}
_GENET_FIELDS = {"bias_filler", "eps", "frozen", "momentum", "scale_filler"}
_GENET_MOMENTUM = 0.999
_KEEP_CHANNELS = KEEP_POSITIONS_AND_CHANNELS | {"Crop", "Interp", "Pooling", "Upsample"}


def settle_bn(layer: LayerInNet) -> None:
    """SegNet's stays a BN, with its mode written out. PSPNet's becomes a PSPNetBN."""
    spec, fields = layer.spec, set(given_fields(layer.spec.bn_param))
    if fields & _SEGNET_FIELDS and fields - _SEGNET_FIELDS:
        raise layer.error(
            f"bn_param mixes SegNet's {', '.join(sorted(fields & _SEGNET_FIELDS))} with PSPNet's "
            f"{', '.join(sorted(fields - _SEGNET_FIELDS))}. Use the fields of one fork."
        )
    if fields & _SEGNET_FIELDS or (not fields and _is_segnets_without_fields(layer)):
        spec.bn_param.bn_mode = spec.bn_param.bn_mode
    else:
        spec.type = "PSPNetBN"


def settle_cudnn_batch_norm(layer: LayerInNet) -> None:
    """GENet's layer has the parameters of PSPNet's BN, but keeps an unbiased variance."""
    spec, param = layer.spec, layer.spec.bn_param
    if not spec.HasField("bn_param") or not set(given_fields(param)) <= _GENET_FIELDS:
        raise layer.error(
            "forks store the weights of CuDNNBatchNorm in different orders. Only GENet's is read, "
            f"which has a cudnn_batch_norm_param with any of {', '.join(sorted(_GENET_FIELDS))}."
        )
    spec.type = "PSPNetBN"
    param.slope_filler.CopyFrom(param.scale_filler)
    param.ClearField("scale_filler")
    param.unbiased_variance = True
    if not param.HasField("momentum"):
        param.momentum = _GENET_MOMENTUM


def settle_deconvnet_unpooling(layer: LayerInNet) -> None:
    """With a mask and a size, DeconvNet's Unpooling is SegNet's Upsample."""
    spec, param = layer.spec, layer.spec.unpooling_param
    height, width = param.unpool_size or param.unpool_h, param.unpool_size or param.unpool_w
    if param.unpool != param.MAX or len(spec.bottom) != 2 or not (height and width):
        raise layer.error(
            "Unpooling needs unpool: MAX, a Pooling's mask as its second bottom, and either "
            "unpool_size or unpool_h and unpool_w. Its other forms are not supported."
        )
    spec.type = "Upsample"
    spec.upsample_param.upsample_h, spec.upsample_param.upsample_w = height, width
    spec.ClearField("unpooling_param")
    settle_unpooling(layer)


def settle_unpooling(layer: LayerInNet) -> None:
    """Tells SegNet's Upsample the size of its Pooling's windows, if those tile the image."""
    spec = layer.spec
    if len(spec.bottom) != 2 or spec.upsample_param.pool_size:
        return
    writer = writer_of(layer.net, layer.index, spec.bottom[1])
    if writer is None or layer.net.layer[writer].type != "Pooling":
        return
    window = window_of_pooling(layer.net.layer[writer].pooling_param)
    if all(kernel == stride and not pad for kernel, stride, pad in window):
        spec.upsample_param.pool_size[:] = [kernel for kernel, _, _ in window]


def settle_class_weighting(layer: LayerInNet) -> None:
    if not layer.spec.HasField("loss_param"):
        return
    param = layer.spec.loss_param
    if param.weight_by_label_freqs and (param.class_weight or not param.class_weighting):
        raise layer.error(
            "weight_by_label_freqs needs a class_weighting for each class, and no class_weight."
        )
    if param.weight_by_label_freqs:
        param.class_weight[:] = param.class_weighting
    elif param.class_weighting:
        layer.warn("class_weighting has no effect without weight_by_label_freqs: true.")
    param.ClearField("weight_by_label_freqs")
    param.ClearField("class_weighting")


def settle_accuracy(layer: LayerInNet) -> None:
    """SegNet's and ENet's nets tell only the loss about void pixels. Accuracy counts them wrong."""
    spec, param = layer.spec, layer.spec.accuracy_param
    if len(spec.bottom) != 2 or param.HasField("ignore_label") or not _is_segnet(layer):
        return
    for index in _losses_of(layer.net, spec.bottom[1]):
        loss = layer.net.layer[index].loss_param
        if loss.HasField("ignore_label") and not param.HasField("void_label"):
            param.void_label = loss.ignore_label


def settle_label_range(layer: LayerInNet) -> None:
    """Tells a data layer which labels the loss takes, since only it can name a wrong file."""
    net, spec = layer.net, layer.spec
    if len(spec.top) < 2 or spec.HasField("label_range_param"):
        return
    for index in _losses_of(net, spec.top[1]):
        loss = net.layer[index]
        if writer_of(net, index, spec.top[1]) == layer.index and (classes := _classes(net, index)):
            spec.label_range_param.classes = classes
            if loss.loss_param.HasField("ignore_label"):
                spec.label_range_param.ignore_label = loss.loss_param.ignore_label
            return


def _is_segnet(layer: LayerInNet) -> bool:
    return "segnet" in layer.dialects or any(x.type == "DenseImageData" for x in layer.net.layer)


def _is_segnets_without_fields(layer: LayerInNet) -> bool:
    """A wrong guess cannot pass unseen, since the weights then have too many blobs or too few."""
    if len(layer.spec.top) > 1 or len(layer.spec.param) > 2:
        return len(layer.spec.top) > 1
    if "pspnet" in layer.dialects:
        return False
    return _is_segnet(layer) or any(
        _SEGNET_FIELDS.intersection(given_fields(spec.bn_param))
        or (spec.type in ("Unpooling", "Upsample") and len(spec.bottom) == 2)
        for spec in layer.net.layer
    )


def _losses_of(net: pb.NetParameter, labels: str) -> list[int]:
    return [
        index
        for index, spec in enumerate(net.layer)
        if spec.type == "SoftmaxWithLoss" and spec.bottom[1:] == [labels]
    ]


def _classes(net: pb.NetParameter, reader: int) -> int | None:
    """Return the channels of a layer's first bottom, if the prototxt shows them plainly."""
    while (writer := writer_of(net, reader, net.layer[reader].bottom[0])) is not None:
        spec = net.layer[writer]
        if spec.type in ("Convolution", "Deconvolution"):
            return spec.convolution_param.num_output
        if spec.type not in _KEEP_CHANNELS or not spec.bottom:
            break
        reader = writer
    return None
