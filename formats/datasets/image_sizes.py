"""The SSD fork's `name_size_file`, as get_image_size writes it."""

import re
from dataclasses import dataclass

from ...errors import CupressoError
from ...files import StrPath
from .lists import read_text

_SIZE = re.compile(r"([0-9]{1,9})(?:\.0*)?")


@dataclass(frozen=True, slots=True)
class ImageSize:
    name: str
    height: int
    width: int


def read_image_sizes(path: StrPath) -> list[ImageSize]:
    """Read lines of a name, which may hold spaces, a height and a width."""
    images = []
    for line, text in enumerate(read_text(path, "a list of images and sizes").split("\n"), 1):
        if not text.strip():
            continue
        name, *words = text.strip().rsplit(maxsplit=2)
        sizes = [int(found[1]) for word in words if (found := _SIZE.fullmatch(word))]
        if len(sizes) != 2 or min(sizes) < 1:
            raise CupressoError(
                f"{path}:{line}: expected a name, a height and a width, separated by spaces."
            )
        images.append(ImageSize(name, *sizes))
    return images
