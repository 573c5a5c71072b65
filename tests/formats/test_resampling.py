import cv2
import numpy as np
import pytest

from cupresso.formats.resampling import Interpolation, resample

from support.pictures import noise, with_opencv

SIZES = [(1, 1), (3, 50), (17, 23), (20, 30), (40, 60), (41, 13), (97, 131)]


@pytest.mark.parametrize("method", Interpolation)
def test_resampling_gives_opencvs_pixels(method):
    flag = getattr(cv2, f"INTER_{method.name}")
    allowed = 0 if method in (Interpolation.NEAREST, Interpolation.LINEAR) else 1
    for old in SIZES:
        image = noise(3, *old)
        for height, width in SIZES:
            expected = with_opencv(cv2.resize, image, (width, height), interpolation=flag)
            errors = np.abs(resample(image, height, width, method).astype(int) - expected)
            assert errors.max() <= allowed, (old, height, width)
