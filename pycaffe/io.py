"""Arrays to and from Caffe's messages, and images on their way into a net.

An image here has the shape (height, width, channels), in RGB order.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image  # Scripts count on `import caffe` to load PIL.Image, as Caffe's does.

from cupresso.formats.models.blobs import StoredBlob, raw_type, to_proto
from cupresso.protos.fields import given_fields

from . import resampling
from .proto import caffe_pb2 as caffe_pb2

Array = NDArray[Any]
Sizes = Sequence[int] | Array

_LUMINANCE = (0.2125, 0.7154, 0.0721)


def blobproto_to_array(blob: caffe_pb2.BlobProto, return_diff: bool = False) -> Array:
    """Return the data of `blob`, or with `return_diff` its diff, as float64 in its own shape."""
    name = "diff" if return_diff else "data"
    values = getattr(blob, name) or getattr(blob, f"double_{name}")
    if not values:
        values = np.frombuffer(getattr(blob, f"raw_{name}"), raw_type(blob, name))
    axes = ("num", "channels", "height", "width")
    is_legacy = not given_fields(blob).keys().isdisjoint(axes)
    shape = [getattr(blob, axis) for axis in axes] if is_legacy else list(blob.shape.dim)
    return np.array(values, np.float64).reshape(shape)


def array_to_blobproto(arr: Array, diff: Array | None = None) -> caffe_pb2.BlobProto:
    """Return a BlobProto that holds `arr`, and `diff` if that is given in the same shape."""
    return to_proto(StoredBlob(np.asarray(arr), diff))


def arraylist_to_blobprotovector_str(arraylist: Iterable[Array]) -> bytes:
    """Return the arrays in `arraylist` as a serialised BlobProtoVector."""
    return caffe_pb2.BlobProtoVector(blobs=map(array_to_blobproto, arraylist)).SerializeToString()


def blobprotovector_str_to_arraylist(str: bytes) -> list[Array]:
    """Return the arrays in `str`, which is a serialised BlobProtoVector."""
    return list(map(blobproto_to_array, caffe_pb2.BlobProtoVector.FromString(str).blobs))


def array_to_datum(arr: Array, label: int | None = None) -> caffe_pb2.Datum:
    """Convert an array to a Datum, which is the record of Caffe's databases.

    Args:
        arr: An array of shape (channels, height, width). uint8 is stored as bytes, and any other
            type as floats.
        label: The record's class.

    Raises:
        ValueError: The array does not have three axes.
    """
    if arr.ndim != 3:
        raise ValueError(f"A Datum holds (channels, height, width), but got shape {arr.shape}.")
    channels, height, width = arr.shape
    datum = caffe_pb2.Datum(channels=channels, height=height, width=width, label=label)
    if arr.dtype == np.uint8:
        datum.data = arr.tobytes()
    else:
        datum.float_data.extend(arr.astype(np.float64).ravel().tolist())
    return datum


def datum_to_array(datum: caffe_pb2.Datum) -> Array:
    """Return the content of `datum` as a new (channels, height, width) array of uint8 or float64.

    Raises:
        ValueError: The Datum holds an encoded image file.
    """
    if datum.encoded:
        raise ValueError(
            "This Datum holds an image file. Decode it: load_image(io.BytesIO(datum.data))."
        )
    shape = datum.channels, datum.height, datum.width
    if datum.data:
        return np.frombuffer(bytearray(datum.data), np.uint8).reshape(shape)
    return np.array(datum.float_data, np.float64).reshape(shape)


class Transformer:
    """Converts images to a net's input, and back.

    The steps that have been set run in this order: resize, transpose, channel swap, raw scale,
    mean, input scale. In every method, `in_` is the name of an input, and an unknown name or a
    setting that does not fit the input's shape raises a ValueError.

    Args:
        inputs: The shape (batch, channels, height, width) of each input, by name.
    """

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, Array] = {}
        self.input_scale: dict[str, float] = {}

    def preprocess(self, in_: str, data: Array) -> NDArray[np.float32]:
        """Return the image `data`, of shape (height, width, channels), as one item of the input.

        With the usual transpose, the result is (channels, height, width). `data` is not changed.
        """
        sizes = self._shape(in_)[2:]
        item = np.array(data, np.float32)
        if item.shape[:2] != sizes:
            item = resize_image(item, sizes)
        if (order := self.transpose.get(in_)) is not None:
            item = item.transpose(order)
        if (order := self.channel_swap.get(in_)) is not None:
            item = item[list(order)]
        if (scale := self.raw_scale.get(in_)) is not None:
            item *= scale
        if (mean := self.mean.get(in_)) is not None:
            item -= mean
        if (scale := self.input_scale.get(in_)) is not None:
            item *= scale
        return item

    def deprocess(self, in_: str, data: Array) -> Array:
        """Undo all of `preprocess` except the resizing. `data` is one item, or a batch of one."""
        rank = len(self._shape(in_)) - 1
        image = np.array(data, np.result_type(data, np.float32))
        if image.ndim > rank and len(image) == 1:
            image = image[0]
        if (scale := self.input_scale.get(in_)) is not None:
            image /= scale
        if (mean := self.mean.get(in_)) is not None:
            image += mean
        if (scale := self.raw_scale.get(in_)) is not None:
            image /= scale
        if (order := self.channel_swap.get(in_)) is not None:
            image = image[np.argsort(order)]
        if (order := self.transpose.get(in_)) is not None:
            return image.transpose(np.argsort(order))
        return image.squeeze()

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """Set the `order` of the axes. (2, 0, 1) puts the channels of an image first."""
        axes = len(self._shape(in_)) - 1
        if len(order) != axes:
            raise ValueError(f'An item of "{in_}" has {axes} axes, but the order is {order}.')
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """Set the `order` of the first axis after the transpose. (2, 1, 0) turns RGB into BGR."""
        channels = self._shape(in_)[1]
        if len(order) != channels:
            raise ValueError(f'"{in_}" has {channels} channel(s), but the order is {order}.')
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """Set the `scale` that is applied before the mean. 255 undoes that of `load_image`."""
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: ArrayLike) -> None:
        """Set the `mean`: a value for each channel, or a (C, H, W) image that is resized to fit."""
        channels, *sizes = self._shape(in_)[1:]
        given = np.asarray(mean)
        planes = given.reshape(-1, 1, 1) if given.ndim == 1 else np.array(given, ndmin=3)
        is_shared_plane = given.ndim > 1 and len(planes) == 1
        if not 1 <= given.ndim <= 3 or not (len(planes) == channels or is_shared_plane):
            raise ValueError(
                f'The mean of "{in_}" must have the shape ({channels},) or '
                f"({channels}, height, width), but has {given.shape}."
            )
        if given.ndim > 1 and list(planes.shape[1:]) != sizes:
            planes = resize_image(planes.astype(float).transpose(1, 2, 0), sizes).transpose(2, 0, 1)
        elif given.ndim == 2:
            planes = given
        self.mean[in_] = planes

    def set_input_scale(self, in_: str, scale: float) -> None:
        """Set the `scale` that is applied after the mean."""
        self._shape(in_)
        self.input_scale[in_] = scale

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self.inputs:
            raise ValueError(f'"{name}" is not one of the net inputs: {", ".join(self.inputs)}.')
        return tuple(self.inputs[name])


def load_image(
    filename: str | os.PathLike[str] | IO[bytes], color: bool = True
) -> NDArray[np.float32]:
    """Load an image as float32 of shape (height, width, channels), with values from 0 to 1.

    Args:
        filename: A path or an open binary file. URLs are not supported.
        color: Whether to return three channels in RGB order, or one channel of luminance.

    Raises:
        OSError: The file is missing, or is not an image.
    """
    with Image.open(filename) as image:
        if image.mode == "F" or image.mode.startswith("I"):
            pixels = np.asarray(image) / (1 if image.mode == "F" else 65535)
        else:
            pixels = np.asarray(image.convert("L" if image.mode in ("L", "LA") else "RGB")) / 255
    if pixels.ndim == 3 and not color:
        pixels = pixels @ _LUMINANCE
    if pixels.ndim == 2:
        pixels = np.stack([pixels] * (3 if color else 1), axis=-1)
    return np.asarray(pixels, np.float32)


def resize_image(im: Array, new_dims: Sizes, interp_order: int = 1) -> NDArray[np.float32]:
    """Resize an image, and return it as float32.

    An image with one or three channels is blurred before it shrinks, and its border fades towards
    its lowest value when it grows. With any other number, the corner pixels keep their values.

    Args:
        im: An array of shape (height, width, channels).
        new_dims: The new (height, width).
        interp_order: The order of the spline, up to 5: 0 is nearest, 1 linear and 3 cubic.

    Raises:
        ValueError: A shape or the order is not valid.
    """
    sizes = _checked_sizes(im, new_dims, interp_order)
    if im.shape[2] in (1, 3):
        low, high = float(im.min()), float(im.max())
        resized = np.clip(resampling.resize(im - low, sizes, interp_order) + low, low, high)
    else:
        resized = resampling.zoom(im, sizes, interp_order)
        if np.issubdtype(im.dtype, np.integer):
            limits = np.iinfo(im.dtype)
            resized = np.clip(np.floor(resized + 0.5), limits.min, limits.max)
    return resized.astype(np.float32, order="C")


def resize(image: Array, output_shape: Sizes, order: int = 1) -> NDArray[np.float64]:
    """Resize an image as scikit-image's `resize` does, which Caffe's `caffe.io` exposes.

    Args:
        image: An array of shape (height, width) or (height, width, channels). Unsigned integers are
            scaled to between 0 and 1.
        output_shape: The new (height, width). The number of channels cannot change.
        order: The order of the spline, as in `resize_image`.

    Raises:
        ValueError: A shape or the order is not valid.
    """
    planes = np.atleast_3d(image)
    if planes.ndim != 3 or tuple(output_shape[2:]) not in ((), planes.shape[2:]):
        raise ValueError(f"Only height and width can change, not {image.shape} to {output_shape}.")
    sizes = _checked_sizes(planes, output_shape, order)
    values = planes / (np.iinfo(planes.dtype).max if planes.dtype.kind == "u" else 1.0)
    resized = resampling.resize(values.astype(np.float64), sizes, order, mirrors=True)
    clipped: NDArray[np.float64] = np.clip(resized, values.min(), values.max(), dtype=np.float64)
    return clipped if image.ndim == 3 or len(output_shape) == 3 else clipped[:, :, 0]


def _checked_sizes(im: Array, new_dims: Sizes, interp_order: int) -> list[int]:
    sizes = [int(size) for size in new_dims[:2]]
    if im.ndim != 3 or not im.size:
        raise ValueError(f"An image has the shape (height, width, channels), but got {im.shape}.")
    if len(sizes) != 2 or min(sizes) < 1:
        raise ValueError(f"Expected a new height and width of 1 or more, but got {new_dims}.")
    if interp_order not in range(resampling.MAX_ORDER + 1):
        raise ValueError(f"interp_order is 0 to {resampling.MAX_ORDER}, but got {interp_order}.")
    return sizes


def oversample(images: Iterable[Array], crop_dims: Sizes) -> NDArray[np.float32]:
    """Cut ten crops from each image: the corners and the centre, and then their mirror images.

    Args:
        images: Arrays of shape (height, width, channels).
        crop_dims: The (height, width) of a crop.

    Returns:
        An array of shape (10 * images, crop height, crop width, channels).

    Raises:
        ValueError: A crop is larger than an image.
    """
    height, width = (int(size) for size in crop_dims[:2])
    crops = []
    for image in images:
        down, right = image.shape[0] - height, image.shape[1] - width
        if min(down, right) < 0:
            raise ValueError(f"A crop of {height}x{width} does not fit in shape {image.shape}.")
        corners = (0, 0), (0, right), (down, 0), (down, right), (down // 2, right // 2)
        five = [image[y : y + height, x : x + width] for y, x in corners]
        crops += five + [crop[:, ::-1] for crop in five]
    return np.array(crops, np.float32)
