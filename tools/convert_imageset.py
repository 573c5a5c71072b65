"""convert_imageset: a list of image files and labels to a database."""

from functools import partial

from ..errors import CupressoError
from ..formats.databases.datum import encode_labels
from ..formats.datasets.lists import ListedImage, read_image_list, read_listed
from ..formats.images import decode_image, resize
from .entry import run_tool
from .flags import parse_flags
from .image_conversion import Converted, ImageFlags, ListConversion, image_datum

_USAGE = "Usage: convert_imageset [FLAGS] ROOT_FOLDER/ LIST_FILE OUTPUT_DB"


def main() -> int:
    return run_tool(_run)


def _run(argv: list[str]) -> None:
    flags, paths = parse_flags(ImageFlags, argv, _USAGE)
    if len(paths) != 3:
        raise CupressoError(f"Expected 3 arguments, got {len(paths)}. {_USAGE}")
    root, list_path, target = paths
    flags.check()
    conversion = ListConversion(root, list_path, flags, partial(_convert, root, flags))
    conversion.write(read_image_list(list_path), target)


def _convert(root: str, flags: ImageFlags, image: ListedImage) -> Converted:
    content = read_listed(root, image.name)
    pixels = decode_image(content, flags.channels, image.name)
    if flags.resizes:
        pixels = resize(pixels, flags.resize_height, flags.resize_width)
    datum = image_datum(image.name, pixels, None if flags.resizes else content, flags)
    if not isinstance(image.label, int):
        return Converted(datum.SerializeToString() + encode_labels(image.label), pixels.shape)
    datum.label = image.label
    return Converted(datum.SerializeToString(), pixels.shape)
