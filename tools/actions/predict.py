"""`caffe predict`: classifies images, detects objects or labels time series."""

import os

from ...errors import CupressoError
from ..flags import parse_flags
from .predict_flags import PredictFlags

_USAGE = """
caffe predict --model NET --weights WEIGHTS IMAGE...
caffe predict --model DIR FILE...

Prints each image's top classes or detections, or with the folder of a search each series' label.
"""


def main(argv: list[str]) -> None:
    flags, paths = parse_flags(PredictFlags, argv, _USAGE)
    if not flags.model or not paths:
        raise CupressoError("Give --model, and the images or the files of series to predict.")
    if os.path.isdir(flags.model):
        from .predict_series import predict
    else:
        from .predict_images import predict
    predict(flags, paths)
