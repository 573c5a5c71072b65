"""DetectionOutput's `save_output_param`: detections in the formats of the benchmarks' tools."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import CupressoError
from ...files import StrPath, read_head
from ...formats.atomic import write_file
from ...formats.outputs import refuse_foreign_file
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import read_message
from ..core.layer import Layer
from .boxes import Array
from .listed_images import ListedImages

_FORMATS = ("VOC", "COCO", "ILSVRC")
_START_OF_RESULTS = re.compile(rb'\s*\[\s*(\]|\{\s*"image_id")|.+( -?[\d.e+-]+){5}\r?\n')


class _Detection(NamedTuple):
    image: str
    label: int
    score: float
    box: list[float]  # left, top, width and height, in pixels

    @property
    def score_and_corners(self) -> str:
        left, top, width, height = map(int, self.box)
        return f"{self.score:g} {left} {top} {left + width} {top + height}"


class ResultFiles:
    """Collects detections, and writes them when the last listed image has passed."""

    def __init__(self, layer: Layer) -> None:
        param = layer.spec.detection_output_param
        self._save = save = param.save_output_param
        if save.output_format not in _FORMATS:
            raise CupressoError(f"Set output_format to one of {', '.join(_FORMATS)}.")
        if not (save.label_map_file and save.name_size_file):
            raise CupressoError("Set label_map_file and name_size_file.")
        label_map = read_message(save.label_map_file, pb.LabelMap()).message
        names = {item.label: item.name for item in label_map.item}
        labels = sorted(set(range(param.num_classes)) - {param.background_label_id})
        if missing := [label for label in labels if label not in names]:
            raise CupressoError(f"{save.label_map_file} has no name for label {missing[0]}.")
        self._names = {label: names[label] for label in labels}
        self._listed = ListedImages(
            layer, save.name_size_file, save.resize_param, save.num_test_image
        )
        self._found: dict[int, list[_Detection]] = {}

    def add(self, rows: Array, batch_size: int) -> None:
        """Take the top of DetectionOutput for the present batch."""
        for number, place in enumerate(self._listed.take(batch_size)):
            own, image = rows[rows[:, 0] == number], self._listed.images[place]
            own = own[np.argsort(own[:, 1], kind="stable")]
            boxes = np.nan_to_num(self._listed.in_pixels(own[:, 3:7], image))
            boxes[:, 2:] -= boxes[:, :2]
            self._found[place] = [
                _Detection(image.name, int(row[1]), float(f"{row[2]:.9g}"), box)
                for row, box in zip(own, boxes.astype(float).round(2).tolist(), strict=True)
            ]
            if place == len(self._listed.images) - 1:
                # A run that has resumed in the middle of the list has seen only part of it.
                if len(self._found) == len(self._listed.images):
                    self._write([x for key in sorted(self._found) for x in self._found[key]])
                self._found = {}

    def _write(self, found: Sequence[_Detection]) -> None:
        folder = Path(self._save.output_directory)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CupressoError(f"{folder}: cannot be created: {error.strerror}.") from error
        for ending, text in self._texts(found).items():
            path = folder / f"{self._save.output_name_prefix}{ending}"
            refuse_foreign_file(path, "a file of detections", _holds_results)
            write_file(path, text.encode(errors="surrogateescape"))

    def _texts(self, found: Sequence[_Detection]) -> dict[str, str]:
        """Return the content of each file, by the end of its name."""
        if self._save.output_format == "ILSVRC":
            return {".txt": "".join(f"{x.image} {x.label} {x.score_and_corners}\n" for x in found)}
        if self._save.output_format == "COCO":
            records = [
                {
                    "image_id": _as_id(x.image),
                    "category_id": _as_id(self._names[x.label]),
                    "bbox": x.box,
                    "score": x.score,
                }
                for x in found
            ]
            return {".json": json.dumps(records) + "\n"}
        lines: dict[str, list[str]] = {name: [] for name in self._names.values()}
        for x in found:
            lines[self._names[x.label]].append(f"{x.image} {x.score_and_corners}\n")
        return {f"{name}.txt": "".join(own) for name, own in lines.items()}


def _as_id(name: str) -> int | str:
    """COCO's tools expect numbers."""
    return int(name) if name.isdecimal() else name


def _holds_results(path: StrPath) -> bool:
    return bool(_START_OF_RESULTS.match(read_head(path, 1024)))
