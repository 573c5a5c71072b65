"""The base of data layers that read a list of images, each with a label for every pixel."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Expr, Shape, to_real
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...errors import CupressoError
from ...formats.datasets.lists import ListedFiles, fingerprint
from ...formats.datasets.pair_lists import ListedPair, read_pair_list
from ...formats.decoders import decode_all
from ...formats.images import Channels, Pixels, decode_image, resize
from ...protos import caffe_pb2 as pb
from ..core.blob import Blob
from ..core.layer import exactly
from .image_stream import warn_of_old_transform
from .stream import Position, Stream
from .transform import CroppedBatch, Transform, transform_mean

log = logging.getLogger(__name__)

_LABEL_VALUES = 256  # A label map has a byte for each pixel.


class Sample(NamedTuple):
    """An image (C, H, W), its labels (1, H, W), and its height and width in its file."""

    image: NDArray[Any]
    labels: NDArray[Any]
    stored_size: Shape

    def cropped(self, size: Shape, generator: np.random.Generator | None) -> "Sample":
        """Crop a window at a random position, or at the centre if there is no generator."""
        room = np.subtract(self.image.shape[1:], size)
        if room.min() < 0:
            raise CupressoError(f"a crop of {size} does not fit into {self.image.shape[1:]}.")
        y, x = generator.integers(room + 1) if generator else room // 2
        window = np.s_[:, y : y + size[0], x : x + size[1]]
        return self._replace(image=self.image[window], labels=self.labels[window])


class _Batch(NamedTuple):
    images: CroppedBatch
    labels: NDArray[np.float32]
    sizes: NDArray[np.float32]


class LabelMapStream(Stream[_Batch]):
    """The crop and the mirror of transform_param move an image and its labels together.

    Its mean and its scale apply to the image alone.
    """

    top_count = exactly(2)

    @classmethod
    def top_shapes(cls, spec: pb.LayerParameter, sample: Shape) -> list[Shape]:
        """Return the tops' shapes, assuming that every image has the shape `sample`."""
        param, side = getattr(spec, cls.block), spec.transform_param.crop_size
        size = (side, side) if side else cls.crop_of(spec) or _new_size(param) or sample[1:]
        count, channels = param.batch_size, 3 if param.is_color else 1
        label_size = (n // cls.label_divisor(spec) for n in size)
        shapes = [(count, channels, *size), (count, 1, *label_size), (count, 1, 1, 2)]
        return shapes[: len(spec.top)]

    @classmethod
    def crop_of(cls, spec: pb.LayerParameter) -> Shape | None:
        """The height and the width to which `augment` crops a sample, if it does."""
        return None

    @classmethod
    def label_divisor(cls, spec: pb.LayerParameter) -> int:
        """Return how many times smaller than the image its label map is, on each axis."""
        return 1

    def read_list(self) -> list[ListedPair]:
        return read_pair_list(self.source, "an image and its label map")

    def read_labels(self, pair: ListedPair, stored_size: Shape, size: Shape) -> NDArray[Any]:
        """The labels of an image that has `stored_size` in its file, resized to `size`."""
        return resize_labels(self.read_map(pair, stored_size), size)

    def augment(self, sample: Sample, generator: np.random.Generator) -> Sample:
        """Apply the layer's own augmentation, which comes before transform_param."""
        return sample

    def read_map(self, pair: ListedPair, stored_size: Shape) -> Pixels:
        labels = decode_image(self._files.read(pair.label), Channels.GRAY, pair.label)
        if labels.shape[1:] != stored_size and not self._new_size:
            raise CupressoError(
                f"{pair.name} has the size {stored_size}, but its label map {pair.label} has "
                f"{labels.shape[1:]}."
            )
        return labels

    def open(self) -> None:
        self._param = param = getattr(self.spec, self.block)
        self.size_setting(self.block, "new")
        self._new_size = _new_size(param)
        if self.spec.transform_param.pad:
            raise self.error("a label map cannot be padded.", "transform_param", "pad")
        moved = ["scale", "mean_file", "crop_size"]
        if self.block == "image_data_param":
            moved.append("mirror")
        warn_of_old_transform(self, moved)
        with self.blaming_source():
            self._pairs = self.read_list()
        log.info("A total of %d images.", len(self._pairs))
        self._files = ListedFiles(param.root_folder, self.source)
        self.fingerprint = fingerprint([(pair.name, pair.label) for pair in self._pairs])
        self._transform = Transform(self, transform_mean(self))
        first = self._batch(self._pairs[:1], 0)
        self.inputs = [
            self._transform.staging(first.images.repeated(self.batch_size), None),
            Blob(self.checked_shape((self.batch_size, *first.labels.shape[1:]))),
            Blob((self.batch_size, *first.sizes.shape[1:])),
            self._transform.origins_blob,
        ]

    def read(self, position: Position) -> tuple[_Batch, None]:
        return self._batch(self.listed_batch(self._pairs, position.records), position.batches), None

    def stage(self, batch: _Batch) -> None:
        self.inputs[0] = self._transform.staging(batch.images, self.inputs[0])
        self._transform.load(batch.images, self.inputs[0])
        for blob, array in zip(self.inputs[1:], (batch.labels, batch.sizes), strict=False):
            blob.reshape(array.shape)
            self.backend.write(blob.data, array)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        pixels, labels, sizes, origins = bottoms
        tops = [self._transform.apply(pixels, origins), to_real(labels), sizes]
        return tops[: len(self.spec.top)]

    def _batch(self, pairs: Sequence[ListedPair], number: int) -> _Batch:
        samples = decode_all(
            lambda n: self._sample(pairs[n], self.generator(number, n)), range(len(pairs))
        )
        self._check_sizes(pairs, [sample.image.shape[1:] for sample in samples])
        images = self._transform.crop([sample.image for sample in samples], number)
        size, param = images.pixels.shape[2:], self.spec.transform_param
        maps = [sample.labels for sample in samples]
        if param.crop_size or param.mirror:
            maps = [_cut_like(*each, size) for each in zip(maps, images.origins, strict=True)]
        sizes = np.minimum([sample.stored_size for sample in samples], size)
        return _Batch(images, np.array(maps, np.float32), sizes[:, None, None].astype(np.float32))

    def _sample(self, pair: ListedPair, generator: np.random.Generator) -> Sample:
        with self.blaming_source(pair.line):
            channels = Channels.COLOR if self._param.is_color else Channels.GRAY
            image = decode_image(self._files.read(pair.name), channels, pair.name)
            stored_size, size = image.shape[1:], self._new_size or image.shape[1:]
            label_size = tuple(n // self.label_divisor(self.spec) for n in size)
            labels = self.read_labels(pair, stored_size, label_size)
            self._check_labels(pair, labels)
            return self.augment(Sample(resize(image, *size), labels, stored_size), generator)

    def _check_labels(self, pair: ListedPair, labels: NDArray[Any]) -> None:
        allowed = self.spec.label_range_param
        if not allowed.classes:
            return
        found = np.flatnonzero(np.bincount(labels.ravel(), minlength=_LABEL_VALUES))
        ignored = allowed.ignore_label if allowed.HasField("ignore_label") else None
        if wrong := [label for label in found if label >= allowed.classes and label != ignored]:
            raise CupressoError(
                f"{pair.label}: label {wrong[0]} is out of range for {allowed.classes} classes. "
                f"A label map must be grey, with values from 0 to {allowed.classes - 1} or the "
                "loss's ignore_label."
            )

    def _check_sizes(self, pairs: Sequence[ListedPair], sizes: Sequence[Shape]) -> None:
        side = self.spec.transform_param.crop_size
        for pair, size in zip(pairs, sizes, strict=True):
            with self.blaming_source(pair.line):
                fact = f"{pair.name} has the size {size}"
                if side > min(size):
                    raise CupressoError(f"{fact}, which is less than the crop_size of {side}.")
                if not side and size != sizes[0]:
                    raise CupressoError(
                        f"{fact}, but {pairs[0].name} in the same batch has {sizes[0]}. "
                        "Set new_height and new_width, a crop, or batch_size: 1."
                    )


def resize_labels(labels: Pixels, size: Shape) -> Pixels:
    """OpenCV's nearest-neighbour resize, which makes up no label between two others."""
    for axis, new in enumerate(size, 1):
        if (old := labels.shape[axis]) != new:
            nearest = (np.arange(new) * (1 / (new / old))).astype(np.intp)
            labels = labels.take(nearest, axis, mode="clip")
    return labels


def _new_size(param: pb.ImageDataParameter) -> Shape | None:
    return (param.new_height, param.new_width) if param.new_height else None


def _cut_like(labels: NDArray[Any], origin: NDArray[np.int32], size: Shape) -> NDArray[Any]:
    """Crop the labels as their image was cropped. See `CroppedBatch` for what `origin` holds."""
    (y, x), step = divmod(origin[0], labels.shape[2]), origin[1]
    return labels[:, y : y + size[0], x::step][:, :, : size[1]]
