"""The SSD fork's `name_size_file`, as get_image_size writes it."""

from dataclasses import dataclass

from ...errors import CupressoError
from ...files import StrPath
from .lists import numbered_lines, whole_number


@dataclass(frozen=True, slots=True)
class ImageSize:
    name: str
    height: int
    width: int


def read_image_sizes(path: StrPath) -> list[ImageSize]:
    """Read lines of a name, which may hold spaces, a height and a width."""
    images = []
    for line, text in numbered_lines(path, "a list of images and their sizes"):
        name, *words = text.rsplit(maxsplit=2)
        sizes = [whole_number(word) or 0 for word in words]
        if len(sizes) != 2 or min(sizes) < 1:
            raise CupressoError(
                f"{path}:{line}: expected a name, a height and a width, separated by spaces."
            )
        images.append(ImageSize(name, *sizes))
    return images
