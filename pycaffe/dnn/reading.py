"""Reads a prototxt and its weights, from files or from buffers."""

import logging
import os
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cupresso.errors import CupressoError
from cupresso.files import read_file, read_head
from cupresso.formats.models.file_type import HEAD_BYTES, refuse_other_framework
from cupresso.formats.models.weights import StoredLayer, parse_weights, read_weights
from cupresso.protos.checkout import adopted_checkout
from cupresso.protos.limits import MAX_BYTES
from cupresso.protos.prototxt import decode_text

from ..collector import collector_paused
from .arguments import text
from .custom import custom_classes
from .description import Description
from .net import Net
from .opencv import raises_opencv_errors
from .runner import Runner
from .weights import Weights

log = logging.getLogger("cupresso.dnn")

Given = str | os.PathLike[str] | bytes | bytearray | memoryview | NDArray[np.uint8]

_EXTENSIONS = (".prototxt", ".caffemodel", ".caffemodel.h5")


@raises_opencv_errors
@collector_paused()
def readNetFromCaffe(
    prototxt: Given | None = None,
    caffeModel: Given | None = None,
    *,
    bufferProto: Given | None = None,
    bufferModel: Given | None = None,
) -> Net:
    """Read a Caffe model for inference.

    Args:
        prototxt: The deploy net, as a path or as the file's bytes.
        caffeModel: The weights, as a path or as the file's bytes.
        bufferProto: Another name for `prototxt`.
        bufferModel: Another name for `caffeModel`.

    Raises:
        CupressoError: A file is missing or damaged, or belongs to another framework.
    """
    description = _read_description(bufferProto if prototxt is None else prototxt)
    stored, origin = _read_weights(bufferModel if caffeModel is None else caffeModel)
    weights = Weights(description.deployment.layers, stored, origin or description.name)
    return Net(Runner(description, weights))


@raises_opencv_errors
def readNet(*args: Any, **kwargs: Any) -> Net:
    """Read a prototxt and its weights, which may come in either order.

    The arguments are (model, config, framework) for paths, or (framework, bufferModel,
    bufferConfig) for buffers.
    """
    model, config, framework = _files_and_framework(*args, **kwargs)
    if text(framework, "the framework").lower() not in ("", "caffe"):
        raise CupressoError(f"This reads Caffe's models alone, not those of {framework}.")
    files = [each for each in (config, model) if not _is_absent(each)]
    return readNetFromCaffe(*sorted(files, key=_is_binary))


def names_caffe(*args: Any, **kwargs: Any) -> bool:
    """Return whether OpenCV 4 would take these arguments of `readNet` to mean a Caffe model."""
    try:
        *files, framework = _files_and_framework(*args, **kwargs)
    except TypeError:
        return False
    paths = [os.fspath(each).lower() for each in files if _is_path(each)]
    return str(framework).lower() == "caffe" or any(path.endswith(_EXTENSIONS) for path in paths)


def _files_and_framework(*args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
    def of_paths(model: Any, config: Any = None, framework: Any = None) -> tuple[Any, Any, Any]:
        return model, config, framework

    def of_buffers(framework: Any, bufferModel: Any, bufferConfig: Any = None) -> Any:
        return bufferModel, bufferConfig, framework

    has_buffers = "bufferModel" in kwargs or (
        len(args) > 1 and isinstance(args[0], str) and _is_buffer(args[1])
    )
    return (of_buffers if has_buffers else of_paths)(*args, **kwargs)


def _read_description(given: Any) -> Description:
    if _is_absent(given):
        raise CupressoError(f"Give the prototxt, as a path or a buffer, and not {given!r:.40}.")
    if _is_path(given):
        content, name = read_file(given, MAX_BYTES), os.fspath(given)
    else:
        content, name = _content(given, "the prototxt"), "the prototxt buffer"
    refuse_other_framework(content[:HEAD_BYTES], name, "a prototxt")
    checkout = adopted_checkout(given) if _is_path(given) else None
    description = Description(decode_text(content), name, custom_classes(), checkout)
    if not description.deployment.source.message.layer:
        raise CupressoError(f"{name}: expected a prototxt, but it has no layers.")
    for warning in description.warnings:
        log.warning("%s", warning)
    return description


def _read_weights(given: Any) -> tuple[list[StoredLayer], str]:
    """Return the layers, and what to call their source."""
    if _is_absent(given):
        return [], ""
    if _is_path(given):
        return read_weights(given), os.fspath(given)
    return parse_weights(_content(given, "the weights"), "the model buffer"), "the model buffer"


def _content(given: Any, what: str) -> bytes:
    if not _is_buffer(given):
        kind = f"an array of {given.dtype}" if hasattr(given, "dtype") else type(given).__name__
        raise CupressoError(f"Expected a path or a buffer of bytes for {what}, but got {kind}.")
    return bytes(given)


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _is_buffer(given: Any) -> bool:
    is_array = isinstance(given, np.ndarray) and given.itemsize == 1
    return is_array or isinstance(given, bytes | bytearray | memoryview)


def _is_absent(given: Any) -> bool:
    return given is None or ((isinstance(given, str) or _is_buffer(given)) and not len(given))


def _is_binary(given: Any) -> bool:
    if _is_path(given):
        head = read_head(given, HEAD_BYTES)
    else:
        head = _content(given, "a model")[:HEAD_BYTES]
    return bool(re.search(rb"[\x00-\x08\x0e-\x1f]", head))
