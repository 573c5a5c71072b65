"""`caffe predict` with a net for images."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Shape
from ...backends.ir.precision import Precision
from ...engine.execution.devices import open_backend
from ...engine.execution.inference import Inference
from ...engine.log import quiet
from ...engine.net.deploy import Deployment
from ...engine.net.graph import Value
from ...engine.net.net import Net
from ...errors import CupressoError
from ...formats.datasets.lists import read_text
from ...formats.images import Channels, read_image, resize
from ...formats.models.blobs import read_mean
from ...formats.models.weights import read_weights
from ...layers.core.registry import layer_types
from ...protos.prototxt import read_net
from ...spelling import did_you_mean
from ..flags import sizes_in
from .predict_flags import PredictFlags, show

Array = NDArray[Any]
Found = list[dict[str, Any]]


def predict(flags: PredictFlags, paths: Sequence[str]) -> None:
    deployment = Deployment(read_net(flags.model, layer_types()))
    name, shape = _image_input(deployment, flags)
    mean, scale, least = (
        _mean(flags.mean, shape),
        _number(flags.scale, "scale"),
        _number(flags.threshold, "threshold"),
    )
    labels = read_text(flags.labels, "names of classes").strip().split("\n") if flags.labels else []
    if flags.top < 1:
        raise CupressoError(f"--top is {flags.top}, but must be at least 1.")
    weights = read_weights(flags.weights) if flags.weights else None
    with quiet():
        backend = open_backend(flags.gpu)
    net = deployment.build(
        {name: (1, *shape)}, (weights, flags.weights) if weights else None, backend
    )
    net.context.session.precision = Precision.named(flags.precision, "--precision")
    inference, (output, detects) = Inference(net), _output(net, flags.blob)
    if (needed := inference.needs((output,))) != inference.inputs[:1]:
        names = ", ".join(value.name for value in needed)
        raise CupressoError(f"{flags.model}: this takes one image, but the net needs {names}.")
    for path in paths:
        pixels = read_image(path, Channels.GRAY if shape[0] == 1 else Channels.COLOR)
        x = (resize(pixels, *shape[1:])[:: -1 if flags.rgb else 1] - mean) * np.float32(scale)
        (y,) = inference.run({needed[0]: x[None]}, (output,))
        found = (
            _detections(y[0, 0], least, pixels.shape[1:])
            if detects
            else _classes(y, output, flags.top)
        )
        if labels:
            _add_labels(found, labels, flags.labels)
        if flags.json:
            print(json.dumps({"image": path, "detections" if detects else "classes": found}))
        else:
            _print(path, found)


def _add_labels(found: Found, labels: Sequence[str], path: str) -> None:
    for each in found:
        if each["class"] >= len(labels):
            raise CupressoError(f"{path}: there is no line for class {each['class']}.")
        each["label"] = labels[each["class"]].strip()


def _print(path: str, found: Found) -> None:
    show(path if found else f"{path}: nothing")
    for each in found:
        box = " at {:.0f},{:.0f} to {:.0f},{:.0f}".format(*each["box"]) if "box" in each else ""
        show(f"  {each['score']:.4f}  {each['class']} {each.get('label', '')}".rstrip() + box)


def _image_input(deployment: Deployment, flags: PredictFlags) -> tuple[str, Shape]:
    """Return the input's name and its (channels, height, width)."""
    name, declared = next(iter(deployment.inputs.items()), ("", ()))
    shape = (1, 3) if declared is None else declared
    shape = (*shape[1:2], *sizes_in(flags.size, "size")) if flags.size else shape[1:]
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise CupressoError(
            f"{flags.model}: the input must be an image of 1 or 3 channels, but is {shape}. "
            "If the net has no size, give --size=HEIGHT,WIDTH."
        )
    return name, shape


def _output(net: Net, name: str) -> tuple[Value, bool]:
    """Return the output to read, and whether it holds detections."""
    tops = {
        top.name: (top, node.layer.spec.type.endswith("DetectionOutput"))
        for node in net.nodes
        for top in node.tops
    }
    if name and name not in tops:
        raise CupressoError(f'The net has no blob "{name}".{did_you_mean(name, tops)}')
    return tops[name or [node for node in net.nodes if node.tops][-1].tops[0].name]


def _classes(scores: Array, output: Value, most: int) -> Found:
    if scores.size != max(scores.shape, default=1):
        raise CupressoError(
            f'The blob "{output.name}" has shape {scores.shape}, so it holds neither the scores of '
            "classes nor detections. Choose another with --blob, or use caffe.dnn."
        )
    best = np.argsort(-scores.ravel(), kind="stable")[:most].tolist()
    return [{"class": number, "score": _short(scores.flat[number])} for number in best]


def _detections(rows: Array, least: float, size: Shape) -> Found:
    """Return the detections, best first, with boxes in the image's own pixels."""
    rows = rows[(rows[:, 1] >= 0) & (rows[:, 2] >= least)]
    return [
        {
            "class": int(row[1]),
            "score": _short(row[2]),
            "box": [*map(_short, row[3:7] * (size[::-1] * 2))],
        }
        for row in rows[np.argsort(-rows[:, 2], kind="stable")]
    ]


def _mean(given: str, shape: Shape) -> Array:
    """Parse --mean. A mean image of another size is reduced to its mean colour."""
    if given.endswith(".npy"):
        try:
            mean = np.load(given).astype(np.float32)
        except (ValueError, EOFError) as error:
            raise CupressoError(f"{given}: this is not an array of numbers.") from error
    elif os.path.exists(given) or re.search(r"[A-Za-z_]{2}", given):
        mean = read_mean(given)
    else:
        mean = np.array([_number(x, "mean") for x in (given or "0").split(",")], np.float32)
    mean = mean[0] if mean.ndim == 4 else mean
    if mean.ndim == 0 or len(mean) not in (1, shape[0]):
        raise CupressoError(f"--mean has shape {mean.shape}, for {shape[0]} channel(s).")
    colour = mean.reshape(len(mean), 1, -1).mean(2, keepdims=True)
    return np.asarray(mean if mean.shape == shape else colour)


def _number(text: str, name: str) -> float:
    top, _, bottom = text.partition("/")
    try:
        return float(top) / float(bottom or 1)
    except (ValueError, ZeroDivisionError) as error:
        raise CupressoError(
            f'--{name} takes a number such as 0.5 or 1/255, got "{text}".'
        ) from error


def _short(value: float) -> float:
    return float(f"{value:.6g}")
