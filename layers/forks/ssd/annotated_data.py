from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ....errors import CupressoError
from ....formats.databases.annotated_datum import (
    COLUMNS,
    AnnotatedImage,
    Objects,
    decode_annotated,
)
from ....formats.decoders import decode_all
from ...core.registry import register
from ...data.database import Data
from ...data.image_stream import FORK_TRANSFORMS, Labelled, Namer
from ...data.stream import Position
from .augmentation.objects import mirrored, seen_through
from .augmentation.pipeline import augment
from .augmentation.resizing import rescale_objects
from .augmentation.settings import check_settings


@register("AnnotatedData")
class AnnotatedData(Data):
    """SSD's images and boxes from a database: distorted, expanded, cropped, resized and mirrored.

    Tops: images (N, C, H, W) and, if there is a second, labels (1, 1, boxes, 8). A row holds the
    image's number in the batch, the class, the object's number in its class, the left, top, right
    and bottom from 0 to 1, and whether it is difficult. A batch with no box has one row of -1.
    On a GPU, more such rows pad the boxes to a power of two.
    Records written for classification give labels (N, 1, 1, 1).
    """

    settings = (*Data.settings, "annotated_data_param")
    extra_transforms = FORK_TRANSFORMS["AnnotatedData"]

    def shape_like_record(self, record: bytes, name: Namer) -> None:
        check_settings(self)
        (first,) = self._augmented([record], Position(), name)
        self._has_boxes = first.has_type or self.spec.annotated_data_param.HasField("anno_type")
        self.shape_like(first.pixels)
        boxes = 1, 1, max(len(first.objects), 1), 1 + COLUMNS
        self.inputs[1].reshape(boxes if self._has_boxes else (self.batch_size, 1, 1, 1))

    def make_batch(self, records: list[bytes], position: Position, name: Namer) -> Labelled:
        images = self._augmented(records, position, name)
        cropped = self.crop([image.pixels for image in images], position, name)
        if not self._has_boxes:
            return cropped, np.array([image.label for image in images], np.float32).reshape(
                -1, 1, 1, 1
            )
        sizes = np.array([image.pixels.shape[1:] for image in images])
        corners, steps = self.transform.choose(sizes, cropped.pixels.shape[1:], position.batches)
        tables = [
            self._objects_in_crop(image, corner, cropped.pixels.shape[2:], is_mirrored=step < 0)
            for image, corner, step in zip(images, corners, steps, strict=True)
        ]
        return cropped, _label_rows(tables)

    def stage(self, batch: Labelled) -> None:
        cut, labels = batch
        if self._has_boxes and self.backend.has_device_memory:
            # A GPU needs a plan for each shape, so the number of rows takes only a few values.
            count = labels.shape[2]
            missing = (1 << (max(count, 4 * self.batch_size) - 1).bit_length()) - count
            labels = np.pad(labels, [(0, 0), (0, 0), (0, missing), (0, 0)], constant_values=-1)
        self.inputs[1].reshape(labels.shape)
        super().stage((cut, labels))

    def _augmented(
        self, records: list[bytes], position: Position, name: Namer
    ) -> list[AnnotatedImage]:
        def prepare(number: int) -> AnnotatedImage:
            # Each image has numbers of its own, whichever thread takes it.
            generator = self.generator(position.batches, number)
            try:
                image = decode_annotated(records[number], self.channels)
                pixels, objects = augment(image.pixels, image.objects, self.spec, generator)
            except CupressoError as error:
                raise self.error(f"{name(number)}: {error}", self.block, "source") from error
            return replace(image, pixels=pixels, objects=objects)

        return decode_all(prepare, range(len(records)))

    def _objects_in_crop(
        self,
        image: AnnotatedImage,
        corner: NDArray[np.int64],
        size: tuple[int, ...],
        is_mirrored: bool,
    ) -> Objects:
        """Return the objects after crop_size and mirror. `corner` and `size` are (y, x)."""
        param = self.spec.transform_param
        window = np.array([corner, corner + size]) / image.pixels.shape[1:]
        objects = seen_through(image.objects, window[:, ::-1].ravel(), param)
        objects = mirrored(objects) if is_mirrored else objects
        return rescale_objects(objects, size[0], size[1], param.resize_param)


def _label_rows(tables: list[Objects]) -> NDArray[np.float32]:
    rows = np.concatenate([np.insert(table, 0, n, axis=1) for n, table in enumerate(tables)])
    if not len(rows):
        rows = np.full((1, 1 + COLUMNS), -1, np.float32)
    return rows[np.newaxis, np.newaxis]
