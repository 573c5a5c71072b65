"""Classify whole images."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from cupresso.files import StrPath

from . import io
from .net_for_images import NetForImages


class Classifier(NetForImages):
    """A net that resizes images to `image_dims`, and classifies crops the size of its input.

    With no `image_dims`, a crop is the whole image. The other settings are Transformer's.
    """

    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        image_dims: io.Sizes | None = None,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.crop_dims = np.array(self.blobs[self.inputs[0]].data.shape[2:])
        self.image_dims = (
            self.crop_dims if image_dims is None or not len(image_dims) else image_dims
        )

    def predict(self, inputs: Iterable[io.Array], oversample: bool = True) -> io.Array:
        """Return a row of scores for each image of shape (height, width, channels).

        With `oversample` it is the mean over the ten crops of `caffe.io.oversample`, and
        otherwise that of the centre crop.
        """
        images = (io.resize_image(image, self.image_dims) for image in inputs)
        tens = (io.oversample([image], self.crop_dims) for image in images)
        if not oversample:
            return self._scores(crops[4] for crops in tens)
        scores = self._scores(crop for crops in tens for crop in crops)
        return np.asarray(scores.reshape(-1, 10, np.prod(scores.shape[1:], dtype=int)).mean(axis=1))
