"""The boxes in the label top of AnnotatedData, as the loss and the evaluation read them."""

from typing import NamedTuple

import numpy as np

from ....backends.ir.expr import Shape
from ...core.layer import Layer
from ...detection.boxes import Array


class GroundTruth(NamedTuple):
    """Each array has a row for each box."""

    images: Array
    labels: Array
    boxes: Array
    is_difficult: Array

    @classmethod
    def from_blob(cls, blob: Array) -> "GroundTruth":
        """Rows hold image, label, instance, four corners and difficulty. Image -1 is padding."""
        rows = blob.reshape(-1, 8)
        rows = rows[rows[:, 0] != -1]
        return cls(rows[:, 0], rows[:, 1], rows[:, 3:7], rows[:, 7] != 0)

    def where(self, chosen: Array) -> "GroundTruth":
        return GroundTruth(*(column[chosen] for column in self))


def check_shape(layer: Layer, shape: Shape) -> None:
    if len(shape) != 4 or (*shape[:2], shape[3]) != (1, 1, 8):
        raise layer.error(
            f"the last bottom must be the (1, 1, boxes, 8) labels of AnnotatedData, not {shape}."
        )


def check_labels(layer: Layer, truth: GroundTruth, classes: float, background: int) -> None:
    is_class = (truth.labels >= 0) & (truth.labels < classes)
    for row in np.flatnonzero(~is_class | (truth.labels == background))[:1]:
        image = f"image {truth.images[row]:g} of the batch"
        if name_record := layer.context.record_namers.get(layer.spec.bottom[-1]):
            image = name_record(0, int(truth.images[row]))
        box = f"{image} has a box with label {truth.labels[row]:g}"
        if is_class[row]:
            raise layer.error(f"{box}, which is the background_label_id. Give it another label.")
        raise layer.error(
            f"{box}, which is out of range for {classes:g} classes. Labels run from 0 to "
            f"{classes - 1:g}, and num_classes counts the background too."
        )
