"""Checks of the numbers that scripts give. As in OpenCV, None stands for an argument's default."""

from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cupresso.errors import CupressoError

Array = NDArray[np.float32]


def numbers(value: Any, name: str) -> NDArray[Any]:
    """Return an array of real numbers. NumPy itself would turn None into NaN, and parse text."""
    value = value.get() if type(value).__name__ == "UMat" else value
    try:
        array = np.asarray(value)
    except ValueError:
        raise CupressoError(
            f"Expected numbers for {name}, but its rows differ in length."
        ) from None
    if array.dtype.kind not in "biuf":
        found = "None" if value is None else type(value).__name__
        content = f" of {array.dtype}" if array.ndim else ""
        raise CupressoError(f"Expected numbers for {name}, but got {found}{content}.")
    return array


def blob_from(value: Any, name: str) -> Array:
    """Return a float32 copy of an array that is not empty."""
    array = numbers(value, name)
    if not array.size:
        raise CupressoError(f"Expected numbers for {name}, but it is empty.")
    return np.array(array, np.float32, order="C")


def scalar(value: Any, name: str, default: float) -> tuple[float, ...]:
    """Return one or more finite numbers, which OpenCV calls a Scalar."""
    if value is None or (type(value) is float and isfinite(value)):  # which is quick
        return (float(default) if value is None else value,)
    array = numbers(value, name).astype(float).ravel()
    if not np.isfinite(array).all():
        raise CupressoError(f"Expected finite numbers for {name}, but got {value}.")
    return tuple(array.tolist())


def number(value: Any, name: str, default: float) -> float:
    found = scalar(value, name, default)
    if len(found) != 1:
        raise CupressoError(f"Expected one number for {name}, but got {value}.")
    return found[0]


def integers(value: Any, name: str) -> tuple[int, ...]:
    found = scalar(() if value is None else value, name, 0)
    if any(each < 0 or each % 1 for each in found):
        raise CupressoError(f"Expected whole numbers of 0 or more for {name}, but got {value}.")
    return tuple(map(int, found))


def text(value: Any, name: str) -> str:
    if value is not None and not isinstance(value, str):
        raise CupressoError(f"Expected a string for {name}, but got {type(value).__name__}.")
    return value or ""
