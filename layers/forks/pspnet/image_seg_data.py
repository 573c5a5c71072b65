from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....backends.ir.expr import Shape
from ....errors import CupressoError
from ....formats.datasets.pair_lists import ListedPair, read_pair_list
from ....formats.images import resize
from ....protos import caffe_pb2 as pb
from ...core.layer import Count
from ...core.registry import register
from ...data.label_maps import LabelMapStream, Sample, resize_labels

_TRANSFORM = "transform_param"
_LINES = {
    pb.ImageDataParameter.NONE: "an image",
    pb.ImageDataParameter.IMAGE: "an image and its label",
    pb.ImageDataParameter.PIXEL: "an image and its label map",
}


@register("ImageSegData")
class ImageSegData(LabelMapStream):
    """The images and label maps of PSPNet and DeepLab, scaled at random, padded and cropped.

    A line of the list has an image, and then a label map with `label_type: PIXEL`, one label for
    all pixels with `IMAGE`, and nothing with `NONE`. Each sample is scaled by one of
    `scale_factors`. One that is smaller than the crop is padded below and to the right, with the
    mean and with `ignore_label`. Labels are always resized to the nearest pixel.

    Tops: images (N, C, H, W), labels (N, 1, H, W), and optionally each file's height and width, up
    to those of the top (N, 1, 1, 2).
    """

    top_count = Count(2, 3)
    block = "image_data_param"
    settings = (block, _TRANSFORM, "label_range_param")

    @classmethod
    def crop_of(cls, spec: pb.LayerParameter) -> Shape | None:
        param = spec.transform_param
        size = param.crop_height or param.crop_size, param.crop_width or param.crop_size
        return size if all(size) else None

    def open(self) -> None:
        param = self.spec.transform_param
        self.size_setting(_TRANSFORM, "crop")
        self.checked_shape(self.crop_of(self.spec) or ())
        if param.crop_size and param.crop_height:
            raise self.error("give either crop_size or crop_height and crop_width.", _TRANSFORM)
        if param.HasField("mean_file"):
            raise self.error("it takes mean_value, but no mean_file.", _TRANSFORM, "mean_file")
        if not all(0 < factor < inf for factor in param.scale_factors):
            raise self.error("scale_factors must be above 0.", _TRANSFORM, "scale_factors")
        if not 0 <= self.spec.image_data_param.ignore_label <= 255:
            raise self.error("ignore_label must be from 0 to 255.", self.block, "ignore_label")
        super().open()

    def read_list(self) -> list[ListedPair]:
        param = self.spec.image_data_param
        return read_pair_list(self.source, _LINES[param.label_type], param.label_type != param.NONE)

    def read_labels(self, pair: ListedPair, stored_size: Shape, size: Shape) -> NDArray[Any]:
        param = self.spec.image_data_param
        if param.label_type == param.PIXEL:
            return super().read_labels(pair, stored_size, size)
        label = str(param.ignore_label) if param.label_type == param.NONE else pair.label
        if not (label.isdecimal() and len(label) <= 3 and int(label) <= 255):
            raise CupressoError(
                f'expected a label from 0 to 255, but found "{label}". '
                "For label maps, set label_type: PIXEL."
            )
        return np.full((1, *size), int(label), np.uint8)

    def augment(self, sample: Sample, generator: np.random.Generator) -> Sample:
        if factors := self.spec.transform_param.scale_factors:
            factor = np.float32(factors[generator.integers(len(factors))])
            size = self.checked_shape([max(int(n * factor), 1) for n in sample.image.shape[1:]])
            image, labels = resize(sample.image, *size), resize_labels(sample.labels, size)
            sample = sample._replace(image=image, labels=labels)
        if not (crop := self.crop_of(self.spec)):
            return sample
        inside = tuple(map(min, crop, sample.image.shape[1:]))
        return self._padded(sample.cropped(inside, generator if self.is_training else None), crop)

    def _padded(self, sample: Sample, size: Shape) -> Sample:
        channels, height, width = sample.image.shape
        image = np.zeros((channels, *size), np.float32)
        means = self.spec.transform_param.mean_value
        if len(means) in (1, channels):  # The transform refuses any other number of them.
            image[...] = np.reshape(means, (-1, 1, 1))
        labels = np.full((1, *size), self.spec.image_data_param.ignore_label, np.uint8)
        image[:, :height, :width], labels[:, :height, :width] = sample.image, sample.labels
        return sample._replace(image=image, labels=labels)
