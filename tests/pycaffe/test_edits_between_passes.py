"""What a script sees when it writes to blobs, parameters and diffs between passes.

The right numbers are real Caffe's. After changing a scenario, record them again:

    export CAFFE_REFERENCE=<its prefix>
    PYTHONPATH=tests python -P tests/pycaffe/test_edits_between_passes.py

Besides its tops' diffs, each of Caffe's backward passes reads these as they are when it runs:

    the bottom and the weights   Convolution, Deconvolution, InnerProduct, Scale, PReLU
    the bottoms                  ReLU, Eltwise PROD
    the top                      Sigmoid, TanH, Softmax
    the bottom and the top       LRN, ELU
    the labels                   SoftmaxWithLoss

All else is a private copy from the forward pass, which no write reaches: the argmax of Pooling and
Eltwise MAX, the mask of Dropout, the normalised values and the deviation of BatchNorm, the
probabilities of SoftmaxWithLoss, the difference of EuclideanLoss, and the bottom of an in-place
Scale or PReLU. The bottom and the top of an in-place layer are one array.
"""

import tempfile
import textwrap
from pathlib import Path

import pytest

from support.nets import input_layers, layer
from support.real_caffe import Job, run_jobs
from support.recording import read_packed, write_packed
from support.scripts import run_script

RECORD = Path(__file__).resolve().parent.parent / "recorded" / "edits_between_passes.npz"

# Each scenario starts with these lines, in which `text` is its net.
PRELUDE = """
    random = np.random.RandomState(0)

    def scramble(array):
        array[...] = random.standard_normal(array.shape)

    def prepared(net):
        for name, blobs in net.params.items():
            for blob in blobs:
                scramble(blob.data)
                if name == "norm":  # Variances must be positive.
                    blob.data[...] = 1 + abs(blob.data)
        for name in net.inputs:
            scramble(net.blobs[name].data)
        if "label" in net.inputs:
            net.blobs["label"].data[...] = [0, 2]
        return net

    def make_net(phase=caffe.TRAIN):
        with open("net.prototxt", "w") as file:
            file.write("force_backward: true " + text)
        return prepared(caffe.Net("net.prototxt", phase))

    def make_solver(settings=""):
        with open("solver.prototxt", "w") as file:
            file.write("net_param { %s } %s" % (text, settings))
            file.write(' base_lr: 0.01 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.1')
        solver = caffe.get_solver("solver.prototxt")
        prepared(solver.net)
        return solver

    def keep(label, array):
        results[label] = np.array(array)

    def keep_parameters(net):
        for name, blobs in net.params.items():
            for index, blob in enumerate(blobs):
                keep("%s %d data" % (name, index), blob.data)
                keep("%s %d diff" % (name, index), blob.diff)

    def keep_all(net):
        keep_parameters(net)
        for name, blob in net.blobs.items():
            keep(name + " data", blob.data)
            keep(name + " diff", blob.diff)
"""


def convolution(bottom, top, size=3, kind="Convolution", name=None):
    settings = f"convolution_param {{ num_output: 2 kernel_size: {size} pad: {size // 2} }}"
    return layer(kind, settings, bottom, top, name or top)


def inner_product(bottom, top, settings="", name=None):
    settings += " inner_product_param { num_output: 3 }"
    return layer("InnerProduct", settings, bottom, top, name or top)


IMAGE = input_layers({"x": (2, 2, 3, 3)})
LABELLED = IMAGE + input_layers({"label": (2,)})
# The layer under test reads "a", which is neither an input nor in an input's memory layout.
STEM = IMAGE + convolution("x", "a", 1)
TWO_STEMS = STEM + input_layers({"z": (2, 2, 3, 3)}) + convolution("z", "b", 1)
MAX_POOLING = "pooling_param { pool: MAX kernel_size: 2 }"
WITH_BIAS = "scale_param { bias_term: true }"
CONVNET = (
    convolution("x", "conv")
    + layer("ReLU", "", "conv", "conv", "relu")
    + layer("Pooling", MAX_POOLING, "conv", "pool", "pool")
    + inner_product("pool", "hidden")
    + layer("ReLU", "", "hidden", "hidden", "relu2")
    + inner_product("hidden", "scores")
)
CLASSIFIER = LABELLED + CONVNET + layer("SoftmaxWithLoss", "", "scores label", "loss", "loss")
RESIDUAL = (
    STEM
    + convolution("a", "conv")
    + layer("BatchNorm", "", "conv", "conv", "norm")
    + layer("Scale", WITH_BIAS, "conv", "conv", "scale")
    + layer("Eltwise", "", "a conv", "y", "sum")
    + layer("ReLU", "", "y", "y", "relu")
)

SCENARIOS = {}


def scenario(name, text, script):
    SCENARIOS[name] = Job(textwrap.dedent(PRELUDE) + textwrap.dedent(script), {"text": text})


def write_between_passes(name, text, targets, phase="TRAIN"):
    """A scenario for each target: a blob's name, or "weights" for the layer called "layer"."""
    for target in targets.split():
        blob = 'net.params["layer"][0]' if target == "weights" else f'net.blobs["{target}"]'
        script = f"""
            net = make_net(caffe.{phase})
            net.forward()
            scramble({blob}.data)
            scramble(net.blobs[net.outputs[0]].diff)
            net.backward()
            keep_all(net)
        """
        scenario(f"{name}: write {target}", text, script)


write_between_passes("Convolution of an input", IMAGE + convolution("x", "y"), "x")
for label, tested in {
    "Convolution": convolution("a", "y", name="layer"),
    "Deconvolution": convolution("a", "y", kind="Deconvolution", name="layer"),
    "InnerProduct": inner_product("a", "y", name="layer"),
    "Scale": layer("Scale", WITH_BIAS, "a"),
    "PReLU": layer("PReLU", "", "a"),
}.items():
    write_between_passes(label, STEM + tested, "a y weights")
for label, tested in {
    "ReLU": layer("ReLU", "", "a"),
    "leaky ReLU": layer("ReLU", "relu_param { negative_slope: 0.1 }", "a"),
    "ELU": layer("ELU", "", "a"),
    "Sigmoid": layer("Sigmoid", "", "a"),
    "TanH": layer("TanH", "", "a"),
    "Softmax": layer("Softmax", "", "a"),
    "LRN": layer("LRN", "lrn_param { local_size: 3 }", "a"),
    "max Pooling": layer("Pooling", MAX_POOLING, "a"),
    "average Pooling": layer("Pooling", "pooling_param { pool: AVE kernel_size: 2 }", "a"),
    "BatchNorm": layer("BatchNorm", "", "a", name="norm"),
}.items():
    write_between_passes(label, STEM + tested, "a y")
for kind in ("ReLU", "Sigmoid", "TanH"):
    write_between_passes(f"{kind} in place", STEM + layer(kind, "", "a", "a"), "a")
for kind, settings in (("Scale", WITH_BIAS), ("PReLU", "")):
    write_between_passes(f"{kind} in place", STEM + layer(kind, settings, "a", "a"), "a weights")
write_between_passes("BatchNorm in place", STEM + layer("BatchNorm", "", "a", "a", "norm"), "a")
for operation in ("SUM", "PROD", "MAX"):
    tested = layer("Eltwise", f"eltwise_param {{ operation: {operation} }}", "a b")
    write_between_passes(f"Eltwise {operation}", TWO_STEMS + tested, "a y")
write_between_passes("EuclideanLoss", TWO_STEMS + layer("EuclideanLoss", "", "a b"), "a y")
write_between_passes("classifier", CLASSIFIER, "x conv pool hidden scores loss")
write_between_passes("residual block", RESIDUAL, "a conv y")
write_between_passes("residual block in TEST", RESIDUAL, "a conv y", "TEST")

scenario(
    "BatchNorm in TEST: write the variance",
    STEM + layer("BatchNorm", "", "a", name="norm"),
    """
    net = make_net(caffe.TEST)
    net.forward()
    net.params["norm"][1].data[...] *= 9
    scramble(net.blobs["y"].diff)
    net.backward()
    keep_all(net)
    keep("next pass", net.forward()["y"])
    """,
)
scenario(
    "SoftmaxWithLoss: write the labels",
    CLASSIFIER,
    """
    net = make_net()
    net.forward()
    net.blobs["label"].data[...] = [1, 0]
    net.backward()
    keep_all(net)
    """,
)
for label, top in (("Dropout", "y"), ("Dropout in place", "a")):
    # Our masks are other draws than Caffe's, so the result is made independent of the mask.
    scenario(
        f"{label}: the mask outlasts writes",
        STEM + layer("Dropout", "", "a", top),
        f"""
        net = make_net()
        dropped = net.forward()["{top}"] == 0
        net.blobs["a"].data[...] = net.blobs["{top}"].data[...] = dropped
        scramble(net.blobs["{top}"].diff)
        dy = net.blobs["{top}"].diff.copy()
        net.backward()
        keep("gradient", net.blobs["a"].diff + 2 * dy * dropped)
        """,
    )

# Ranges of layers.

scenario(
    "guided backpropagation",
    IMAGE + CONVNET,
    """
    net = make_net(caffe.TEST)
    net.forward()
    net.blobs["scores"].diff[...] = [1, -1, 1]
    for start, end, blob in [("scores", "relu2", "hidden"), ("hidden", "relu", "conv")]:
        net.backward(start=start, end=end)
        diff = net.blobs[blob].diff
        diff[diff < 0] = 0
    net.backward(start="conv")
    keep_all(net)
    """,
)
scenario(
    "deconvnet: opened ReLUs pass every gradient",
    IMAGE + CONVNET,
    """
    net = make_net(caffe.TEST)
    net.forward()
    net.blobs["conv"].data[...] = net.blobs["hidden"].data[...] = 1
    net.backward(scores=np.ones((2, 3)))
    keep_all(net)
    """,
)
for end, blob in (("conv", "conv"), ("relu", "conv"), ("pool", "pool")):
    scenario(
        f"deep dream up to {end}",
        IMAGE + CONVNET,
        f"""
        net = make_net(caffe.TEST)
        image, target = net.blobs["x"], net.blobs["{blob}"]
        for size in (3, 4):
            image.reshape(1, 2, size, size)
            scramble(image.data)
            for _ in range(2):
                net.forward(end="{end}")
                target.diff[...] = target.data
                net.backward(start="{end}")
                image.data[...] += 0.01 * image.diff
            keep("image %d" % size, image.data)
        keep_parameters(net)
        """,
    )
scenario(
    "style transfer: gradients are added on the way down",
    IMAGE + CONVNET,
    """
    net = make_net(caffe.TEST)
    net.forward()
    scramble(net.blobs["hidden"].diff)
    net.backward(start="relu2", end="pool")
    net.blobs["conv"].diff[...] += net.blobs["conv"].data
    net.backward(start="relu")
    keep_all(net)
    """,
)
for start, blob in (("relu", "conv"), ("pool", "conv"), ("hidden", "pool")):
    scenario(
        f"ablation: forward again from {start}",
        CLASSIFIER,
        f"""
        net = make_net()
        net.forward()
        scramble(net.blobs["{blob}"].data[:, 0])
        net.forward(start="{start}")
        net.backward()
        keep_all(net)
        keep("a whole pass forgets the write", net.forward()["loss"])
        """,
    )
scenario(
    "a short pass leaves the later blobs as they were",
    CLASSIFIER,
    """
    net = make_net()
    net.forward()
    scramble(net.blobs["x"].data)
    net.forward(end="relu")
    net.backward()
    keep_all(net)
    """,
)
scenario(
    "a blob first read after writes shows the pass as it ran",
    CLASSIFIER,
    """
    net = make_net()
    net.forward()
    net.backward()
    scramble(net.blobs["x"].data)
    scramble(net.params["conv"][0].data)
    scramble(net.params["scores"][0].data)
    keep_all(net)
    """,
)
scenario(
    "two backward passes add to a parameter's diff as it was written",
    CLASSIFIER,
    """
    net = make_net()
    net.forward()
    net.backward()
    scramble(net.params["conv"][0].diff)
    scramble(net.blobs["pool"].diff)
    net.backward()
    keep_all(net)
    """,
)
scenario(
    "a layer's callbacks write blobs and diffs",
    CLASSIFIER,
    """
    net = make_net()
    relu = list(net.layer_dict).index("relu")
    net.after_forward(lambda number: number == relu and scramble(net.blobs["conv"].data[0]))
    net.before_backward(lambda number: number == relu and scramble(net.blobs["conv"].diff[1]))
    net.forward()
    net.backward()
    keep_all(net)
    """,
)

# The diff of a top with a loss weight starts as that weight, and keeps what a script writes.

WEIGHTED = IMAGE + inner_product("x", "y", "loss_weight: 2")
for label, text, top in (
    ("a scalar loss", CLASSIFIER, "loss"),
    ("a top with a loss weight", WEIGHTED, "y"),
    ("a loss that a layer reads", WEIGHTED + inner_product("y", "z"), "y_y_0_split_0"),
):
    scenario(
        f"{label}: a diff written before the passes",
        text,
        f"""
        net = make_net()
        keep("at first", net.blobs["{top}"].diff)
        scramble(net.blobs["{top}"].diff)
        for _ in range(2):
            net.forward()
            net.backward()
        keep_all(net)
        """,
    )
    scenario(
        f"{label}: a diff written between solver steps",
        text,
        f"""
        solver = make_solver()
        solver.step(1)
        scramble(solver.net.blobs["{top}"].diff)
        solver.step(2)
        keep_all(solver.net)
        """,
    )
scenario(
    "an output with no loss weight: a diff written before solver steps",
    CLASSIFIER + inner_product("hidden", "extra"),
    """
    solver = make_solver()
    scramble(solver.net.blobs["extra"].diff)
    solver.step(2)
    keep_all(solver.net)
    """,
)

# Arrays that a script holds.

scenario(
    "arrays held across passes",
    CLASSIFIER,
    """
    net = make_net()
    x, conv, row = net.blobs["x"].data, net.blobs["conv"].data, net.blobs["pool"].data[1]
    weights, dx = net.params["conv"][0].data, net.blobs["x"].diff
    for turn in range(3):
        scramble(x)
        scramble(weights)
        loss = net.forward()["loss"]
        keep("conv %d" % turn, conv)
        keep("row %d" % turn, row)
        scramble(conv[0])
        scramble(row)
        net.backward()
        keep("dx %d" % turn, dx)
    scramble(x)
    net.forward()
    keep("loss", loss)
    keep_all(net)
    """,
)
scenario(
    "arrays held across solver steps",
    CLASSIFIER,
    """
    solver = make_solver()
    net = solver.net
    x, weights = net.blobs["x"].data, net.params["conv"][0].data
    held = [weights, net.params["conv"][0].diff, net.blobs["conv"].data, net.blobs["pool"].diff]
    for turn in range(3):
        scramble(x)
        weights[0] = 0
        solver.step(1 + turn)
        for index, array in enumerate(held):
            keep("array %d, turn %d" % (index, turn), array)
    """,
)

# Solvers. After a step, blobs are those of the old weights, and a parameter's diff is its update.

for label, text, settings in (
    ("SGD", CLASSIFIER, ""),
    ("iter_size", CLASSIFIER, "iter_size: 2"),
    ("clipping", CLASSIFIER, "clip_gradients: 0.5"),
    ("Nesterov", CLASSIFIER, 'type: "Nesterov"'),
    ("BatchNorm", RESIDUAL + inner_product("y", "z", "loss_weight: 0.1"), ""),
):
    scenario(
        f"everything is first read after solver steps: {label}",
        text,
        f"""
        solver = make_solver({settings!r})
        solver.step(2)
        scramble(solver.net.blobs["x"].data)
        keep_all(solver.net)
        """,
    )
scenario(
    "backward after a step reads its blobs and the new weights",
    CLASSIFIER,
    """
    solver = make_solver()
    solver.step(1)
    solver.net.backward()
    keep_all(solver.net)
    """,
)
scenario(
    "a step clears the parameters' diffs, and takes written weights",
    CLASSIFIER,
    """
    solver = make_solver()
    solver.step(1)
    solver.net.forward()
    solver.net.backward()
    scramble(solver.net.params["conv"][0].diff)
    scramble(solver.net.params["hidden"][0].data)
    solver.step(1)
    keep_all(solver.net)
    """,
)
scenario(
    "a solver's callbacks write inputs, diffs and weights",
    CLASSIFIER,
    """
    solver = make_solver()
    net = solver.net

    def on_start():
        scramble(net.blobs["x"].data)
        net.params["scores"][1].diff[...] += 1

    def on_gradients_ready():
        keep("gradient %d" % solver.iter, net.params["conv"][0].diff)
        keep("pool %d" % solver.iter, net.blobs["pool"].data)
        net.params["conv"][0].diff[0] = 0
        net.params["hidden"][0].data[...] *= 0.9

    solver.add_callback(on_start, on_gradients_ready)
    solver.step(3)
    keep_all(net)
    """,
)
scenario(
    "a test net sees writes to the weights that it shares",
    CLASSIFIER,
    """
    solver = make_solver("test_iter: 1 test_interval: 2")
    tester = solver.test_nets[0]
    scramble(tester.blobs["x"].data)
    solver.step(3)
    keep("scores of the last test", tester.blobs["scores"].data)
    scramble(solver.net.params["conv"][0].data)
    keep("scores now", tester.forward(["scores"])["scores"])
    scramble(tester.params["scores"][1].data)
    solver.step(1)
    keep_all(solver.net)
    """,
)


def answers_of_caffe():
    with tempfile.TemporaryDirectory() as folder:
        answers = run_jobs(list(SCENARIOS.values()), folder)
    return {
        f"{name} | {label}": array
        for name, results in zip(SCENARIOS, answers, strict=True)
        for label, array in results.items()
    }


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    # The tolerance has a floor, since a bias before a BatchNorm has only rounding for a gradient.
    wrong = [
        key
        for key, array in expected.items()
        if actual[key].shape != array.shape
        or not abs(actual[key] - array).max() <= 1e-4 * max(1, abs(array).max())
    ]
    assert not wrong, "; ".join(wrong)


@pytest.fixture(scope="module")
def record():
    return read_packed(RECORD)


# The emulator compiles kernels for each scenario, so most of its runs are marked slow.
CASES = [(name, "cpu") for name in SCENARIOS] + [
    pytest.param(name, "gpu", marks=[pytest.mark.slow] if number % 12 else [])
    for number, name in enumerate(SCENARIOS)
]


@pytest.mark.parametrize(("name", "mode"), CASES, indirect=["mode"])
def test_a_script_sees_what_it_sees_in_caffe(name, record, folder, mode):
    job = SCENARIOS[name]
    results = run_script(job.script, **job.settings)
    actual = {f"{name} | {label}": array for label, array in results.items()}
    expected = {key: array for key, array in record.items() if key.startswith(f"{name} | ")}
    assert_same(actual, expected)


@pytest.mark.caffe
def test_the_record_is_what_caffe_answers(record):
    assert_same(answers_of_caffe(), record)


if __name__ == "__main__":
    write_packed(RECORD, answers_of_caffe())
