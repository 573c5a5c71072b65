"""Reads and writes protobuf's framing of long fields, so that large arrays are not copied.

The library copies a message whole each time that it parses or serialises it. Here it gets only
the small fields.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import numpy as np
from google.protobuf.message import Message

from ...files import StrPath, read_file, unreadable
from ..atomic import atomic_path
from .file_type import MAX_PROTO_BYTES

MessageT = TypeVar("MessageT", bound=Message)

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type
# Python parses one field for each 1024 bytes of a message. The library is faster for the rest.
_BYTES_FOR_A_FIELD = 1024


@dataclass(frozen=True)
class Encoded:
    """Lazily produced bytes of a known length, which can be iterated only once."""

    size: int
    pieces: Iterable[bytes | memoryview]


def encoded(message: Message) -> Encoded:
    content = message.SerializeToString()
    return Encoded(len(content), [content])


def joined(*parts: Encoded) -> Encoded:
    """Concatenate fields and messages, which then parse as one message."""
    return Encoded(sum(x.size for x in parts), chain.from_iterable(x.pieces for x in parts))


def field(number: int, content: Encoded) -> Encoded:
    """Encode a length-delimited field, such as a message or a packed array."""
    head = _varint(number << 3 | _DELIMITED) + _varint(content.size)
    return joined(Encoded(len(head), [head]), content)


def write_message(path: StrPath, message: Encoded) -> None:
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        file.writelines(message.pieces)


def read_message(path: StrPath) -> memoryview:
    """Read a file into writable NumPy memory, whose huge pages fill faster than `bytes`."""
    try:
        if not 0 < (size := os.path.getsize(path)) <= MAX_PROTO_BYTES:
            return memoryview(read_file(path, MAX_PROTO_BYTES))
        content = np.empty(size, np.uint8).data
        with open(path, "rb") as file:
            return content[: file.readinto(content)]
    except OSError as error:
        raise unreadable(path, error) from error


def parse_around(
    kind: type[MessageT], content: memoryview, *names: str
) -> tuple[MessageT, dict[str, list[memoryview]]]:
    """Parse a message, but return the leading values of the named fields as views of `content`.

    Any further values of those fields are in the message, and come after the views.
    """
    wanted = {kind.DESCRIPTOR.fields_by_name[name].number: name for name in names}
    views: dict[str, list[memoryview]] = {name: [] for name in names}
    others, start = [], 0
    for number, value, stop in _leading_fields(content):
        if number not in wanted:
            others.append(content[start:stop])
        elif value is None:  # An array that is not packed. Its order must be kept.
            break
        else:
            views[wanted[number]].append(value)
        start = stop
    return kind.FromString(b"".join([*others, content[start:]])), views


def _leading_fields(content: memoryview) -> Iterator[tuple[int, memoryview | None, int]]:
    """Yield each field's number, its value if it is length-delimited, and its end.

    This stops at anything malformed, for the library to report.
    """
    position = 0
    for _ in range(len(content) // _BYTES_FOR_A_FIELD):
        try:
            tag, position = _read_varint(content, position)
            number, wire_type, value = tag >> 3, tag & 7, None
            if wire_type == _DELIMITED:
                size, position = _read_varint(content, position)
                value = content[position : position + size]
                position += size
            elif wire_type == _VARINT:
                _, position = _read_varint(content, position)
            else:
                position += _FIXED_SIZES[wire_type]
        except LookupError:
            return
        if position > len(content):
            return
        yield number, value, position


def _read_varint(content: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(content[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise IndexError("the varint does not end")


def _varint(value: int) -> bytes:
    content = bytearray()
    while value >= 0x80:
        content.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*content, value])
