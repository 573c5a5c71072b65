"""Upgrades V1, which has `layers` blocks, enum types and lists of multipliers."""

from .. import caffe_pb2 as pb
from ..fields import given_fields
from ..place import Moves, SourceLocation

# The names that are not simply the enum's words, capitalised and joined.
_IRREGULAR_TYPES = {
    "NONE": "",
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BN": "BN",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}

# Lists with an entry for each parameter, and the field of ParamSpec that the entry becomes.
_PARAMETER_LISTS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}

_DATA_SETTINGS = {
    "Data": "data_param",
    "ImageData": "image_data_param",
    "WindowData": "window_data_param",
}
_TRANSFORMATIONS = ("scale", "mean_file", "crop_size", "mirror")


def upgrade_v1(net: pb.NetParameter, place: SourceLocation) -> None:
    moves: Moves = {}
    for index, old in enumerate(net.layers):
        new = net.layer.add()
        within = {(): (), **_convert(old, new), **_move_transformations(new)}
        for now, before in within.items():
            moves[("layer", index), *now] = (("layers", index), *before)
    # In this syntax, only the fork of the first fully convolutional nets has a Crop.
    if any(old.type == old.CROP and old.bottom for old in net.layers):
        net.dialect.append("fcn")
    net.ClearField("layers")
    place.record_moves(moves)


def _convert(old: pb.V1LayerParameter, new: pb.LayerParameter) -> Moves:
    moves: Moves = {}
    for field, value in given_fields(old).items():
        if field == "type":
            name = old.LayerType.Name(value)
            new.type = _IRREGULAR_TYPES.get(name, name.title().replace("_", ""))
        elif field == "name":
            new.name = value
        elif field in _PARAMETER_LISTS:
            for index, entry in enumerate(value):
                if index == len(new.param):
                    new.param.add()
                    moves[("param", index),] = ((field, index),)
                setattr(new.param[index], _PARAMETER_LISTS[field], entry)
                moves[("param", index), (_PARAMETER_LISTS[field], 0)] = ((field, index),)
        else:
            getattr(new, field).MergeFrom(value)
    return moves


def _move_transformations(layer: pb.LayerParameter) -> Moves:
    """Move a data layer's old transformation settings into its transform_param."""
    moves: Moves = {}
    if block := _DATA_SETTINGS.get(layer.type):
        settings, transform = getattr(layer, block), ("transform_param", 0)
        for field in filter(settings.HasField, _TRANSFORMATIONS):
            if not layer.HasField("transform_param"):
                moves[transform,] = ((block, 0),)
            setattr(layer.transform_param, field, getattr(settings, field))
            settings.ClearField(field)
            moves[transform, (field, 0)] = ((block, 0), (field, 0))
    return moves
