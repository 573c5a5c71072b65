"""Writes the folder of a model to predict with: deploy.prototxt, weights.caffemodel, input.npy."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from classic_nets import FOR_INFERENCE

import caffe
from caffe.net_spec import Top


def trained_models() -> dict[str, Path]:
    """Return the folders under $CUPRESSO_TEST_DATA/models, by name."""
    data = os.environ.get("CUPRESSO_TEST_DATA")
    found = sorted(Path(data).glob("models/*/io.npz")) if data else []
    return {path.parent.name: path.parent for path in found}


def write_model(name: str, parent: Path) -> Path:
    """Write a trained model, or a well-known net with random weights, and return its folder."""
    folder = parent / name
    if name in FOR_INFERENCE:
        return write_random(*FOR_INFERENCE[name], folder)
    source = trained_models()[name]
    folder.mkdir(exist_ok=True)
    for file in ("deploy.prototxt", "weights.caffemodel"):
        shutil.copyfile(source / file, folder / file)
    with np.load(source / "io.npz") as arrays:
        (images,) = (arrays[key] for key in arrays if key.startswith("in/"))
    np.save(folder / "input.npy", images[:1].astype(np.float32))
    return folder


def write_random(build: Callable[[Top], Top], side: int, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    spec, image = caffe.NetSpec(), np.random.default_rng(0).random((1, 3, side, side), np.float32)
    spec["data"] = caffe.layers.Input(shape={"dim": image.shape})
    spec["result"] = build(spec["data"])
    (folder / "deploy.prototxt").write_text(str(spec.to_proto()))
    np.save(folder / "input.npy", image)
    caffe.init_log(1)
    caffe.set_random_seed(1)
    # A pass in the TRAIN phase gives each BatchNorm the statistics of its input. Without them the
    # signal fades from layer to layer, and the outputs hardly depend on the image.
    net = caffe.Net(str(folder / "deploy.prototxt"), caffe.TRAIN)
    if any(layer.type == "BatchNorm" for layer in net.layers):
        images = np.random.default_rng(1).random((4, *image.shape[1:]), np.float32)
        net.blobs["data"].reshape(*images.shape)
        net.forward(data=images)
    net.save(str(folder / "weights.caffemodel"))
    return folder
