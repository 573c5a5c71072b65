"""What both Cupresso and real Caffe run. tests/recorded/record.py keeps Caffe's answers."""

import shutil
from pathlib import Path

import numpy as np

from cupresso.formats.datasets.sample import mnist_sample
from cupresso.formats.models.blobs import write_mean

from support.nets import LayerHarness, layer, normal
from support.real_caffe import Job
from support.training import (
    ROOT,
    XAVIER,
    data_layer,
    dense,
    loss_layer,
    small_net,
    solver_text,
    write_images,
    write_noise,
)

RECORDED = ROOT / "tests" / "recorded"

_IMAGES = {"x": normal(2, 2, 5, 6)}
_LABELLED = {"x": normal(2, 4, 3), "label": [[0, 3, 1], [1, 1, 2]]}


def _one(kind, block, settings, inputs=_IMAGES, tops="y"):
    return layer(kind, f"{block}_param {{ {settings} }}", " ".join(inputs), tops), inputs


def _loss(settings):
    return layer("SoftmaxWithLoss", settings, "x label"), _LABELLED


# Prototxt, inputs, and perhaps the options of a LayerHarness.
PASSES = {
    "convolution": _one("Convolution", "convolution", "num_output: 2 kernel_size: 3 stride: 2"),
    "dilated": _one(
        "Convolution", "convolution", "num_output: 2 kernel_size: 3 dilation: 2 pad: 1 group: 2"
    ),
    "overhang": _one("Convolution", "convolution", "num_output: 1 kernel_size: 6 stride: 2"),
    "max": _one("Pooling", "pooling", "kernel_size: 3 stride: 2 pad: 1", tops="y index"),
    "average": _one("Pooling", "pooling", "pool: AVE kernel_size: 3 stride: 2 pad: 1"),
    "half padded": _one(
        "Pooling", "pooling", "pool: AVE kernel_size: 2 stride: 3 pad_h: 1 pad_w: 0"
    ),
    "transposed": _one("InnerProduct", "inner_product", "num_output: 2 axis: 2 transpose: true"),
    "leaky": _one("ReLU", "relu", "negative_slope: -0.5", {"x": normal(2, 5)}),
    "softmax": _one("Softmax", "softmax", "", {"x": normal(2, 4, 3)}),
    "accuracy": (
        *_one("Accuracy", "accuracy", "top_k: 2 ignore_label: 3", _LABELLED, "y classes"),
        {"force": False},
    ),
    "valid": _loss("loss_weight: 2 loss_param { ignore_label: 1 }"),
    "full": _loss("loss_param { ignore_label: 1 normalization: FULL }"),
    "batch size": _loss("loss_param { normalize: false }"),
    "splits and sharing": (
        dense("a", "x", 3, 'loss_weight: 0.5 param { name: "w" }')
        + dense("b", "a", 3, 'param { name: "w" }')
        + dense("c", "a", 2, "loss_weight: 2"),
        {"x": normal(2, 3)},
    ),
}


def rig_for(name, backend="reference"):
    text, inputs, *options = PASSES[name]
    return LayerHarness(text, inputs, backend, **dict(*options))


def _filled(name, filler):
    settings = (
        f'num_output: 3 weight_filler {{ type: "{filler}" }} bias_filler {{ type: "uniform" }}'
    )
    return layer("InnerProduct", f"inner_product_param {{ {settings} }}", "a", name, name)


_NETS = {
    "net.prototxt": small_net(),
    "fillers.prototxt": data_layer(transform="scale: 0.01 crop_size: 2 mirror: true")
    + dense("a", "data")
    + dense("owner", "a", 3, 'param { name: "w" }')
    + dense("borrower", "a", 3, 'param { name: "w" }')
    + _filled("ball", "positive_unitball")
    + dense("fan", "a", 5).replace(XAVIER, XAVIER.replace("}", "variance_norm: AVERAGE }"))
    + loss_layer("a"),
    "centred.prototxt": data_layer(
        transform='scale: 0.01 crop_size: 5 mean_file: "mean"', rule="phase: TEST"
    )
    + dense("a", "data")
    + loss_layer("a"),
}
_RESUMED = {"lr_policy": "multistep", "gamma": 0.5, "stepvalue": [2, 5], "snapshot": 3}

# The settings of each training, whose name is also that of its solver file and its snapshots.
TRAININGS = {
    "fixed": {"weight_decay": 0.1, "regularization_type": "L1", "test_iter": [2, 1]}
    | {"test_interval": 3, "test_compute_loss": True, "display": 2, "average_loss": 3},
    "step": {"lr_policy": "step", "gamma": 0.5, "stepsize": 2, "iter_size": 3}
    | {"clip_gradients": 5, "weight_decay": 0.1},
    "exp": {"lr_policy": "exp", "gamma": 0.9, "net": "centred.prototxt", "base_lr": 0.01},
    "inv": {"lr_policy": "inv", "gamma": 0.1, "power": 0.75},
    "poly": {"lr_policy": "poly", "power": 2},
    "sigmoid": {"lr_policy": "sigmoid", "gamma": 2, "stepsize": 3},
    "binary": _RESUMED | {"display": 4},
    "hdf5": _RESUMED | {"display": 4, "snapshot_format": "HDF5"},
    "seeded": {"net": "fillers.prototxt", "max_iter": 0, "display": 0},
}
# The snapshot from the middle of a training, less the word for weights or state.
MIDWAY = {"binary": "binary_iter_3.{}", "hdf5": "hdf5_iter_3.{}.h5"}


def write_trainings():
    """Into the working directory."""
    write_noise("db")
    write_mean("mean", normal(2, 8, 8) * 10 + 128)
    for name, text in _NETS.items():
        Path(name).write_text(text)
    for name, settings in TRAININGS.items():
        text = solver_text(**{"snapshot_prefix": name, "display": 1} | settings)
        Path(f"{name}.prototxt").write_text(text)


def last_weights(name):
    ending = ".h5" * ("snapshot_format" in TRAININGS[name])
    return f"{name}_iter_{TRAININGS[name].get('max_iter', 6)}.caffemodel{ending}"


def copy_example(name, solver):
    """Copies an example's prototxts. Returns the solver's path; it has a seed and no first test."""
    shutil.copytree(
        ROOT / "examples" / name,
        f"examples/{name}",
        ignore=lambda _, names: [each for each in names if not each.endswith(".prototxt")],
    )
    path = Path("examples", name, solver)
    path.write_text(path.read_text() + "random_seed: 1\ntest_initialization: false\n")
    return str(path)


def write_lenet():
    """The shipped recipe, on the embedded sample of MNIST. Returns the solver's path."""
    solver, (images, labels) = copy_example("mnist", "lenet_solver.prototxt"), mnist_sample()
    write_images("examples/mnist/mnist_train_lmdb", images[:1280], labels[:1280])
    write_images("examples/mnist/mnist_test_lmdb", images[-100:], labels[-100:])
    return solver


def sum_lenet_directly():
    """Rules out Winograd's algorithm in the net that `write_lenet` wrote.

    At the third step one ReLU has an input of -1.6e-6. Winograd's rounding, which is some times
    that of the direct sum, can open it, and the whole training then takes another course.
    """
    path = Path("examples/mnist/lenet_train_test.prototxt")
    text, block = path.read_text(), "convolution_param {"
    assert block in text
    path.write_text(text.replace(block, f"{block} engine: CAFFE"))


def steps_job(solver, steps, watched):
    """Gives "losses", and for each `watched` step names such as "3 weights conv1 0".

    The weights are those that the step starts from, and "3 gradient conv1 0" is their gradient.
    """
    script = """
        solver, losses = caffe.get_solver(path), []

        def keep(role, field):
            for name, blobs in solver.net.params.items():
                for index, blob in enumerate(blobs if solver.iter in watched else []):
                    key = "%d %s %s %d" % (solver.iter, role, name, index)
                    results[key] = getattr(blob, field).copy()

        solver.add_callback(lambda: keep("weights", "data"), lambda: keep("gradient", "diff"))
        for _ in range(steps):
            solver.step(1)
            losses.append(float(solver.net.blobs["loss"].data))
        keep("weights", "data")
        results["losses"] = losses
    """
    return Job(script, {"path": solver, "steps": steps, "watched": list(watched)})


def under(prefix, arrays):
    """The arrays whose names begin with `prefix`, without it."""
    found = {name[len(prefix) :]: x for name, x in arrays.items() if name.startswith(prefix)}
    assert found, prefix
    return found


def thinned(arrays):
    """About a hundred values from all over each array."""
    return {name: np.ravel(x)[:: np.size(x) // 100 | 1] for name, x in arrays.items()}
