"""What the workers of the part `data_path` time through `import caffe`, ours or real Caffe's.

Real Caffe's Python 3.6 imports this module too, so it uses no later syntax.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import caffe


def batches(net: str) -> "Callable[[], Any]":
    return caffe.Net(net, caffe.TRAIN).forward


def batches_from_memory(net: str, shape: "Sequence[int]") -> "Callable[[], Any]":
    model = caffe.Net(net, caffe.TRAIN)
    model.set_input_arrays(_noise(shape, "float32"), _noise(shape[:1], "float32"))
    return model.forward


def array_to_datum(shape: "Sequence[int]", dtype: str) -> "Callable[[], Any]":
    image = _noise(shape, dtype)
    return lambda: caffe.io.array_to_datum(image, 7)


def datum_to_array(shape: "Sequence[int]", dtype: str) -> "Callable[[], Any]":
    datum = caffe.io.array_to_datum(_noise(shape, dtype), 7)
    return lambda: caffe.io.datum_to_array(datum)


def _noise(shape: "Sequence[int]", dtype: str) -> np.ndarray:
    return np.random.RandomState(0).uniform(0, 256, shape).astype(dtype)
