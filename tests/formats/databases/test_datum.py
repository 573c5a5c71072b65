import numpy as np
import pytest

from cupresso.errors import CupressoError
from cupresso.formats import decoders
from cupresso.formats.databases.datum import decode_batch, decode_datum, encode_datum
from cupresso.protos import caffe_pb2 as pb

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
FLOATS = PIXELS.astype(np.float32) / 4


def datum(**fields):
    return pb.Datum(**{"channels": 2, "height": 3, "width": 4} | fields).SerializeToString()


@pytest.mark.parametrize(
    ("image", "raw"),
    [
        (PIXELS, datum(data=bytes(range(24)), label=-1)),
        (FLOATS, datum(float_data=[n / 4 for n in range(24)], label=-1)),
    ],
    ids=["bytes", "floats"],
)
def test_values_lie_in_channel_row_column_order(image, raw):
    assert encode_datum(image, -1) == raw
    np.testing.assert_array_equal(decode_datum(raw)[0], image, strict=True)
    assert decode_datum(raw)[1] == -1


@pytest.mark.parametrize("image", [PIXELS, FLOATS], ids=["bytes", "floats"])
def test_like_images_come_in_order_with_their_labels(image):
    images, labels = decode_batch([encode_datum(image, 0), encode_datum(image + 1, 999)])
    np.testing.assert_array_equal(images, np.stack([image, image + 1]), strict=True)
    np.testing.assert_array_equal(labels, np.float32([0, 999]), strict=True)


@pytest.mark.parametrize("other", [PIXELS.reshape(2, 4, 3), FLOATS], ids=["shape", "type"])
def test_unlike_images_come_as_a_list(other):
    images, _ = decode_batch([encode_datum(PIXELS, 0), encode_datum(other, 1)])
    assert isinstance(images, list)
    np.testing.assert_array_equal(images[1], other, strict=True)


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (b"\xff\xd8\xff\xe0", "not a Datum"),
        (b"", "not a Datum"),
        (datum(data=bytes(23)), "23 values"),
        (datum(data=bytes(24), height=-3, width=-4), "24 values"),
        (datum(data=bytes(24), encoded=True), "an encoded record is not a JPEG"),
    ],
)
def test_a_bad_record_is_refused_wherever_it_stands(raw, expected):
    for raws in ([raw], [encode_datum(PIXELS, 0), raw]):
        with pytest.raises(CupressoError, match=expected):
            decode_batch(raws)


def test_the_decoders_keep_to_a_containers_quota(monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text("300000 100000")
    monkeypatch.setattr("cupresso.backends.cores._CPU_LIMIT", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    assert decoders._thread_count.__wrapped__() == 3


@pytest.mark.parametrize("ending", [{}, {"label": -7, "encoded": False}, {"data": b"wxyz"}])
def test_a_batch_of_one_shape_reads_as_protobuf_reads_each_record(ending):
    first = pb.Datum(channels=1, height=2, width=2, data=b"abcd").SerializeToString()
    raws = [first + pb.Datum(**fields).SerializeToString() for fields in ({"label": 300}, ending)]
    images, labels = decode_batch(raws)
    expected = [(datum.data, datum.label) for datum in map(pb.Datum.FromString, raws)]
    assert list(zip(map(np.ndarray.tobytes, images), labels, strict=True)) == expected
    with pytest.raises(CupressoError, match="not a Datum"):
        decode_batch([first, first[:-1]])
