"""What data_param and transform_param have beyond Caffe's."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cupresso.errors import CupressoError
from cupresso.formats.databases.database import LEVELDB, LMDB, open_database, write_database
from cupresso.formats.databases.datum import encode_datum
from cupresso.formats.databases.key_index import KeyIndex
from cupresso.formats.models.blobs import write_mean

from support.batches import take, take_in_child
from support.nets import assert_close, build_net, layer, normal
from support.training import data_layer, write_images, write_noise

pytestmark = pytest.mark.usefixtures("folder")
each_kind = pytest.mark.parametrize("kind", [LMDB, LEVELDB], ids=["lmdb", "leveldb"])


def write_numbers(kind=LMDB, path="db"):
    """30 records, each with its number as pixel and label, under keys of several lengths."""
    keys = (b"%02d" % number + b"\0" * (number % 3) for number in range(30))
    records = (encode_datum(np.full((1, 1, 1), n, np.uint8), n) for n in range(30))
    write_database(path, zip(keys, records, strict=True), kind)


def net_of(settings, batch=4, seed=0, source="db"):
    block = f'data_param {{ source: "{source}" batch_size: {batch} {settings} }}'
    return build_net(layer("Data", block, "", "data label", "data"), seed=seed)


def numbers(net, batches):
    pixels, labels = take(net, batches)
    np.testing.assert_array_equal(pixels.ravel(), labels)
    return labels.astype(int).tolist()


@each_kind
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("num_records: 7", range(7)),
        ("first_record: 23", range(23, 30)),
        ("first_record: 5 num_records: 3", range(5, 8)),
        ("first_record: 29 num_records: 1", [29]),
    ],
)
def test_a_range_wraps_around_within_itself(kind, settings, expected):
    write_numbers(kind)
    assert numbers(net_of(settings), 5) == np.resize(expected, 20).tolist()


@each_kind
@pytest.mark.parametrize("batch", [4, 52])
def test_each_epoch_has_every_record_of_the_range_once_in_a_new_order(kind, batch):
    write_numbers(kind)
    net = net_of("shuffle: true first_record: 9 num_records: 13", batch)
    epochs = np.reshape(numbers(net, 104 // batch), (8, 13))
    assert (np.sort(epochs) == np.arange(9, 22)).all()
    assert len(np.unique(epochs, axis=0)) == 8


def test_the_order_follows_the_seed_and_not_the_batch_size_the_kind_or_the_process():
    write_numbers()
    write_numbers(LEVELDB, "level")
    order = numbers(net_of("shuffle: true"), 18)
    assert numbers(net_of("shuffle: true", batch=9, source="level"), 8) == order
    assert take_in_child(net_of("shuffle: true"), 18)[1].tolist() == order
    assert numbers(net_of("shuffle: true", seed=1), 18) != order


@pytest.mark.parametrize("shuffle", ["true", "false"])
def test_a_resume_goes_on_with_the_next_batch(shuffle):
    write_numbers()
    net, resumed = (net_of(f"first_record: 19 shuffle: {shuffle}") for _ in range(2))
    numbers(net, 4)
    numbers(resumed, 1)
    resumed.seek(net.progress())
    assert numbers(resumed, 7) == numbers(net, 7)


@pytest.mark.parametrize(("settings", "first"), [("", 0), ("first_record: 11", 11)])
def test_another_range_counts_as_another_source(settings, first):
    write_numbers()
    net, changed = net_of("first_record: 10"), net_of(settings)
    numbers(net, 2)
    changed.seek(net.progress())
    assert numbers(changed, 1) == list(range(first, first + 4))


def test_the_first_record_of_the_range_gives_the_shape():
    write_images("db", [normal(1, 2, 2), normal(3, 4, 5)], [0, 1])
    assert net_of("first_record: 1").outputs[0].shape == (4, 3, 4, 5)


@each_kind
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("first_record: 30", "first_record is 30, but db holds only 30.* the last is 29"),
        ("first_record: 4000000000 num_records: 4000000000", "first_record is 4000000000"),
        ("first_record: 20 num_records: 11", "holds only 30. Set num_records to at most 10"),
    ],
)
def test_a_range_outside_the_database_is_refused(kind, settings, message):
    write_numbers(kind)
    with pytest.raises(CupressoError, match=f'^net.prototxt:1: layer "data": .*{message}'):
        net_of(settings)


def test_a_record_that_has_gone_is_an_error():
    write_numbers(LEVELDB)
    with pytest.raises(CupressoError, match='db, key "01": the record is missing'):
        open_database("db", LEVELDB).fetch([b"00", b"01"])


def test_an_index_gives_back_thousands_of_keys():
    keys = [str(number**2).encode() for number in range(10000)]
    assert KeyIndex(keys, list).keys(range(9999, -1, -1)) == keys[::-1]


def padded(images, pad):
    return np.pad(images, [(0, 0)] * (images.ndim - 2) + [(pad, pad)] * 2)


MEANS = {
    "": 0,
    "mean_value: [9, 100]": np.reshape([9, 100], (2, 1, 1)),
    'mean_file: "mean"': normal(2, 3, 4),
}


@pytest.mark.parametrize(
    ("backend", "mean"),
    [
        *itertools.product(["reference", "cpu"], MEANS),
        pytest.param("cuda", 'mean_file: "mean"', marks=pytest.mark.slow),
    ],
)
def test_every_crop_of_the_padded_image_comes_and_padding_is_zero_after_the_mean(backend, mean):
    (image,), _ = write_noise("db", 1, (2, 3, 4))
    write_mean("mean", normal(2, 3, 4))
    text = data_layer(batch=400, transform=f"{mean} scale: 0.5 pad: 2 crop_size: 4 mirror: true")
    crops, _ = take(build_net(text, backend), 1)
    whole = padded((image.astype(float) - MEANS[mean]) * 0.5, 2)
    places = itertools.product(range(4), range(5), (1, -1))
    possible = np.array([whole[:, y : y + 4, x : x + 4][..., ::step] for y, x, step in places])
    matches = np.isclose(crops[:, None], possible, rtol=1e-5, atol=0).all(axis=(2, 3, 4))
    assert matches.any(axis=1).all()
    assert matches.any(axis=0).all()


def test_a_crop_may_lie_wholly_in_the_padding():
    write_images("db", [np.full((1, 1, 1), 7, np.float32)], [0])
    text = data_layer(batch=200, transform="mean_value: 2 pad: 3 crop_size: 2 mirror: true")
    crops, _ = take(build_net(text), 1)
    assert set(crops.sum(axis=(1, 2, 3))) == {0, 5}


@pytest.mark.parametrize(("crop", "left_over"), [("crop_size: 8", 0), ("", 3)])
def test_the_test_phase_gives_back_the_image_or_with_no_crop_all_the_padding(crop, left_over):
    images, _ = write_noise("db", 4)
    write_mean("mean", normal(2, 8, 8))
    text = data_layer(transform=f'mean_file: "mean" pad: 3 {crop}')
    data, _ = take(build_net(text, "cpu", "TEST"), 1)
    assert_close(data, padded(images - normal(2, 8, 8), left_over), 1e-7)


def test_image_data_pads_images_of_several_sizes():
    for side in (2, 4):
        Image.new("L", (side, side), 9).save(f"{side}.png")
    Path("list").write_text("2.png 0\n4.png 1\n")
    settings = 'image_data_param { source: "list" batch_size: 2 is_color: false } '
    settings += "transform_param { mean_value: 4 pad: 1 crop_size: 4 }"
    data, _ = take(build_net(layer("ImageData", settings, "", "data label"), phase="TEST"), 1)
    np.testing.assert_array_equal(data[:, 0], [padded(np.full((2, 2), 5), 1), np.full((4, 4), 5)])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ("pad: 1 crop_size: 11", "only 10 by 10 with its padding"),
        ("pad: 4000000000 crop_size: 8", "pad is 4000000000, and a blob"),
    ],
)
def test_impossible_padding_is_refused(transform, message):
    write_noise("db")
    with pytest.raises(CupressoError, match=f'^net.prototxt:1: layer "data": .*{message}'):
        build_net(data_layer(transform=transform))
