"""What Classifier and Detector share: a trained net with a Transformer for its first input."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from cupresso.files import StrPath

from .io import Array, Transformer
from .net import Net
from .proto import caffe_pb2


class NetForImages(Net):
    """`mean`, `input_scale`, `raw_scale` and `channel_swap` are those of `caffe.io.Transformer`."""

    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        mean: ArrayLike | None,
        input_scale: float | None,
        raw_scale: float | None,
        channel_swap: Sequence[int] | None,
    ) -> None:
        super().__init__(model_file, caffe_pb2.TEST, weights=pretrained_file)
        if not self.inputs or self.blobs[self.inputs[0]].data.ndim != 4:
            raise ValueError(
                f"{model_file}: expected a deploy net, whose first input has the shape "
                "(batch, channels, height, width)."
            )
        name = self.inputs[0]
        self.transformer = Transformer({name: self.blobs[name].data.shape})
        self.transformer.set_transpose(name, (2, 0, 1))
        if mean is not None:
            self.transformer.set_mean(name, mean)
        if input_scale is not None:
            self.transformer.set_input_scale(name, input_scale)
        if raw_scale is not None:
            self.transformer.set_raw_scale(name, raw_scale)
        if channel_swap is not None:
            self.transformer.set_channel_swap(name, channel_swap)

    def _scores(self, images: Iterable[Array]) -> Array:
        """Return the net's first output for any number of images."""
        name = self.inputs[0]
        batch = np.array([self.transformer.preprocess(name, image) for image in images])
        if not len(batch):
            return np.zeros((0, *self.blobs[self.outputs[0]].data.shape[1:]), np.float32)
        return np.asarray(self.forward_all(None, **{name: batch})[self.outputs[0]])
