"""Image files as arrays of shape (channels, height, width), with the pixels that OpenCV gives.

Colour is in BGR order. Pillow is imported at first use, to keep start-up quick.
"""

from __future__ import annotations

import io
import struct
from enum import Enum
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..errors import CupressoError
from ..files import StrPath, read_file
from .image_mending import mend
from .models.file_type import MAX_PROTO_BYTES

if TYPE_CHECKING:
    from PIL import Image

Pixels = NDArray[np.uint8]

# Left to itself, Pillow also opens formats that it hands to other programs, such as PostScript.
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "TIFF", "WEBP", "JPEG2000", "SUN")

_ORIENTATION_TAG = 0x0112
_LEAST_SWAPPED_BYTES = 4096  # Below this, the calls of `mirrored` cost more than they save.

# By file extension, with OpenCV's settings.
ENCODINGS: dict[str, Any] = {
    extension: settings
    for extensions, settings in [
        ("jpg jpeg jpe", {"format": "JPEG", "quality": 95}),
        ("png", {"format": "PNG", "compress_level": 1}),
        ("bmp", {"format": "BMP"}),
        ("ppm pgm pnm", {"format": "PPM"}),
        ("tif tiff", {"format": "TIFF", "compression": "tiff_lzw"}),
        ("webp", {"format": "WEBP", "lossless": True}),
        ("jp2", {"format": "JPEG2000"}),
    ]
    for extension in extensions.split()
}


class Channels(Enum):
    COLOR = "color"
    GRAY = "gray"
    STORED = "stored"  # 1, 3 or 4 channels as in the file, and no EXIF rotation


def read_image(path: StrPath, channels: Channels) -> Pixels:
    return decode_image(read_encoded(path), channels, str(path))


def read_encoded(path: StrPath) -> bytes:
    return read_file(path, MAX_PROTO_BYTES - 64)  # It has to fit into a Datum.


def decode_image(
    content: bytes, channels: Channels, name: str = "an encoded record", upright: bool = True
) -> Pixels:
    """Decode an image file's content. `name` is used in error messages.

    With `upright` false, the EXIF orientation is ignored.
    """
    from PIL import UnidentifiedImageError

    try:
        try:
            return _decode(content, channels, upright)
        except (OSError, ValueError, SyntaxError):
            if (mended := mend(content)) == content:
                raise
            return _decode(mended, channels, upright)
    except UnidentifiedImageError as error:
        fact = "is not a JPEG, PNG, BMP, TIFF or other known image" if content else "is empty"
        raise CupressoError(f"{name} {fact}.") from error
    except MemoryError:
        raise
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise CupressoError(f"{name} cannot be decoded: {str(error).rstrip('.')}.") from error


def _decode(content: bytes, channels: Channels, upright: bool) -> Pixels:
    from PIL import Image

    with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
        if channels is Channels.GRAY:
            image.draft("L", None)  # A JPEG's own luma, which has not been through RGB.
        image.load()
        pixels = _pixels(image, channels)
        if channels is Channels.STORED or not upright:
            return pixels
        return _upright(pixels, _orientation(image))


def is_turned(content: bytes) -> bool:
    """Return whether the file's EXIF says to rotate or flip the image."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            return _orientation(image) in range(2, 9)
    except OSError:  # The file can be decoded only once it has been mended.
        return False


def _orientation(image: Image.Image) -> object:
    """Return the EXIF orientation. Pillow's exif_transpose fails on any malformed tag."""
    try:
        return image.getexif().get(_ORIENTATION_TAG)
    except (SyntaxError, ValueError, struct.error):  # OpenCV ignores unreadable EXIF data.
        return None


def _upright(pixels: Pixels, orientation: object) -> Pixels:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.transpose(0, 2, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, :, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[:, ::-1]
    return np.ascontiguousarray(pixels)


def encode_image(pixels: Pixels, extension: str, **options: Any) -> bytes:
    """Encode a grey or BGR image as a file's content. `extension` is a key of ENCODINGS."""
    from PIL import Image

    bands = [Image.fromarray(plane) for plane in pixels[::-1]]
    content = io.BytesIO()
    Image.merge("L" if len(bands) == 1 else "RGB", bands).save(
        content, **ENCODINGS[extension] | options
    )
    return content.getvalue()


def mirrored(image: NDArray[Any]) -> NDArray[Any]:
    """Return the image with left and right exchanged, as a view or a copy that is quick to read."""
    if image.dtype != np.uint8 or image.size < _LEAST_SWAPPED_BYTES:
        return image[:, :, ::-1]
    # NumPy reverses bytes one at a time, but swaps the byte order of words many times faster.
    flat, rest = image.reshape(-1), image.size % 8
    if rest:
        flat = np.concatenate([np.empty(8 - rest, np.uint8), flat])
    backwards = np.ascontiguousarray(flat).view(">u8")[::-1].astype("<u8").view(np.uint8)
    return backwards[: image.size].reshape(image.shape)[::-1, ::-1]


def saturate(values: NDArray[Any]) -> Pixels:
    """Round to the nearest byte, as OpenCV does. `values` may be overwritten."""
    if values.dtype.kind == "f":
        np.rint(values, out=values)
    return values.clip(0, 255, out=values).astype(np.uint8)


def resize(
    pixels: NDArray[Any], height: int, width: int, zoom: float | None = None
) -> NDArray[Any]:
    """Resize exactly as OpenCV's bilinear method does. Unlike Pillow's, it does not antialias.

    `zoom` is the scale factor, if the new size was computed from one by rounding.
    """
    if pixels.shape[1:] == (height, width):
        return pixels
    rows, row_weights = _taps(pixels.shape[1], height, zoom, merge_at_edges=False)
    columns, column_weights = _taps(pixels.shape[2], width, zoom, merge_at_edges=True)
    if pixels.dtype != np.uint8:
        lines = (pixels[:, :, columns] * column_weights).sum(2)
        return np.asarray((lines[:, rows] * row_weights[:, :, None]).sum(1))
    row_weights, column_weights = (
        np.rint(x * 2048).astype(np.int32) for x in (row_weights, column_weights)
    )
    if 2 * height < pixels.shape[1]:  # Only some of the old rows are used.
        pixels, rows = pixels.take(rows.ravel(), axis=1), np.arange(2 * height).reshape(2, height)
    resized = np.empty((len(pixels), height, width), np.uint8)
    # A plane at a time stays in the cache. NumPy is fastest in place, and on operands of one type.
    for plane, target in zip(pixels, resized, strict=True):
        across, right = (plane.take(side, axis=1).astype(np.int32) for side in columns)
        across *= column_weights[0]
        right *= column_weights[1]
        across += right
        # Each shift drops the bits that OpenCV's 16-bit vector arithmetic drops.
        across >>= 4
        down = across.take(rows, axis=0)
        down *= row_weights[:, :, None]
        down >>= 16
        total, below = down
        total += below
        total += 2
        total >>= 2
        target[...] = total
    return resized


@lru_cache(1024)
def _taps(
    old: int, new: int, zoom: float | None, merge_at_edges: bool
) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """Return the two neighbours of each new pixel and their weights, each of shape (2, new)."""
    centres = ((np.arange(new) + 0.5) * (1 / (zoom or new / old)) - 0.5).astype(np.float32)
    if merge_at_edges:
        centres = centres.clip(0, old - 1)
    before = np.floor(centres)
    fraction = centres - before
    neighbours = np.stack([before, before + 1]).clip(0, old - 1).astype(np.intp)
    return neighbours, np.stack([1 - fraction, fraction])


def _pixels(image: Image.Image, channels: Channels) -> Pixels:
    planes = _planes(image)
    if channels is Channels.STORED:
        return planes
    if len(planes) == 1:
        return planes.repeat(3 if channels is Channels.COLOR else 1, axis=0)
    if len(planes) == 4 and image.format == "TIFF":  # libtiff lays the image over black.
        planes = ((planes * planes[3].astype(np.uint16) + 127) // 255).astype(np.uint8)
    if channels is Channels.COLOR:
        return planes[:3]
    return _png_gray(planes[:3], image) if image.format == "PNG" else _gray(planes[:3])


def _planes(image: Image.Image) -> Pixels:
    """Return the image's grey, BGR or BGRA planes."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return np.asarray(np.asarray(image)[np.newaxis] >> 8, np.uint8)
    if image.mode in ("I", "F"):
        raise ValueError("its pixels have a sign or 32 bits. Save it with 8 bits, or use HDF5")
    if image.mode == "CMYK":
        inks = np.moveaxis(np.asarray(image, np.int32), 2, 0)
        white, colors = 255 - inks[3], inks[2::-1]
        is_tiff = image.format == "TIFF"
        light = white * (255 - colors) // 255 if is_tiff else white - (colors * white >> 8)
        return np.asarray(light, np.uint8)
    if image.mode in ("1", "L"):
        return np.array(image.convert("L"))[np.newaxis]
    mode = "RGBA" if image.has_transparency_data else "RGB"
    converted = image if image.mode == mode else image.convert(mode)
    planes = bytearray().join(converted.tobytes("raw", band) for band in "BGRA"[: len(mode)])
    return np.frombuffer(planes, np.uint8).reshape(len(mode), image.height, image.width)


def _gray(planes: Pixels) -> Pixels:
    return ((_weighted(planes, (1868, 9617, 4899)) + (1 << 13)) >> 14).astype(np.uint8)


def _png_gray(planes: Pixels, image: Image.Image) -> Pixels:
    """Convert to grey as libpng does: truncating, and in linear light if the gamma is known."""
    weights = (3737, 19234, 9797)
    gamma = 0.45455 if "srgb" in image.info else image.info.get("gamma") or 1
    if abs(gamma - 1) <= 0.05:
        return (_weighted(planes, weights) >> 15).astype(np.uint8)
    levels = np.arange(256) / 255
    to_light, from_light = (np.rint(255 * levels**g).astype(np.uint8) for g in (1 / gamma, gamma))
    mixed = from_light[(_weighted(to_light[planes], weights) + (1 << 14)) >> 15]
    return np.asarray(np.where((planes == planes[0]).all(axis=0), planes[0], mixed))


def _weighted(planes: Pixels, weights: tuple[int, int, int]) -> NDArray[np.int32]:
    terms = planes * np.array(weights, np.int32).reshape(3, 1, 1)
    return np.asarray(terms.sum(axis=0, keepdims=True, dtype=np.int32))
