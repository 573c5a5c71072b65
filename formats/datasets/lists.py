"""Text files that list other files, one on each line."""

import codecs
import hashlib
import logging
import os
import re
import time
from dataclasses import dataclass

from ...errors import CupressoError
from ...files import StrPath, read_file, unreadable
from ..images import read_encoded
from ..models.file_type import MAX_PROTO_BYTES
from ..stamps import changed

log = logging.getLogger(__name__)

# Spreadsheets and NumPy write a whole number as 3.0.
_LABEL = re.compile(r"([+-]?[0-9]{1,10})(?:\.0*)?")
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,3}")


@dataclass(frozen=True, slots=True)
class ListedImage:
    name: str
    label: int | tuple[int, ...]  # several, in the lists of caffe_ocr
    line: int


def read_text(path: StrPath, expected: str, may_be_empty: bool = False) -> str:
    """Read a list's text with Unix line ends, decoding it as the system decodes file names."""
    content = read_file(path, MAX_PROTO_BYTES).removeprefix(codecs.BOM_UTF8)
    if b"\0" in content:
        raise CupressoError(
            f"{path}: expected {expected}, but this is a binary or UTF-16 file. "
            "Give a text file, saved as UTF-8."
        )
    try:
        text = os.fsdecode(content)
    except UnicodeDecodeError as error:  # Only Windows limits what bytes a name may hold.
        raise CupressoError(
            f"{path}: expected {expected}, but the file is not UTF-8. Save it as UTF-8."
        ) from error
    if not text.strip() and not may_be_empty:
        raise CupressoError(f"{path}: expected {expected}, but the file is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_paths(path: StrPath, expected: str) -> list[tuple[int, str]]:
    """Return (line number, path) pairs. As in Caffe, a line may hold several paths."""
    found = []
    for line, text in numbered_lines(path, expected):
        words = text.split()
        is_several = not os.path.exists(text) and os.path.exists(words[0])
        found += [(line, name) for name in (words if is_several else [text])]
    return found


def read_image_list(path: StrPath) -> list[ListedImage]:
    """Read lines that each hold a file name, which may contain spaces, and a label or several."""
    lines = numbered_lines(path, "a list of images and labels")
    if not any(text[-1].isdigit() and len(text.split()) > 1 for _, text in lines):
        log.warning("%s gives no label after a space, so every image has label 0.", path)
        return [ListedImage(text, 0, line) for line, text in lines]
    images, count = [], _count_labels(lines[0][1])
    for line, text in lines:
        if _count_labels(text) != count:
            raise CupressoError(
                f"{path}:{line}: expected {count} label(s), as on line {lines[0][0]}, but found "
                f'"{text[:200]}". Pad short sequences with the blank label.'
            )
        name, *words = text.rsplit(maxsplit=count)
        labels = tuple(label for label in map(whole_number, words) if label is not None)
        if len(labels) != count:
            raise CupressoError(
                f"{path}:{line}: expected a file name, a space and a whole number as its label, "
                f'but found "{text[:200]}".'
            )
        images.append(ListedImage(name, labels if count > 1 else labels[0], line))
    return images


def _count_labels(text: str) -> int:
    """Count the numbers that follow a file name's extension. Return 1 for any other line.

    Caffe would read all but the last as a part of the name, but no image's name ends so.
    """
    words = text.split()
    if len(words) > 2:
        for count, word in enumerate(reversed(words)):
            if not _LABEL.fullmatch(word):
                return count if count and _EXTENSION.fullmatch(os.path.splitext(word)[1]) else 1
    return 1


def whole_number(text: str) -> int | None:
    """Parse a 32-bit integer, or return None."""
    match = _LABEL.fullmatch(text)
    return int(match[1]) if match and -(1 << 31) <= int(match[1]) < 1 << 31 else None


def read_listed(root: str, name: str) -> bytes:
    """Read an image file. Caffe concatenates `root` and `name`, so `root` may be a prefix."""
    try:
        return read_encoded(root + name)
    except CupressoError as error:
        if root and not os.path.exists(root + name) and os.path.exists(f"{root}/{name}"):
            message = f'{root}{name}: no such file. End the root folder with a slash: "{root}/".'
            raise CupressoError(message) from error
        raise


class ListedFiles:
    """Reads the images of a list, even after the working directory has changed.

    A list may name millions of files, so each is checked for changes only when it is read.
    """

    def __init__(self, root: str, list_path: str) -> None:
        self._root, self._directory = root, os.getcwd()
        # A file server's clock may be ahead of ours, and a list is usually newer than its images.
        self._opened = max(time.time_ns(), _written_at(list_path))
        self._future_dates: set[int] = set()

    def read(self, name: str) -> bytes:
        root = self._root
        if not os.path.isabs(root + name) and _working_directory() != self._directory:
            root = os.path.join(self._directory, root)
        content = read_listed(root, name)
        written = _written_at(root + name)
        # An archive can date a file in the future. On Windows, no other time shows that.
        if os.name == "nt" and written > time.time_ns():
            self._future_dates.add(written)
        if written > self._opened and written not in self._future_dates:
            raise changed(root + name)
        return content


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _written_at(path: str) -> int:
    try:
        status = os.stat(path)
    except OSError as error:
        raise unreadable(path, error) from error
    if os.name == "nt":  # There st_ctime is the time of creation.
        return status.st_mtime_ns
    # An archive can date a file in the future, and chmod moves st_ctime. Only a write moves both.
    return min(status.st_mtime_ns, status.st_ctime_ns)


def fingerprint(*facts: object) -> bytes:
    """Return a digest that shows whether a list has changed since a snapshot."""
    return hashlib.blake2b(ascii(facts).encode(), digest_size=16).digest()


def numbered_lines(
    path: StrPath, expected: str, may_be_empty: bool = False
) -> list[tuple[int, str]]:
    """Return (line number, stripped text) for each line that is not blank."""
    lines = map(str.strip, read_text(path, expected, may_be_empty).split("\n"))
    return [(number, text) for number, text in enumerate(lines, start=1) if text]
