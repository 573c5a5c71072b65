"""The objects of one image, from a file in the format of PASCAL VOC, of COCO, or of plain text."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from ...errors import CupressoError
from ...files import read_file
from ...spelling import did_you_mean
from .lists import numbered_lines, whole_number

_MAX_BYTES = 64 << 20
Labels = Mapping[str, int]  # by the names of the classes


@dataclass(frozen=True)
class MarkedObject:
    label: int
    corners: tuple[float, ...]  # left, top, right and bottom, in pixels
    is_difficult: bool
    place: str  # what an error calls it


@dataclass(frozen=True)
class Annotations:
    objects: list[MarkedObject]
    size: tuple[float, float] | None = None  # the height and width, if the file states them


def read_xml(path: str, labels: Labels) -> Annotations:
    root = _parse_xml(path)
    if root.tag != "annotation":
        raise CupressoError(f"{path}: expected <annotation>, but found <{root.tag[:200]}>.")
    objects = []
    # Only an object's own children count: a person's <part> has a name and a box too.
    for number, element in enumerate(root.iterfind("object"), start=1):
        place = f"{path}, object {number}"
        label = _label(element.findtext("name"), "<name>", labels, place)
        if len(element.findall("bndbox")) != 1:
            raise CupressoError(f"{place}: expected one <bndbox>.")
        tags = "xmin", "ymin", "xmax", "ymax"
        corners = [_number(element.findtext(f"bndbox/{tag}"), f"<{tag}>", place) for tag in tags]
        is_difficult = _is_set(element.findtext("difficult"))
        objects.append(MarkedObject(label, tuple(corners), is_difficult, place))
    size = _size(root.findtext("size/height"), root.findtext("size/width"), path)
    return Annotations(objects, size)


def read_json(path: str, labels: Labels) -> Annotations:
    """Read one image's part of a COCO file: {"image": {...}, "annotation": [...]}."""
    try:
        root = json.loads(read_file(path, _MAX_BYTES))
    except (ValueError, RecursionError) as error:
        raise CupressoError(f"{path}: this is not valid JSON: {error}.") from error
    entries = root.get("annotation") if isinstance(root, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise CupressoError(
            f'{path}: expected the objects of one image, as a list under "annotation". '
            "Split a COCO file into a file for each image."
        )
    objects = []
    for number, entry in enumerate(entries, start=1):
        place = f"{path}, object {number}"
        label = _label(entry.get("category_id"), '"category_id"', labels, place)
        if not isinstance(box := entry.get("bbox"), list) or len(box) != 4:
            raise CupressoError(f'{place}: "bbox" must list the left, top, width and height.')
        left, top, width, height = (_number(value, '"bbox"', place) for value in box)
        corners = left, top, left + width, top + height
        objects.append(MarkedObject(label, corners, _is_set(entry.get("iscrowd")), place))
    image = root["image"] if isinstance(root.get("image"), dict) else {}
    return Annotations(objects, _size(image.get("height"), image.get("width"), path))


def read_txt(path: str, labels: Labels) -> Annotations:
    """Read a file with a line for each object: its label, and its corners in pixels."""
    objects, known = [], set(labels.values())
    for line, text in numbered_lines(path, "a line for each object", may_be_empty=True):
        place = f"{path}:{line}"
        first, *rest = text.split() if len(text.split()) == 5 else re.split("[,;]", text)
        label = whole_number(first.strip(" \t,;"))
        if label is None or len(rest) != 4:
            raise CupressoError(
                f'{place}: expected "label xmin ymin xmax ymax", but found "{text[:200]}".'
            )
        if label not in known:
            raise CupressoError(f"{place}: the label map has no class with the label {label}.")
        corners = tuple(_number(word.rstrip(",;"), "a corner", place) for word in rest)
        if all(0 < corner < 1 for corner in corners):
            raise CupressoError(f"{place}: these are fractions. Give the corners in pixels.")
        objects.append(MarkedObject(label, corners, False, place))
    return Annotations(objects)


READERS: dict[str, Callable[[str, Labels], Annotations]] = {
    "xml": read_xml,
    "json": read_json,
    "txt": read_txt,
}


def _parse_xml(path: str) -> ElementTree.Element:
    content = read_file(path, _MAX_BYTES)
    try:
        try:
            return ElementTree.fromstring(content)
        except (ElementTree.ParseError, ValueError, LookupError):
            # Labelling tools record the image's path in the local encoding, and expat refuses
            # that, as it does blank lines before the declaration.
            return ElementTree.fromstring(content.decode("utf-8-sig", "replace").lstrip())
    except (ElementTree.ParseError, ValueError) as error:
        raise CupressoError(f"{path}: this is not valid XML: {error}.") from error


def _label(value: object, field: str, labels: Labels, place: str) -> int:
    if value is None:
        raise CupressoError(f"{place}: {field} is missing.")
    if isinstance(value, float) and value.is_integer():  # as pandas writes a category_id
        value = int(value)
    name = str(value) if str(value) in labels else str(value).strip()
    if name not in labels:
        hint = did_you_mean(name[:200], labels)
        raise CupressoError(f'{place}: the label map has no class named "{name[:200]}".{hint}')
    return labels[name]


def _number(value: Any, field: str, place: str) -> float:
    if value is None:
        raise CupressoError(f"{place}: {field} is missing.")
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise CupressoError(f'{place}: {field} must be a number, but is "{str(value)[:200]}".')
    return number


def _is_set(value: object) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true")


def _size(height: object, width: object, path: str) -> tuple[float, float] | None:
    """Return None for 0 or nothing, which labelling tools write if they cannot read an image."""
    if not height or not width:
        return None
    size = _number(height, "the height", path), _number(width, "the width", path)
    return size if min(size) > 0 else None
