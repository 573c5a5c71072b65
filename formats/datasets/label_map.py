"""The SSD fork's label maps, and the lists of class names that they are made from."""

import csv
import os
import re

from ...errors import CupressoError
from ...files import StrPath
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import read_message
from .lists import numbered_lines, whole_number


def read_labels(path: StrPath, refuse_repeats: bool) -> dict[str, int]:
    """Map each class's name to its label. Of two items with one name, the later counts."""
    parsed = read_message(path, pb.LabelMap())
    labels: dict[str, int] = {}
    for number, item in enumerate(parsed.message.item):
        place = parsed.place.child("item", number)
        if not item.HasField("name") or not item.HasField("label") or item.label < 0:
            raise CupressoError(f"{place}: an item needs a name, and a label of 0 or more.")
        if refuse_repeats and item.name in labels:
            raise CupressoError(f'{place}: an earlier item has the name "{item.name}" too.')
        labels[item.name] = item.label
    if not labels:
        raise CupressoError(f"{path}: the label map has no items.")
    return labels


def read_class_list(path: StrPath, delimiters: str, include_background: bool) -> pb.LabelMap:
    """Read lines of a name, then perhaps a label, then perhaps a name to display."""
    label_map = pb.LabelMap()
    if include_background:
        label_map.item.add(name="none_of_the_above", label=0, display_name="background")
    first_count = None
    for line, text in numbered_lines(path, "a list of classes"):
        place = f"{path}:{line}"
        if not (fields := _fields(text, delimiters, place)):
            continue
        first_count = first_count or len(fields)
        label = whole_number(fields[1]) if len(fields) > 1 else len(label_map.item)
        is_regular = len(fields) == first_count <= 3 and all(fields)
        if not is_regular or label is None or label < 0:
            raise CupressoError(
                f"{place}: every line needs the same fields: a name, then perhaps a label of 0 or "
                f'more, then perhaps a name to display. Found "{text[:200]}". '
                "If names hold spaces, give another --delimiter."
            )
        if len(fields) == 1 and re.search(r"[,;\t]\s*[0-9]+\s*(?:[,;\t]|$)", text):
            raise CupressoError(
                f'{place}: "{text[:200]}" looks like several fields. Give their --delimiter.'
            )
        if include_background and label == 0:
            raise CupressoError(f"{place}: --include_background has taken the label 0.")
        display_name = fields[2] if len(fields) == 3 else fields[0]
        label_map.item.add(name=fields[0], label=label, display_name=display_name)
    return label_map


def _fields(text: str, delimiters: str, place: str) -> list[str]:
    """Split a line. Without a space among the delimiters, it is read as a spreadsheet saves it."""
    try:
        text = os.fsencode(text).decode()  # A list is decoded as file names are.
        if " " in delimiters:
            return re.split(rf"[\s{re.escape(delimiters)}]+", text, maxsplit=2)
        if not delimiters:
            return [text]
        uniform = text.translate(dict.fromkeys(map(ord, delimiters), delimiters[0]))
        (fields,) = csv.reader([uniform.rstrip(delimiters[0])], delimiter=delimiters[0])
    except UnicodeDecodeError as error:
        raise CupressoError(f"{place}: this line is not UTF-8. Save the file as UTF-8.") from error
    except (csv.Error, ValueError) as error:
        raise CupressoError(f"{place}: {error}.") from error
    return [field.strip() for field in fields]
