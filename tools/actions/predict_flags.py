"""What both kinds of `caffe predict` share."""

import sys
from dataclasses import dataclass

from ...export.drawing.layer_text import printable
from ..flags import flag
from ..reading_flags import ReadingFlags
from ..series_flags import SeriesFlags


@dataclass(frozen=True)
class PredictFlags(SeriesFlags, ReadingFlags):
    model: str = flag("", "A deploy net's prototxt, or the folder that `caffe search` wrote.")
    weights: str = flag("", "The net's weights.")
    mean: str = flag("", "The mean to subtract: a number, one for each channel, or a mean file.")
    scale: str = flag("1", "The factor to apply after the mean, such as 0.017 or 1/255.")
    rgb: bool = flag(False, "Give the channels as RGB, and not as Caffe's BGR.")
    size: str = flag("", "Height,width to resize to, in place of the net's.")
    labels: str = flag("", "A file with each class's name on a line, from class 0 on.")
    top: int = flag(5, "How many classes to print.")
    threshold: str = flag("0.5", "The lowest score of a detection that is printed.")
    blob: str = flag("", "The output to read, if not the last.")
    json: bool = flag(False, "Print a JSON object on a line for each image or series.")
    ids: bool | None = flag(None, "Print a table's ids and times before each label. Or --noids.")
    gpu: int | None = flag(None, "The number of a GPU to run on.")
    precision: str = flag("float32", "bf16 runs a net for images in bfloat16, if the hardware can.")


def show(*fields: object) -> None:
    """Print the fields on one line with tabs between, escaping what the locale cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    line = "\t".join(printable(str(field)) for field in fields)
    print(line.encode(encoding, "backslashreplace").decode(encoding))
