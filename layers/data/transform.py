"""transform_param: (pixel - mean) * scale, padded with zeros, cropped and mirrored.

The host crops and mirrors the bytes, since images may differ in size until then. The arithmetic is
part of the plan, so a batch is uploaded as bytes. For images that are already on the device, the
host only chooses the `origins`, and the plan reads the pixels at the resulting `offsets`.
"""

from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Expr, Shape, to_real, where
from ...backends.ir.tensor import DType, Tensor, gather, positions_along
from ...errors import CupressoError
from ...formats.databases.datum_framing import Images
from ...formats.images import mirrored
from ...formats.models.blobs import read_mean
from ..core.blob import Blob, shape_problem
from ..core.layer import Layer

_BLOCK = "transform_param"
_ORIGIN_SIZE = 7
Whole = NDArray[np.int64]


@dataclass(frozen=True)
class CroppedBatch:
    """A batch of crops, and for each a row of `origins` that says where it came from.

    That is its first pixel in the source's plane, the step along x, the top, bottom, left and
    right bounds of the part that is not padding, and its first pixel in `_padded_and_mirrored`.
    """

    pixels: NDArray[Any]
    origins: NDArray[np.int32]

    @property
    def are_mirrored(self) -> NDArray[np.bool_]:
        """For each crop, if the transform mirrors at all."""
        return self.origins[:, 1] < 0

    def repeated(self, count: int) -> "CroppedBatch":
        """Broadcast a batch of one to a batch of `count`, without copying."""
        pixels, origins = (np.broadcast_to(a, (count, *a.shape[1:])) for a in astuple(self))
        return CroppedBatch(pixels, origins)


def transform_mean(layer: Layer, may_be_clip: bool = False) -> NDArray[np.float32] | None:
    """Return a mean file as (C, H, W), or mean values as (1 or C, 1, 1)."""
    param = layer.spec.transform_param
    if not param.HasField("mean_file"):
        values = np.array(param.mean_value, np.float32)
        return values.reshape(-1, 1, 1) if values.size else None
    if param.mean_value:
        raise layer.error("give either mean_file or mean_value, not both.", _BLOCK)
    try:
        return read_mean(param.mean_file, may_be_clip)
    except CupressoError as error:
        raise layer.error(str(error), _BLOCK, "mean_file") from error


class Transform:
    def __init__(self, layer: Layer, mean: NDArray[np.float32] | None) -> None:
        self._layer = layer
        self._param = param = layer.spec.transform_param
        is_for_segmentation = param.scale_factors or param.crop_height or param.crop_width
        if is_for_segmentation and layer.spec.type != "ImageSegData":
            message = "only ImageSegData takes scale_factors, crop_height and crop_width here."
            raise layer.error(message, _BLOCK)
        self._mean, self._mean_shape = mean, () if mean is None else mean.shape
        self.origins_blob = Blob((0, _ORIGIN_SIZE), dtype=DType.INT)
        self._crop = (param.crop_size or param.crop_h, param.crop_size or param.crop_w)
        if any(self._crop) and not all(self._crop):
            raise layer.error("give both crop_h and crop_w, or neither.", _BLOCK)
        self._moves_pixels = bool(any(self._crop) or param.mirror or param.pad)
        self._moves_mean = param.HasField("mean_file") and self._moves_pixels
        self._mean_blob = Blob(self._mean_shape)
        if self._moves_mean:
            channels, *size = self._mean_shape
            self._mean_blob = Blob((channels, 2, *(side + 2 * param.pad for side in size)))
        # With no mean, the host's zeros stay zeros.
        self._masks_padding = bool(param.pad) and self._mean is not None

    @property
    def is_random(self) -> bool:
        return self._param.mirror or (self._layer.is_training and any(self._crop))

    def crop(self, images: Images, number: int) -> CroppedBatch:
        """Pad, crop and mirror the layer's batch `number`. Any thread may call this."""
        layer, count = self._layer, len(images)
        shapes = [images[0].shape] if isinstance(images, np.ndarray) else [i.shape for i in images]
        if len({self._output_shape(shape) for shape in set(shapes)}) > 1:
            first, second = sorted(set(shapes))[:2]
            remedy = "Resize them to one shape, or set crop_size or batch_size: 1."
            if len({shape[0] for shape in shapes}) > 1:
                remedy = "If they are encoded, set force_color or force_gray in transform_param."
            raise layer.error(f"one batch has images of shape {first} and {second}. {remedy}")
        if not self._moves_pixels:
            return CroppedBatch(np.asarray(images), np.empty((count, _ORIGIN_SIZE), np.int32))

        sizes = np.broadcast_to(np.array(shapes)[:, 1:], (count, 2))
        shape = self._output_shape(shapes[0])
        corners, steps = self.choose(sizes, shape, number)
        origins = _origins(sizes, corners, steps, shape, self._param.pad)
        return CroppedBatch(_cut_at(images, corners, origins, shape), origins)

    def origins(self, whole: Shape, count: int, number: int) -> NDArray[np.int32]:
        """Return the origins that `crop` would choose for `count` images of the shape `whole`."""
        sizes, shape = np.broadcast_to(whole[1:], (count, 2)), self._output_shape(whole)
        return _origins(sizes, *self.choose(sizes, shape, number), shape, self._param.pad)

    def offsets(self, whole: Shape, origins: Tensor) -> Expr:
        """Return, for each pixel of the batch, its offset in the source image's plane."""
        shape = (origins.shape[0], *self._output_shape(whole))
        first, step, *_ = _columns(origins)
        return first + positions_along(shape, 2) * whole[2] + positions_along(shape, 3) * step

    def choose(self, sizes: Whole, shape: Shape, number: int) -> tuple[Whole, Whole]:
        """Choose the corner of each crop, and its step along x, which is -1 to mirror."""
        param, layer = self._param, self._layer
        room = sizes + 2 * param.pad - shape[1:]
        generator = np.random.default_rng([layer.context.session.seed, layer.rng_stream, number])
        corners = (generator.integers(room + 1) if layer.is_training else room // 2) - param.pad
        # Caffe mirrors at random in TEST too.
        return corners, 1 - 2 * generator.integers(2 if param.mirror else 1, size=len(sizes))

    def staging(self, cropped: CroppedBatch, blob: Blob | None) -> Blob:
        """Return a blob with the shape and type of the batch, reusing `blob` if possible."""
        dtype = DType.BYTE if cropped.pixels.dtype == np.uint8 else DType.REAL
        if blob is None or blob.data.buffer.dtype is not dtype:
            blob = Blob(self._layer.checked_shape(cropped.pixels.shape), dtype=dtype)
        blob.reshape(cropped.pixels.shape)
        self.origins_blob.reshape(cropped.origins.shape)
        return blob

    def load(self, cropped: CroppedBatch, blob: Blob, is_cropped: bool = True) -> None:
        backend = self._layer.backend
        backend.write(blob.data, cropped.pixels)
        if self._moves_mean or self._masks_padding or not is_cropped:
            backend.write(self.origins_blob.data, cropped.origins)
        if self._mean is not None and not self._mean_blob.is_filled:
            mean = self._mean
            if self._moves_mean:
                mean = _padded_and_mirrored(mean, self._param.pad)
            backend.write(self._mean_blob.data, mean)
            self._mean_blob.is_filled = True

    def apply(self, pixels: Expr, origins: Tensor, is_cropped: bool = True) -> Expr:
        value = to_real(pixels)
        if self._mean is not None:
            value = value - self._mean_under(origins)
        if self._masks_padding or (self._param.pad and not is_cropped):
            value = zero_outside(value, origins[:, 2:6])
        return value * self._param.scale

    def _mean_under(self, origins: Tensor) -> Expr:
        """Return the mean for each pixel. A mean file is indexed as before the crop and mirror."""
        mean = self._mean_blob.data
        if not self._moves_mean:
            return mean
        # One index chooses a whole window, so that a kernel reads each row as a vector.
        channels, height, width = self._output_shape(self._mean_shape)
        plane, _, row, _ = mean.strides
        count = plane - (height - 1) * row - width + 1
        windows = mean.view((count, channels, height, width), (1, plane, row, 1))
        return gather(windows, _columns(origins)[-1], 0)

    def _output_shape(self, shape: Shape) -> Shape:
        param, layer, (channels, height, width) = self._param, self._layer, shape
        if param.HasField("mean_file") and self._mean_shape != shape:
            message = f"the mean has shape {self._mean_shape}, but an image has {shape}."
            raise layer.error(f"{message} Compute it from these images.", _BLOCK, "mean_file")
        if param.mean_value and self._mean_shape[0] not in (1, channels):
            message = f"mean_value is given {len(param.mean_value)} times for {channels} channels."
            raise layer.error(message, _BLOCK, "mean_value")
        padded = (channels, height + 2 * param.pad, width + 2 * param.pad)
        if param.pad and (problem := shape_problem(padded)):
            raise layer.error(f"pad is {param.pad}, and {problem}", _BLOCK, "pad")
        if param.crop_size > min(padded[1:]):
            size = f"{padded[1]} by {padded[2]}{' with its padding' if param.pad else ''}"
            message = f"crop_size is {param.crop_size}, but an image is only {size}."
            raise layer.error(message, _BLOCK, "crop_size")
        if self._crop[0] > padded[1] or self._crop[1] > padded[2]:
            crop = f"crop_h and crop_w are {param.crop_h} and {param.crop_w}"
            raise layer.error(f"{crop}, but an image is only {padded[1]} by {padded[2]}.", _BLOCK)
        return (channels, *self._crop) if any(self._crop) else padded


def zero_outside(images: Expr, bounds: Tensor) -> Expr:
    """Keep a part of each image. A row of `bounds` is its top, bottom, left and right."""
    top, bottom, left, right = _columns(bounds)
    y, x = (positions_along(images.shape, axis) for axis in (2, 3))
    return where((y >= top) & (y < bottom) & (x >= left) & (x < right), images, 0.0)


def _columns(table: Tensor) -> list[Tensor]:
    return [table[:, column, None, None, None] for column in range(table.shape[1])]


def _padded_and_mirrored(mean: NDArray[np.float32], pad: int) -> NDArray[np.float32]:
    """Return (C, 2, H, W): each padded plane, and then its mirror image."""
    padded = np.pad(mean, [(0, 0), (pad, pad), (pad, pad)])
    return np.stack([padded, padded[:, :, ::-1]], axis=1)


def _cut_at(
    images: Images, corners: Whole, origins: NDArray[np.int32], shape: Shape
) -> NDArray[Any]:
    """Return crops of `shape`, whose `corners` may lie outside their images."""
    crops = np.zeros((len(images), *shape), np.result_type(*{image.dtype for image in images}))
    places = np.column_stack([corners, origins[:, 1:6]]).tolist()
    for crop, image, place in zip(crops, images, places, strict=True):
        y, x, step, top, bottom, left, right = place
        if step < 0:
            image, x = mirrored(image), image.shape[2] - shape[2] - x
        crop[:, top:bottom, left:right] = image[:, y + top : y + bottom, x + left : x + right]
    return crops


def _origins(
    sizes: Whole, corners: Whole, steps: Whole, shape: Shape, pad: int
) -> NDArray[np.int32]:
    (heights, widths), (y, x), (_, height, width) = sizes.T, corners.T, shape
    is_mirrored = steps < 0
    firsts = y * widths + x + is_mirrored * (width - 1)
    x = np.where(is_mirrored, widths - width - x, x)  # in the mirror image
    bounds = np.array([-y, heights - y, -x, widths - x]).T.clip(0, (height, height, width, width))
    in_mean = (is_mirrored * (heights + 2 * pad) + y + pad) * (widths + 2 * pad) + x + pad
    return np.column_stack([firsts, steps, bounds, in_mean]).astype(np.int32)
