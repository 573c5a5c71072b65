import numpy as np
import pytest

from cupresso.formats.databases.datum import BadRecord, decode_batch
from cupresso.formats.databases.datum_framing import decode_uniform, encode_uniform
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos import partial_messages_pb2 as partial_pb

LABELS = [3, 300, -1, None]
SMALL, LARGE = (2, 3, 4), (1, 200, 170)
STORAGES = ["bytes", "floats", "packed", "packed before the label"]


def images_of(storage, shape):
    pixels = np.random.default_rng(0).integers(0, 256, (len(LABELS), *shape), np.uint8)
    return pixels if storage == "bytes" else pixels / np.float32(7)


def record(storage, image, label):
    """Return the record as protobuf writes it."""
    head = pb.Datum(**dict(zip(("channels", "height", "width"), image.shape, strict=True)))
    values = image.ravel().tolist()
    parts = {
        "bytes": lambda: [pb.Datum(data=image.tobytes(), label=label)],
        "floats": lambda: [pb.Datum(float_data=values, label=label)],
        "packed": lambda: [pb.Datum(label=label), partial_pb.DatumFloats(float_data=values)],
        "packed before the label": lambda: parts["packed"]()[::-1],
    }
    return b"".join(part.SerializeToString() for part in (head, *parts[storage]()))


def records(storage, shape):
    return [record(storage, *each) for each in zip(images_of(storage, shape), LABELS, strict=True)]


@pytest.mark.parametrize("shape", [SMALL, LARGE, (0, 2, 2)])
@pytest.mark.parametrize("storage", ["bytes", "floats"])
def test_records_are_written_as_protobuf_writes_them(storage, shape):
    assert encode_uniform(images_of(storage, shape), LABELS) == records(storage, shape)


@pytest.mark.parametrize("ending", [b"", pb.Datum(encoded=False).SerializeToString()])
@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize("storage", STORAGES)
def test_labels_of_any_length_keep_a_batch_uniform(storage, shape, ending):
    images, labels = decode_uniform([raw + ending for raw in records(storage, shape)])
    np.testing.assert_array_equal(np.asarray(images), images_of(storage, shape), strict=True)
    assert labels.tolist() == [3, 300, -1, 0]


@pytest.mark.parametrize("storage", STORAGES)
def test_a_changed_record_is_left_to_protobuf_or_reads_as_protobuf_reads_it(storage):
    first, second, *_ = records(storage, (1, 1, 2))
    changed = [second[:end] for end in range(len(second))]
    for place in range(len(second) + 1):
        for byte in b"\x00\x01\x08\x22\x28\x32\x35\x38\x80":
            changed += [second[:place] + bytes([byte]) + second[place + n :] for n in (0, 1)]
    batches = [raws for raw in changed for raws in ([raw], [first, raw])]
    accepted = [(raws[-1], batch) for raws in batches if (batch := decode_uniform(raws))]
    assert 0 < len(accepted) < len(batches)
    for raw, (images, labels) in accepted:
        datum = pb.Datum.FromString(raw)
        assert images[-1].shape == (datum.channels, datum.height, datum.width)
        np.testing.assert_array_equal(images[-1].ravel(), list(datum.data or datum.float_data))
        assert (labels[-1], datum.encoded) == (datum.label, False)


@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_a_wrong_tag_among_floats_names_its_record(shape):
    raws = records("floats", shape)
    raws[2] = raws[2][:-10] + b"\x37" + raws[2][-9:]
    with pytest.raises(BadRecord, match="not a Datum") as caught:
        decode_batch(raws)
    assert caught.value.number == 2
