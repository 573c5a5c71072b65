"""What the forks for text recognition mean by the types that they share."""

from ..layer_in_net import LayerInNet


def settle_transpose(layer: LayerInNet) -> None:
    """Transpose is Permute under another name."""
    spec = layer.spec
    axes = list(spec.transpose_param.dim)
    if not axes or sorted(axes) != list(range(len(axes))):
        raise layer.error(f"transpose_param must give each axis once as a dim, but gives {axes}.")
    spec.type = "Permute"
    spec.permute_param.order[:] = axes
    spec.ClearField("transpose_param")


def settle_lstm(layer: LayerInNet) -> None:
    """`batch_size` says that steps and streams share the first axis. Only caffe-lstm reads it."""
    param = layer.spec.lstm_param
    if "caffe-lstm" in layer.dialects:
        param.batch_size = param.batch_size if param.HasField("batch_size") else 1
    elif layer.dialects & {"caffe_ocr", "ctpn"}:
        param.ClearField("batch_size")


def settle_warp_ctc_loss(layer: LayerInNet) -> None:
    """With three bottoms, caffe_ocr adds 1 to each label even if a blank of 0 is spelled out."""
    spec = layer.spec
    is_shifted = len(spec.bottom) == 3 and spec.ctc_loss_param.blank_index == 0
    if "caffe_ocr" in layer.dialects and is_shifted:
        spec.ctc_loss_param.ClearField("blank_index")
