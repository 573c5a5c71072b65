"""Inputs whose size changes from call to call. Real Caffe's Python 3.6 imports this module too."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np


def images_of_new_sizes(least: "Sequence[int]", most: "Sequence[int]") -> "Iterator[Any]":
    """Yield a colour image of each height and width within the bounds, in a shuffled order.

    No size comes again until all have come.
    """
    generator = np.random.RandomState(0)
    heights, widths = range(least[0], most[0] + 1), range(least[1], most[1] + 1)
    pixels = generator.rand(3 * most[0] * most[1]).astype(np.float32)
    while True:
        for index in generator.permutation(len(heights) * len(widths)):
            height, width = heights[index // len(widths)], widths[index % len(widths)]
            yield pixels[: 3 * height * width].reshape(1, 3, height, width)
