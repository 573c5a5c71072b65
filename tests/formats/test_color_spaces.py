import platform

import cv2
import numpy as np
import pytest

from cupresso.formats import color_spaces

from support.pictures import noise, with_opencv

IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
# Random colours, and all those whose channels tie or lie at the ends of their range.
LEVELS = np.array([0, 1, 127, 128, 254, 255], np.uint8)
COLORS = np.concatenate([noise(3, 500, 36), np.reshape(np.meshgrid(*[LEVELS] * 3), (3, 6, 36))], 1)


@pytest.mark.parametrize(
    ("convert", "code", "allowed"),
    [
        # OpenCV for ARM rounds this one differently from OpenCV for x86, which we follow.
        (color_spaces.bgr_to_hsv, cv2.COLOR_BGR2HSV, int(IS_ARM)),
        # OpenCV's own vector and scalar code round this one differently.
        (color_spaces.hsv_to_bgr, cv2.COLOR_HSV2BGR, 1),
        (color_spaces.bgr_to_ycrcb, cv2.COLOR_BGR2YCrCb, 0),
        (color_spaces.ycrcb_to_bgr, cv2.COLOR_YCrCb2BGR, 0),
    ],
)
def test_conversions_give_opencvs_values(convert, code, allowed):
    errors = convert(COLORS).astype(int) - with_opencv(cv2.cvtColor, COLORS, code)
    assert np.abs(errors).max() <= allowed
