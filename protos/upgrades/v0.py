"""Upgrades V0, which has one flat set of fields and padding as a layer, to V1."""

import logging
from typing import Any

from google.protobuf.message import Message

from ...errors import CupressoError, about_layer
from ...spelling import did_you_mean
from .. import caffe_pb2 as pb
from ..fields import given_fields
from ..place import Moves, SourceLocation

log = logging.getLogger(__name__)

_RENAMED_TYPES = {
    "conv": "CONVOLUTION",
    "images": "IMAGE_DATA",
    "innerproduct": "INNER_PRODUCT",
    "pool": "POOLING",
}
_TYPES = _RENAMED_TYPES | {
    name: name.upper()
    for name in (
        *("accuracy", "bnll", "concat", "data", "dropout", "euclidean_loss", "flatten"),
        *("hdf5_data", "hdf5_output", "im2col", "infogain_loss", "lrn"),
        *("multinomial_logistic_loss", "relu", "sigmoid", "softmax", "softmax_loss", "split"),
        *("tanh", "window_data"),
    )
}

_WEIGHTED = ("num_output", "biasterm", "weight_filler", "bias_filler")
_WINDOW = ("pad", "kernelsize", "stride")
_SOURCE = ("source", "batchsize")
_REGIONS = ("fg_threshold", "bg_threshold", "fg_fraction", "context_pad", "crop_mode")

# The fields that each type reads. They go into the block named after its V1 type.
_SETTINGS = {
    "concat": ("concat_dim",),
    "conv": (*_WEIGHTED, *_WINDOW, "group"),
    "data": (*_SOURCE, "rand_skip"),
    "dropout": ("dropout_ratio",),
    "hdf5_data": _SOURCE,
    "images": (*_SOURCE, "rand_skip", "shuffle_images", "new_height", "new_width"),
    "infogain_loss": ("source",),
    "innerproduct": _WEIGHTED,
    "lrn": ("local_size", "alpha", "beta", "k"),
    "pool": (*_WINDOW, "pool"),
    "window_data": (*_SOURCE, *(f"det_{field}" for field in _REGIONS)),
}
_TRANSFORMATIONS = ("scale", "meanfile", "cropsize", "mirror")
_UNCHANGED = ("name", "blobs", "blobs_lr", "weight_decay")
_RENAMED_FIELDS = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
    **{f"det_{field}": field for field in _REGIONS},
}

_INNER = ("layer", 0)


def upgrade_v0(net: pb.NetParameter, place: SourceLocation) -> None:
    _fold_padding(net, place)
    moves: Moves = {}
    for index, layer in enumerate(net.layers):
        if layer.HasField("layer"):
            for now, before in _convert(layer, place.child("layers", index)).items():
                moves[("layers", index), *now] = (("layers", index), *before)
    place.record_moves(moves)


def _fold_padding(net: pb.NetParameter, place: SourceLocation) -> None:
    """Remove the padding layers, and give their `pad` and bottom to the layers that read them."""
    paddings: dict[str, int] = {}  # by top
    moves: Moves = {}
    kept = 0
    for index, layer in enumerate(net.layers):
        here, pad = place.child("layers", index), (_INNER, ("pad", 0))
        for number in [paddings[bottom] for bottom in layer.bottom if bottom in paddings]:
            padding = net.layers[number]
            if layer.layer.type not in ("conv", "pool") or len(layer.bottom) != 1:
                fact = 'only a "conv" or "pool" layer with one bottom can read the padding layer'
                raise CupressoError(_about(layer, here, f'{fact} "{padding.layer.name}".'))
            layer.layer.pad, layer.bottom[0] = padding.layer.pad, padding.bottom[0]
            moves[("layers", kept), *pad] = (("layers", number), *pad)
            moves[("layers", kept), ("bottom", 0)] = (("layers", number), ("bottom", 0))
        for top in layer.top:
            paddings.pop(top, None)
        if layer.layer.type != "padding":
            moves[("layers", kept),] = (("layers", index),)
            kept += 1
        elif len(layer.bottom) == len(layer.top) == 1:
            paddings[layer.top[0]] = index
        else:
            raise CupressoError(_about(layer, here, "padding takes one bottom and one top."))
    for index in reversed(range(len(net.layers))):
        if net.layers[index].layer.type == "padding":
            del net.layers[index]
    place.record_moves(moves)


def _convert(layer: pb.V1LayerParameter, place: SourceLocation) -> Moves:
    kind, inner = layer.layer.type, place.child(*_INNER)
    if kind not in _TYPES:
        fact = f'unknown layer type "{kind}" in a V0 net.{did_you_mean(kind, _TYPES)}'
        raise CupressoError(_about(layer, inner.child("type"), fact))
    layer.type = layer.LayerType.Value(_TYPES[kind])
    moves: Moves = {}
    for field, value in given_fields(layer.layer).items():
        if field == "type":
            moves[(field, 0),] = (_INNER, (field, 0))
        elif field in _UNCHANGED or field == f"{kind}_param":
            _assign(layer, field, value)
            for index in range(len(value) if hasattr(value, "extend") else 1):
                moves[(field, index),] = (_INNER, (field, index))
        elif field in _TRANSFORMATIONS or field in _SETTINGS.get(kind, ()):
            owner = "transform" if field in _TRANSFORMATIONS else _TYPES[kind].lower()
            block, name = f"{owner}_param", _RENAMED_FIELDS.get(field, field)
            _assign(getattr(layer, block), name, value)
            moves[(block, 0),] = (_INNER,)
            moves[(block, 0), (name, 0)] = (_INNER, (field, 0))
        else:
            fact = f'{field} has no effect on a "{kind}" layer.'
            log.warning("%s", _about(layer, inner.child(field), fact))
    layer.ClearField("layer")
    return moves


def _assign(message: Message, field: str, value: Any) -> None:
    current = getattr(message, field)
    if not hasattr(current, "MergeFrom"):
        setattr(message, field, value)
    elif isinstance(value, int):  # A convolution's sizes have become lists.
        current.append(value)
    else:
        current.MergeFrom(value)


def _about(layer: pb.V1LayerParameter, place: SourceLocation, fact: str) -> str:
    return about_layer(place, layer.layer.name or layer.name, fact)
