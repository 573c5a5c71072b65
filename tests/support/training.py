"""Small databases, nets and solvers for tests of training. Paths start at the working directory."""

import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from cupresso.engine.solver.solver import Solver
from cupresso.formats.databases.database import write_database
from cupresso.formats.databases.datum import encode_datum
from cupresso.formats.models.weights import read_weights
from cupresso.protos.prototxt import parse_solver

from support.backends import backend_named
from support.nets import layer

ROOT = Path(__file__).resolve().parent.parent.parent
XAVIER = 'weight_filler { type: "xavier" }'
PREFIX = re.compile(r"[IWE]\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ [\w.]+:\d+\] ")


def write_images(path, images, labels):
    records = (encode_datum(image, label) for image, label in zip(images, labels, strict=True))
    write_database(path, ((b"%08d" % index, record) for index, record in enumerate(records)))


def write_noise(path, count=23, shape=(2, 8, 8), classes=3):
    """Returns the images and the labels. NumPy never changes the stream of a RandomState."""
    images = np.random.RandomState(count).randint(0, 256, (count, *shape)).astype(np.uint8)
    labels = np.arange(count) % classes
    write_images(path, images, labels)
    return images, labels


@contextmanager
def damaged_record(path, number, count=40):
    """Within the block, the database is that of `write_noise` with one record that is no Datum."""
    shutil.rmtree(path)
    records = [*map(encode_datum, *write_noise(f"{path}.whole", count))]
    records[number] = b"\xff\xfe"
    write_database(path, ((b"%08d" % index, record) for index, record in enumerate(records)))
    yield
    shutil.rmtree(path)
    Path(f"{path}.whole").rename(path)


def data_layer(source="db", batch=4, transform="scale: 0.01", rule=""):
    settings = f'data_param {{ source: "{source}" batch_size: {batch} backend: LMDB }}'
    settings += f" transform_param {{ {transform} }} {rule}"
    return layer("Data", settings, "", "data label", "data")


def dense(name, bottom, outputs=3, settings="", top=None):
    settings += f" inner_product_param {{ num_output: {outputs} {XAVIER} }}"
    return layer("InnerProduct", settings, bottom, top or name, name)


def loss_layer(bottom, name="loss", settings=""):
    return layer("SoftmaxWithLoss", settings, f"{bottom} label", name, name)


def small_net(random=False):
    """Reads what `write_noise("db")` wrote. If `random`, with crops, mirroring and dropout."""
    return (
        'name: "Small"\n'
        + data_layer(transform="scale: 0.01" + " crop_size: 6 mirror: true" * random)
        + layer(
            "Convolution",
            "param { decay_mult: 2 } param { lr_mult: 2 decay_mult: 0 } "
            f"convolution_param {{ num_output: 4 kernel_size: 3 {XAVIER} }}",
            "data",
            "conv",
            "conv",
        )
        + layer("ReLU", "", "conv", "conv", "relu")
        + layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", "conv", "pool", "pool")
        + layer("Dropout", "", "pool", "pool", "drop") * random
        + dense("scores", "pool")
        + layer("Accuracy", "include { phase: TEST }", "scores label", "accuracy", "accuracy")
        + loss_layer("scores")
    )


def solver_text(extra="", **settings):
    """One line for each setting, then `extra`. A setting of None is left out."""
    defaults = {"net": "net.prototxt", "base_lr": 0.05, "lr_policy": "fixed", "momentum": 0.9}
    defaults |= {"max_iter": 6, "random_seed": 7, "snapshot_prefix": "run"}
    lines = []
    for name, value in (defaults | settings).items():
        is_text = isinstance(value, str) and name not in ("snapshot_format", "solver_mode")
        if value is not None:
            lines.append(f'{name}: "{value}"' if is_text else f"{name}: {value}")
    return "\n".join([*lines, extra])


def build_solver(net=None, backend="reference", extra="", **settings):
    """`net`, if given, is written to net.prototxt."""
    if net is not None:
        Path("net.prototxt").write_text(net)
    source = parse_solver(solver_text(extra, **settings), "solver.prototxt")
    return Solver(source, backend_named(backend), "solver.prototxt")


def weights_of(net):
    """Each parameter, under a name such as "conv1 0"."""
    return {
        f"{each.name} {index}": net.backend.read(blob.data)
        for each in net.layers
        for index, blob in enumerate(each.blobs)
    }


def weights_in(path):
    layers = read_weights(path)
    return {f"{x.name} {index}": blob.data for x in layers for index, blob in x.blobs.items()}


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    assert expected
    for name, array in expected.items():
        assert actual[name].tobytes() == array.tobytes(), name


def log_messages(stderr):
    """The lines of a log, without glog's prefix."""
    return [line[found.end() :] for line in stderr.splitlines() if (found := PREFIX.match(line))]
