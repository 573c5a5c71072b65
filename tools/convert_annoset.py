"""convert_annoset: a list of image files and their annotations to a database for AnnotatedData."""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..errors import CupressoError
from ..formats.databases.annotated_datum import box_fault, encode_annotated
from ..formats.datasets.annotations import READERS, Annotations, Labels, MarkedObject
from ..formats.datasets.label_map import read_labels
from ..formats.datasets.lists import ListedImage, read_image_list, read_listed, whole_number
from ..formats.datasets.pair_lists import ListedPair, read_loose_pairs
from ..formats.images import Pixels, decode_image, is_turned, resize
from ..protos import caffe_pb2 as pb
from .entry import run_tool
from .flags import flag, parse_flags
from .image_conversion import Converted, ImageFlags, ListConversion, image_datum

logger = logging.getLogger(__name__)

_USAGE = "Usage: convert_annoset [FLAGS] ROOT_FOLDER/ LIST_FILE OUTPUT_DB"
# The boxes of public data sets pass the edges of their images by up to so many pixels.
_OVERHANG = 2


@dataclass(frozen=True)
class _Flags(ImageFlags):
    anno_type: str = flag("classification", "What the list gives: classification or detection.")
    label_type: str = flag("xml", "For detection, the annotations' format: xml, json or txt.")
    label_map_file: str = flag("", "For detection, the LabelMap that numbers the classes.")
    check_label: bool = flag(False, "Fail if the label map gives a name twice.")
    min_dim: int = flag(0, "Enlarge an image until its shorter side has this length.")
    max_dim: int = flag(0, "Shrink an image until its longer side has this length.")


def main() -> int:
    return run_tool(_run)


def _run(argv: list[str]) -> None:
    flags, paths = parse_flags(_Flags, argv, _USAGE)
    if len(paths) != 3:
        raise CupressoError(f"Expected 3 arguments, got {len(paths)}. {_USAGE}")
    root, list_path, target = paths
    flags.check()
    if flags.resizes and max(flags.min_dim, flags.max_dim) > 0:
        logger.warning("--min_dim and --max_dim override --resize_height and --resize_width.")
    if flags.anno_type == "classification":
        if any(_names_annotation(pair) for pair in read_loose_pairs(list_path, "a list of images")):
            raise CupressoError(f"{list_path} names annotation files. Give --anno_type=detection.")
        labelled = ListConversion(root, list_path, flags, partial(_convert_labelled, root, flags))
        labelled.write(read_image_list(list_path), target)
    elif flags.anno_type == "detection":
        convert = partial(_convert_annotated, root, flags, _labels(flags))
        pairs = read_loose_pairs(list_path, "a list of images and annotation files")
        ListConversion(root, list_path, flags, convert).write(pairs, target)
    else:
        raise CupressoError(
            f'--anno_type is "{flags.anno_type}", but takes classification or detection.'
        )


def _names_annotation(pair: ListedPair) -> bool:
    return pair.label.lower().rpartition(".")[2] in READERS


def _labels(flags: _Flags) -> Labels:
    if flags.label_type not in READERS:
        raise CupressoError(f'--label_type is "{flags.label_type}", but takes xml, json or txt.')
    if not flags.label_map_file:
        raise CupressoError("Detection needs --label_map_file, which create_label_map makes.")
    return read_labels(flags.label_map_file, refuse_repeats=flags.check_label)


def _convert_labelled(root: str, flags: _Flags, image: ListedImage) -> Converted:
    if not isinstance(image.label, int):
        raise CupressoError(f"{image.name} has {len(image.label)} labels, but may have only one.")
    datum, _ = _datum(root, image.name, flags)
    datum.label = image.label
    return Converted(encode_annotated(datum, None), (datum.channels, datum.height, datum.width))


def _convert_annotated(root: str, flags: _Flags, labels: Labels, pair: ListedPair) -> Converted:
    if not pair.label:
        raise CupressoError(f'expected an image, a space and its annotation file: "{pair.name}".')
    path = root + pair.label
    # ILSVRC's list of test images has a 0 in place of each annotation file.
    is_annotated = whole_number(pair.label) != 0
    annotations = READERS[flags.label_type](path, labels) if is_annotated else Annotations([])
    datum, size = _datum(root, pair.name, flags, annotations.size)
    datum.label = -1
    height, width = annotations.size or size
    if (height, width) != size:
        message = "%s is for an image %g wide and %g high, and its boxes are scaled to %d by %d."
        logger.warning(message, path, width, height, size[1], size[0])
    boxes = [_normalized(marked, height, width) for marked in annotations.objects]
    return Converted(encode_annotated(datum, boxes), (datum.channels, datum.height, datum.width))


def _datum(
    root: str, name: str, flags: _Flags, stated_size: tuple[float, float] | None = None
) -> tuple[pb.Datum, tuple[int, ...]]:
    """Return the image's Datum, and its height and width before any resizing."""
    content = read_listed(root, name)
    pixels = decode_image(content, flags.channels, name)
    if is_turned(content) and stated_size == pixels.shape[:0:-1] != pixels.shape[1:]:
        # The boxes were drawn in a program that did not turn the photograph upright.
        pixels = decode_image(content, flags.channels, name, upright=False)
    resized = _resized(pixels, flags)
    # A turned file is encoded again, since readers disagree on whether to turn it.
    is_intact = resized is pixels and not is_turned(content)
    datum = image_datum(name, resized, content if is_intact else None, flags)
    datum.channels, datum.height, datum.width = resized.shape
    return datum, pixels.shape[1:]


def _resized(pixels: Pixels, flags: _Flags) -> Pixels:
    if max(flags.min_dim, flags.max_dim) <= 0:
        return resize(pixels, flags.resize_height, flags.resize_width) if flags.resizes else pixels
    shorter, longer = map(np.float32, sorted(pixels.shape[1:]))
    zoom = max(np.float32(flags.min_dim) / shorter, np.float32(1))
    if 0 < flags.max_dim < int(zoom * longer):
        zoom = np.float32(flags.max_dim) / longer
    height, width = (max(round(side * float(zoom)), 1) for side in pixels.shape[1:])
    return resize(pixels, height, width, float(zoom))


def _normalized(marked: MarkedObject, height: float, width: float) -> pb.NormalizedBBox:
    """Check a box and scale it to the image. It may overhang so long as its centre is inside."""
    left, top, right, bottom = marked.corners
    if fault := box_fault(marked.corners, width, height):
        raise CupressoError(f"{marked.place}: {fault} The image is {width:g} by {height:g}.")
    x, y = (left + right) / 2, (top + bottom) / 2
    if max(-x, -y, x - width, y - height) > _OVERHANG:
        raise CupressoError(
            f"{marked.place}: most of the box from ({left:g}, {top:g}) to ({right:g}, {bottom:g}) "
            f"is outside its image, which is {width:g} by {height:g}."
        )
    if max(-left, -top, right - width, bottom - height) > _OVERHANG:
        logger.warning("%s: the box passes the edge of its image, which clips it.", marked.place)
    return pb.NormalizedBBox(
        xmin=left / width,
        ymin=top / height,
        xmax=right / width,
        ymax=bottom / height,
        label=marked.label,
        difficult=marked.is_difficult,
    )
