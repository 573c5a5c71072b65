"""Text files that list other files, one on each line."""

import codecs
import hashlib
import logging
import os
import re
from dataclasses import dataclass

from ..errors import CupressoError
from ..protos.files import StrPath, read_file
from .images import read_encoded
from .kinds import MAX_PROTO_BYTES

log = logging.getLogger(__name__)

# Spreadsheets and NumPy write a whole number as 3.0.
_LABEL = re.compile(r"([+-]?[0-9]{1,10})(?:\.0*)?")


@dataclass(frozen=True, slots=True)
class ListedImage:
    name: str
    label: int
    line: int


def read_text(path: StrPath, expected: str) -> str:
    """With plain line ends. Decoded as file names are, so that they lead to the same bytes."""
    text = os.fsdecode(read_file(path, MAX_PROTO_BYTES).removeprefix(codecs.BOM_UTF8))
    if "\0" in text:
        raise CupressoError(
            f"{path}: expected {expected}, but this is a binary or UTF-16 file. "
            "Give a text file, saved as UTF-8."
        )
    if not text.strip():
        raise CupressoError(f"{path}: expected {expected}, but the file is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_paths(path: StrPath, expected: str) -> list[tuple[int, str]]:
    """Each path after its line. As in Caffe, a line may hold several paths without spaces."""
    found = []
    for line, text in _lines(path, expected):
        words = text.split()
        is_several = not os.path.exists(text) and os.path.exists(words[0])
        found += [(line, name) for name in (words if is_several else [text])]
    return found


def read_image_list(path: StrPath) -> list[ListedImage]:
    """Lines of a name, which may hold spaces, and a label."""
    lines = _lines(path, "a list of images and labels")
    if not any(text[-1].isdigit() and len(text.split()) > 1 for _, text in lines):
        log.warning("%s gives no label after a space, so every image has label 0.", path)
        return [ListedImage(text, 0, line) for line, text in lines]
    images = []
    for line, text in lines:
        *name, last = text.rsplit(maxsplit=1)
        label = _LABEL.fullmatch(last)
        if not name or not label or not -(1 << 31) <= int(label[1]) < 1 << 31:
            raise CupressoError(
                f"{path}:{line}: expected a file name, a space and a whole number as its label, "
                f'but found "{text[:200]}".'
            )
        images.append(ListedImage(name[0], int(label[1]), line))
    return images


def read_listed(root: str, name: str) -> bytes:
    """An image file's content. Caffe joins the two as plain text, so `root` may be a prefix."""
    try:
        return read_encoded(root + name)
    except CupressoError as error:
        if root and not os.path.exists(root + name) and os.path.exists(f"{root}/{name}"):
            message = f'{root}{name}: no such file. End the root folder with a slash: "{root}/".'
            raise CupressoError(message) from error
        raise


def fingerprint(*facts: object) -> bytes:
    """Tells a list that has changed from the one that a snapshot was taken with."""
    return hashlib.blake2b(ascii(facts).encode(), digest_size=16).digest()


def _lines(path: StrPath, expected: str) -> list[tuple[int, str]]:
    lines = map(str.strip, read_text(path, expected).split("\n"))
    return [(number, text) for number, text in enumerate(lines, start=1) if text]
