"""What Caffe's containers, modules and classes allow. Real Caffe runs the same scripts."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caffe

from support.nets import input_layers, layer
from support.real_caffe import Job, run_jobs
from support.scripts import run_script
from support.training import dense, solver_text

SCRIPTS = {
    "a shape can be edited": """
        net = caffe.Net("net.prototxt", caffe.TEST)
        blob = net.blobs["x"]
        shape = blob.shape
        shape[0] = 5
        shape.append(7)
        shape.extend([1, 4])
        del shape[1]
        assert list(shape) == [5, 7, 1, 4] and 7 in shape and 3 not in shape
        assert list(blob.shape) == [2, 3] and shape[-1] == 4 and len(shape) == 4
        tail = shape[1:]
        tail[0:2] = [6]
        blob.reshape(*tail)
        assert blob.data.shape == np.zeros(tail).shape == tuple(np.array(tail)) == (6, 4)
    """,
    "a parameter can be replaced by that of another net": """
        net, other = (caffe.Net("net.prototxt", caffe.TEST) for _ in range(2))
        net.forward(x=np.ones((2, 3)))
        weights = other.params["fc"][0]
        assert weights in other.params["fc"] and weights not in net.params["fc"]
        net.params["fc"][0] = weights
        assert weights in net.layers[1].blobs
        weights.data[...] = 2
        assert (net.forward()["fc"] == 6).all()
        net.params["fc"][1:] = other.params["fc"][1:]
        other.params["fc"][1].data[...] = 1
        assert (net.forward()["fc"] == 7).all()
        net.save("shared.caffemodel")
        loaded = caffe.Net("net.prototxt", caffe.TEST, weights="shared.caffemodel")
        assert (loaded.params["fc"][0].data == 2).all()
    """,
    "a script can make blobs of its own": """
        blobs, more = caffe._caffe.BlobVec(), caffe._caffe.BlobVec()
        blobs.add_blob(3, 3)
        blobs.add_blob()
        blobs[0].data[...] = 4
        more.append(blobs[1])
        more.extend(blobs)
        del more[1]
        assert [blob.data.shape for blob in more] == [(), ()]
        net = caffe.Net("net.prototxt", caffe.TEST)
        assert isinstance(net.params["fc"], caffe._caffe.BlobVec)
        assert isinstance(blobs[0], caffe._caffe.Blob)
        net.params["fc"][0] = blobs[0]
        for value in (4, 5):
            assert (net.forward(x=np.ones((2, 3)))["fc"] == 3 * value).all()
            blobs[0].data[...] += 1
        try:
            blobs[0] = np.zeros((3, 3))
        except TypeError:
            blobs = None
        assert blobs is None
    """,
    "lists of names are copies": """
        net = caffe.Net("net.prototxt", caffe.TEST)
        del net._layer_names[0], net._blob_names[0]
        assert list(net._layer_names) == list(net._blob_names) == ["x", "fc"]
        assert "fc" in net._layer_names and "ReLU" in caffe.layer_type_list()
        assert [each.type for each in net.layers[1:]] == ["InnerProduct"]
    """,
    "a range of layers may be empty": """
        net = caffe.Net("net.prototxt", caffe.TEST)
        assert net._forward(2, 1) == 0
        net._backward(0, 1)
    """,
    "objects take new attributes": """
        solver = caffe.get_solver("solver.prototxt")
        net = solver.net
        owners = [solver, net, net.blobs["x"], net.params["fc"], net.params["fc"][0], net.layers[1]]
        names = "name best momentum lr stop_reason sizes _names _number _set _batch_size".split()
        for owner in owners:
            for name in names:
                setattr(owner, name, "mine")
                assert getattr(owner, name) == "mine"
        solver.step(1)
        assert net.forward_all(x=np.ones((5, 3)))["fc"].shape == (5, 3)
    """,
    "classes can be subclassed": """
        class Model(caffe.Net):
            def __init__(self):
                caffe.Net.__init__(self, network_file="net.prototxt", phase=1, stages=["a"])

            def forward(self, **inputs):
                return caffe.pycaffe._Net_forward(self, **inputs)["fc"]

        class Trainer(caffe.AdamSolver):
            def __init__(self):
                super().__init__("solver.prototxt")
                self.step(2)

        assert Model().forward(x=np.ones((2, 3))).shape == (2, 3)
        assert Trainer().iter == 2
    """,
    "paths may be bytes": """
        solver = caffe.SGDSolver(b"solver.prototxt")
        solver.net.params["fc"][1].data[...] = 3
        solver.net.save(b"saved.caffemodel")
        solver.net.save_hdf5(b"saved.h5")
        solver.snapshot()
        caffe.get_solver(b"solver.prototxt").restore("run_iter_0.solverstate")
        nets = [
            caffe.Net(b"net.prototxt", b"saved.caffemodel", caffe.TEST),
            caffe.Net(b"net.prototxt", caffe.TEST, 0, [b"stage"], b"saved.caffemodel"),
            caffe.Net(b"net.prototxt", caffe.TEST),
        ]
        nets[2].load_hdf5(b"saved.h5")
        assert all((net.params["fc"][1].data == 3).all() for net in nets)
    """,
    "errors have the types that scripts catch": """
        net = caffe.Net("net.prototxt", caffe.TEST)
        for kind, mistake in [
            (RuntimeError, lambda: caffe.Net("absent.prototxt", caffe.TEST)),
            (RuntimeError, lambda: caffe.Net("net.prototxt", caffe.TEST, weights="absent")),
            (RuntimeError, lambda: net.set_input_arrays(np.zeros((1, 1, 1, 1)), np.zeros(1))),
            (ValueError, lambda: net.forward(end="absent")),
            (KeyError, lambda: net.forward(["absent"])),
            (KeyError, lambda: caffe.NetSpec().absent),
            (IndexError, lambda: net.params["fc"][2]),
            (IndexError, lambda: net.blobs["x"].shape[2]),
            (TypeError, lambda: net.blobs["x"].reshape((2, 3))),
            (AttributeError, lambda: setattr(net.blobs["x"], "data", 0)),
        ]:
            try:
                mistake()
            except kind:
                continue
            raise AssertionError(kind)
    """,
    "a Python layer may use blobs in its constructor, and come from a function": """
        import sys, types

        class Probe(caffe.Layer):
            def __init__(self, param):
                caffe.Layer.__init__(self, param)
                self.blobs.add_blob(2)
                self.blobs[0].data[...] = 3

            def fields(self):
                return "mine"

            def setup(self, bottom, top):
                assert self.fields() == "mine" and self.phase == caffe.TEST

            def reshape(self, bottom, top):
                shape = bottom[0].shape
                shape[1] = 1
                top[0].reshape(*shape)

            def forward(self, bottom, top):
                top[0].data[...] = self.blobs[0].data.sum()

        class Plain(Probe):
            __init__ = caffe.Layer.__init__

            def setup(self, bottom, top):
                made = caffe._caffe.BlobVec()
                made.add_blob(1)
                made[0].data[...] = 6
                self.blobs.extend(made)

        sys.modules["probe"] = module = types.ModuleType("probe")
        for module.Probe in (Probe, lambda param: Plain(param)):
            net = caffe.Net("probe.prototxt", caffe.TEST)
            assert net.forward()["y"].tolist() == [[6], [6]]
            assert len(net.params["layer"]) == 1
        del sys.modules["probe"]
    """,
}

MODULES = """
    star = {}
    exec("from caffe import *", star)
    results["star"] = np.array(list(star))
    results["_caffe"] = np.array([name for name in dir(caffe._caffe) if name[0] != "_"])
    results["version"] = np.array([caffe._caffe.__version__, caffe.__version__])
"""


@pytest.fixture(autouse=True)
def files(folder):
    inputs = input_layers({"x": (2, 3)})
    Path("net.prototxt").write_text(inputs + dense("fc", "x"))
    probe = layer("Python", 'python_param { module: "probe" layer: "Probe" }')
    Path("probe.prototxt").write_text(inputs + probe)
    Path("solver.prototxt").write_text(solver_text())


@pytest.mark.parametrize("name", SCRIPTS)
def test_we_allow_it(name, mode):
    run_script(SCRIPTS[name])


@pytest.mark.caffe
def test_caffe_allows_it_and_has_no_more_names(folder):
    *_, expected = run_jobs([*map(Job, SCRIPTS.values()), Job(MODULES)], folder)
    actual = run_script(MODULES)
    for label, names in expected.items():
        assert not np.setdiff1d(names, actual[label]).tolist(), label


def test_a_shape_is_also_a_tuple():
    shape = caffe.Net("net.prototxt", caffe.TEST).blobs["x"].shape
    assert isinstance(shape, tuple) and "%d by %d" % shape == "2 by 3"  # noqa: UP031
    shape[0] = 4
    assert shape == (4, 3) and shape != (2, 3) and {(4, 3): "found"}[shape] == "found"
    assert (1,) + shape + (5,) == (1, 4, 3, 5)  # noqa: RUF005
    assert repr(shape) == "(4, 3)"
    assert copy.copy(shape) == pickle.loads(pickle.dumps(shape)) == (4, 3)


def test_every_solver_is_an_sgd_solver():
    assert isinstance(caffe.AdamSolver("solver.prototxt"), caffe.SGDSolver)


def test_importing_caffe_loads_pillows_image_module():
    subprocess.run([sys.executable, "-c", "import caffe, PIL; PIL.Image.open"], check=True)
