"""Repairs harmless flaws in image files, which OpenCV ignores but Pillow refuses."""

import io
import re
import zlib

_PNG_START, _JPEG_START, _JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")  # The JPEG markers that a length follows.
_FRAME_MARKERS, _SCAN_MARKER = (b"\xc0", b"\xc1", b"\xc2"), b"\xda"
# Text and colour profiles play no part in the pixels, and Pillow limits their size.
_UNUSED_CHUNKS = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")


def mend(content: bytes) -> bytes:
    """Return the repaired file, or `content` itself if it has no such flaw."""
    if content.startswith(_PNG_START):
        return _without_optional_chunks(content)
    if content.startswith(_JPEG_START) and not content.endswith(_JPEG_END):
        body = content.removesuffix(_JPEG_END[:1])
        if _has_every_scan(body) and _has_every_pixel(body):
            return body + _JPEG_END
    return content


def _without_optional_chunks(png: bytes) -> bytes:
    """Drop the unused chunks, and the optional ones that have a wrong checksum."""
    kept, start = [_PNG_START], len(_PNG_START)
    while start < len(png):
        stop = start + 12 + int.from_bytes(png[start : start + 4])
        chunk, start = png[start:stop], stop
        kind, is_intact = chunk[4:8], zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if kind not in _UNUSED_CHUNKS and (is_intact or not kind[:1].islower()):
            kept.append(chunk)
    return b"".join(kept)


def _has_every_scan(jpeg: bytes) -> bool:
    """Return whether the scans hold every bit of each component's 64 coefficients."""
    missing, end = 0, 0
    for marker in _SEGMENT.finditer(jpeg):
        if marker.start() < end:  # These bytes lie within a segment, such as a thumbnail.
            continue
        end = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
        fields = jpeg[marker.end() + 2 : end]
        if end > len(jpeg):
            return False
        if marker[1] in _FRAME_MARKERS:
            missing = 64 * fields[5]
        elif marker[1] == _SCAN_MARKER and fields[-1] & 0xF == 0:
            missing -= fields[0] * (fields[-2] - fields[-3] + 1)
    return missing == 0


def _has_every_pixel(jpeg: bytes) -> bool:
    """Return whether the data is complete. libjpeg invents missing pixels at an end marker.

    The pixels are all there if they stay the same whatever bytes come before the marker.
    """
    from PIL import Image

    def pixels(filler: bytes) -> bytes:
        with Image.open(io.BytesIO(jpeg + filler + _JPEG_END), formats=["JPEG"]) as image:
            return image.tobytes()

    return pixels(b"") == pixels(b"\x5a" * 64) == pixels(b"\xc3" * 64)
