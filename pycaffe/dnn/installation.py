"""Gives the installed OpenCV a Caffe importer, for programs that cannot be edited."""

from collections.abc import Callable
from typing import Any, ClassVar

from cupresso.errors import CupressoError

from . import constants, custom, models
from .net import Net
from .opencv import NEEDS_OPENCV, opencv
from .reading import names_caffe, readNet, readNetFromCaffe
from .shrinking import shrinkCaffeModel

_MODELS = ("Model", "ClassificationModel", "DetectionModel", "KeypointsModel", "SegmentationModel")


def install() -> None:
    """Make `cv2.dnn` read Caffe's models through Cupresso. OpenCV still reads all other formats.

    Call it before any `from cv2.dnn import ...`. A second call changes nothing.

    Raises:
        CupressoError: OpenCV is not installed.
    """
    if (cv2 := opencv()) is None:
        raise CupressoError(f"caffe.dnn.install {NEEDS_OPENCV}")
    if getattr(cv2.dnn, "readNetFromCaffe", None) is readNetFromCaffe:
        return
    cv2.dnn.readNetFromCaffe, cv2.dnn.shrinkCaffeModel = readNetFromCaffe, shrinkCaffeModel
    cv2.dnn.readNet = _either_reader(cv2.dnn.readNet)
    for name in _MODELS:
        classes = {"_ours": getattr(models, name), "_theirs": getattr(cv2.dnn, name)}
        base = _EitherModel if name == "Model" else cv2.dnn.Model
        model = type(name, (base,), {**classes, "__module__": "cv2.dnn"})
        setattr(cv2.dnn, name, model)
        setattr(cv2, f"dnn_{name}", model)
    for name in ("dnn_registerLayer", "dnn_unregisterLayer"):
        setattr(cv2, name, _both(getattr(custom, name), getattr(cv2, name)))
    for name, value in vars(constants).items():
        if not name.startswith("_") and not hasattr(cv2.dnn, name):
            setattr(cv2.dnn, name, value)


def _either_reader(theirs: Callable[..., Any]) -> Callable[..., Any]:
    def read(*args: Any, **kwargs: Any) -> Any:
        return (readNet if names_caffe(*args, **kwargs) else theirs)(*args, **kwargs)

    read.__name__, read.__doc__ = theirs.__name__, theirs.__doc__
    return read


def _both(ours: Callable[..., None], theirs: Callable[..., None]) -> Callable[..., None]:
    def call(*args: Any) -> None:
        ours(*args)
        theirs(*args)

    return call


class _EitherModel:
    """Passes its calls on to our model or to OpenCV's, whichever its arguments are for.

    It is no subclass of OpenCV's class, because those crash when their instances are freed.
    """

    _ours: ClassVar[type]
    _theirs: ClassVar[type]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        has_net = any(isinstance(each, Net) for each in (*args, *kwargs.values()))
        is_caffe = has_net or names_caffe(*args, **kwargs)
        self._model = (self._ours if is_caffe else self._theirs)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._model, name)
