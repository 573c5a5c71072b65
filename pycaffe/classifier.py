"""Classify whole images."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from cupresso.files import StrPath

from . import io
from .net_for_images import NetForImages


class Classifier(NetForImages):
    """A net that resizes, crops and classifies images.

    Args:
        model_file: The path of a deploy net, whose first input is (batch, channels, height, width).
        pretrained_file: The path of its weights.
        image_dims: The (height, width) that images are resized to before they are cropped. By
            default it is the input's size.
        mean: A value for each channel or an image of (channels, height, width), to subtract.
        input_scale: The factor that is applied after the mean.
        raw_scale: The factor that is applied before the mean, usually 255.
        channel_swap: The new order of the channels. (2, 1, 0) turns RGB into BGR.

    Raises:
        CupressoError: A file is missing or wrong.
        ValueError: The net has no image input, or `mean` or `channel_swap` does not fit it.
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
        """Return the scores of the images, as an array of shape (images, classes).

        Args:
            inputs: Images of shape (height, width, channels), as `caffe.io.load_image` gives.
            oversample: Whether to average over the ten crops of `caffe.io.oversample`. Otherwise
                only the centre crop is scored.
        """
        images = (io.resize_image(image, self.image_dims) for image in inputs)
        tens = (io.oversample([image], self.crop_dims) for image in images)
        if not oversample:
            return self._scores(crops[4] for crops in tens)
        scores = self._scores(crop for crops in tens for crop in crops)
        return np.asarray(scores.reshape(-1, 10, np.prod(scores.shape[1:], dtype=int)).mean(axis=1))
