"""Weight files: .caffemodel and .caffemodel.h5."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import DecodeError, Message

from ...errors import CupressoError, about_layer
from ...files import StrPath
from ...protos import caffe_pb2 as pb
from ...protos import partial_messages_pb2 as partial_pb
from . import hdf5 as h5
from . import wire
from .blobs import StoredBlob, check_proto_size, decode_blob, encode_blob
from .file_type import HEAD_BYTES, damaged, is_hdf5, refuse_wrong_file, wrong_kind

logger = logging.getLogger(__name__)

_WEIGHTS = "weights (.caffemodel)"
_IS_A_STATE = "it is a solver state. Resume from it with --snapshot"

# The attribute that holds a layer's name if that is not a valid name for an HDF5 group.
_NAME_ATTRIBUTE = "layer_name"


@dataclass(frozen=True)
class StoredLayer:
    """A layer's parameters by index. An HDF5 file has gaps where a parameter is `borrowed`,
    that is, shared and owned by another layer. `spec` is written but never read back."""

    name: str
    blobs: dict[int, StoredBlob]
    spec: pb.LayerParameter | None = None
    borrowed: frozenset[int] = frozenset()


def read_weights(path: StrPath, mapped: bool = False) -> list[StoredLayer]:
    """Read every layer, with or without blobs. HDF5 files give them sorted by name.

    If `mapped` is set, arrays may be views of the file, which saves a copy if they are soon
    dropped.
    """
    layers = _read_hdf5(path, mapped) if is_hdf5(path, _WEIGHTS) else _read_binary(path)
    if not layers:
        raise wrong_kind(path, _WEIGHTS, "it holds no layers")
    return layers


def parse_weights(content: bytes, name: str) -> list[StoredLayer]:
    """Parse a binary weights file that is already in memory."""
    refuse_wrong_file(content[:HEAD_BYTES], name, _WEIGHTS)
    try:
        return _decode_net(name, memoryview(content))
    except DecodeError as error:
        raise CupressoError(
            f"{name}: expected {_WEIGHTS}, but this is damaged or something else."
        ) from error


def write_weights(path: StrPath, net_name: str, layers: Sequence[StoredLayer], hdf5: bool) -> None:
    if hdf5:
        _write_hdf5(path, layers)
    else:
        _write_binary(path, net_name, layers)


def check_hdf5_names(names: Sequence[str]) -> None:
    """Refuse names that one HDF5 file cannot hold, and warn of those that Caffe will not find."""
    _refuse_clashes(names)
    if respelt := [name for name in names if _group_name(name) != name]:
        logger.warning(
            'HDF5 cannot name a group "%s", so %d layer name(s) will be respelt in snapshots. '
            "Cupresso reads them back, but Caffe skips them; for Caffe, set "
            "snapshot_format: BINARYPROTO.",
            respelt[0],
            len(respelt),
        )


def _read_binary(path: StrPath) -> list[StoredLayer]:
    content = wire.read_message(path)
    try:
        if _is_solver_state(content):
            raise wrong_kind(path, _WEIGHTS, _IS_A_STATE)
        return _decode_net(path, content)
    except DecodeError as error:
        raise damaged(path, _WEIGHTS) from error


def _is_solver_state(content: memoryview) -> bool:
    # A state opens with field 1 as an integer; in a net, field 1 is a string.
    if bytes(content[:1]) != b"\x08":
        return False
    state, views = wire.parse_around(pb.SolverState, content, "history")
    return state.HasField("learned_net") or bool(views["history"] or state.history)


def _decode_net(path: StrPath, content: memoryview) -> list[StoredLayer]:
    net, views = wire.parse_around(partial_pb.Net, content, "layer", "layers")
    layers = [
        _decode_layer(path, partial_pb.Layer, x) for x in views["layer"] + _serialised(net.layer)
    ]
    for old in views["layers"] + _serialised(net.layers):
        v1, inner = wire.parse_around(partial_pb.V1Layer, old, "layer", "blobs")
        if v0 := inner["layer"] + _serialised([v1.layer] if v1.HasField("layer") else []):
            layers.append(_decode_layer(path, partial_pb.V0Layer, v0[-1]))
        else:
            layers.append(_decode_layer(path, partial_pb.V1Layer, old))
    return layers


def _serialised(messages: Iterable[Message]) -> list[memoryview]:
    return [memoryview(message.SerializeToString()) for message in messages]


def _decode_layer(
    path: StrPath,
    kind: type[partial_pb.Layer | partial_pb.V1Layer | partial_pb.V0Layer],
    content: memoryview,
) -> StoredLayer:
    layer, views = wire.parse_around(kind, content, "blobs")
    name = layer.name.decode(errors="backslashreplace")
    try:
        blobs = [decode_blob(blob) for blob in views["blobs"]]
        blobs += [decode_blob(memoryview(blob)) for blob in layer.blobs]
    except CupressoError as error:
        raise CupressoError(about_layer(path, name, str(error))) from error
    return StoredLayer(name, dict(enumerate(blobs)))


def _write_binary(path: StrPath, net_name: str, layers: Sequence[StoredLayer]) -> None:
    check_proto_size(path, [blob for layer in layers for blob in layer.blobs.values()])
    fields = (wire.field(pb.NetParameter.LAYER_FIELD_NUMBER, _encode_layer(x)) for x in layers)
    wire.write_message(path, wire.joined(wire.encoded(pb.NetParameter(name=net_name)), *fields))


def _encode_layer(layer: StoredLayer) -> wire.Encoded:
    spec = pb.LayerParameter()
    spec.CopyFrom(layer.spec or pb.LayerParameter())
    spec.name = layer.name
    spec.ClearField("blobs")
    blobs = (encode_blob(layer.blobs[index]) for index in range(len(layer.blobs)))
    return wire.joined(wire.encoded(spec), *(wire.field(spec.BLOBS_FIELD_NUMBER, x) for x in blobs))


def _read_hdf5(path: StrPath, mapped: bool) -> list[StoredLayer]:
    read = h5.map_floats if mapped else h5.read_floats
    with h5.reading(path, _WEIGHTS) as file:
        if not h5.is_group(file.get("data")):
            fact = _IS_A_STATE if "history" in file else "it has no group /data"
            raise wrong_kind(path, _WEIGHTS, fact)
        layers = []
        # Other writers nest the groups of a name with slashes, so look at every depth.
        for link in h5.links(file["data"]):
            if not h5.is_group(group := file["data"][link]):
                continue
            blobs = {}
            for key in (key for key in group if not h5.is_group(group[key])):
                diff = file.get(f"diff/{link}/{key}")
                blobs[int(key)] = StoredBlob(read(group[key]), None if diff is None else read(diff))
            respelt = _NAME_ATTRIBUTE in group.attrs
            name = bytes(group.attrs[_NAME_ATTRIBUTE]).decode() if respelt else str(link)
            layers.append(StoredLayer(name, dict(sorted(blobs.items()))))
        return layers


def _write_hdf5(path: StrPath, layers: Sequence[StoredLayer]) -> None:
    _refuse_clashes([layer.name for layer in layers if layer.blobs])
    arrays: dict[str, h5.StreamedArray] = {}
    for layer in layers:
        link = _group_name(layer.name)
        for index, blob in layer.blobs.items():
            if index not in layer.borrowed:
                arrays[f"data/{link}/{index}"] = blob.shape, blob.chunks()
            if blob.has_diff:
                arrays[f"diff/{link}/{index}"] = blob.shape, blob.chunks(of_diff=True)
    with_diffs = any(name.startswith("diff/") for name in arrays)
    with h5.writing(path, arrays) as file:
        for layer in layers:
            link = _group_name(layer.name)
            data = file.require_group(f"data/{link}")
            if with_diffs:
                file.require_group(f"diff/{link}")
            if link != layer.name:
                # Of fixed length: libhdf5 can loop forever on a damaged variable-length string.
                data.attrs[_NAME_ATTRIBUTE] = np.bytes_(layer.name.encode() + b"\0")


def _group_name(name: str) -> str:
    # Nested groups would be no good: Caffe takes the group "a/b" for a blob of the layer "a".
    return {"": "%", ".": "%2E"}.get(name, name.replace("/", "%2F"))


def _refuse_clashes(names: Sequence[str]) -> None:
    taken: set[str] = set()
    for name in names:
        if _group_name(name) in taken or "\0" in name:
            fact = "holds a NUL" if "\0" in name else "is that of an earlier layer too"
            raise CupressoError(
                f'layer "{name}": HDF5 stores weights by name, and this name {fact}. '
                "Rename the layer, or set snapshot_format: BINARYPROTO."
            )
        taken.add(_group_name(name))
