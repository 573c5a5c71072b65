import textwrap

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import caffe
from caffe import io
from caffe.proto import caffe_pb2

from support.real_caffe import Job, run_jobs

SIZES = [(5, 4), (23, 17), (11, 9), (2, 3)]


def picture(*shape):
    return np.random.RandomState(0).rand(*shape).astype(np.float32)


def transformer(shape=(1, 3, 4, 5)):
    made = io.Transformer({"data": shape})
    made.set_transpose("data", (2, 0, 1))
    made.set_raw_scale("data", 255)
    made.set_input_scale("data", 0.5)
    return made


@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 3, 1, 2)])
def test_arrays_pass_through_blobs(shape):
    array = np.arange(1, np.prod(shape) + 1).reshape(shape)
    blob = io.array_to_blobproto(array, -array)
    assert list(blob.data) == array.ravel().tolist()
    assert_array_equal(io.blobproto_to_array(blob, return_diff=True), -array * 1.0, strict=True)
    _, second = io.blobprotovector_str_to_arraylist(
        io.arraylist_to_blobprotovector_str([array] * 2)
    )
    assert_array_equal(second, array * 1.0, strict=True)


def test_old_and_double_blobs_are_read():
    blob = caffe_pb2.BlobProto(num=1, channels=2, height=1, width=1, double_data=[0.1, 0.2])
    assert io.blobproto_to_array(blob).tolist() == [[[[0.1]], [[0.2]]]]


@pytest.mark.parametrize(("given", "read"), [(np.uint8, np.uint8), (np.int64, np.float64)])
def test_arrays_pass_through_datums(given, read):
    array = np.arange(24, dtype=given).reshape(4, 3, 2).T
    datum = io.array_to_datum(array, np.int64(7))
    assert list(datum.data or datum.float_data) == array.ravel().tolist()
    assert datum.label == 7
    assert not io.array_to_datum(array).HasField("label")
    assert_array_equal(io.datum_to_array(datum), array.astype(read), strict=True)
    assert io.datum_to_array(datum).flags.writeable


def test_preprocess_runs_its_steps_in_order_and_deprocess_undoes_them():
    image, steps = picture(4, 5, 3), transformer()
    steps.set_channel_swap("data", (1, 2, 0))
    steps.set_mean("data", np.array([1, 2, 3]))
    item = steps.preprocess("data", image)
    assert_allclose(item[2], (image[:, :, 0] * 255 - 3) * 0.5, rtol=1e-6)
    assert_allclose(steps.deprocess("data", item[np.newaxis]), image, atol=1e-6)


def test_a_grey_image_is_left_as_it_was_and_comes_back_in_its_shape():
    image, steps = picture(4, 5, 1), transformer((1, 1, 4, 5))
    steps.set_mean("data", np.ones((4, 5)))
    restored = steps.deprocess("data", steps.preprocess("data", image))
    assert_array_equal(image, picture(4, 5, 1))
    assert_allclose(restored, image, atol=1e-6, strict=True)


def test_a_mean_of_another_size_is_resized():
    steps = transformer()
    steps.set_mean("data", np.broadcast_to(np.array([[[3]], [[4]], [[5]]]), (3, 5, 6)))
    assert_allclose(steps.mean["data"], np.broadcast_to([[[3]], [[4]], [[5]]], (3, 4, 5)), 1e-6)


def test_resize_mirrors_the_border_as_it_does_in_caffe():
    resized = io.resize(np.uint8([[10, 50, 200], [90, 30, 250]]), (3, 4))
    assert resized.shape == (3, 4)
    assert_allclose(resized[0], [0.102941, 0.148693, 0.420752, 0.737745], atol=1e-6)  # recorded
    assert io.resize(picture(4, 5, 3), (2, 7, 3)).shape == (2, 7, 3)
    with pytest.raises(ValueError, match="Only height and width can change"):
        io.resize(picture(4, 5, 3), (4, 5, 1))


def test_growing_fades_the_border_unless_there_are_two_or_four_channels():
    row = np.array([[[2], [6], [10]]], np.float32)
    assert_allclose(io.resize_image(row, (1, 6)).ravel(), [2, 3, 5, 7, 9, 8])
    assert_allclose(io.resize_image(row, (1, 6), 0).ravel(), [2, 2, 6, 6, 10, 10])
    assert_allclose(io.resize_image(row.repeat(2, 2), (1, 5))[0, :, 1], [2, 4, 6, 8, 10])


def test_shrinking_blurs_first():
    stripes = np.zeros((1, 90, 1))
    stripes[:, 1::3] = 1
    assert_allclose(io.resize_image(stripes, (1, 10))[0, 2:-2], 1 / 3, atol=1e-3)


@pytest.mark.parametrize("order", [2, 3, 4, 5])
def test_a_spline_follows_a_parabola(order):
    parabola = np.linspace(-1, 1, 61).reshape(-1, 1, 1).repeat(2, 2) ** 2
    resized = io.resize_image(parabola, (100, 1), order)[:, 0, 0]
    assert_allclose(resized[30:70], np.linspace(-1, 1, 100)[30:70] ** 2, atol=1e-6)


def test_oversample_takes_corners_centre_and_mirrors():
    crops = io.oversample([np.arange(20).reshape(4, 5, 1)] * 2, (2, 2))
    assert crops.shape == (20, 2, 2, 1)
    assert crops[10:, 0, 0, 0].tolist() == [0, 3, 10, 13, 6, 1, 4, 11, 14, 7]


def test_load_image_gives_rgb_or_luminance_from_0_to_1(tmp_path):
    Image.new("RGBA", (2, 1), (255, 0, 51, 9)).save(tmp_path / "colour.png")
    Image.new("I;16", (2, 1), 13107).save(tmp_path / "deep.png")
    assert_allclose(io.load_image(tmp_path / "colour.png"), [[[1, 0, 0.2]] * 2])
    assert_allclose(io.load_image(tmp_path / "colour.png", False), [[[0.22692]] * 2])
    assert_array_equal(
        io.load_image(tmp_path / "deep.png"), np.full((1, 2, 3), 0.2, "f"), strict=True
    )
    with pytest.raises(FileNotFoundError):
        io.load_image(tmp_path / "none.png")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: transformer().preprocess("date", picture(4, 5, 3)), "net inputs: data"),
        (lambda: transformer().set_transpose("data", (1, 0)), "has 3 axes"),
        (lambda: transformer().set_channel_swap("data", (1, 0)), "has 3 channel"),
        (lambda: transformer().set_mean("data", np.ones(2)), r"shape \(3,\) or"),
        (lambda: transformer().set_mean("data", np.ones((4, 5, 3))), r"has \(4, 5, 3\)"),
        (lambda: transformer().set_mean("data", np.ones((1, 3, 4, 5))), "must have the shape"),
        (lambda: io.resize_image(picture(4, 5), (2, 2)), "height, width, channels"),
        (lambda: io.resize_image(picture(4, 5, 1), (0, 2)), "1 or more"),
        (lambda: io.resize_image(picture(4, 5, 1), (2, 2), 6), "0 to 5"),
        (lambda: io.oversample([picture(4, 5, 1)], (5, 5)), "does not fit"),
        (lambda: io.array_to_datum(picture(4, 5)), "channels, height, width"),
        (lambda: io.datum_to_array(caffe_pb2.Datum(encoded=True)), "Decode it"),
    ],
)
def test_a_mistake_says_what_was_expected(mistake, words):
    with pytest.raises(ValueError, match=words):
        mistake()


# Caffe 1.0 leaves the border to scikit-image's default. Master asks for a constant one.
AS_MASTER = """
    import functools, skimage.transform
    caffe.io.resize = functools.partial(skimage.transform.resize, mode="constant")
"""

RESIZES = """
    for name, image in given.items():
        for size in sizes:
            for order in range(2 if image.shape[2] in (1, 3) else 6):
                key = "%s %d %d %d" % (name, size[0], size[1], order)
                results[key] = caffe.io.resize_image(image, size, order)
"""

PIPELINE = """
    for name in names:
        results[name] = caffe.io.load_image(name)
        if name != "RGBA.png":
            results["grey " + name] = caffe.io.load_image(name, color=False)
    steps = caffe.io.Transformer({"data": (1, 3, 6, 5)})
    steps.set_transpose("data", (2, 0, 1))
    steps.set_channel_swap("data", (2, 1, 0))
    steps.set_raw_scale("data", 255)
    steps.set_mean("data", np.array([100.0, 110, 120]))
    steps.set_input_scale("data", 1 / 128)
    results["item"] = steps.preprocess("data", results["RGB.jpg"])
    results["restored"] = steps.deprocess("data", results["item"])
    results["crops"] = caffe.io.oversample([results["RGB.png"]], (4, 6))
"""


@pytest.mark.caffe
def test_images_have_the_numbers_of_real_caffe(folder):
    colours = Image.fromarray((picture(11, 9, 3) * 255).astype(np.uint8))
    names = ["RGB.png", "RGBA.png", "L.png", "P.png", "1.png", "RGB.bmp", "RGB.jpg", "L.jpg"]
    for name in names:
        colours.convert(name.partition(".")[0]).save(name, subsampling=0)
    turned = Image.Exif()
    turned[0x0112] = 6
    colours.save("turned.jpg", exif=turned, subsampling=0)
    images = {str(channels): picture(11, 9, channels) * 9 - 2 for channels in (1, 2, 3)}
    jobs = [
        Job(RESIZES, {"sizes": SIZES}, images),
        Job(PIPELINE, {"names": [*names, "turned.jpg"]}),
    ]
    _, *expected = run_jobs([Job(AS_MASTER), *jobs], folder)
    for job, theirs in zip(jobs, expected, strict=True):
        ours = {}
        scope = {"caffe": caffe, "np": np, "given": job.given, "results": ours}
        exec(textwrap.dedent(job.script), scope | job.settings)
        assert ours.keys() == theirs.keys()
        for name, array in theirs.items():
            assert_allclose(ours[name], array, atol=1e-5, err_msg=name, strict=True)
