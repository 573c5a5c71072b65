"""Measures what each ingredient of cifar10_fast is worth, on held-out training images.

Each variant trains the net at half its width for three epochs of 40,000 images, and is scored on
the other 10,000. Run this from the repository's root, after create_cifar10.sh.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from google.protobuf import text_format

import caffe
from caffe.proto.caffe_pb2 import LayerParameter, NetParameter, SolverParameter

HERE = Path(__file__).resolve().parent
UPDATES, BATCHES_IN_UPDATE, TEST_BATCHES = 120, 4, 40
AVERAGE_DECAY = 0.9


def unchanged(layer: LayerParameter) -> None:
    pass


def activation(kind: str) -> Callable[[LayerParameter], None]:
    def change(layer: LayerParameter) -> None:
        if layer.type == "GELU":
            layer.type = kind

    return change


def maxout(layer: LayerParameter) -> None:
    """Give each unit two pieces, which doubles the cost. The whitening layer keeps its GELU."""
    if layer.name.startswith("conv"):
        layer.convolution_param.num_output *= 2
    if layer.type in ("BatchNorm", "Bias"):
        layer.top[0] += "_pieces"
    if layer.type == "GELU" and layer.name != "gelu0":
        layer.type = "Maxout"
    if layer.type in ("Bias", "Maxout"):
        layer.bottom[0] += "_pieces"


def without_smoothing(layer: LayerParameter) -> None:
    layer.ClearField("loss_param")


def without_whitening(layer: LayerParameter) -> None:
    """Learn the first layer like the others."""
    if layer.name == "whiten":
        layer.convolution_param.weight_filler.type = "xavier"
        layer.param[0].lr_mult, layer.param[0].decay_mult = 1, 0
        layer.param[0].muon, layer.param[0].max_norm = True, 1


def without_dirac(layer: LayerParameter) -> None:
    if layer.name.startswith("conv"):
        layer.convolution_param.weight_filler.type = "xavier"


def without_muon(layer: LayerParameter) -> None:
    """Use the rate and the decay of airbench's recipe for Nesterov's update."""
    if layer.name.startswith("conv"):
        layer.param[0].Clear()
        layer.param[0].lr_mult, layer.param[0].decay_mult = 6.25, 0.0065


VARIANTS = {
    "recipe": unchanged,
    "relu": activation("ReLU"),
    "silu": activation("Swish"),
    "maxout": maxout,
    "no_smoothing": without_smoothing,
    "no_whitening": without_whitening,
    "no_dirac": without_dirac,
    "no_muon": without_muon,
}


def small_solver(variant: str, seed: int) -> SolverParameter:
    solver = text_format.Parse(
        (HERE / "cifar10_fast_solver.prototxt").read_text(), SolverParameter()
    )
    net = text_format.Parse(Path(solver.net).read_text(), NetParameter())
    net.state.stage.append("hold_out")
    for layer in net.layer:
        if layer.name.startswith("conv"):
            layer.convolution_param.num_output //= 2
        VARIANTS[variant](layer)
    for field in ("net", "display", "snapshot"):
        solver.ClearField(field)  # type: ignore[arg-type]
    solver.net_param.CopyFrom(net)
    solver.random_seed, solver.max_iter, solver.iter_size = seed, UPDATES, BATCHES_IN_UPDATE
    solver.test_iter.append(0)
    solver.test_interval = UPDATES + 1
    return solver


def accuracies(net: caffe.Net) -> tuple[float, float]:
    """Return the accuracy in percent with the mirror images, and without."""
    hits = []
    for _ in range(TEST_BATCHES):
        found = net.forward(blobs=["sum", "first", "label"])
        hits.append([found[name].argmax(1) == found["label"] for name in ("sum", "first")])
    both, single = 100 * np.mean(hits, axis=(0, 2))
    return both, single


def run(variant: str, seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "solver.prototxt")).write_text(str(small_solver(variant, seed)))
        solver = caffe.get_solver(path)
    layers = [layer for layer in solver.net.layers if layer.type != "BatchNorm"]
    blobs = [blob for layer in layers for blob in layer.blobs]
    averages = [blob.data.copy() for blob in blobs]
    for _ in range(UPDATES):
        solver.step(1)
        for average, blob in zip(averages, blobs, strict=True):
            average += (1 - AVERAGE_DECAY) * (blob.data - average)
    both, single = accuracies(solver.test_nets[0])
    print(f"{variant}, seed {seed}: {both:.2f}%, and {single:.2f}% with no mirror images")
    if variant == "recipe":
        for average, blob in zip(averages, blobs, strict=True):
            blob.data[...] = average
        print(f"a moving average of its weights: {accuracies(solver.test_nets[0])[0]:.2f}%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    caffe.init_log(1)
    for variant in arguments.variants:
        run(variant, arguments.seed)


if __name__ == "__main__":
    main()
