"""Weight files: .caffemodel and .caffemodel.h5."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import DecodeError

from ..errors import CupressoError
from ..protos import caffe_pb2 as pb
from ..protos import skim_pb2 as skim
from ..protos.files import StrPath, read_file
from . import hdf5 as h5
from .atomic import atomic_path
from .blobs import StoredBlob, check_proto_size, from_proto, to_proto
from .kinds import MAX_PROTO_BYTES, damaged, is_hdf5, wrong_kind

logger = logging.getLogger(__name__)

_WEIGHTS = "weights (.caffemodel)"
_IS_A_STATE = "it is a solver state. Resume from it with --snapshot"

# Holds a layer's name where its group cannot bear it.
_NAME_ATTRIBUTE = "layer_name"


@dataclass(frozen=True)
class StoredLayer:
    """A layer's parameters by index. An HDF5 file has gaps where a parameter is `borrowed`,
    that is, shared and owned by another layer. `spec` is written but never read back."""

    name: str
    blobs: dict[int, StoredBlob]
    spec: pb.LayerParameter | None = None
    borrowed: frozenset[int] = frozenset()


def read_weights(path: StrPath) -> list[StoredLayer]:
    """Every layer, with or without blobs: in the net's order, or by name if the file is HDF5."""
    layers = _read_hdf5(path) if is_hdf5(path, _WEIGHTS) else _read_binary(path)
    if not layers:
        raise wrong_kind(path, _WEIGHTS, "it holds no layers")
    return layers


def parse_weights(content: bytes, name: str) -> list[StoredLayer]:
    """Of a binary file that is in memory."""
    try:
        net = skim.Net.FromString(content)
    except DecodeError as error:
        raise CupressoError(
            f"{name}: expected {_WEIGHTS}, but this is damaged or something else."
        ) from error
    return [_decode_layer(name, layer) for layer in _layers_of_any_age(net)]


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
    content = read_file(path, MAX_PROTO_BYTES)
    try:
        if _is_solver_state(content):
            raise wrong_kind(path, _WEIGHTS, _IS_A_STATE)
        net = skim.Net.FromString(content)
        del content  # The parsed net is a second copy, and the arrays will be a third.
        return [_decode_layer(path, layer) for layer in _layers_of_any_age(net)]
    except DecodeError as error:
        raise damaged(path, _WEIGHTS) from error


def _is_solver_state(content: bytes) -> bool:
    # A state opens with field 1 as an integer; in a net, field 1 is a string.
    if not content.startswith(b"\x08"):
        return False
    state = pb.SolverState.FromString(content)
    return state.HasField("learned_net") or bool(state.history)


def _layers_of_any_age(net: skim.Net) -> Iterator[skim.Layer | skim.V1Layer | skim.V0Layer]:
    yield from net.layer
    for old in net.layers:
        yield old.layer if old.HasField("layer") else old


def _decode_layer(path: StrPath, layer: skim.Layer | skim.V1Layer | skim.V0Layer) -> StoredLayer:
    name = layer.name.decode(errors="backslashreplace")
    try:
        blobs = [from_proto(pb.BlobProto.FromString(blob)) for blob in layer.blobs]
    except CupressoError as error:
        raise CupressoError(f'{path}: layer "{name}": {error}') from error
    return StoredLayer(name, dict(enumerate(blobs)))


def _write_binary(path: StrPath, net_name: str, layers: Sequence[StoredLayer]) -> None:
    check_proto_size(path, [blob for layer in layers for blob in layer.blobs.values()])
    # Messages written one after another parse as one, so only one layer is in memory at a time.
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        file.write(pb.NetParameter(name=net_name).SerializeToString())
        for layer in layers:
            piece = pb.NetParameter(layer=[layer.spec or pb.LayerParameter()])
            stored = piece.layer[0]
            stored.name = layer.name
            stored.ClearField("blobs")
            stored.blobs.extend(to_proto(layer.blobs[index]) for index in range(len(layer.blobs)))
            file.write(piece.SerializeToString())


def _read_hdf5(path: StrPath) -> list[StoredLayer]:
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
                blobs[int(key)] = StoredBlob(
                    h5.read_floats(group[key]), None if diff is None else h5.read_floats(diff)
                )
            respelt = _NAME_ATTRIBUTE in group.attrs
            name = bytes(group.attrs[_NAME_ATTRIBUTE]).decode() if respelt else str(link)
            layers.append(StoredLayer(name, dict(sorted(blobs.items()))))
        return layers


def _write_hdf5(path: StrPath, layers: Sequence[StoredLayer]) -> None:
    _refuse_clashes([layer.name for layer in layers if layer.blobs])
    with_diffs = any(blob.diff is not None for layer in layers for blob in layer.blobs.values())
    with h5.writing(path) as file:
        for layer in layers:
            link = _group_name(layer.name)
            data = file.require_group(f"data/{link}")
            diffs = file.require_group(f"diff/{link}") if with_diffs else None
            if link != layer.name:
                # Of fixed length: libhdf5 can loop forever on a damaged variable-length string.
                data.attrs[_NAME_ATTRIBUTE] = np.bytes_(layer.name.encode() + b"\0")
            for index, blob in layer.blobs.items():
                if index not in layer.borrowed:
                    data[str(index)] = np.asarray(blob.data, np.float32)
                if diffs is not None and blob.diff is not None:
                    diffs[str(index)] = np.asarray(blob.diff, np.float32)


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
