from dataclasses import replace

import cv2
import numpy as np
import pytest

from cupresso.errors import CupressoError
from cupresso.formats.databases.annotated_datum import encode_annotated
from cupresso.formats.databases.database import write_database
from cupresso.formats.databases.datum import encode_datum
from cupresso.formats.images import encode_image
from cupresso.layers.core.context import Shard
from cupresso.protos import caffe_pb2 as pb

from support.batches import take
from support.nets import EVERY_BACKEND, build_net, layer
from support.pictures import noise, with_opencv

pytestmark = pytest.mark.usefixtures("folder")

SAMPLERS = """batch_sampler { max_sample: 1 max_trials: 1 }
    batch_sampler { sampler { min_scale: 0.3 min_aspect_ratio: 0.5 max_aspect_ratio: 2 }
                    sample_constraint { min_jaccard_overlap: 0.1 } max_sample: 3 }"""
GEOMETRY = "mirror: true expand_param { prob: 0.5 max_expand_ratio: 2 }"
EVERYTHING = f"""{GEOMETRY} mean_value: 100 emit_constraint {{ }}
    resize_param {{ height: 12 width: 16 interp_mode: [LINEAR, AREA, CUBIC] }}
    distort_param {{ hue_prob: 0.5 hue_delta: 18 brightness_prob: 0.5 brightness_delta: 32 }}"""


def box(label, *corners, difficult=False):
    sides = dict(zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
    return pb.NormalizedBBox(label=label, difficult=difficult, **sides)


def write(*examples):
    """A database of (pixels, boxes), or of records as they are given."""

    def record(pixels, boxes):
        datum = pb.Datum(data=encode_image(pixels, "png"), encoded=True, label=7)
        return encode_annotated(datum, boxes)

    records = [x if isinstance(x, bytes) else record(*x) for x in examples]
    write_database("db", [(b"%d.png" % n, value) for n, value in enumerate(records)])


def write_scenes(count):
    boxes = [box(n + 1, 0.1 * n, 0.2, 0.1 * n + 0.5, 0.8) for n in range(count)]
    write(*[(noise(3, 20 + n, 30), boxes[: n + 1]) for n in range(count)])


def annotated(transform="", samplers="", batch=2, kind="AnnotatedData"):
    text = f'data_param {{ source: "db" batch_size: {batch} }} transform_param {{ {transform} }}'
    text += f" annotated_data_param {{ {samplers} }}" if samplers else ""
    return layer(kind, text, "", "data label")


def batches(net, count):
    return [take(net, 1) for _ in range(count)]


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_tops_are_the_resized_images_and_a_row_for_each_box(backend):
    images = [noise(3, 10 + n, 20) for n in range(4)]
    first = [box(5, 0, 0, 0.5, 1), box(2, 0.5, 0.25, 1, 0.75, difficult=True), box(5, 0, 0, 2, 1)]
    write(*zip(images, [first, [box(1, 0.25, 0, 0.5, 0.5)], [], []], strict=True))
    text = annotated("mean_value: [1, 2, 3] scale: 0.5 resize_param { height: 6 width: 8 }")
    (data, labels), (_, nothing) = batches(build_net(text, backend), 2)
    resized = np.array([with_opencv(cv2.resize, image, (8, 6)) for image in images[:2]])
    np.testing.assert_array_equal(data, (resized - np.reshape([1, 2, 3], (3, 1, 1))) * 0.5)
    rows = [
        [0, 5, 0, 0, 0, 0.5, 1, 0],
        [0, 5, 1, 0, 0, 1, 1, 0],
        [0, 2, 0, 0.5, 0.25, 1, 0.75, 1],
        [1, 1, 0, 0.25, 0, 0.5, 0.5, 0],
    ]
    least = 8 if backend == "cuda" else 1  # A GPU gets rows of padding, so that shapes repeat.
    assert labels.tolist() == [[rows + [[-1] * 8] * (least - len(rows))]]
    assert nothing.tolist() == [[[[-1] * 8] * least]]


@pytest.mark.parametrize(
    "resizing",
    [
        "resize_param { height: 60 width: 90 }",
        "resize_param { height: 60 width: 90 } crop_h: 50 crop_w: 70",
        "resize_param { height: 60 width: 60 } crop_size: 60 pad: 8",
        "resize_param { height: 60 width: 90 resize_mode: FIT_LARGE_SIZE_AND_PAD }",
        "resize_param { height: 50 width: 50 resize_mode: FIT_SMALL_SIZE }",
    ],
)
def test_a_box_stays_on_its_object_through_every_change_of_geometry(resizing):
    image = np.zeros((3, 200, 300), np.uint8)
    image[:, 40:140, 30:150] = 255
    write((image, [box(1, 0.1, 0.2, 0.5, 0.7)]))
    seen = set()
    for data, labels in batches(build_net(annotated(f"{GEOMETRY} {resizing}", SAMPLERS, 1)), 15):
        rows, columns = np.nonzero(data[0, 0] > 127)
        corners = labels[0, 0, 0, 3:7] * np.tile(data.shape[:1:-1], 2)
        expected = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        np.testing.assert_allclose(corners, expected, atol=1.5)
        seen.add(expected)
    assert len(seen) > 10


def test_expansion_surrounds_the_distorted_image_with_the_plain_mean():
    write((np.full((3, 10, 10), 100, np.uint8), []))
    text = """mean_value: [10, 20, 30] expand_param { max_expand_ratio: 4 }
        distort_param { contrast_prob: 1 contrast_lower: 2 contrast_upper: 2 }"""
    sides = set()
    for data, _ in batches(build_net(annotated(text, batch=1)), 10):
        sides.add(data.shape[2])
        assert data.sum(axis=(0, 2, 3)).tolist() == [19000, 18000, 17000]
    assert len(sides) > 5 and min(sides) >= 10 and max(sides) < 40


def test_height_scale_and_width_scale_are_the_units_of_the_corners():
    write((noise(3, 10, 30), [box(1, 0.5, 0.5, 1, 1)]))
    sizes = "height: 20 width: 20 height_scale: 10 width_scale: 20"
    text = annotated(f"resize_param {{ resize_mode: FIT_SMALL_SIZE {sizes} }}", batch=1)
    data, labels = take(build_net(text), 1)
    assert data.shape == (1, 3, 20, 60)
    assert labels[0, 0, 0, 3:7].tolist() == [1.5, 1, 3, 2]


def test_records_for_classification_give_their_labels_unless_anno_type_is_set():
    write((noise(3, 4, 4), None))
    assert take(build_net(annotated()), 1)[1].tolist() == [[[[7]]]] * 2
    assert take(build_net(annotated("", "anno_type: BBOX")), 1)[1].shape == (1, 1, 1, 8)


def test_a_resumed_net_goes_on_as_the_first_does():
    write_scenes(5)
    net, resumed = (build_net(annotated(EVERYTHING, SAMPLERS)) for _ in range(2))
    batches(net, 3)
    resumed.seek(net.progress())
    np.testing.assert_equal(batches(resumed, 4), batches(net, 4))


def test_ranks_take_in_turn_the_batches_of_a_single_process():
    write_scenes(5)
    text = annotated(EVERYTHING, SAMPLERS)
    alone = batches(build_net(text), 6)
    for rank in range(2):
        net = build_net(text)
        (source,) = net.layers
        source.context = replace(source.context, shard=Shard(rank, 2))
        source.setup([])
        np.testing.assert_equal(batches(net, 3), alone[rank::2])


@pytest.mark.parametrize(
    ("record", "fact"),
    [
        ((noise(3, 4, 4), [box(1, 10, 20, 30, 40)]), "is outside its image"),
        ((noise(3, 4, 4), [box(1, 0.5, 0, 0.2, 1)]), "ends before it starts"),
        ((noise(3, 4, 4), [box(1, 0, 0, np.nan, 1)]), "not a finite number"),
        ((noise(3, 4, 4), [box(-2, 0, 0, 1, 1)]), "label -2"),
        ((noise(1, 4, 4), []), "force_color"),
        (encode_datum(noise(3, 4, 4), 1), "not an AnnotatedDatum"),
        (encode_annotated(pb.Datum(data=b"?", encoded=True), []), "is not a JPEG"),
    ],
)
def test_an_error_names_the_bad_record(record, fact):
    write((noise(3, 4, 4), []), record)
    with pytest.raises(CupressoError, match=f'layer "layer": db, key "1.png": .*{fact}'):
        take(build_net(annotated("mean_value: [1, 2, 3]")), 1)


@pytest.mark.parametrize(
    ("transform", "samplers", "fact"),
    [
        ("resize_param { height: 3 }", "", "set height and width"),
        ("resize_param { height: 3 width: 3 resize_mode: FIT_SMALL_SIZE }", "", "batch_size: 1"),
        ("expand_param { max_expand_ratio: 0.5 }", "", "max_expand_ratio"),
        ("distort_param { contrast_prob: 1 contrast_lower: 2 }", "", "contrast_upper"),
        ("noise_param { convert_to_lab: true }", "", "convert_to_lab"),
        ("crop_h: 2", "", "both crop_h and crop_w"),
        ("crop_h: 2 crop_w: 99", "", "only 20 by 30"),
        ("", "batch_sampler { sampler { max_scale: 2 } }", "max_scale <= 1"),
    ],
)
def test_impossible_settings_are_refused(transform, samplers, fact):
    write_scenes(1)
    with pytest.raises(CupressoError, match=fact):
        build_net(annotated(transform, samplers))


def test_a_data_layer_does_not_silently_ignore_the_forks_settings():
    write(encode_datum(noise(3, 4, 4), 1))
    with pytest.raises(CupressoError, match="only AnnotatedData applies resize_param"):
        build_net(annotated("resize_param { height: 3 width: 3 }", kind="Data"))
