from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....backends.ir.expr import Shape
from ....formats.datasets.pair_lists import ListedPair
from ....formats.images import resize
from ...core.registry import register
from ...data.label_maps import LabelMapStream


@register("ImageLabelmapData")
class ImageLabelmapData(LabelMapStream):
    """HED's and RCF's images and edge maps, from a list with both files on each line.

    Tops: images (N, C, H, W) and targets (N, 1, H, W). A grey level of 128 or more is an edge, and
    gives 1. A lower one gives 0, or with RCF's `soft_edges` the level divided by 255, which
    BalancedSigmoidLoss leaves out.
    """

    block = "image_data_param"
    settings = (block, "transform_param")

    def read_labels(self, pair: ListedPair, stored_size: Shape, size: Shape) -> NDArray[Any]:
        levels = resize(self.read_map(pair, stored_size), *size)
        weak = levels / np.float32(255) if self.spec.image_data_param.soft_edges else 0
        return np.where(levels >= 128, np.float32(1), weak)
