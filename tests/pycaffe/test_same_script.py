"""One script, run by real Caffe and by Cupresso, gives the same arrays and names."""

from pathlib import Path

import numpy as np
import pytest

from support.nets import assert_close, input_layers, layer
from support.real_caffe import Job, run_jobs
from support.scripts import CONVNET, python_layer, run_script
from support.training import data_layer, dense, loss_layer, solver_text, write_noise

pytestmark = pytest.mark.caffe

INSPECT = """
    caffe.set_random_seed(5)
    net = caffe.Net("convnet.prototxt", caffe.TEST)
    results["names"] = np.array(repr([
        list(net.blobs), list(net._layer_names), [each.type for each in net.layers],
        list(net.params), net.inputs, net.outputs, list(net._inputs), list(net._outputs),
        [(k, list(v)) for k, v in net.top_names.items()],
        [(k, list(v)) for k, v in net.bottom_names.items()],
        [(b.num, b.channels, b.height, b.width, b.count) for b in net.blobs.values()],
        [tuple(blob.shape) for blob in net.blobs.values()],
        list(net.blob_loss_weights.values()), list(net._top_ids(3)), list(net._bottom_ids(3)),
    ]))
    random = np.random.RandomState(0)
    results["weights"] = net.params["conv"][0].data.copy()
    results["all"] = net.forward_all(data=random.randn(5, 3, 8, 8))["prob"]
"""

DREAM = """
    caffe.set_random_seed(5)
    net = caffe.Net("convnet.prototxt", caffe.TEST)
    source = net.blobs["data"]
    source.reshape(1, 3, 11, 9)
    source.data[0] = np.random.RandomState(0).randn(3, 11, 9)
    for end, blob in [("conv", "conv"), ("relu", "conv"), ("pool", "pool"), ("conv", "conv")]:
        net.forward(end=end)
        net.blobs[blob].diff[:] = net.blobs[blob].data
        net.backward(start=end)
        source.data[:] += 0.1 * source.diff
    results["image"], results["diff"] = source.data.copy(), net.params["conv"][0].diff.copy()
"""

FILTER = """
    net = caffe.Net("filter.prototxt", caffe.TEST)
    results["before"] = np.array(net.blobs["y"].data.shape)
    net.forward(x=np.arange(12).reshape(4, 3), keep=np.array([0, 1, 0, 3]))
    results["y"] = net.blobs["y"].data.copy()
    net.blobs["y"].diff[...] = 2
    results["dx"] = net.backward()["x"].copy()
"""

TRAIN = """
    import sys
    sys.path.insert(0, ".")
    solver = caffe.get_solver("solver.prototxt")
    losses = []
    for _ in range(6):
        solver.step(1)
        losses.append(float(solver.net.blobs["loss"].data))
    results["losses"] = np.array(losses)
    results["fc"] = solver.test_nets[0].forward(["fc"])["fc"].copy()
    results["gain"] = solver.net.params["python"][0].data.copy()
    results["step"] = solver.net.params["fc"][0].diff.copy()
"""

NAMES = """
    owners = {"caffe": caffe, "Net": caffe.Net, "Solver": caffe.SGDSolver, "Timer": caffe.Timer}
    owners["io"], owners["Transformer"] = caffe.io, caffe.io.Transformer
    for label, owner in owners.items():
        names = [name for name in dir(owner) if not name.startswith("_")]
        results[label] = np.array([n for n in names if type(getattr(owner, n)) is not type(np)])
"""


def test_scripts_give_caffes_results(folder, my_layers):
    write_noise("db")
    Path("convnet.prototxt").write_text(CONVNET)
    inputs = input_layers({"x": (4, 3), "keep": (4,)})
    filtering = layer("Filter", "propagate_down: [true, false]", "x keep")
    learner = layer("Bias", "", "x", "x", "learner")
    Path("filter.prototxt").write_text(
        inputs + learner + filtering.replace("}", "loss_weight: 1 }")
    )
    trained = dense("fc", "data") + python_layer("Gain", "fc", "y", "2") + loss_layer("y")
    Path("net.prototxt").write_text(data_layer() + trained)
    Path("solver.prototxt").write_text(solver_text(test_iter=2, test_interval=4, base_lr=0.005))

    scripts = [INSPECT, DREAM, FILTER, TRAIN]
    for script, expected in zip(scripts, run_jobs(list(map(Job, scripts)), folder), strict=True):
        actual = run_script(script)
        assert actual.keys() == expected.keys()
        assert str(actual.pop("names", "")) == str(expected.pop("names", ""))
        assert_close(actual, expected, 1e-4)


def test_every_public_name_exists(folder):
    (expected,), actual = run_jobs([Job(NAMES)], folder), run_script(NAMES)
    borrowed = ["resize", "zoom"]  # caffe.io imports these from scikit-image and SciPy
    for label, names in expected.items():
        assert not np.setdiff1d(names, [*actual[label], *borrowed]).tolist(), label
