"""The installed OpenCV, if there is one. It is imported only when it is first needed."""

import importlib
import sys
from collections.abc import Callable
from functools import cache, wraps
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

from cupresso.errors import CupressoError

P = ParamSpec("P")
T = TypeVar("T")

BORROWED = (
    "DictValue",
    "Image2BlobParams",
    "NMSBoxesBatched",
    "NMSBoxesRotated",
    "blobFromImageWithParams",
    "blobFromImagesWithParams",
    "imagesFromBlob",
    "softNMSBoxes",
)
"""The helpers that OpenCV 5 still has, and that are not written again here."""

NEEDS_OPENCV = "needs OpenCV. Install opencv-python or opencv-python-headless."


@cache
def opencv() -> Any:
    """Return the module `cv2`, or None."""
    try:
        return importlib.import_module("cv2")
    except ImportError:
        return None


def borrowed(name: str) -> Any:
    if name not in BORROWED:
        raise AttributeError(f"module 'caffe.dnn' has no attribute '{name}'")
    if opencv() is None:
        raise AttributeError(f"caffe.dnn.{name} {NEEDS_OPENCV}")
    return getattr(opencv().dnn, name)


def raises_opencv_errors(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function's errors `cv2.error` too, since that is what OpenCV's users catch."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except CupressoError as error:
            theirs = getattr(sys.modules.get("cv2"), "error", None)
            if theirs is None or isinstance(error, theirs):
                raise
            both = _error_class(theirs)(*error.args)
            both.msg = both.err = str(error)
            raise both.with_traceback(error.__traceback__) from error.__cause__

    return wrapper


def methods_raise_opencv_errors(cls: type[T]) -> type[T]:
    for name, member in vars(cls).items():
        if isinstance(member, FunctionType) and not name.startswith("_"):
            setattr(cls, name, raises_opencv_errors(member))
    return cls


@cache
def _error_class(theirs: type) -> Any:
    def reduce(error: Exception) -> tuple[Any, ...]:  # Pickle could not find this class by name.
        return CupressoError, error.args

    members = {"__module__": "caffe", "__reduce__": reduce}
    return type("CupressoError", (CupressoError, theirs), members)
