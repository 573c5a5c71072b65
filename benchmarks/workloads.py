"""The recipes that are timed, on databases of the real sets' size."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cupresso.formats.blobs import write_mean
from cupresso.formats.database import write_database
from cupresso.formats.datum import encode_datum
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import read_net, read_solver

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Recipe:
    solver: str
    image: tuple[int, int, int]
    records: int  # in the training set; the test set has at most 10,000
    steps: int  # in one timed round


RECIPES = {
    "lenet": Recipe("examples/mnist/lenet_solver.prototxt", (1, 28, 28), 60_000, 200),
    "cifar10_quick": Recipe(
        "examples/cifar10/cifar10_quick_solver.prototxt", (3, 32, 32), 50_000, 40
    ),
    "paper_mlp": Recipe(
        "examples/mnist/maxout/paper_mlp_solver.prototxt", (1, 28, 28), 60_000, 200
    ),
    "paper_conv": Recipe(
        "examples/mnist/maxout/paper_conv_solver.prototxt", (1, 28, 28), 60_000, 8
    ),
}


def prepare(recipe: Recipe, folder: Path, noise: bool = False) -> pb.SolverParameter:
    """The recipe's solver, with its net inline, and with no snapshots.

    It reads the example's own databases if they have been created and `noise` is false, and else
    noise in `folder`.
    """
    solver = read_solver(ROOT / recipe.solver).message
    solver.net_param.CopyFrom(read_net(ROOT / solver.net).message)
    solver.ClearField("net")
    solver.ClearField("watch")
    solver.solver_mode, solver.random_seed = solver.CPU, 1
    solver.snapshot, solver.snapshot_after_train = 0, False
    for layer in solver.net_param.layer:
        if layer.type != "Data":
            continue
        source = ROOT / layer.data_param.source
        if noise or not source.exists():
            source = folder / source.name
            count = recipe.records if "train" in source.name else min(recipe.records, 10_000)
            _write_noise(source, recipe, count)
        layer.data_param.source = str(source)
        if layer.transform_param.mean_file:
            mean = ROOT / layer.transform_param.mean_file
            if noise or not mean.exists():
                mean = folder / mean.name
                write_mean(mean, np.full(recipe.image, 127.5))
            layer.transform_param.mean_file = str(mean)
    return solver


def without_tests(solver: pb.SolverParameter) -> pb.SolverParameter:
    copy = pb.SolverParameter()
    copy.CopyFrom(solver)
    for field in ("test_iter", "test_state", "test_interval", "display"):
        copy.ClearField(field)  # type: ignore[arg-type]
    return copy


def _write_noise(path: Path, recipe: Recipe, count: int) -> None:
    generator = np.random.default_rng(0)
    images = (generator.integers(0, 256, recipe.image, np.uint8) for _ in range(count))
    records = ((b"%08d" % n, encode_datum(image, n % 10)) for n, image in enumerate(images))
    if not path.exists():
        write_database(path, records)
