"""Each step of SSD's augmentation, against OpenCV or a formula."""

import cv2
import numpy as np
import pytest
from google.protobuf import text_format

from cupresso.layers.forks.ssd.augmentation.distortion import distort
from cupresso.layers.forks.ssd.augmentation.noise import add_noise
from cupresso.layers.forks.ssd.augmentation.objects import seen_through
from cupresso.layers.forks.ssd.augmentation.resizing import resize_image
from cupresso.layers.forks.ssd.augmentation.sampling import choose_crop
from cupresso.protos import caffe_pb2 as pb

from support.pictures import noise, with_opencv

IMAGE = with_opencv(cv2.blur, noise(3, 45, 70), (2, 2))


def settings(kind, text):
    return text_format.Parse(text, kind())


def generator(seed=0):
    return np.random.default_rng(seed)


def difference(actual, expected):
    assert actual.dtype == np.uint8 and actual.shape == expected.shape
    return np.abs(actual.astype(int) - expected).max()


def in_space(there, back, channel, change):
    def apply(image):
        planes = list(cv2.split(cv2.cvtColor(image, there)))
        planes[channel] = change(planes[channel])
        return cv2.cvtColor(cv2.merge(planes), back)

    return apply


def affine(gain, shift):
    return lambda image: cv2.addWeighted(image, gain, image, 0, shift)


HSV = cv2.COLOR_BGR2HSV, cv2.COLOR_HSV2BGR
LUMA = cv2.COLOR_BGR2YCrCb, cv2.COLOR_YCrCb2BGR, 0


class AtFraction:
    """A generator whose every uniform number lies at one fraction of its range."""

    def __init__(self, fraction):
        self.fraction = fraction

    def random(self):
        return self.fraction

    def uniform(self, low, high):
        return low + self.fraction * (high - low)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("brightness_prob: 1 brightness_delta: 32", lambda f: affine(1, 64 * f - 32)),
        ("contrast_prob: 1 contrast_lower: 0.5 contrast_upper: 1.5", lambda f: affine(0.5 + f, 0)),
        (
            "saturation_prob: 1 saturation_lower: 0.5 saturation_upper: 1.5",
            lambda f: in_space(*HSV, 1, affine(0.5 + f, 0)),
        ),
        ("hue_prob: 1 hue_delta: 20", lambda f: in_space(*HSV, 0, affine(1, 40 * f - 20))),
    ],
)
@pytest.mark.parametrize("fraction", [0.125, 0.875])
def test_distortions_agree_with_opencv(text, expected, fraction):
    actual = distort(IMAGE, settings(pb.DistortionParameter, text), AtFraction(fraction))
    assert difference(actual, with_opencv(expected(fraction), IMAGE)) <= 1


def test_a_distortion_happens_as_often_as_its_probability_says():
    param, numbers = settings(pb.DistortionParameter, "random_order_prob: 0.3"), generator()
    pixel = np.arange(3, dtype=np.uint8).reshape(3, 1, 1)
    orders = [tuple(distort(pixel, param, numbers).ravel()) for _ in range(2000)]
    assert len(set(orders)) == 6
    assert orders.count((0, 1, 2)) / 2000 == pytest.approx(0.7 + 0.3 / 6, abs=0.04)


def through_jpeg(image):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 30])[1], 1)


@pytest.mark.parametrize(
    ("text", "expected", "allowed"),
    [
        ("decolorize: true", lambda x: cv2.merge([cv2.cvtColor(x, cv2.COLOR_BGR2GRAY)] * 3), 1),
        ("gauss_blur: true", lambda x: cv2.GaussianBlur(x, (7, 7), 1.5), 1),
        ("hist_eq: true", in_space(*LUMA, cv2.equalizeHist), 0),
        ("clahe: true", in_space(*LUMA, cv2.createCLAHE(4).apply), 1),
        ("jpeg: 30", through_jpeg, 1),
        ("erode: true", lambda x: cv2.erode(x, cv2.getStructuringElement(2, (3, 3))), 0),
        ("posterize: true inverse: true", lambda x: 255 - (x & 0xC0 | 0x20), 0),
        ("convert_to_hsv: true", lambda x: cv2.cvtColor(x, cv2.COLOR_BGR2HSV), 0),
    ],
)
def test_noise_filters_agree_with_opencv(text, expected, allowed):
    for image in (IMAGE, IMAGE[:, :40, :64], np.tile(IMAGE, (1, 4, 4))):
        actual = add_noise(image, settings(pb.NoiseParameter, text), generator())
        assert difference(actual, with_opencv(expected, image)) <= allowed


def test_salt_and_pepper_sets_a_fraction_of_the_pixels():
    text = "saltpepper: true saltpepper_param { fraction: 0.1 value: [1, 2, 3] }"
    black = np.zeros((3, 100, 100), np.uint8)
    pixels = add_noise(black, settings(pb.NoiseParameter, text), generator()).reshape(3, -1).T
    colors, counts = np.unique(pixels, axis=0, return_counts=True)
    assert colors.tolist() == [[0, 0, 0], [1, 2, 3]]
    assert counts[1] == pytest.approx(10000 * (1 - np.exp(-0.1)), abs=30)  # Some are hit twice.


@pytest.mark.parametrize(
    ("mode", "border"),
    [
        ("CONSTANT", cv2.BORDER_CONSTANT),
        ("MIRRORED", cv2.BORDER_REFLECT101),
        ("REPEAT_NEAREST", cv2.BORDER_REPLICATE),
    ],
)
def test_padding_agrees_with_opencv(mode, border):
    text = f"resize_mode: FIT_LARGE_SIZE_AND_PAD height: 99 width: 20 pad_mode: {mode}"
    param = settings(pb.ResizeParameter, f"{text} pad_value: [1, 2, 3]")
    small = with_opencv(cv2.resize, IMAGE, (20, 12))
    expected = with_opencv(cv2.copyMakeBorder, small, 43, 44, 0, 0, border, value=(1, 2, 3))
    assert difference(resize_image(IMAGE, param, generator()), expected) == 0


def test_each_listed_interpolation_is_drawn():
    param = settings(pb.ResizeParameter, "height: 20 width: 30 interp_mode: [NEAREST, LINEAR]")
    seen = {resize_image(IMAGE, param, generator(seed)).tobytes() for seed in range(12)}
    flags = cv2.INTER_NEAREST, cv2.INTER_LINEAR
    assert seen == {
        with_opencv(cv2.resize, IMAGE, (30, 20), interpolation=flag).tobytes() for flag in flags
    }


SAMPLER = "sampler { min_scale: 0.3 min_aspect_ratio: 0.5 max_aspect_ratio: 2 } max_sample: 1"
BOX = np.array([[0.1, 0.2, 0.6, 0.8]], np.float32)


@pytest.mark.parametrize("measure", ["jaccard_overlap", "sample_coverage", "object_coverage"])
def test_crops_keep_to_their_constraint_and_reach_both_bounds(measure):
    text = f"{SAMPLER} sample_constraint {{ min_{measure}: 0.4 max_{measure}: 0.6 }}"
    sampler, numbers, values = settings(pb.BatchSampler, text), generator(), []
    for _ in range(100):
        left, top, right, bottom = choose_crop([sampler], BOX, numbers)
        assert 0 <= left < right <= 1 and 0 <= top < bottom <= 1
        assert 0.499 < (right - left) / (bottom - top) < 2.001
        area = (right - left) * (bottom - top)
        shared = (min(right, 0.6) - max(left, 0.1)) * (min(bottom, 0.8) - max(top, 0.2))
        whole = {"j": area + 0.3 - shared, "s": area, "o": 0.3}[measure[0]]
        values.append(shared / whole)
    assert 0.399 < min(values) < 0.42 and 0.58 < max(values) < 0.601


def test_each_offered_crop_is_equally_likely_and_a_sampler_may_offer_none():
    whole = settings(pb.BatchSampler, "max_sample: 1 max_trials: 1")
    three = settings(pb.BatchSampler, "sampler { min_scale: 0.5 max_scale: 0.5 } max_sample: 3")
    never = settings(pb.BatchSampler, f"{SAMPLER} sample_constraint {{ min_jaccard_overlap: 1 }}")
    numbers = generator()
    assert choose_crop([never], BOX, numbers) is None
    crops = [choose_crop([whole, never, three], BOX, numbers).tolist() for _ in range(400)]
    assert crops.count([0, 0, 1, 1]) / 400 == pytest.approx(0.25, abs=0.07)


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("", [1, 2, 3]),
        ("emit_constraint { emit_type: CENTER }", [1, 2]),
        ("emit_constraint { emit_type: MIN_OVERLAP emit_overlap: 0.8 }", [1]),
    ],
)
def test_a_crop_keeps_the_objects_that_emit_constraint_says(text, kept):
    spans = {1: (0.1, 0.3), 2: (0.2, 0.6), 3: (0.4, 0.9), 4: (0.5, 1)}
    objects = np.float32([[n, 0, left, 0, right, 1, 0] for n, (left, right) in spans.items()])
    seen = seen_through(
        objects, np.array([0, 0, 0.5, 1]), settings(pb.TransformationParameter, text)
    )
    assert seen[:, 0].tolist() == kept
    np.testing.assert_allclose(seen[:, [2, 4]], [[0.2, 0.6], [0.4, 1], [0.8, 1]][: len(kept)])
