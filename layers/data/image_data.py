import logging
from functools import partial

import numpy as np

from ...formats.datasets.lists import ListedFiles, ListedImage, fingerprint, read_image_list
from ...formats.decoders import decode_all
from ...formats.images import Channels, Pixels, decode_image, resize
from ..core.layer import exactly
from ..core.registry import register
from .image_stream import ImageStream, Labelled
from .stream import Position

log = logging.getLogger(__name__)


@register("ImageData")
class ImageData(ImageStream):
    """Image files from a list of names and labels, resized, then through transform_param.

    Tops: images (N, C, H, W), in BGR order or grey, and labels (N). `shuffle` gives each epoch a
    new order. As in caffe_ocr, each line may give L labels after a name with an extension, and the
    labels are then (N, L, 1, 1).
    """

    top_count = exactly(2)
    block = "image_data_param"
    settings = (block, "transform_param")

    def open(self) -> None:
        self._param = param = self.spec.image_data_param
        self.size_setting(self.block, "new")
        for name in ("force_color", "force_gray"):
            if getattr(self.spec.transform_param, name):
                message = f"{name} has no effect on ImageData. Set is_color in {self.block}."
                self.warn(message, "transform_param", name)
        with self.blaming_source():
            self._images = read_image_list(self.source)
        self._files = ListedFiles(param.root_folder, self.source)
        log.info("A total of %d images.", len(self._images))
        self.fingerprint = fingerprint([image.name for image in self._images])
        self.own_draws = int(param.shuffle) + (1 if param.rand_skip else 0)
        self.shape_like(self._decode(self._images[0]), np.size(self._images[0].label))

    def read(self, position: Position) -> tuple[Labelled, None]:
        chosen = self.listed_batch(self._images, position.records)
        name = partial(self.name_record, position.records)
        cropped = self.crop(decode_all(self._decode, chosen), position, name)
        return (cropped, np.array([image.label for image in chosen], np.float32)), None

    def name_record(self, taken: int, number: int) -> str:
        image = self.listed_batch(self._images, taken)[number]
        return f"{self.source}:{image.line}: {image.name}"

    def _decode(self, image: ListedImage) -> Pixels:
        param = self._param
        channels = Channels.COLOR if param.is_color else Channels.GRAY
        with self.blaming_source(image.line):
            pixels = decode_image(self._files.read(image.name), channels, image.name)
        return resize(pixels, param.new_height, param.new_width) if param.new_height else pixels
