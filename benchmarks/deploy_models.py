"""Writes the folder of a model to predict with: deploy.prototxt, weights.caffemodel, input.npy."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from classic_nets import FOR_INFERENCE
from numpy.typing import NDArray
from processes import ContenderError
from workloads import Builder

import caffe
from cupresso.errors import CupressoError
from cupresso.tools.actions import export as export_command


def trained_models() -> dict[str, Path]:
    """Return the folders under $CUPRESSO_TEST_DATA/models, by name."""
    data = os.environ.get("CUPRESSO_TEST_DATA")
    found = sorted(Path(data).glob("models/*/io.npz")) if data else []
    return {path.parent.name: path.parent for path in found}


def write_model(name: str, parent: Path, batch: int = 1) -> Path:
    """Write a trained model, or a well-known net with random weights, and return its folder.

    For a batch of several images, the well-known nets get half their usual height and width.
    """
    folder = parent / f"{name}_{batch}"
    if name in FOR_INFERENCE:
        build, side = FOR_INFERENCE[name]
        side //= 1 if batch == 1 else 2
        return write_random(build, (batch, 3, side, side), folder)
    source = trained_models()[name]
    folder.mkdir(exist_ok=True)
    for file in ("deploy.prototxt", "weights.caffemodel"):
        shutil.copyfile(source / file, folder / file)
    with np.load(source / "io.npz") as arrays:
        (image,) = (arrays[key][0] for key in arrays if key.startswith("in/"))
    images = [np.roll(image, shift, -1) for shift in range(batch)]
    np.save(folder / "input.npy", np.array(images, np.float32))
    return folder


def write_random(build: Builder, shape: Sequence[int], folder: Path, words: int = 0) -> Path:
    """The input is an image of noise or, given the size of a vocabulary, random words."""
    folder.mkdir(exist_ok=True)
    spec, generator = caffe.NetSpec(), np.random.default_rng(0)

    def noise(batch: int) -> NDArray[np.float32]:
        values = generator.random((batch, *shape[1:]), np.float32)
        return np.floor(words * values) if words else values

    spec["data"] = caffe.layers.Input(shape={"dim": [1, *shape[1:]]})
    spec["result"] = build(spec["data"])[0] if words else build(spec["data"])
    (folder / "deploy.prototxt").write_text(str(spec.to_proto()))
    np.save(folder / "input.npy", noise(shape[0]))
    caffe.init_log(1)
    caffe.set_random_seed(1)
    # A pass in the TRAIN phase gives each BatchNorm the statistics of its input. Without them the
    # signal fades from layer to layer, and the outputs hardly depend on the image.
    net = caffe.Net(str(folder / "deploy.prototxt"), caffe.TRAIN)
    if any(layer.type == "BatchNorm" for layer in net.layers):
        images = noise(max(shape[0], 4))
        net.blobs["data"].reshape(*images.shape)
        net.forward(data=images)
    net.save(str(folder / "weights.caffemodel"))
    return folder


def export(folder: Path) -> None:
    """Write model.onnx, by `caffe export`."""
    files = {"model": "deploy.prototxt", "weights": "weights.caffemodel", "output": "model.onnx"}
    caffe.init_log(1)
    try:
        export_command.main([f"--{flag}={folder / name}" for flag, name in files.items()])
    except CupressoError as error:
        raise ContenderError(f"caffe export failed: {error}") from error
