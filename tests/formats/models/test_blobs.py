import numpy as np
import pytest

from caffe.io import blobproto_to_array
from cupresso.errors import CupressoError
from cupresso.formats.models.blobs import StoredBlob, from_proto, read_mean, to_proto, write_mean
from cupresso.protos import caffe_pb2 as pb

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3) / 4


def test_arrays_are_stored_in_row_major_order():
    expected = pb.BlobProto(shape={"dim": [3, 2]}, data=VALUES.T.flat, diff=(-VALUES.T).flat)
    assert to_proto(StoredBlob(VALUES.T, -VALUES.T)) == expected
    blob = from_proto(expected)
    np.testing.assert_array_equal(blob.data, VALUES.T, strict=True)
    np.testing.assert_array_equal(blob.diff, -VALUES.T, strict=True)
    assert blob.data.flags.writeable


def test_doubles_are_narrowed():
    blob = from_proto(pb.BlobProto(shape={"dim": [2]}, double_data=[0.1, 2], double_diff=[3, 4]))
    np.testing.assert_array_equal(blob.data, np.float32([0.1, 2]), strict=True)
    np.testing.assert_array_equal(blob.diff, np.float32([3, 4]), strict=True)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_scalars_and_empty_arrays_keep_their_shape(shape):
    assert from_proto(to_proto(StoredBlob(np.ones(shape, np.float32)))).data.shape == shape


def test_legacy_shapes_match_by_padding_on_the_left_only():
    blob = from_proto(pb.BlobProto(num=1, channels=1, height=2, width=3, data=VALUES.flat))
    assert blob.fits((2, 3)) and blob.fits((1, 2, 3)) and blob.fits((1, 1, 2, 3))
    assert not blob.fits((2, 3, 1, 1)) and not blob.fits((6,)) and not blob.fits((1, 1, 1, 2, 3))
    assert not StoredBlob(blob.data).fits((2, 3))


@pytest.mark.parametrize(
    ("dims", "expected"),
    [([3], "needs 3 values, but has 2"), ([-1, -2], "impossible"), ([1 << 40], "impossible")],
)
def test_a_shape_that_the_values_do_not_fill_is_refused(dims, expected):
    with pytest.raises(CupressoError, match=expected):
        from_proto(pb.BlobProto(shape={"dim": dims}, data=[1, 2]))


def test_mean_file_has_the_legacy_fields(tmp_path):
    write_mean(tmp_path / "mean", VALUES[np.newaxis])
    expected = pb.BlobProto(num=1, channels=1, height=2, width=3, data=VALUES.flat)
    assert (tmp_path / "mean").read_bytes() == expected.SerializeToString()
    np.testing.assert_array_equal(read_mean(tmp_path / "mean"), VALUES[np.newaxis], strict=True)


def test_wrong_mean_files_are_named(tmp_path):
    path = tmp_path / "mean.npy"
    np.save(path, VALUES)
    with pytest.raises(CupressoError, match="NumPy file"):
        read_mean(path)
    path.write_bytes(to_proto(StoredBlob(VALUES)).SerializeToString())
    with pytest.raises(CupressoError, match=r"got \(2, 3\)"):
        read_mean(path)
    path.write_bytes(path.read_bytes()[:10])
    with pytest.raises(CupressoError, match="truncated"):
        read_mean(path)


@pytest.mark.parametrize("count", [6, 6000])  # A long field is not copied, and takes another path.
@pytest.mark.parametrize(
    ("kind", "dtype"), [("FLOAT16", "<f2"), ("FLOAT", "<f4"), ("DOUBLE", "<f8")]
)
def test_raw_bytes_are_read_in_their_precision(kind, dtype, count):
    values = (np.arange(count) % 512 / 4).astype(dtype)
    proto = pb.BlobProto(shape={"dim": [count]}, raw_data_type=kind, raw_data=values.tobytes())
    proto.MergeFrom(pb.BlobProto(raw_diff_type=kind, raw_diff=(-values).tobytes()))
    blob = from_proto(proto)
    np.testing.assert_array_equal(blob.data, values.astype(np.float32), strict=True)
    np.testing.assert_array_equal(blob.diff, -blob.data, strict=True)
    np.testing.assert_array_equal(blobproto_to_array(proto), values)
    np.testing.assert_array_equal(blobproto_to_array(proto, return_diff=True), -values)
    proto.raw_data = proto.raw_data[:-1]
    with pytest.raises(CupressoError, match=f"needs {count} values"):
        from_proto(proto)


def test_a_scalar_is_stored_without_a_shape_as_caffe_stores_it():
    assert not to_proto(StoredBlob(np.ones((), np.float32))).HasField("shape")
