import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from cupresso.errors import CupressoError
from cupresso.formats.images import (
    ENCODINGS,
    Channels,
    decode_image,
    encode_image,
    mirrored,
    read_image,
    resize,
)

from support.pictures import noise, write_every_kind
from support.real_caffe import Job, run_jobs

pytestmark = pytest.mark.usefixtures("folder")


def saved(array, kind="PNG", **options):
    content = io.BytesIO()
    Image.fromarray(array).save(content, kind, **options)
    return content.getvalue()


def test_colour_is_bgr_and_alpha_stays_only_when_nothing_is_forced():
    rgba = noise(4, 5, 4)
    bgra = np.moveaxis(rgba, 2, 0)[[2, 1, 0, 3]]
    np.testing.assert_array_equal(decode_image(saved(rgba), Channels.STORED), bgra, strict=True)
    np.testing.assert_array_equal(decode_image(saved(rgba), Channels.COLOR), bgra[:3])


@pytest.mark.parametrize("kind", ["PNG", "BMP"])
def test_grey_is_luma(kind):
    rgb = noise(4, 5, 3)
    gray = decode_image(saved(rgb, kind), Channels.GRAY)
    np.testing.assert_allclose(gray, [rgb @ [0.299, 0.587, 0.114]], atol=1.01)


def test_sixteen_bits_keep_their_high_byte():
    content = saved(np.array([[0x01FF, 0xFE00]], np.uint16))
    assert decode_image(content, Channels.COLOR).tolist() == [[[1, 254]]] * 3


def test_a_photo_is_turned_upright_unless_it_is_wanted_as_stored():
    exif = Image.Exif()
    exif[0x0112] = 6
    content = saved(noise(8, 16, 3), "JPEG", exif=exif)
    turned = np.rot90(decode_image(content, Channels.STORED), -1, (1, 2))
    np.testing.assert_array_equal(decode_image(content, Channels.COLOR), turned)


@pytest.mark.parametrize("extension", ENCODINGS)
def test_what_is_encoded_decodes_again(extension):
    pixels = np.broadcast_to(np.uint8([10, 100, 200])[:, None, None], (3, 40, 48))
    decoded = decode_image(encode_image(pixels, extension), Channels.COLOR)
    np.testing.assert_allclose(decoded, pixels, atol=2 if extension.startswith("jp") else 0)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "cat is empty"),
        (b"<html>", "cat is not a JPEG"),
        (saved(noise(4, 4), "EPS"), "cat is not a JPEG"),
        (saved(noise(40, 40), "JPEG")[:-300], "cat cannot be decoded: .*truncated"),
        (saved(np.ones((2, 2), np.float32), "TIFF"), "32 bits"),
    ],
    ids=["empty", "page", "postscript", "cut", "floats"],
)
def test_what_is_no_image_is_named(content, expected):
    with pytest.raises(CupressoError, match=expected):
        decode_image(content, Channels.COLOR, "cat")


@pytest.mark.parametrize("size", [(3, 4), (30, 7), (13, 40), (1, 1)])
def test_resizing_interpolates_between_centres_and_does_not_blur(size):
    pixels = expected = noise(2, 13, 17)
    for axis, new in enumerate(size, start=1):
        old = pixels.shape[axis]
        centres = (np.arange(new) + 0.5) * old / new - 0.5
        expected = np.apply_along_axis(
            lambda line, at: np.interp(at, np.arange(len(line)), line), axis, expected, centres
        )
    np.testing.assert_allclose(resize(pixels, *size), expected, atol=1)


@pytest.mark.caffe
def test_pixels_are_those_of_the_opencv_in_caffe(folder):
    names = write_every_kind()
    sizes = np.random.default_rng(0).integers(1, 90, (200, 4)).tolist()
    sizes += [[40, 60, 20, 30], [375, 500, 256, 256]]
    images = {str(n): noise(1 + n % 2 * 2, *size[:2]) for n, size in enumerate(sizes)}
    script = """
        import cv2
        planes = lambda image: np.atleast_3d(image).transpose(2, 0, 1)
        for name in names:
            for mode, flag in (("color", 1), ("gray", 0), ("stored", -1)):
                results[mode + name] = planes(cv2.imdecode(np.fromfile(name, np.uint8), flag))
        for n, size in enumerate(sizes):
            image = given[str(n)].transpose(1, 2, 0).copy()
            results[str(n)] = planes(cv2.resize(image, (size[3], size[2])))
    """
    (theirs,) = run_jobs([Job(script, {"names": names, "sizes": sizes}, images)], folder)
    for (key, image), size in zip(images.items(), sizes, strict=True):
        np.testing.assert_array_equal(resize(image, *size[2:]), theirs[key], str(size))
    wrong = {}
    for name in names:
        for channels in Channels:
            # Caffe aborts on 16 bits here, and what OpenCV makes of such a TIFF varies.
            if channels is Channels.STORED and name.startswith(("deep", "alpha.t", "cmyk.t")):
                continue
            ours, expected = read_image(name, channels), theirs[channels.value + name]
            error = abs(ours.astype(int) - expected).max() if ours.shape == expected.shape else 256
            if error > name.endswith(".jpg"):  # libjpeg 9 and libjpeg-turbo round differently.
                wrong[name, channels.value] = int(error)
    assert not wrong


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_every_orientation_is_turned_as_pillow_turns_it(kind):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        content = saved(noise(8, 16, 3), kind, exif=exif)
        expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
        pixels = decode_image(content, Channels.COLOR)
        np.testing.assert_array_equal(pixels[::-1].transpose(1, 2, 0), expected)


def test_flaws_that_spoil_no_pixel_are_overlooked():
    rgb, text, long_text = noise(24, 40, 3), PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    text.add_text("note", "sound")
    long_text.add_text("note", "x" * (2 << 20), zip=True)
    # An orientation of 3, and an XResolution that is text where a fraction belongs.
    tags = struct.pack("<HHII", 0x0112, 3, 1, 3) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    png, jpeg = (decode_image(saved(rgb, kind), Channels.COLOR) for kind in ("PNG", "JPEG"))
    for content, expected in [
        (saved(rgb, pnginfo=text).replace(b"sound", b"wrong"), png),
        (saved(rgb, pnginfo=long_text), png),
        (saved(rgb, "JPEG")[:-2], jpeg),
        (saved(rgb, "JPEG")[:-1], jpeg),
        (saved(rgb, "JPEG", progressive=True)[:-2], jpeg),
        (saved(rgb, "JPEG", exif=exif), jpeg[:, ::-1, ::-1]),
    ]:
        np.testing.assert_array_equal(decode_image(content, Channels.COLOR), expected)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_lacks_pixels_stays_an_error(progressive):
    content = saved(noise(24, 40, 3), "JPEG", progressive=progressive)
    for length in range(20, len(content) - 8):
        with pytest.raises(CupressoError):
            decode_image(content[:length], Channels.COLOR)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("shape", [(1, 2, 3), (3, 64, 64), (3, 41, 43), (1, 1, 5000)])
def test_mirroring_reverses_each_row(shape, dtype):
    image = np.random.default_rng(0).integers(0, 256, shape).astype(dtype)
    for view in (image, image[:, :, ::-1], image[:, :, 1:]):
        np.testing.assert_array_equal(mirrored(view), np.flip(view, 2), strict=True)
