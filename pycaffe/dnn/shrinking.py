"""`cv2.dnn.shrinkCaffeModel`"""

import os
from collections.abc import Sequence

import numpy as np
from google.protobuf.message import DecodeError

from cupresso.errors import CupressoError
from cupresso.formats.atomic import write_file
from cupresso.formats.models.blobs import from_proto
from cupresso.formats.models.file_type import damaged, is_hdf5, wrong_kind
from cupresso.formats.models.wire import read_message
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.place import SourceLocation
from cupresso.protos.upgrades import upgrade_net

from .opencv import raises_opencv_errors

_EXPECTED = "weights in a binary proto (.caffemodel)"


@raises_opencv_errors
def shrinkCaffeModel(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    layersTypes: Sequence[str] | None = None,
) -> None:
    """Copy a `.caffemodel`, and store its weights in half precision.

    Args:
        src: The file to read.
        dst: The file to write.
        layersTypes: The layer types to convert. By default they are Convolution and InnerProduct.

    Raises:
        CupressoError: `src` is not a binary weight file, or a weight is too large for half
            precision.
    """
    if is_hdf5(src, _EXPECTED):
        raise wrong_kind(src, _EXPECTED, "it is an HDF5 file")
    try:
        net = pb.NetParameter.FromString(bytes(read_message(src)))
    except DecodeError as error:
        raise damaged(src, _EXPECTED) from error
    upgrade_net(net, SourceLocation.unknown(os.fspath(src)))
    for layer in net.layer:
        if layer.type not in (layersTypes or ("Convolution", "InnerProduct")):
            continue
        for blob in layer.blobs:
            values = from_proto(blob).data
            if np.abs(values).max(initial=0) > np.finfo(np.float16).max:
                message = "its weights are too large for half precision."
                raise CupressoError(f'{src}: layer "{layer.name}": {message}')
            del blob.data[:], blob.double_data[:]
            blob.raw_data_type, blob.raw_data = blob.FLOAT16, values.astype("<f2").tobytes()
    write_file(dst, net.SerializeToString())
