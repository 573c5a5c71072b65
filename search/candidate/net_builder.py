"""Writes the layers of a candidate. Blobs are (batch, channels, steps)."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...formats.models.blobs import StoredBlob, to_proto
from ...protos import caffe_pb2 as pb
from ..data.series import Layout
from ..task import Task

LECUN = {"type": "xavier"}
GLOROT = {"type": "xavier", "variance_norm": "AVERAGE"}
FROZEN = {"lr_mult": 0, "decay_mult": 0}
UNPENALISED = {"decay_mult": 0}
_STEM_KERNEL = 9


class NetBuilder:
    """Each method adds layers and returns the name of their last top."""

    def __init__(self, layout: Layout, outputs: int, task: Task) -> None:
        self.steps, self.channels = layout.steps, layout.channels
        self.outputs, self.task = outputs, task
        self.masks = ["mask"] if layout.is_masked else []  # as further bottoms
        self.faint: NDArray[np.float64] | None = None  # see amplitude.py
        self.layers: list[pb.LayerParameter] = []
        self._counts = Counter[str]()

    def add(self, kind: str, *bottoms: str, name: str = "", **fields: Any) -> str:
        self._counts[kind] += 1
        name = name or f"{kind.lower()}{self._counts[kind]}"
        fields.setdefault("top", [name])
        self.layers.append(pb.LayerParameter(name=name, type=kind, bottom=bottoms, **fields))
        return name

    def fixed(self, kind: str, x: str, values: Sequence[ArrayLike], **fields: Any) -> str:
        """Add a layer with frozen parameters, whose values are written in the prototxt."""
        blobs = [to_proto(StoredBlob(np.asarray(each, np.float32))) for each in values]
        return self.add(kind, x, blobs=blobs, param=[FROZEN] * len(blobs), **fields)

    def convolve(
        self, x: str, filters: int, kernel: int, is_penalised: bool = False, **settings: Any
    ) -> str:
        """Add a convolution that keeps the length. It has no bias, since BatchNorm follows."""
        settings = same_length(kernel, settings.get("dilation", [1])[0]) | settings
        settings |= {"num_output": filters, "weight_filler": LECUN}
        param = [] if is_penalised else [UNPENALISED]
        return self.add("Convolution", x, param=param, convolution_param=settings)

    def normalise(self, x: str, masks: Sequence[str] | None = None) -> str:
        masks = self.masks if masks is None else masks
        x = self.add("BatchNorm", x, *masks, batch_norm_param={"eps": 1e-3})
        return self.add("Scale", x, param=[UNPENALISED] * 2, scale_param={"bias_term": True})

    def rectify(self, x: str) -> str:
        return self.masked(self.add("ReLU", x))

    def masked(self, x: str) -> str:
        return self.add("Mask", x, *self.masks) if self.masks else x

    def average(self, x: str) -> str:
        """Add an average over time."""
        settings = {"pool": "AVE", "global_pooling": True}
        return self.add("Pooling", x, *self.masks, pooling_param=settings)

    def dense(
        self, x: str, units: int, filler: dict[str, str] = GLOROT, is_penalised: bool = True
    ) -> str:
        settings = {"num_output": units, "weight_filler": filler}
        param = [{} if is_penalised else UNPENALISED, UNPENALISED]
        return self.add("InnerProduct", x, param=param, inner_product_param=settings)

    def shorten(self, x: str, stride: int, filters: int) -> str:
        """Add a small convolution and a pooling that shorten the series by `stride`."""
        if (stride := min(stride, self.steps)) == 1:
            return x
        x = self.rectify(self.normalise(self.convolve(x, filters, _STEM_KERNEL)))
        window = {"kernel_size": stride, "stride": stride}
        self.masks = [self.add("Pooling", mask, pooling_param=window) for mask in self.masks]
        self.steps, self.channels = -(-self.steps // stride), filters
        return self.add("Pooling", x, pooling_param=window)


def same_length(kernel: int, dilation: int = 1) -> dict[str, Any]:
    """Return settings that keep the length. As in Keras, an even kernel pads more at the end."""
    before, odd = divmod(dilation * (kernel - 1), 2)
    uneven = {"pad_end": [before + 1]} if odd else {}
    return {"kernel_size": [kernel], "pad": [before], "bias_term": False, **uneven}
