"""What Data and ImageData share: labelled images that go through transform_param."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Expr, Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...errors import CupressoError
from ...formats.databases.datum_framing import Images
from ...protos.fields import given_fields
from ..core.blob import Blob
from .stream import Position, Stream
from .transform import CroppedBatch, Transform, transform_mean

Labelled = tuple[CroppedBatch, NDArray[np.float32]]
Namer = Callable[[int], str]  # Names an image of a batch for an error message.

# The settings of transform_param that only a fork's layer applies.
FORK_TRANSFORMS = {
    "AnnotatedData": ("resize_param", "noise_param", "distort_param", "expand_param"),
    "TSNVideoData": ("multi_scale", "fix_crop", "is_flow"),
}


def warn_of_old_transform(layer: Stream[Any], names: Sequence[str]) -> None:
    """Warn of settings that have moved to transform_param, and work here only in V1 nets."""
    for name in given_fields(getattr(layer.spec, layer.block)):
        if name in names:
            message = f"{name} has no effect in {layer.block}. Move it to transform_param."
            layer.warn(message, layer.block, name)


class ImageStream(Stream[Labelled]):
    own_draws = 0  # extra draws that Caffe's layer makes from the fillers' generator
    extra_transforms: ClassVar[tuple[str, ...]] = ()  # the forks' settings that it applies

    def shape_like(self, first: NDArray[Any], label_count: int = 1) -> None:
        """Create `inputs` for a batch of images like `first`."""
        warn_of_old_transform(self, ("scale", "mean_file", "crop_size", "mirror"))
        for kind, names in FORK_TRANSFORMS.items():
            for name in given_fields(self.spec.transform_param):
                if name in names and name not in self.extra_transforms:
                    raise self.error(f"only {kind} applies {name}.", "transform_param", name)
        self.first_shape = first.shape
        self.transform = Transform(self, self.mean_for(first.shape))
        cropped = self.transform.crop([first], 0).repeated(self.batch_size)
        row = (label_count, 1, 1) if label_count > 1 else ()
        pixels, labels = self.transform.staging(cropped, None), Blob((self.batch_size, *row))
        self.inputs = [pixels, labels, self.transform.origins_blob]

    def mean_for(self, shape: Shape) -> NDArray[np.float32] | None:
        """Return the mean to subtract from images of this shape."""
        return transform_mean(self)

    def crop(self, images: Images, position: Position, name: Namer) -> CroppedBatch:
        """Crop a batch. If its shapes do not fit the transform, name the offending image."""
        try:
            return self.transform.crop(images, position.batches)
        except CupressoError as error:
            odd = [n for n, image in enumerate(images) if image.shape != self.first_shape]
            if not odd:
                raise
            number = min(odd, key=lambda n: min(images[n].shape[1:]))
            fact = f"has shape {images[number].shape}, and the first image {self.first_shape}"
            raise CupressoError(f"{error} {name(number)} {fact}.") from error

    def fill(self) -> None:
        # Caffe seeds its reader from the generator that then fills the weights.
        draws = self.own_draws + (3 if self.transform.is_random else 1)
        self.context.session.generator.bytes(4 * draws)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        pixels, labels, origins = bottoms
        return [self.transform.apply(pixels, origins), labels][: len(self.spec.top)]

    def stage(self, batch: Labelled) -> None:
        cropped, labels = batch
        self.inputs[0] = self.transform.staging(cropped, self.inputs[0])
        self.transform.load(cropped, self.inputs[0])
        self.backend.write(self.inputs[1].data, labels.reshape(self.inputs[1].shape))
