"""upgrade_net_proto_binary: a .caffemodel of any age, written out in today's form."""

from google.protobuf.message import DecodeError, EncodeError

from ..files import read_file
from ..formats.models.file_type import MAX_PROTO_BYTES, damaged, is_hdf5, wrong_kind
from ..protos import caffe_pb2 as pb
from ..protos.place import SourceLocation
from ..protos.upgrades import upgrade_net
from .upgrading import run_upgrade

_EXPECTED = "a binary net (.caffemodel)"


def main() -> int:
    return run_upgrade(
        "upgrade_net_proto_binary", "NetParameter binary proto", _upgraded, is_text=False
    )


def _upgraded(path: str) -> bytes:
    if is_hdf5(path, _EXPECTED):
        raise wrong_kind(path, _EXPECTED, "it is an HDF5 file, which needs no upgrade")
    try:
        net = pb.NetParameter.FromString(read_file(path, MAX_PROTO_BYTES))
        if not net.layer and not net.layers:
            raise wrong_kind(path, _EXPECTED, "it holds no layers")
        upgrade_net(net, SourceLocation.unknown(path))
        return net.SerializeToString()
    except (DecodeError, EncodeError) as error:
        raise damaged(path, _EXPECTED) from error
