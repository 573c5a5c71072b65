"""Data, DummyData and Input."""

import itertools
import shutil

import numpy as np
import pytest

from cupresso.errors import CupressoError
from cupresso.formats.models.blobs import write_mean

from support.batches import batches
from support.nets import assert_close, build_net, layer, normal
from support.training import data_layer, write_images, write_noise

pytestmark = pytest.mark.usefixtures("folder")


def read(count, backend="reference", phase="TRAIN", **settings):
    """The images and the labels of `count` batches."""
    images, labels = zip(
        *batches(build_net(data_layer(**settings), backend, phase), count), strict=True
    )
    return np.concatenate(images), np.concatenate(labels)


def find_crop(crop, image):
    """The only (top, left, step along x) at which `crop` lies in `image`."""
    size = crop.shape[1]
    corners = (range(side - size + 1) for side in image.shape[1:])
    (found,) = (
        (top, left, step)
        for top, left, step in itertools.product(*corners, (1, -1))
        if np.allclose(crop, image[:, top : top + size, left : left + size][..., ::step], atol=1e-4)
    )
    return found


@pytest.mark.parametrize("batch", [3, 12])
def test_records_come_in_order_and_wrap_around_within_a_batch(batch):
    images, labels = write_noise("db", 5)
    data, label = read(4, batch=batch, transform="")
    np.testing.assert_array_equal(data, images[np.arange(4 * batch) % 5])
    np.testing.assert_array_equal(label, labels[np.arange(4 * batch) % 5])


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("setting", "mean"),
    [
        ("mean_value: 9", 9),
        ("mean_value: [9, 100]", np.reshape([9, 100], (2, 1, 1))),
        ('mean_file: "mean"', normal(2, 8, 8)),
    ],
)
def test_the_mean_is_subtracted_before_the_scale(backend, setting, mean):
    images, _ = write_noise("db", 4)
    write_mean("mean", normal(2, 8, 8))
    data, _ = read(1, backend, transform=f"{setting} scale: 0.5")
    assert_close(data, (images.astype(float) - mean) * 0.5, 1e-7)


@pytest.mark.parametrize("backend", ["reference", "cpu", "cuda"])
def test_a_mean_file_is_subtracted_before_every_possible_crop_and_mirror(backend):
    images, _ = write_noise("db", 4, (2, 5, 6))
    write_mean("mean", normal(2, 5, 6))
    transform = 'mean_file: "mean" crop_size: 4 mirror: true scale: 2'
    data, _ = read(4, backend, batch=32, transform=transform)
    whole = (images - normal(2, 5, 6)) * 2
    found = [find_crop(crop, whole[number % 4]) for number, crop in enumerate(data)]
    assert set(found) == set(itertools.product(range(2), range(3), (1, -1)))
    assert found[:32] != found[32:64]


def test_the_test_phase_crops_the_centre_but_still_mirrors():
    images, _ = write_noise("db", 1, (2, 7, 6))
    data, _ = read(4, phase="TEST", transform="crop_size: 4 mirror: true")
    assert {find_crop(crop, images[0]) for crop in data} == {(1, 1, 1), (1, 1, -1)}


def test_mirroring_alone_moves_the_mean_too():
    images, _ = write_noise("db", 1)
    write_mean("mean", normal(2, 8, 8))
    data, _ = read(4, transform='mean_file: "mean" mirror: true')
    assert {find_crop(crop, images[0] - normal(2, 8, 8)) for crop in data} == {
        (0, 0, 1),
        (0, 0, -1),
    }


@pytest.mark.parametrize("batch", [1, 2])
def test_records_may_hold_floats_or_bytes(batch):
    images = [np.full((1, 2, 2), 200, np.uint8), normal(1, 2, 2), normal(1, 2, 2, seed=1)]
    write_images("db", images, [0, 1, 2])
    data, _ = read(6 // batch, "cpu", batch=batch, transform="mean_value: 1")
    assert_close(data, np.array(images * 2) - 1, 1e-7)


def test_images_of_several_sizes_need_a_crop_or_batches_of_one():
    images = [normal(2, 4, 5), normal(2, 7, 6), normal(2, 3, 3)]
    write_images("db", images, [0, 1, 2])
    singles = batches(build_net(data_layer(batch=1, transform=""), "cpu"), 6)
    for (data, _), image in zip(singles, images * 2, strict=True):
        np.testing.assert_array_equal(data[0], image)
    crops, _ = read(1, phase="TEST", batch=3, transform="crop_size: 3")
    assert [*map(find_crop, crops, images)] == [(0, 1, 1), (2, 1, 1), (0, 0, 1)]
    with pytest.raises(CupressoError, match="one batch has images of shape"):
        read(1)


def test_progress_counts_what_was_taken_and_not_what_was_read_ahead():
    write_noise("db")
    text = data_layer(transform="crop_size: 5 mirror: true")
    net, other = build_net(text), build_net(text)
    batches(net, 2)
    batches(other, 1)
    other.seek(net.progress())
    np.testing.assert_equal(batches(other, 6), batches(net, 6))


def test_a_database_that_has_changed_is_read_from_its_first_record():
    write_noise("db")
    net = build_net(data_layer())
    batches(net, 2)
    shutil.move("db", "old")
    images, _ = write_noise("db", 30)
    changed = build_net(data_layer(transform=""))
    changed.seek(net.progress())
    np.testing.assert_array_equal(batches(changed, 1)[0][0], images[:4])


def test_data_needs_no_backend_or_label_and_warns_of_settings_that_do_nothing(messages):
    images, _ = write_noise("db", 2)
    settings = 'data_param { source: "db" batch_size: 2 scale: 0.5 rand_skip: 1 }'
    np.testing.assert_array_equal(batches(build_net(layer("Data", settings, "")), 1), [[images]])
    assert sum("has no effect" in message for message in messages()) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"source": "absent"}, "no such database"),
        ({"batch": 0}, "set batch_size"),
        ({"transform": "crop_size: 9"}, "only 8 by 8"),
        ({"transform": "mean_value: [1, 2, 3]"}, "3 times for 2 channels"),
        ({"transform": 'mean_file: "mean"'}, r"the mean has shape \(2, 4, 4\)"),
        ({"transform": 'mean_file: "absent"'}, "absent"),
        ({"transform": 'mean_file: "mean" mean_value: 1'}, "not both"),
    ],
)
def test_impossible_settings_of_data_are_refused(settings, message):
    write_noise("db")
    write_mean("mean", normal(2, 4, 4))
    with pytest.raises(CupressoError, match=f'^net.prototxt:1: layer "data": .*{message}'):
        build_net(data_layer(**settings))


def test_dummy_data_draws_again_for_each_pass_and_can_go_back():
    settings = 'num: 2 channels: [3, 1] height: 1 width: 1 data_filler { type: "gaussian" }'
    text = layer(
        "DummyData", f"dummy_data_param {{ {settings} data_filler {{ value: 4 }} }}", "", "a b"
    )
    net = build_net(text)
    net.fill()
    start = net.progress()
    (first, constant), (second, again) = batches(net, 2)
    assert first.shape == (2, 3, 1, 1)
    assert (first != second).all()
    assert constant.tolist() == again.tolist() == [[[[4]]]] * 2
    net.seek(start)
    np.testing.assert_array_equal(batches(net, 1)[0][0], first)


@pytest.mark.parametrize("kind", ["Input input_param", "DummyData dummy_data_param"])
def test_one_shape_serves_all_tops_or_each_has_its_own(kind):
    kind, block = kind.split()

    def shapes(*dims):
        given = " ".join(f"shape {{ dim: {dim} }}" for dim in dims)
        net = build_net(layer(kind, f"{block} {{ {given} }}", "", "a b"))
        return [output.shape for output in net.outputs]

    assert shapes([2, 3]) == [(2, 3), (2, 3)]
    assert shapes([2, 3], []) == [(2, 3), ()]
    for wrong, message in [([[1]] * 3, "2 tops"), ([[-1]], "negative"), ([[1] * 33], "33 axes")]:
        with pytest.raises(CupressoError, match=message):
            shapes(*wrong)
