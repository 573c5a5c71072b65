"""DenseImageData, ImageSegData and ImageLabelmapData."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cupresso.errors import CupressoError
from cupresso.layers.data.label_maps import resize_labels
from cupresso.tools.caffe import main

from support.batches import take
from support.commands import run_main
from support.nets import assert_close, build_net, layer
from support.pictures import noise, save_bgr

pytestmark = pytest.mark.usefixtures("folder")


def write_pairs(*sizes):
    """Each label map is the first channel of its image, which shows where a pixel has gone."""
    images = [noise(3, *size, seed=n) for n, size in enumerate(sizes)]
    for n, image in enumerate(images):
        save_bgr(f"{n}.png", image)
        cv2.imwrite(f"{n}_labels.png", image[0])
    Path("list.txt").write_text("".join(f"{n}.png {n}_labels.png\n" for n in range(len(sizes))))
    return images


def source(kind, settings="", transform="", batch=2, tops="data label"):
    block = "dense_image_data_param" if kind == "DenseImageData" else "image_data_param"
    if kind == "ImageSegData" and "label_type" not in settings:
        settings += " label_type: PIXEL"
    text = f'{block} {{ source: "list.txt" batch_size: {batch} {settings} }}'
    return layer(kind, f"{text} transform_param {{ {transform} }}", "", tops)


RANDOM = [
    source("DenseImageData", "shuffle: true mirror: true crop_height: 4 crop_width: 5"),
    source("DenseImageData", "rand_skip: 3", "mirror: true crop_size: 4"),
    source("ImageSegData", "shuffle: true", "mirror: true crop_height: 4 crop_width: 5"),
]
ALSO_RANDOM = [
    source("ImageSegData", "", "scale_factors: [0.5, 1, 2] crop_size: 6"),
    source("ImageLabelmapData", "shuffle: true", "mirror: true crop_size: 4"),
]


@pytest.mark.parametrize("text", RANDOM, ids=range(len(RANDOM)))
def test_labels_are_cropped_and_mirrored_with_their_image(text):
    (image,) = write_pairs((6, 8))
    data, labels = take(build_net(text), 12)
    assert_array_equal(labels, data[:, :1])
    windows = np.lib.stride_tricks.sliding_window_view(image[0], labels.shape[2:])
    plain, mirrored = (
        [(windows == each[0, :, ::step]).all((2, 3)).any() for each in labels] for step in (1, -1)
    )
    assert 0 < sum(plain) < len(labels) == sum(plain) + sum(mirrored)
    assert len(np.unique(labels, axis=0)) > 8


@pytest.mark.parametrize("text", RANDOM + ALSO_RANDOM, ids=range(len(RANDOM + ALSO_RANDOM)))
def test_a_resumed_net_gets_the_same_batches(text):
    write_pairs((6, 8), (7, 5), (9, 9), (6, 6), (5, 8))
    net, resumed = build_net(text), build_net(text)
    take(net, 3)
    resumed.seek(net.progress())
    np.testing.assert_equal(take(resumed, 4), take(net, 4))


def test_the_mean_and_the_scale_leave_labels_alone_and_each_batch_has_its_own_size():
    images = write_pairs((6, 8), (7, 5))
    net = build_net(source("DenseImageData", "", "mean_value: 100 scale: 0.5", batch=1))
    for image in images:
        data, labels = take(net, 1)
        assert_array_equal(data[0], (image - 100.0) / 2)
        assert_array_equal(labels[0], image[:1])


def test_enet_gets_smaller_labels_than_images():
    write_pairs((13, 17))
    settings = "new_height: 8 new_width: 12 label_divide_factor: 4"
    data, labels = take(build_net(source("DenseImageData", settings, batch=1)), 1)
    assert_array_equal(data[0].transpose(1, 2, 0), cv2.resize(cv2.imread("0.png"), (12, 8)))
    stored = cv2.imread("0_labels.png", cv2.IMREAD_GRAYSCALE)
    assert_array_equal(labels[0, 0], cv2.resize(stored, (3, 2), interpolation=cv2.INTER_NEAREST))


def test_labels_are_resized_as_opencv_resizes_to_the_nearest_pixel():
    for seed, (old, new) in enumerate(np.random.default_rng(0).integers(1, 200, (100, 2, 2))):
        labels = noise(1, *old, seed=seed)
        expected = cv2.resize(labels[0], new[::-1], interpolation=cv2.INTER_NEAREST)
        assert_array_equal(resize_labels(labels, tuple(new))[0], expected)


def test_pspnet_scales_pads_and_crops_at_the_centre_in_test():
    (image,) = write_pairs((3, 6))
    transform = "scale_factors: 2 crop_size: 8 mean_value: [1.5, 2.5, 3.5]"
    text = source("ImageSegData", "ignore_label: 77", transform, 1, "data label size")
    data, labels, size = take(build_net(text, phase="TEST"), 1)
    scaled = cv2.resize(cv2.imread("0.png"), (12, 6))[:, 2:10] - [1.5, 2.5, 3.5]
    assert_close(data[0].transpose(1, 2, 0), np.pad(scaled, [(0, 2), (0, 0), (0, 0)]))
    doubled = image[0].repeat(2, 0).repeat(2, 1)[:, 2:10]
    assert_array_equal(labels[0, 0], np.pad(doubled, [(0, 2), (0, 0)], constant_values=77))
    assert size.tolist() == [[[[3, 6]]]]


@pytest.mark.parametrize(
    ("kind", "line", "label"), [("IMAGE", "0.png 7", 7), ("NONE", "0.png", 255)]
)
def test_pspnet_gives_all_pixels_one_label_where_there_is_no_map(kind, line, label):
    write_pairs((3, 6))
    Path("list.txt").write_text(line)
    labels = take(build_net(source("ImageSegData", f"label_type: {kind}")), 1)[1]
    assert_array_equal(labels, np.full((2, 1, 3, 6), label))


@pytest.mark.parametrize(("fork", "weak"), [("hed", 0), ("rcf", 127 / 255)])
def test_edges_start_at_the_grey_level_128(fork, weak):
    write_pairs((1, 4))
    cv2.imwrite("0_labels.png", np.array([[0, 127, 128, 255]], np.uint8))
    labels = take(build_net(f'dialect: "{fork}"' + source("ImageLabelmapData")), 1)[1]
    assert_close(labels[0, 0, 0], np.array([0, weak, 1, 1]))


def test_a_list_as_windows_saves_it_reads_as_a_clean_one():
    images = write_pairs((3, 6), (3, 6))
    Path("list.txt").write_bytes(b"\xef\xbb\xbf0.png\t0_labels.png \r\n\r\n1.png  1_labels.png")
    assert_array_equal(take(build_net(source("DenseImageData")), 1)[0], images)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0.png", "expected an image and its label map"),
        ("my 0.png 0_labels.png", "expected an image and its label map"),
        ("0.png gone.png", "gone.png"),
        ("0.png list.txt", "list.txt is not a JPEG"),
        ("0.png 1_labels.png", r"0.png has the size \(3, 6\), but its label map 1_labels.png"),
        ("1.png 1_labels.png", r"1.png has the size \(4, 4\), but 0.png in the same batch"),
    ],
)
def test_a_bad_record_is_named(line, message):
    write_pairs((3, 6), (4, 4))
    Path("list.txt").write_text(f"0.png 0_labels.png\n\n{line}\n")
    with pytest.raises(CupressoError, match=f"list.txt:3: .*{message}"):
        take(build_net(source("DenseImageData")), 1)


CLASSIFIER = (
    layer("Convolution", "convolution_param { num_output: 3 kernel_size: 1 }", "data", "y", "y")
    + layer("ReLU", "", "y", "y", "relu")
    + layer("SoftmaxWithLoss", "loss_param { ignore_label: 255 }", "y label", "loss", "loss")
)


@pytest.mark.parametrize("kind", ["DenseImageData", "ImageSegData"])
def test_a_label_past_the_classes_names_its_file(kind):
    write_pairs((1, 3), (1, 3))
    for n, labels in enumerate([[0, 2, 255], [0, 3, 255]]):
        cv2.imwrite(f"{n}_labels.png", np.array([labels], np.uint8))
    net = build_net(source(kind) + CLASSIFIER)
    with pytest.raises(CupressoError, match=r"list.txt:2: 1_labels.png: label 3 is out of range"):
        take(net, 1)


def test_a_net_can_be_checked_without_its_list(capsys):
    Path("net.prototxt").write_text(source("ImageSegData", "", "crop_size: 9") + CLASSIFIER)
    assert run_main(main, "check", "net.prototxt") == 0
