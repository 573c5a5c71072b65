"""Measures how details of the paper's recipes move the error on the validation digits.

Each variant trains on the first 50,000 training digits and is scored on the other 10,000, after
each of its last epochs. It then trains for a tenth as long again while the learning rate falls to
zero, and is scored once more. Run this from the repository's root, after create_mnist.sh.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from google.protobuf import text_format

import caffe
from caffe.proto.caffe_pb2 import NetParameter, SolverParameter

HERE = Path(__file__).resolve().parent
DEFAULT_EPOCHS = {"paper_mlp": 150, "paper_conv": 50}
VARIANTS = {
    "recipe": "the recipe as it is",
    "momentum_steps": "the momentum rises once an epoch, as in the authors' code",
    "scaled_input": "the input's dropout scales up the pixels that it keeps, as Caffe's does",
    "tied_biases": "paper_conv has one bias for each channel, and not one for each position too",
}


def variants_of(recipe: str) -> list[str]:
    return [name for name in VARIANTS if name != "tied_biases" or recipe == "paper_conv"]


def make_solver(recipe: str, variant: str, seed: int) -> caffe.Solver:
    spec = text_format.Parse((HERE / f"{recipe}_solver.prototxt").read_text(), SolverParameter())
    text_format.Parse(Path(spec.net).read_text(), net := NetParameter())
    if variant == "scaled_input":
        net.layer.remove(next(layer for layer in net.layer if layer.name == "unscale"))
    if variant == "tied_biases":
        for layer in net.layer:
            if layer.type == "Bias":
                layer.bias_param.num_axes = 1
    for field in ("net", "display", "watch"):
        spec.ClearField(field)
    spec.net_param.CopyFrom(net)
    spec.random_seed = seed
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "solver.prototxt")).write_text(str(spec))
        return caffe.get_solver(path)


def validation_error(solver: caffe.Solver) -> float:
    """Return the error in percent."""
    batches = range(solver.param.test_iter[0])
    return 100 - 100 * np.mean([float(solver.test_nets[0].forward()["accuracy"]) for _ in batches])


def train(solver: caffe.Solver, variant: str, epochs: int) -> list[float]:
    """Return the errors of the last fifth of the epochs, and then that after the rate's fall."""
    spec, errors = solver.param, []
    epoch_length, spec.test_interval = spec.test_interval, 0
    first, final, saturation = spec.momentum, spec.final_momentum, spec.final_momentum_iter
    for epoch in range(epochs):
        if variant == "momentum_steps":
            ends = [1, saturation // epoch_length]
            spec.momentum = spec.final_momentum = np.interp(epoch, ends, [first, final])
        solver.step(epoch_length)
        if epoch >= epochs - epochs // 5:
            errors.append(validation_error(solver))
    for rate in np.linspace(spec.base_lr, 0, epochs // 10, endpoint=False):
        spec.base_lr = rate
        solver.step(epoch_length)
    return [*errors, validation_error(solver)]


def run(recipe: str, variant: str, seed: int, epochs: int) -> None:
    *errors, last = train(make_solver(recipe, variant, seed), variant, epochs)
    print(
        f"{variant}, seed {seed}: the last {len(errors)} epochs have a mean error of "
        f"{np.mean(errors):.2f}%, a standard deviation of {np.std(errors):.2f} and a lowest error "
        f"of {min(errors):.2f}%. After the rate has fallen, it is {last:.2f}%.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    meanings = "\n".join(f"{name}: {meaning}" for name, meaning in VARIANTS.items())
    defaults = " and ".join(f"{count} for {name}" for name, count in DEFAULT_EPOCHS.items())
    parser.add_argument("recipe", choices=DEFAULT_EPOCHS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, help=meanings)
    parser.add_argument("--seed", type=int, default=1, help="1 by default")
    parser.add_argument("--epochs", type=int, help=f"at least 10; by default {defaults}")
    arguments = parser.parse_args()
    recipe = arguments.recipe
    epochs = DEFAULT_EPOCHS[recipe] if arguments.epochs is None else arguments.epochs
    if epochs < 10:
        parser.error("--epochs must be at least 10.")
    variants = arguments.variants or variants_of(recipe)
    if unfit := [name for name in variants if name not in variants_of(recipe)]:
        parser.error(f'{recipe} has no variant "{unfit[0]}". Use {", ".join(variants_of(recipe))}.')
    caffe.init_log(1)
    for variant in variants:
        run(recipe, variant, arguments.seed, epochs)


if __name__ == "__main__":
    main()
