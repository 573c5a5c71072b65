"""The layers of C3D, video-caffe and TSN."""

from .. import caffe_pb2 as pb
from ..fields import given_fields
from ..layer_in_net import LayerInNet

_OF_TSN = {
    *("num_segments", "modality", "name_pattern", "grayscale"),
    *("multi_scale", "fix_crop", "is_flow"),
}
# A kernel_depth has to be given, so its default is one that the layer refuses.
_ALONG_TIME = {"kernel_depth": 0, "temporal_stride": 1, "temporal_pad": 0}


def settle_3d(layer: LayerInNet) -> None:
    """Read C3D's layer as Caffe's, with a stride and a pad that do not apply along time."""
    spec = layer.spec
    spec.type = spec.type.removesuffix("3D")
    param = spec.pooling_param if spec.type == "Pooling" else spec.convolution_param
    given = given_fields(param)
    for name, default in _ALONG_TIME.items():
        setattr(param, name, given.get(name, default))
    if spec.convolution_param.group != 1:
        layer.warn("group has no effect, as in C3D. For groups, use the type Convolution.")
        spec.convolution_param.ClearField("group")


def settle_video_data(layer: LayerInNet) -> None:
    """Tell TSN's layer, which stacks segments as channels, from C3D's and video-caffe's."""
    spec = layer.spec
    if spec.HasField("image_data_param"):
        _move_old_settings(layer)
    fields = {*given_fields(spec.video_data_param), *given_fields(spec.transform_param)}
    if fields & _OF_TSN or "tsn" in layer.dialects:
        spec.type = "TSNVideoData"


def _move_old_settings(layer: LayerInNet) -> None:
    """C3D 1.0 keeps every setting in image_data_param."""
    spec = layer.spec
    spec.video_data_param.use_image = False  # Unless it is set, that version reads video files.
    for name, value in given_fields(spec.image_data_param).items():
        if name == "mean_value":
            if not spec.image_data_param.HasField("mean_file"):
                spec.transform_param.mean_value.append(value)
        elif name in pb.VideoDataParameter.DESCRIPTOR.fields_by_name:
            setattr(spec.video_data_param, name, value)
        elif name in pb.TransformationParameter.DESCRIPTOR.fields_by_name:
            setattr(spec.transform_param, name, value)
        else:
            raise layer.error(f"VideoData does not take {name}.")
    spec.ClearField("image_data_param")
