"""Images of one colour, for the background of an expansion and for padding."""

from collections.abc import Sequence

import numpy as np

from .....backends.ir.expr import Shape
from .....formats.images import Pixels, saturate


def plain_image(shape: Shape, color: Sequence[float]) -> Pixels:
    """Return an image of `color`, which has one value, one for each channel, or none."""
    image = np.empty(shape, np.uint8)
    image[...] = saturate(np.array(color or [0], np.float32)).reshape(-1, 1, 1)
    return image
