import numpy as np

from ....backends.ir.expr import Shape
from ....protos import caffe_pb2 as pb
from ...core.registry import register
from ...data.label_maps import LabelMapStream, Sample


@register("DenseImageData")
class DenseImageData(LabelMapStream):
    """SegNet's and ENet's images and label maps, from a list with both files on each line.

    Tops: images (N, C, H, W) and labels (N, 1, H, W). Both are resized, labels to the nearest
    pixel, then mirrored and cropped at random in either phase. With `label_divide_factor`, the
    labels are that many times smaller than `new_height` and `new_width`.
    """

    block = "dense_image_data_param"
    settings = (block, "transform_param", "label_range_param")

    @classmethod
    def crop_of(cls, spec: pb.LayerParameter) -> Shape | None:
        param = spec.dense_image_data_param
        return (param.crop_height, param.crop_width) if param.crop_height else None

    @classmethod
    def label_divisor(cls, spec: pb.LayerParameter) -> int:
        return max(spec.dense_image_data_param.label_divide_factor, 1)

    def open(self) -> None:
        param, transform = self.spec.dense_image_data_param, self.spec.transform_param
        self.size_setting(self.block, "crop")
        factor, field = param.label_divide_factor, "label_divide_factor"
        if factor != 1 and not 0 < factor <= min(param.new_height, param.new_width):
            message = f"{field} must lie between 1 and the smaller of new_height and new_width."
            raise self.error(message, self.block, field)
        if factor != 1 and (param.crop_height or transform.crop_size or transform.mirror):
            message = f"{field} goes with no crop, and with mirror only in {self.block}."
            raise self.error(message, self.block, field)
        super().open()

    def augment(self, sample: Sample, generator: np.random.Generator) -> Sample:
        if self.spec.dense_image_data_param.mirror and generator.integers(2):
            sample = sample._replace(image=sample.image[..., ::-1], labels=sample.labels[..., ::-1])
        size = self.crop_of(self.spec)
        return sample.cropped(size, generator) if size else sample
