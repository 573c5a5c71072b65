"""The recipes that are timed, on databases of the real sets' size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import classic_nets
import numpy as np

from caffe import layers, to_proto
from caffe.net_spec import Top
from cupresso.formats.databases.database import write_database
from cupresso.formats.databases.datum import encode_datum
from cupresso.formats.models.blobs import write_mean
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import read_net, read_solver

ROOT = Path(__file__).resolve().parent.parent

# From a batch to its scores. A net for text also returns the labels, which follow from the text.
Builder = Callable[[Top], Top | tuple[Top, Top]]


@dataclass(frozen=True)
class Recipe:
    title: str
    solver: str | Builder  # an example's file, or a net
    image: tuple[int, int, int]
    records: int  # in the training set; the test set has at most 10,000
    steps: int  # in one timed round of `caffe train`
    batch: int = 0  # if there is no file to say so
    words: int = 0  # the size of the vocabulary, if the records are text


RECIPES = {
    "lenet": Recipe("LeNet", "examples/mnist/lenet_solver.prototxt", (1, 28, 28), 60_000, 200),
    "cifar10_quick": Recipe(
        "cifar10_quick", "examples/cifar10/cifar10_quick_solver.prototxt", (3, 32, 32), 50_000, 40
    ),
    "paper_mlp": Recipe(
        "Maxout MLP", "examples/mnist/maxout/paper_mlp_solver.prototxt", (1, 28, 28), 60_000, 200
    ),
    "paper_conv": Recipe(
        "Maxout convnet", "examples/mnist/maxout/paper_conv_solver.prototxt", (1, 28, 28), 60_000, 8
    ),
    "cifar10_full": Recipe(
        "cifar10_full", "examples/cifar10/cifar10_full_solver.prototxt", (3, 32, 32), 50_000, 15
    ),
    "cifar10_fast": Recipe(
        "cifar10_fast", "examples/cifar10/cifar10_fast_solver.prototxt", (3, 32, 32), 50_000, 1
    ),
    "resnet20": Recipe("ResNet-20", classic_nets.resnet20, (3, 32, 32), 50_000, 3, batch=128),
    "vgg16": Recipe("VGG-16", classic_nets.vgg16, (3, 224, 224), 128, 1, batch=8),
    "alexnet": Recipe("AlexNet", classic_nets.alexnet, (3, 227, 227), 128, 1, batch=32),
    "googlenet": Recipe("GoogLeNet", classic_nets.googlenet, (3, 224, 224), 128, 1, batch=32),
    "mobilenet": Recipe("MobileNet v1", classic_nets.mobilenet, (3, 224, 224), 128, 1, batch=32),
    "resnet50": Recipe("ResNet-50", classic_nets.resnet50, (3, 224, 224), 128, 1, batch=16),
    "lstm": Recipe("LSTM, 2 x 256, 100 steps", classic_nets.lstm, (1, 100, 256), 1024, 4, batch=32),
}


def prepare(recipe: Recipe, folder: Path, noise: bool = False) -> pb.SolverParameter:
    """Return the recipe's solver, with its net inline and with no snapshots.

    It reads the example's own databases if they have been created and `noise` is false, and else
    noise in `folder`.
    """
    solver = _solver_of(recipe)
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


def kind_of_data(solver: pb.SolverParameter, folder: Path) -> str:
    """Return "noise" if `prepare` has written the training data in `folder`, and else "real"."""
    source = Path(solver.net_param.layer[0].data_param.source)
    return "noise" if source.parent == folder else "real"


def _solver_of(recipe: Recipe) -> pb.SolverParameter:
    if isinstance(recipe.solver, str):
        solver = read_solver(ROOT / recipe.solver).message
        solver.net_param.CopyFrom(read_net(ROOT / solver.net).message)
        solver.ClearField("net")
        return _with_plain_sgd(solver) if solver.HasField("muon_steps") else solver
    source = f"train_{'x'.join(map(str, recipe.image))}_lmdb"
    data = partial(layers.Data, source=source, batch_size=recipe.batch)
    if recipe.words:
        scores, labels = recipe.solver(data())
    else:
        images, labels = data(transform_param={"scale": 1 / 256, "mean_value": 128}, ntop=2)
        scores = recipe.solver(images)
    return solver_for(to_proto(layers.SoftmaxWithLoss(scores, labels)))


def _with_plain_sgd(solver: pb.SolverParameter) -> pb.SolverParameter:
    """Keep the net, but leave out what the PyTorch peer lacks: Muon, whitening and augmentation."""
    for layer in solver.net_param.layer:
        for field in ("mirror", "pad", "crop_size") if layer.type == "Data" else ():
            layer.transform_param.ClearField(field)  # type: ignore[arg-type]
        for param in layer.param:
            param.muon, param.lr_mult = False, float(param.lr_mult > 0)
        if layer.convolution_param.weight_filler.type == "whitening":
            layer.convolution_param.weight_filler.type = "orthogonal"
    return solver_for(solver.net_param)


def solver_for(net: pb.NetParameter) -> pb.SolverParameter:
    """Return SGD with momentum and weight decay, on the CPU and with no snapshots."""
    solver = pb.SolverParameter(
        net_param=net, max_iter=1, base_lr=1e-4, lr_policy="fixed", momentum=0.9, weight_decay=1e-4
    )
    return changed(solver, solver_mode=solver.CPU, random_seed=1, snapshot_after_train=False)


def without_tests(solver: pb.SolverParameter) -> pb.SolverParameter:
    copy = changed(solver)
    for field in ("test_iter", "test_state", "test_interval", "display"):
        copy.ClearField(field)  # type: ignore[arg-type]
    return copy


def changed(solver: pb.SolverParameter, **fields: object) -> pb.SolverParameter:
    """Return a copy of the solver with other values in some fields."""
    copy = pb.SolverParameter()
    copy.CopyFrom(solver)
    for name, value in fields.items():
        setattr(copy, name, value)
    return copy


def _write_noise(path: Path, recipe: Recipe, count: int) -> None:
    generator = np.random.default_rng(0)
    if recipe.words:
        images = generator.integers(recipe.words, size=(count, *recipe.image)).astype(np.float32)
    else:
        images = (generator.integers(0, 256, recipe.image, np.uint8) for _ in range(count))
    records = ((b"%08d" % n, encode_datum(image, n % 10)) for n, image in enumerate(images))
    if not path.exists():
        write_database(path, records)
