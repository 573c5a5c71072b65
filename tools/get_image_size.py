"""get_image_size: the name, height and width of each image in a list, for SSD's evaluation."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import PurePath

from ..errors import CupressoError
from ..files import StrPath, read_head
from ..formats.atomic import write_file
from ..formats.datasets.lists import whole_number
from ..formats.datasets.pair_lists import ListedPair, read_loose_pairs
from ..formats.decoders import decode_all
from ..formats.images import Channels, read_image
from ..formats.outputs import refuse_foreign_file
from .entry import run_tool
from .flags import flag, parse_flags, refuse_overwriting

logger = logging.getLogger(__name__)

_USAGE = "Usage: get_image_size [FLAGS] ROOT_FOLDER/ LIST_FILE OUTPUT_FILE"


@dataclass(frozen=True)
class _Flags:
    name_id_file: str = flag("", "Lines of an image's name and a number to write in its place.")


def main() -> int:
    return run_tool(_run)


def _run(argv: list[str]) -> None:
    flags, paths = parse_flags(_Flags, argv, _USAGE)
    if len(paths) != 3:
        raise CupressoError(f"Expected 3 arguments, got {len(paths)}. {_USAGE}")
    root, list_path, target = paths
    refuse_overwriting(target, [list_path, flags.name_id_file])
    refuse_foreign_file(target, "a list of image sizes", _lists_sizes)
    images = read_loose_pairs(list_path, "a list of images")
    logger.info("A total of %d images.", len(images))
    ids = _read_ids(flags.name_id_file) if flags.name_id_file else None

    def describe(image: ListedPair) -> str:
        name = PurePath(image.name).stem
        try:
            if ids is not None and name not in ids:
                raise CupressoError(f'{flags.name_id_file} gives no number for "{name}".')
            # The fork joins the two even where the name starts with a slash.
            path = f"{root.removesuffix('/')}/{image.name}" if root else image.name
            _, height, width = read_image(path, Channels.GRAY).shape
        except CupressoError as error:
            raise CupressoError(f"{list_path}:{image.line}: {error}") from error
        return f"{name if ids is None else ids[name]} {height} {width}\n"

    write_file(target, os.fsencode("".join(decode_all(describe, images))))
    logger.info("Processed %d files.", len(images))


def _read_ids(path: str) -> dict[str, int]:
    ids: dict[str, int] = {}
    for pair in read_loose_pairs(path, "a list of image names and numbers"):
        if (number := whole_number(pair.label)) is None:
            raise CupressoError(f"{path}:{pair.line}: expected a name, a space and a whole number.")
        if pair.name in ids:
            raise CupressoError(f'{path}:{pair.line}: an earlier line names "{pair.name}" too.')
        ids[pair.name] = number
    return ids


def _lists_sizes(path: StrPath) -> bool:
    return bool(re.match(rb".+ [0-9]+ [0-9]+\r?\n", read_head(path, 1024)))
